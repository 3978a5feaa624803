//! `pubkeys` takes keys as people paste them.

use std::fs;

use serde_json::json;

use super::caller::{Caller, assert_exit};
use super::ssh::Key;
use crate::harness::{TestBox, has_ssh_keygen};

fn start() -> Option<(TestBox, Caller)> {
    let test_box = has_ssh_keygen().then(|| TestBox::without_toolchain(""))?;
    let caller = Caller::of(&test_box);
    Some((test_box, caller))
}

#[test]
fn a_key_is_stored_in_one_form_however_it_was_pasted() {
    let Some((test_box, caller)) = start() else { return };
    let key = Key::new(&test_box, "zoë").line();
    for pasted in [
        format!("{key}\r\n"),
        format!("\u{FEFF}{key}\r"),
        format!("  {}\t \n\n", key.replace(' ', " \t ")),
        key.replace(' ', "\u{A0}"),
        format!("# a comment\n{key}\n{key} again"),
    ] {
        caller.succeed(json!({"type": "change", "pubkeys": [pasted]}));
        assert_eq!(caller.record()["pubkeys"], json!([key]), "{pasted:?}");
    }
}

#[test]
fn shippyctl_takes_a_whole_authorized_keys_file() {
    let Some((test_box, caller)) = start() else { return };
    let kinds: [&[&str]; 3] = [&["-t", "ed25519"], &["-t", "ecdsa"], &["-t", "rsa", "-b", "2048"]];
    let keys = kinds.map(|kind| Key::of_kind(&test_box, kind[1], kind).line());
    let file = test_box.scratch("authorized_keys");
    fs::write(&file, format!("# mine\r\n\r\n{}\r\n", keys.join("\r\n "))).unwrap();
    test_box.ctl(&["change", "--pubkeys", file.to_str().unwrap()]);
    assert_eq!(caller.record()["pubkeys"], json!(keys));

    let from_nothing = test_box.ctl_command(&["change", "--pubkeys", "-"]).output().unwrap();
    assert_exit(&from_nothing, 1, "use --no-pubkeys");
    assert_eq!(caller.record()["pubkeys"], json!(keys));
    test_box.ctl(&["change", "--no-pubkeys"]);
    assert_eq!(caller.record()["pubkeys"], json!([]));
}

#[test]
fn a_key_with_an_option_is_refused_with_the_reason() {
    let Some((test_box, caller)) = start() else { return };
    let (key, decoy) = (Key::new(&test_box, "one").line(), Key::new(&test_box, "decoy").line());
    for (options, first) in [
        (r#"from="10.0.0.0/8""#.to_owned(), "from"),
        (r#"COMMAND="backup --password hush""#.into(), "COMMAND"),
        (r#"expiry-time="20200101""#.into(), "expiry-time"),
        ("restrict".into(), "restrict"),
        ("verify-required".into(), "verify-required"),
        (format!(r#"no-pty,command="echo \" {decoy}",from="10.0.0.0/8""#), "no-pty"),
    ] {
        let keys = [format!("{decoy}\r\n  {options}\t{key}\r\n")];
        let why = format!("line 2: the key has options, beginning with `{first}`. The box cannot");
        for request in [
            json!({"type": "change", "pubkeys": keys}),
            json!({"type": "add_principal", "principal": "ci", "trusted": false, "pubkeys": keys}),
            json!({"type": "change_principal", "principal": "ci", "pubkeys": keys}),
        ] {
            let answer = caller.ask(request);
            super::caller::assert_error(&answer, &why);
            assert!(!answer.to_string().contains("hush"));
        }
    }
    let line = format!(r#"from="10.0.0.0/8" {key}"#);
    let added = test_box.ctl_command(&["principal", "add", "ci", "--pubkey", &line]).output();
    assert_exit(&added.unwrap(), 1, "cannot enforce options");
    assert_eq!(test_box.ctl_json(&["principal", "list"])["principals"], json!([]));
}

#[test]
fn a_private_key_is_refused_as_such_and_not_repeated() {
    let Some((test_box, caller)) = start() else { return };
    let kinds: [&[&str]; 2] = [&["-t", "ed25519"], &["-t", "ecdsa", "-m", "PEM"]];
    for kind in kinds {
        let private = fs::read_to_string(Key::of_kind(&test_box, kind[1], kind).private).unwrap();
        let answer = caller.ask(json!({"type": "change", "pubkeys": [private]}));
        super::caller::assert_error(&answer, "that is a private key");
        let secret = private.lines().nth(2).unwrap();
        assert!(!answer.to_string().contains(secret) && !test_box.log().contains(secret));
    }
}

#[test]
fn what_is_not_a_usable_key_is_refused_with_its_line_and_the_reason() {
    let Some((test_box, caller)) = start() else { return };
    let (key, other) = (Key::new(&test_box, "one").line(), Key::new(&test_box, "other").line());
    let weak = Key::of_kind(&test_box, "weak", &["-t", "rsa", "-b", "1024"]).line();
    for (pasted, words) in [
        (
            format!("{key}\r\n\r\n{}", &other[..50]),
            "item 1, line 3: expected an OpenSSH public key",
        ),
        (key.replace("ssh-ed25519", "ssh-rsa"), "expected an OpenSSH public key"),
        (format!("{key} {other}"), "two keys"),
        (format!("{key} \x1b[2J"), "control character"),
        (format!("{key} {}", "x".repeat(256)), "256 bytes"),
        (format!("cert-authority {key}"), "certificate authority"),
        ("---- BEGIN SSH2 PUBLIC KEY ----".to_owned(), "ssh-keygen -i"),
        (weak, "2048 to 4096 bits"),
    ] {
        caller.fail(json!({"type": "change", "pubkeys": [pasted]}), words);
    }
    let many: Vec<_> = (0..33).map(|n| Key::new(&test_box, &format!("key{n}")).line()).collect();
    caller.fail(json!({"type": "change", "pubkeys": many}), "32 keys");
    assert_eq!(caller.record()["pubkeys"], json!([]));
}
