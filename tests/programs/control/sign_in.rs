//! `shippy auth`, and what an SSH sign-in proves.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use shippy_api::sign_in::{CHALLENGE_PATH, NAMESPACE, SSH_PATH, statement};

use super::caller::assert_exit;
use super::ssh::Key;
use super::web::Web;
use crate::harness::{TestBox, eventually, has_ssh_keygen, has_tool};

const SAVED_TOKEN: &str = "home/.config/shippy/token";

/// `shippy auth`, for someone whose home is in the box's scratch folder.
pub fn auth(test_box: &TestBox, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shippy"));
    command.arg("auth").args(arguments).stdin(Stdio::null()).env_clear();
    command.env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", test_box.scratch("home"));
    command.env("SHIPPY_SERVER", test_box.url()).current_dir(test_box.scratch(""));
    command
}

pub fn with_saved_token(test_box: &TestBox) -> Web {
    Web::with(test_box, fs::read_to_string(test_box.scratch(SAVED_TOKEN)).unwrap().trim())
}

/// A box whose principal alice lists the key, which is in the file `alice`.
fn start(config: &str) -> Option<(TestBox, Key)> {
    let test_box = has_ssh_keygen().then(|| TestBox::without_toolchain(config))?;
    let key = Key::new(&test_box, "alice");
    test_box.ctl(&["principal", "add", "alice", "--pubkey", &key.line()]);
    Some((test_box, key))
}

fn challenge(test_box: &TestBox) -> String {
    let (_, answer) = Web::anonymous(test_box).post(CHALLENGE_PATH, &json!({}));
    answer["challenge"].as_str().unwrap().to_owned()
}

fn proof(key: &Key, principal: &str, url: &str, challenge: &str) -> Value {
    let signature = key.sign(NAMESPACE, &statement(principal, url, challenge));
    json!({"principal": principal, "url": url, "challenge": challenge, "signature": signature})
}

#[track_caller]
fn assert_refused(test_box: &TestBox, proof: &Value, words: &str) {
    let (status, answer) = Web::anonymous(test_box).post(SSH_PATH, proof);
    assert_eq!(status, 401, "{answer}");
    assert!(answer["msg"].as_str().unwrap().contains(words), "{answer}");
}

#[test]
fn auth_proves_a_key_from_a_file_and_saves_a_token_for_its_owner_alone() {
    let Some((test_box, _)) = start("") else { return };
    fs::create_dir_all(test_box.scratch(SAVED_TOKEN).parent().unwrap()).unwrap();
    fs::write(test_box.scratch(SAVED_TOKEN), "an old one that anyone can read").unwrap();
    let output = auth(&test_box, &["alice", "--key", "alice"]).output().unwrap();
    assert_exit(&output, 0, "shippy: signed in as alice until");
    assert!(
        output.stdout.is_empty() && !String::from_utf8_lossy(&output.stderr).contains("shippy_")
    );
    assert_eq!(test_box.scratch(SAVED_TOKEN).metadata().unwrap().mode() & 0o777, 0o600);
    assert_eq!(with_saved_token(&test_box).put("mine"), 204);
    assert_eq!(Web::with(&test_box, &test_box.ctl(&["token", "new", "alice"])).get("mine"), 200);
}

#[test]
fn every_kind_of_key_that_can_be_listed_can_sign_in() {
    let Some((test_box, _)) = start("") else { return };
    for (kind, bits) in [("ecdsa", "256"), ("ecdsa", "384"), ("ecdsa", "521"), ("rsa", "2048")] {
        let key = Key::of_kind(&test_box, bits, &["-t", kind, "-b", bits]);
        test_box.ctl(&["principal", "change", "alice", "--pubkey", &key.line()]);
        assert_exit(&auth(&test_box, &["alice", "--key", bits]).output().unwrap(), 0, "signed in");
    }
}

