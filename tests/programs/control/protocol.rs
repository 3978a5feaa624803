//! The greeting, `change`, `delete`, and what the broker does with a bad message.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use serde_json::json;

use super::caller::{Caller, assert_error, connect};
use super::ssh::Key;
use super::web::Web;
use crate::harness::{TestBox, eventually, has_ssh_keygen, has_tool};

#[test]
fn the_broker_greets_a_caller_with_its_record() {
    let test_box = TestBox::without_toolchain("");
    let uid = nix::unistd::geteuid();
    let user = nix::unistd::User::from_uid(uid).unwrap().map_or(uid.to_string(), |own| own.name);
    let expected = json!({
        "type": "user", "user": user, "name": "", "pubkeys": [],
        "trusted": false, "admin": true, "uid": uid.as_raw(),
    });
    assert_eq!(Caller::of(&test_box).greeting, expected);
}

#[test]
fn a_change_keeps_what_it_leaves_out() {
    if !has_ssh_keygen() {
        return;
    }
    let test_box = TestBox::without_toolchain("");
    let (caller, key) = (Caller::of(&test_box), Key::new(&test_box, "laptop").line());
    let stored = || {
        let greeting = Caller::of(&test_box).greeting;
        json!([greeting["name"], greeting["pubkeys"]])
    };
    caller.succeed(json!({"type": "change", "name": "Zoë"}));
    caller.succeed(json!({"type": "change", "pubkeys": [key]}));
    caller.succeed(json!({"type": "change"}));
    assert_eq!(stored(), json!(["Zoë", [key]]));
    caller.succeed(json!({"type": "change", "name": "张伟"}));
    assert_eq!(stored(), json!(["张伟", [key]]));
    caller.fail(json!({"type": "change", "name": "half", "pubkeys": ["no key"]}), "public key");
    caller.succeed(json!({"type": "change", "pubkeys": []}));
    assert_eq!(stored(), json!(["张伟", []]));
}

