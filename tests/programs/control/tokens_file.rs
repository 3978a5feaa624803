//! The tokens file holds the old state or the new, and a damaged one is left alone.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use super::caller::Caller;
use super::web::Web;
use crate::harness::TestBox;
use crate::harness::test_box::assert_does_not_start;

fn path(test_box: &TestBox) -> PathBuf {
    test_box.dir().join("broker/tokens.json")
}

#[test]
fn killing_the_broker_at_any_moment_loses_no_change_that_it_acknowledged() {
    let mut test_box = TestBox::without_toolchain("");
    let token = test_box.untrusted("ci");
    let (mut acknowledged, mut rounds) = (0, 0);
    while rounds < 30 || acknowledged == 0 {
        let caller = Caller::of(&test_box);
        let stored = caller.greeting["name"].as_str().unwrap().parse().unwrap_or(0);
        assert!([acknowledged, acknowledged + 1].contains(&stored), "{stored}, {acknowledged}");
        let writer = std::thread::spawn(move || {
            let change = |number: &u32| json!({"type": "change", "name": number.to_string()});
            let is_made = |number: &u32| caller.channel.call::<Value>(&change(number), &[]).is_ok();
            (stored + 1..).take_while(is_made).last().unwrap_or(stored)
        });
        rounds += 1;
        std::thread::sleep(Duration::from_micros(rounds * 731));
        test_box.kill();
        acknowledged = writer.join().unwrap();
        test_box.restart();
    }
    assert!(Web::with(&test_box, &token).is_let_in());
}

#[test]
fn the_tokens_file_is_private_and_is_replaced_whole() {
    let test_box = TestBox::without_toolchain("");
    test_box.untrusted("first");
    let (held, text) =
        (fs::File::open(path(&test_box)).unwrap(), fs::read(path(&test_box)).unwrap());
    test_box.untrusted("second");
    assert_eq!(std::io::read_to_string(held).unwrap().as_bytes(), text);
    assert_eq!(path(&test_box).metadata().unwrap().mode() & 0o777, 0o600);
}

#[test]
fn a_damaged_tokens_file_stops_the_box_and_is_not_overwritten() {
    let mut test_box = TestBox::without_toolchain("");
    let token = test_box.untrusted("ci");
    test_box.stop();
    let good = fs::read_to_string(path(&test_box)).unwrap();
    let mut ids_run_back: Value = serde_json::from_str(&good).unwrap();
    ids_run_back["registry"]["last_id"] = json!(7);
    for (damaged, words) in [
        (String::new(), "EOF"),
        (good[..good.len() / 2].to_owned(), "EOF"),
        ("{}".to_owned(), "missing field"),
        (good.replace(r#""format":1"#, r#""format":2"#), "its format is 2"),
        (ids_run_back.to_string(), "ids clash"),
    ] {
        fs::write(path(&test_box), &damaged).unwrap();
        assert_does_not_start(test_box.command(), "broker/tokens.json is damaged");
        assert_does_not_start(test_box.command(), words);
        assert_eq!(fs::read_to_string(path(&test_box)).unwrap(), damaged);
    }
    fs::write(path(&test_box), good).unwrap();
    test_box.restart();
    assert!(Web::with(&test_box, &token).is_let_in());
}

#[test]
fn a_change_that_cannot_be_saved_is_refused_and_not_made() {
    let test_box = TestBox::without_toolchain("");
    let caller = Caller::of(&test_box);
    caller.succeed(json!({"type": "change", "name": "saved"}));
    // It binds root too, since the broker has no capabilities.
    let set_mode =
        |mode| fs::set_permissions(test_box.dir().join("broker"), PermissionsExt::from_mode(mode));
    set_mode(0o500).unwrap();
    caller.fail(json!({"type": "change", "name": "lost"}), "cannot write the tokens file");
    set_mode(0o700).unwrap();
    assert_eq!(caller.record()["name"], "saved");
}

#[test]
fn a_principal_made_after_the_tokens_file_was_lost_gets_nobodys_blobs() {
    let mut test_box = TestBox::without_toolchain("");
    assert_eq!(Web::with(&test_box, &test_box.untrusted("first")).put("private"), 204);
    test_box.stop();
    fs::remove_file(path(&test_box)).unwrap();
    test_box.restart();
    assert_eq!(Web::with(&test_box, &test_box.untrusted("second")).get("private"), 404);
}
