//! What a failing disk, or an operator, does to a box's files.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use shippy_unit::BlobId;

use crate::TestBox;

#[derive(Debug, Clone, Copy)]
pub enum Damage {
    CutShort,
    /// One bit differs, and the file's size and time do not.
    Flipped,
    Removed,
}

impl Damage {
    pub const ALL: [Self; 3] = [Self::CutShort, Self::Flipped, Self::Removed];

    pub fn apply_to(self, path: &Path) {
        let before = path.metadata().unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o644)).unwrap();
        let file = File::options().read(true).write(true).open(path).unwrap();
        fs::set_permissions(path, before.permissions()).unwrap();
        let (middle, mut byte) = (before.len() / 2, [0]);
        match self {
            Self::CutShort => file.set_len(middle).unwrap(),
            Self::Removed => fs::remove_file(path).unwrap(),
            Self::Flipped => {
                file.read_exact_at(&mut byte, middle).unwrap();
                file.write_all_at(&[byte[0] ^ 1], middle).unwrap();
                file.set_modified(before.modified().unwrap()).unwrap();
            }
        }
    }
}

/// Changes the last bit of `bytes` wherever the file has them.
pub fn flip_each(path: &Path, bytes: &[u8]) {
    let (content, file) =
        (fs::read(path).unwrap(), File::options().write(true).open(path).unwrap());
    let found = content.windows(bytes.len()).enumerate().filter(|(_, window)| *window == bytes);
    let ends = Vec::from_iter(found.map(|(start, _)| start + bytes.len() - 1));
    assert!(!ends.is_empty(), "{path:?} does not hold {:?}", String::from_utf8_lossy(bytes));
    ends.into_iter().for_each(|at| file.write_all_at(&[content[at] ^ 1], at as u64).unwrap());
}

impl TestBox {
    pub fn index_file(&self) -> PathBuf {
        self.dir().join("store/index.redb")
    }

    pub fn blob_file(&self, content: impl AsRef<[u8]>) -> PathBuf {
        self.dir().join(format!("store/blobs/{}", BlobId::of_bytes(content.as_ref())))
    }

    pub fn passes_check(&self) -> bool {
        self.ctl_command(&["check"]).output().unwrap().status.success()
    }

    pub fn back_up_store(&mut self) {
        self.while_stopped("tar -cf ../backup.tar store");
    }

    pub fn restore_store(&mut self) {
        self.while_stopped("rm -r store; tar -xpf ../backup.tar");
    }

    /// Runs shell commands in the state directory, between a stop and a start.
    pub fn while_stopped(&mut self, script: &str) {
        self.stop();
        let status = Command::new("sh").args(["-ec", script]).current_dir(self.dir()).status();
        assert!(status.unwrap().success());
        self.restart();
    }
}