#[test]
fn a_bad_request_gets_an_error_changes_nothing_and_leaves_the_connection_usable() {
    let test_box = TestBox::without_toolchain("");
    let caller = Caller::of(&test_box);
    caller.succeed(json!({"type": "change", "name": "kept"}));
    let deep = format!(r#"{{"type":"delete","x":{}{}}}"#, "[".repeat(30_000), "]".repeat(30_000));
    let long_type = format!(r#"{{"type":"{}"}}"#, "\\u0001".repeat(10_000));
    let long_name = format!(r#"{{"type":"change","name":"{}"}}"#, "x".repeat(257));
    let oversized = format!(r#"{{"type":"delete"}}{}"#, " ".repeat(64 << 10));
    let cases: [(&[u8], &str); _] = [
        (br#"{"type":"destroy"}"#, "unknown variant `destroy`"),
        (br#"{"name":"x"}"#, "missing field `type`"),
        (br#"{"type":2}"#, "invalid type"),
        (br#"{"type":"delete","user":"root"}"#, "unknown field `user`"),
        (br#"{"type":"change","name":"x","trusted":true}"#, "unknown field `trusted`"),
        (br#"{"type":"change","name":7}"#, "invalid type"),
        (br#"{"type":"change","name":null}"#, "is null"),
        (br#"{"type":"withdraw","selection":{"asked_by":null}}"#, "is null"),
        (br#"{"type":"change","name":"\u001b[2J"}"#, "control character U+001B"),
        (br#"["delete"]"#, "an object"),
        (
            br#"{"$serde_json::private::RawValue":"{\"type\":1,\"type\":\"delete\"}"}"#,
            "reserved key",
        ),
        (br#"{"type":"change","name":"a","name":"b"}"#, "duplicate key"),
        (br#"{"type":"whoami","\u0074ype":"delete"}"#, "duplicate key"),
        (b"{\"type\":\"change\",\"name\":\"\xff\"}", "utf-8"),
        (br#"{"type":"change","name":"\ud800"}"#, "not I-JSON"),
        (br#"{"type":"change","name":"\uffff"}"#, "noncharacter"),
        (br#"{"type":"new_token","seconds":9007199254740992}"#, "2^53"),
        (br#"{"type":"delete"}{"type":"delete"}"#, "trailing"),
        (br#"{"type":"delete""#, "EOF"),
        (b"\n", "EOF"),
        (deep.as_bytes(), "nested"),
        (long_type.as_bytes(), "unknown variant"),
        (long_name.as_bytes(), "256 bytes"),
        (oversized.as_bytes(), "65536 bytes"),
    ];
    for (datagram, words) in cases {
        assert_error(&caller.ask_bytes(datagram).unwrap(), words);
        assert_eq!(caller.record()["name"], "kept");
    }
}

#[test]
fn a_request_of_exactly_64_kib_is_carried_out() {
    let test_box = TestBox::without_toolchain("");
    let mut request = br#"{"type":"change","name":"padded"}"#.to_vec();
    request.resize(64 << 10, b' ');
    assert_eq!(Caller::of(&test_box).ask_bytes(&request), Some(json!({"type": "success"})));
}

#[test]
fn an_empty_datagram_ends_the_connection() {
    let test_box = TestBox::without_toolchain("");
    assert_eq!(Caller::of(&test_box).ask_bytes(b""), None);
    assert_eq!(Caller::of(&test_box).greeting["type"], "user");
}

#[test]
fn a_request_with_descriptors_is_refused_and_they_are_closed() {
    let test_box = TestBox::without_toolchain("");
    let caller = Caller::of(&test_box);
    let (mut reading, writing) = std::io::pipe().unwrap();
    caller.channel.send(&json!({"type": "change", "name": "x"}), &[writing.as_fd(); 200]).unwrap();
    drop(writing);
    assert_error(&caller.receive().unwrap(), "descriptors");
    // The end of the pipe comes only once the broker holds no copy.
    assert_eq!(std::io::copy(&mut reading, &mut std::io::sink()).unwrap(), 0);
    assert_eq!(caller.record()["name"], "");
}

#[test]
fn requests_are_carried_out_although_their_sender_has_gone() {
    let test_box = TestBox::without_toolchain("");
    let send_and_go = |channel: shippy_wire::blocking::Channel, name: &str| {
        channel.send(&json!({"type": "unknown"}), &[]).unwrap();
        channel.send(&json!({"type": "change", "name": name}), &[]).unwrap();
    };
    let has_name = |name: &str| Caller::of(&test_box).greeting["name"] == name;
    let broker = test_box.daemon("shippy-broker");

    // Gone before the broker could greet it.
    test_box.freeze(broker);
    send_and_go(connect(&test_box.socket()), "first");
    kill(broker, Signal::SIGCONT).unwrap();
    eventually("the first change is made", || has_name("first"));

    // Gone with the greeting unread, which the kernel reports to the broker as a reset.
    let channel = connect(&test_box.socket());
    rustix::net::recv(&channel, &mut [0; 1], rustix::net::RecvFlags::PEEK).unwrap();
    test_box.freeze(broker);
    send_and_go(channel, "second");
    kill(broker, Signal::SIGCONT).unwrap();
    eventually("the second change is made", || has_name("second"));
}

#[test]
fn requests_that_were_sent_are_carried_out_before_the_box_stops() {
    let mut test_box = TestBox::without_toolchain("");
    let caller = Caller::of(&test_box);
    for number in 1..=10 {
        caller.channel.send(&json!({"type": "change", "name": number.to_string()}), &[]).unwrap();
    }
    test_box.restart();
    assert_eq!(Caller::of(&test_box).greeting["name"], "10");
}

#[test]
fn delete_removes_the_record_tokens_and_private_blobs() {
    let test_box = TestBox::without_toolchain("");
    let caller = Caller::of(&test_box);
    caller.succeed(json!({"type": "change", "name": "leaving"}));
    let before = Web::with(&test_box, &caller.new_token());
    assert_eq!((before.put("private"), before.get("private")), (204, 200));

    caller.succeed(json!({"type": "delete"}));
    assert_eq!(before.get("private"), 401);
    assert_eq!(caller.record()["name"], "");
    eventually("the blob is gone", || test_box.status()["blobs"] == 0);
    caller.succeed(json!({"type": "delete"}));
    assert_eq!(Web::with(&test_box, &caller.new_token()).get("private"), 404);
}

#[test]
fn a_deletion_finishes_in_the_store_after_a_crash() {
    let mut test_box = TestBox::without_toolchain("");
    let token = Caller::of(&test_box).new_token();
    assert_eq!(Web::with(&test_box, &token).put("private"), 204);
    assert_eq!(test_box.status()["blobs"], 1);

    test_box.freeze(test_box.daemon("shippy-store"));
    connect(&test_box.socket()).send(&json!({"type": "delete"}), &[]).unwrap();
    eventually("the broker has done its part", || test_box.log().contains("removed its own"));
    test_box.kill();

    test_box.restart();
    assert!(!Web::with(&test_box, &token).is_let_in());
    eventually("the blob is gone", || test_box.status()["blobs"] == 0);
}

#[test]
fn the_documented_line_of_socat_is_a_client() {
    if !has_tool("socat") {
        return;
    }
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/PROTOCOL.md")).unwrap();
    let line = page.lines().find(|line| line.contains("| socat")).unwrap();
    let test_box = TestBox::without_toolchain("");
    let output = Command::new("sh").args(["-c", line]).env("DIR", test_box.dir()).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(printed.starts_with(r#"{"type":"user""#), "{printed}");
    assert!(printed.ends_with(r#"{"type":"success"}"#), "{printed}");
    assert_eq!(Caller::of(&test_box).greeting["name"], "Alice Liddell");
}

/// JSONTestSuite is not part of this project, so its absence never fails the test.
#[test]
fn the_broker_takes_from_the_json_test_suite_only_what_is_i_json() {
    let beside = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/json-test-suite");
    let suite = std::env::var_os("JSON_TEST_SUITE").map_or(beside, Into::into);
    let Ok(files) = fs::read_dir(suite.join("test_parsing")) else {
        let why = "set JSON_TEST_SUITE to a checkout of JSONTestSuite";
        return writeln!(std::io::stderr(), "skipped the JSON test suite: {why}").unwrap();
    };
    let test_box = TestBox::without_toolchain("");
    let caller = Caller::of(&test_box);
    let (mut taken, mut refused_though_json) = (0, Vec::new());
    for file in files.map(Result::unwrap) {
        let (name, bytes) =
            (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap());
        let is_i_json = shippy_wire::ijson::validate(&bytes).is_ok();
        if (1..=shippy_wire::MAX_MESSAGE_BYTES).contains(&bytes.len()) {
            // None is a request, so all get an error. Its words tell which check failed.
            let answer = caller.ask_bytes(&bytes).unwrap();
            assert_eq!(
                answer["msg"].as_str().unwrap().starts_with("not I-JSON"),
                !is_i_json,
                "{name}"
            );
        }
        match (name.starts_with("y_"), is_i_json) {
            (true, true) => taken += 1,
            (true, false) => refused_though_json.push(name.to_lowercase()),
            // I-JSON lets a parser round a number that a double cannot hold.
            (false, true) => assert!(name.starts_with("i_number_"), "{name} was taken"),
            (false, false) => {}
        }
    }
    let duplicates = refused_though_json.iter().filter(|name| name.contains("duplicated_key"));
    assert_eq!((taken, refused_though_json.len(), duplicates.count()), (85, 10, 2));
    assert!(File::open(test_box.dir().join("broker/tokens.json")).is_err(), "something changed");
}
