//! `shippyctl` as people and scripts use it.

use std::process::Command;

use serde_json::json;

use super::caller::{Caller, assert_exit};
use crate::harness::{TestBox, has_tool};

#[test]
fn the_exit_status_tells_what_went_wrong() {
    let mut test_box = TestBox::without_toolchain("");
    test_box.ctl(&["principal", "add", "ci"]);
    let cases: [(&[&str], i32, &str); 10] = [
        (&["principal", "add", "ci"], 1, "already a principal ci"),
        (&["principal", "add", "guest:1"], 1, "ASCII letters"),
        (&["token", "new", "--expires", "0s"], 1, "at least a second"),
        (&["token", "new", "--label", "a\nb"], 1, "control character"),
        (&["change", "--pubkeys", "/nonexistent"], 1, "/nonexistent"),
        (&["token", "new", "--expires", "30"], 2, "unit"),
        (&["token", "new", "absent"], 5, r#"no principal "absent""#),
        (&["token", "revoke", "0123"], 5, "no token"),
        (&["principal", "remove", "absent"], 5, "no principal"),
        (&["toolchain", "remove", "0123"], 5, "no toolchain"),
    ];
    for (arguments, status, words) in cases {
        let output = test_box.ctl_command(arguments).output().unwrap();
        assert_exit(&output, status, words);
        assert!(output.stdout.is_empty());
    }
    test_box.stop();
    assert_exit(&test_box.ctl_command(&["whoami"]).output().unwrap(), 3, "is the box running?");
}

#[test]
fn token_new_prints_only_the_token_and_token_list_describes_it() {
    let test_box = TestBox::without_toolchain("");
    let arguments = ["token", "new", "--label", "my laptop", "--read-only", "--expires", "90d"];
    let printed = test_box.ctl_command(&arguments).output().unwrap().stdout;
    assert!(printed.starts_with(b"shippy_") && printed.len() == "shippy_\n".len() + 64);
    let token = &test_box.ctl_json(&["token", "list"])["tokens"][0];
    let lifetime = token["expires"].as_u64().unwrap() - token["created"].as_u64().unwrap();
    assert_eq!(lifetime / 60, 90 * 24 * 60);
    let table = test_box.ctl(&["token", "list"]);
    let (heading, row) = table.split_once('\n').unwrap();
    assert!(row.starts_with(token["id"].as_str().unwrap()) && row.contains("read-only"), "{table}");
    assert_eq!(heading.find("LABEL"), row.find("my laptop"));
}

#[test]
fn an_administrator_gives_and_takes_trust() {
    let test_box = TestBox::without_toolchain("");
    let stored = || {
        let listed = &test_box.ctl_json(&["principal", "list"])["principals"][0];
        json!([listed["trusted"], listed["name"]])
    };
    test_box.ctl(&["principal", "add", "ci", "--name", "Main branch"]);
    assert_eq!(stored(), json!([false, "Main branch"]));
    test_box.ctl(&["principal", "trust", "ci"]);
    test_box.ctl(&["principal", "change", "ci", "--name", "Releases"]);
    assert_eq!(stored(), json!([true, "Releases"]));
    test_box.ctl(&["principal", "untrust", "ci"]);
    assert_eq!(stored(), json!([false, "Releases"]));
}

#[test]
fn principal_list_shows_more_principals_than_one_message_holds() {
    let test_box = TestBox::without_toolchain("");
    let caller = Caller::of(&test_box);
    let names: Vec<_> = (0..150).map(|number| format!("{number:064}")).collect();
    for name in &names {
        caller
            .succeed(json!({"type": "add_principal", "principal": name, "name": "\"".repeat(256)}));
    }
    let table = test_box.ctl(&["principal", "list"]);
    assert_eq!(table.lines().skip(1).map(|row| &row[..64]).collect::<Vec<_>>(), names);
}

#[test]
fn delete_asks_first_on_a_terminal() {
    if !has_tool("socat") {
        return;
    }
    let test_box = TestBox::without_toolchain("");
    // socat gives it a terminal. Only its standard error stays apart.
    let delete_replying = |reply: &str| {
        let script = r#"echo "$0" | socat -t 120 - 'SYSTEM:"$CTL" delete,pty,echo=0,shut-none'"#;
        let mut shell = Command::new("sh");
        shell.args(["-c", script, reply]).env("CTL", env!("CARGO_BIN_EXE_shippyctl"));
        let output = shell.env("SHIPPY_SOCKET", test_box.socket()).output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    test_box.ctl(&["change", "--name", "still here"]);
    assert!(delete_replying("").contains("nothing was removed"));
    assert!(test_box.ctl(&["whoami"]).contains("still here"));
    assert!(delete_replying("y").contains("[y/N]"));
    assert!(!test_box.ctl(&["whoami"]).contains("still here"));
}

#[test]
fn bash_completes_a_command_with_the_printed_script() {
    if !has_tool("bash") {
        return;
    }
    let script = r#"eval "$("$0" completions bash)"; COMP_WORDS=(shippyctl token rev); COMP_CWORD=2
        _shippyctl shippyctl rev token; echo "${COMPREPLY[@]}""#;
    let mut bash = Command::new("bash");
    let output = bash.args(["-c", script, env!("CARGO_BIN_EXE_shippyctl")]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "revoke\n");
}