#[test]
fn auth_finds_the_listed_key_in_ssh_agent() {
    let Some((test_box, key)) = start("").filter(|_| has_tool("ssh-agent")) else { return };
    let socket = test_box.scratch("agent");
    let mut agent = Command::new("ssh-agent");
    let mut agent = agent.arg("-Da").arg(&socket).stdout(Stdio::null()).spawn().unwrap();
    eventually("ssh-agent listens", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
    for key in [Key::new(&test_box, "unlisted"), key] {
        let mut add = Command::new("ssh-add");
        add.arg("-q").arg(&key.private).env("SSH_AUTH_SOCK", &socket);
        assert!(add.status().unwrap().success());
        fs::remove_file(key.private).unwrap();
    }
    let output = auth(&test_box, &["alice"]).env("SSH_AUTH_SOCK", &socket).output().unwrap();
    agent.kill().unwrap();
    agent.wait().unwrap();
    assert_exit(&output, 0, "signed in as alice");
    assert!(with_saved_token(&test_box).is_let_in());
}

#[test]
fn auth_says_why_it_failed_and_saves_nothing() {
    let Some((test_box, _)) = start("") else { return };
    let run = |command: &mut Command| command.output().unwrap();
    let as_alice = || auth(&test_box, &["alice", "--key", "alice"]);
    assert_exit(
        &run(&mut auth(&test_box, &["bob", "-i", "alice"])),
        1,
        r#"no principal "bob" lists"#,
    );
    assert_exit(
        &run(&mut auth(&test_box, &["alice", "-i", "absent"])),
        1,
        "cannot sign with absent",
    );
    assert_exit(&run(&mut auth(&test_box, &["alice"])), 1, "name one with --key");
    assert_exit(&run(as_alice().env_remove("SHIPPY_SERVER")), 1, "set SHIPPY_SERVER");
    assert_exit(&run(as_alice().env("SHIPPY_TOKEN", "old")), 1, "would hide a saved token");
    // Not a loopback address, though it leads to this test's own box.
    let unspecified = test_box.url().replace("127.0.0.1", "0.0.0.0");
    assert_exit(&run(as_alice().env("SHIPPY_SERVER", unspecified)), 1, "unencrypted");
    assert!(!test_box.scratch(SAVED_TOKEN).exists());
}

#[test]
fn a_signature_covers_the_principal_the_box_and_the_challenge() {
    let Some((test_box, key)) =
        start("access.urls = ['https://cache.example/', 'https://other.example']")
    else {
        return;
    };
    test_box.ctl(&["principal", "add", "ci", "--trusted", "--pubkey", &key.line()]);
    let (url, first) = ("https://other.example".to_owned(), challenge(&test_box));
    let good = proof(&key, "alice", &url, &first);
    let for_git = key.sign("git", &statement("alice", &url, &first));
    for (field, value) in [
        ("principal", "ci".to_owned()),
        ("url", "https://cache.example".to_owned()),
        ("challenge", challenge(&test_box)),
        ("signature", for_git),
    ] {
        let mut altered = good.clone();
        altered[field] = json!(value);
        assert_refused(&test_box, &altered, "does not cover");
    }
    assert_eq!(Web::anonymous(&test_box).post(SSH_PATH, &good).1["principal"], "alice");
    let by_other_url = proof(&key, "alice", "https://cache.example", &challenge(&test_box));
    assert_eq!(Web::anonymous(&test_box).post(SSH_PATH, &by_other_url).0, 200);
    let by_loopback = proof(&key, "alice", &test_box.url(), &challenge(&test_box));
    assert_refused(&test_box, &by_loopback, "access.urls");
}

#[test]
fn another_box_cannot_pass_on_its_visitors_sign_in() {
    let Some((test_box, key)) = start("") else { return };
    let relayed = proof(&key, "alice", "https://other.example", &challenge(&test_box));
    assert_refused(&test_box, &relayed, "access.urls");
}

#[test]
fn a_challenge_works_once_and_only_if_this_box_made_it() {
    let Some((mut test_box, key)) = start("") else { return };
    let (url, issued) = (test_box.url(), challenge(&test_box));
    let prolonged = format!("9{issued}");
    assert_refused(&test_box, &proof(&key, "alice", &url, &prolonged), "the challenge");
    let good = proof(&key, "alice", &url, &issued);
    assert_eq!(Web::anonymous(&test_box).post(SSH_PATH, &good).0, 200);
    assert_refused(&test_box, &good, "the challenge");
    test_box.restart();
    assert_refused(&test_box, &good, "the challenge");
}

#[test]
fn listing_someone_elses_public_key_gains_nothing() {
    let Some((test_box, alices)) = start("") else { return };
    let own = Key::new(&test_box, "mallory");
    let (line, own_line) = (alices.line(), own.line());
    test_box.ctl(&["principal", "add", "aaa-mallory", "--pubkey", &line, "--pubkey", &own_line]);
    let as_alice = proof(&own, "alice", &test_box.url(), &challenge(&test_box));
    assert_refused(&test_box, &as_alice, "lists the key");

    // Nor does alice, signing in, become the one who listed her key.
    assert_exit(&auth(&test_box, &["alice", "-i", "alice"]).output().unwrap(), 0, "as alice");
    assert_eq!(with_saved_token(&test_box).put("alice's source"), 204);
    let mallory = Web::with(&test_box, &test_box.ctl(&["token", "new", "aaa-mallory"]));
    assert_eq!(mallory.get("alice's source"), 404);
}

#[test]
fn dropping_a_key_revokes_the_tokens_that_it_obtained_and_no_others() {
    let Some((test_box, _)) = start("") else { return };
    let given = Web::with(&test_box, &test_box.ctl(&["token", "new", "alice"]));
    assert_exit(&auth(&test_box, &["alice", "-i", "alice"]).output().unwrap(), 0, "signed in");
    test_box.ctl(&["principal", "change", "alice", "--no-pubkeys"]);
    assert!(!with_saved_token(&test_box).is_let_in());
    assert!(given.is_let_in());
}

#[test]
fn at_the_limit_of_tokens_a_sign_in_replaces_the_oldest_sign_in() {
    let Some((test_box, _)) = start("") else { return };
    let sign_in = || {
        let output = auth(&test_box, &["alice", "-i", "alice", "--print"]).output().unwrap();
        Web::with(&test_box, String::from_utf8(output.stdout).unwrap().trim())
    };
    let given = Web::with(&test_box, &test_box.ctl(&["token", "new", "alice"]));
    let (oldest, older, caller) = (sign_in(), sign_in(), super::caller::Caller::of(&test_box));
    while caller.ask(json!({"type": "new_token", "principal": "alice"}))["type"] == "token" {}
    let newest = sign_in();
    assert_eq!(
        [given, oldest, older, newest].map(|web| web.is_let_in()),
        [true, false, true, true]
    );
}
