//! A fault of the cache costs one warning, and never the build.

use std::{fs, net::TcpListener};

use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, TestBox};

fn three_units() -> Checkout {
    let w = Checkout::new();
    w.library("pub fn get() -> u8 { 1 }");
    w.package("other", &[], "");
    w.write("other/src/lib.rs", "pub fn get() -> u8 { 2 }");
    w.package("app", &["dep", "other"], "");
    w.prints("dep::get() + other::get()");
    w
}

#[test]
fn a_box_that_is_down_costs_one_warning() {
    let mut test_box = TestBox::start();
    let w = three_units().using(&test_box, &test_box.untrusted("laptop"));
    test_box.stop();
    let build = w.same();
    build.assert_warns_once("cannot use the box");
    assert!(build.stderr().ends_with("3 ran; 3 uploads dropped\n"), "{}", build.stderr());
}

#[test]
fn a_box_that_never_answers_costs_one_warning() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let w = three_units().with("SHIPPY_SERVER", format!("http://{}", silent.local_addr().unwrap()));
    w.same().assert_warns_once("no progress");
}

#[test]
fn a_wrong_token_costs_one_warning_that_does_not_show_it() {
    let test_box = TestBox::start();
    let build = three_units().using(&test_box, "not-the-token").same();
    build.assert_warns_once("401");
    assert!(!build.stderr().contains("not-the-token"));
}

#[test]
fn a_damaged_local_store_costs_one_warning_and_is_mended() {
    for folder in ["blobs", "results", "recipes"] {
        let w = three_units();
        w.build();
        w.clean();
        for entry in w.scratch("store/v1").join(folder).read_dir().unwrap() {
            // The size and the time stay as they were.
            let path = entry.unwrap().path();
            let (mut bytes, time) =
                (fs::read(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
            let middle = bytes.len() / 2;
            bytes[middle] ^= 1;
            fs::write(&path, bytes).unwrap();
            fs::File::open(&path).unwrap().set_modified(time).unwrap();
        }
        let build = w.same();
        build.assert_warns_once("damaged");
        build.assert_all("ran");
        let mended = w.same();
        mended.assert_all("local");
        assert_eq!(mended.warnings(), [""; 0]);
    }
}

#[test]
fn a_local_store_that_cannot_be_made_costs_one_warning() {
    let w = three_units();
    w.with("SHIPPY_DIR", w.write(w.scratch("a file"), "").join("store"))
        .same()
        .assert_warns_once("local store");
}

#[test]
fn a_full_disk_under_the_store_costs_one_warning_and_leaves_no_wrong_entry() {
    let w = three_units();
    fs::create_dir(w.scratch("small")).unwrap();
    // The libraries fit and the program does not. The second build has room.
    let script = r#"mount -t tmpfs -o size=1m none "$SHIPPY_DIR" && "$0" "$@" && rm -r target &&
        mount --options-mode ignore -o remount,size=100m "$SHIPPY_DIR" && "$0" "$@""#;
    let mut unshare = w.with("SHIPPY_DIR", w.scratch("small")).command("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-c", script, SHIPPY]);
    let build = w.attempt_by(unshare, "run");
    assert_eq!(build.stdout(), "3\n3\n", "{}", build.stderr());
    build.assert_warns_once("No space left");
    assert_eq!(build.unit("app", "binary").outcome, "ran");
}

#[test]
fn where_reads_cannot_be_observed_units_run_unstored_and_the_user_is_told_once() {
    // A process tree can have one observer, so a build inside a build script has none.
    let (inner, outer) = (three_units(), Checkout::new());
    outer.prints("1");
    outer.script(&format!(
        r#"let mut shippy = Command::new({SHIPPY:?});
        shippy.arg("run").current_dir({:?}).env("SHIPPY_DIR", {:?}).env_remove("OUT_DIR").env_remove("CARGO_MAKEFLAGS");
        let done = shippy.output().unwrap();
        String::from_utf8([done.stdout, done.stderr].concat()).unwrap().lines().for_each(|it| println!("cargo:warning={{it}}"));"#,
        inner.root,
        inner.scratch("store"),
    ));
    let told = outer.build().stderr();
    assert_eq!(told.matches("shippy: warning: reads cannot be observed").count(), 1, "{told}");
    assert!(told.contains("app@0.1.0: 3\n") && told.contains("0 ran, 3 bypassed"), "{told}");
    inner.same().assert_all("ran");
}
