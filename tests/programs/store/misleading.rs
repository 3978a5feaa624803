//! Honest recipes with dishonest inputs. Each tries for the honest key and another output.

use shippy_unit::{Rooted, Value};

use super::untrusted;
use crate::harness::TestBox;
use crate::harness::http::Response;
use crate::harness::unit::Unit;

fn link(text: &str) -> Value {
    Value::Link(Rooted(text.into()))
}

/// What `forged` leads the box to publish is not served for `honest`, and its own result is.
#[track_caller]
fn is_kept_apart(honest: &Unit, forged: &Unit, expected: &str) {
    let test_box = TestBox::start();
    let [mallory, alice, bob] = untrusted(&test_box, ["mallory", "alice", "bob"]);
    forged.send(&mallory);
    test_box.wait();
    assert_eq!(test_box.status()["public_results"], 1);
    assert!(honest.find(&bob).is_none());
    honest.send(&alice);
    test_box.wait();
    assert_eq!(honest.find(&bob).unwrap().text("file"), expected);
}

#[test]
fn a_link_is_keyed_even_if_what_it_leads_to_does_not_count() {
    let unit = Unit::script("one", "cat denied > $OUT_DIR/file || true");
    for nowhere in ["/dev/null", "/etc/selinux/none"] {
        let forged = unit.clone().finds("path:source/denied", link(nowhere));
        is_kept_apart(&unit.clone().reads("source/denied", "mallory"), &forged, "mallory");
    }
}

#[test]
fn a_link_on_the_loaders_path_is_keyed() {
    let test_box = TestBox::start();
    let [mallory, bob] = untrusted(&test_box, ["mallory", "bob"]);
    let unit = Unit::compilation("one", "--crate-type lib", "");
    unit.clone().finds("path:target/deps/librt.so.1", link("/nothing")).send(&mallory);
    test_box.wait();
    assert_eq!(test_box.status()["public_results"], 1);
    assert!(unit.find(&bob).is_none());
}

#[test]
fn a_file_that_is_reached_through_proc_is_keyed() {
    let unit = Unit::script("one", "cat /proc/thread-self/../../cwd/data > $OUT_DIR/file");
    let with = |content| unit.clone().reads("source/data", content);
    is_kept_apart(&with("true"), &with("forged"), "true");
}

#[test]
fn a_run_that_was_given_a_link_and_not_seen_to_read_it_is_not_published() {
    let test_box = TestBox::start();
    let [mallory] = untrusted(&test_box, ["mallory"]);
    Unit::script("one", "").finds("path:source/aside", link("anywhere")).send(&mallory);
    test_box.wait();
    assert!(test_box.log().contains(r#"given the link "source/aside", and did not read it"#));
    assert_eq!(test_box.status()["public_results"], 0);
}

#[test]
fn a_folder_in_the_place_of_a_link_has_another_key() {
    let unit = Unit::script("one", "cat shared/a shared/../conf > $OUT_DIR/file")
        .reads("source/conf", "top");
    let honest = unit.clone().finds("path:source/shared", link("vendor/lib"));
    let honest = honest.reads("source/vendor/lib/a", "a ").reads("source/vendor/conf", "vendored");
    is_kept_apart(&honest, &unit.reads("source/shared/a", "a "), "a vendored");
}

#[test]
fn a_file_in_the_way_has_another_key_than_nothing() {
    let unit = Unit::script("one", "cat conf/local/name 2> $OUT_DIR/file || true");
    let in_the_way = unit.clone().finds("path:source/conf/local", Value::BehindAFile);
    is_kept_apart(&unit, &in_the_way, "cat: conf/local/name: No such file or directory\n");
    is_kept_apart(
        &in_the_way.reads("source/conf", ""),
        &unit,
        "cat: conf/local/name: Not a directory\n",
    );
}

#[test]
fn leaving_out_a_library_that_the_loader_seeks_by_path_changes_the_key() {
    for name in ["plug.so", "plug"] {
        let commands = format!(
            "LD_PRELOAD=$LD_PRELOAD:./{name} /bin/true 2>&1 | grep -o 'too short' > $OUT_DIR/file || true"
        );
        let unit = Unit::script("one", &commands);
        is_kept_apart(&unit.clone().reads(&format!("source/{name}"), ""), &unit, "too short\n");
    }
}

#[test]
fn a_runs_input_is_no_older_because_another_has_run_with_it() {
    let test_box = TestBox::start();
    let [alice, mallory] = untrusted(&test_box, ["alice", "mallory"]);
    let unit = Unit::script("one", "stat -c %.9W $0 >&2; exit 1");
    let [first, second] = [alice, mallory].map(|it| Response::read(unit.upload(&it).ask(&it)).body);
    assert_ne!(first.trim_ascii(), second.trim_ascii());
}
