//! Real SSH keys, from `ssh-keygen`.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use crate::harness::TestBox;

pub struct Key {
    pub private: PathBuf,
    pub public: PathBuf,
}

impl Key {
    pub fn new(test_box: &TestBox, name: &str) -> Self {
        Self::of_kind(test_box, name, &["-t", "ed25519"])
    }

    /// Its comment is `name`.
    pub fn of_kind(test_box: &TestBox, name: &str, options: &[&str]) -> Self {
        let private = test_box.scratch(name);
        let mut keygen = Command::new("ssh-keygen");
        keygen.args(["-q", "-N", "", "-C", name]).args(options).arg("-f").arg(&private);
        assert!(keygen.status().unwrap().success());
        Self { public: private.with_extension("pub"), private }
    }

    /// `TYPE BASE64 COMMENT`
    pub fn line(&self) -> String {
        fs::read_to_string(&self.public).unwrap().trim_end().to_owned()
    }

    pub fn sign(&self, namespace: &str, text: &str) -> String {
        let message = self.private.with_extension("message");
        fs::write(&message, text).unwrap();
        let mut keygen = Command::new("ssh-keygen");
        keygen.args(["-Y", "sign", "-n", namespace, "-f"]).arg(&self.private);
        let signed = keygen.stdin(File::open(message).unwrap()).output().unwrap();
        assert!(signed.status.success());
        String::from_utf8(signed.stdout).unwrap()
    }
}
