//! `SHIPPY_LOG` shows what the client does, and changes nothing that cargo or the cache keeps.

use std::fs;
use std::path::Path;

use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, TestBox};

/// Every line of the log has its module's name.
const TARGET: &str = "shippy_client::";

/// A script, its run, and a program with a warning, so that cargo keeps the standard error of each kind.
fn noisy() -> Checkout {
    let w = Checkout::new();
    w.script(r#"eprintln!("{:?}", env::var("SHIPPY_LOG"));"#);
    w.prints_with("fn unused() {}", "1");
    w
}

#[track_caller]
fn assert_holds_no_log(w: &Checkout, folder: &Path) {
    let found = w.command("grep").args(["-rlF", TARGET]).arg(folder).output().unwrap();
    assert_eq!(found.status.code(), Some(1), "{}", String::from_utf8_lossy(&found.stdout));
}

#[test]
fn the_log_is_off_by_default_and_obeys_its_filter() {
    let w = noisy();
    assert!(!w.build().stderr().contains(TARGET));
    let shown = |filter| {
        let log = w.with("SHIPPY_LOG", filter).build().stderr();
        ["app v0.1.0 (binary): local", "described app (binary)"].map(|part| log.contains(part))
    };
    assert_eq!(shown("debug"), [true, true]);
    assert_eq!(shown("info"), [true, false]);
    assert_eq!(shown("shippy_client::cache=debug"), [false, true]);
    w.with("SHIPPY_LOG", "a=b=c").build().assert_warns_once("SHIPPY_LOG");
}

#[test]
fn the_log_costs_no_hit_and_is_in_nothing_that_cargo_or_the_store_keeps() {
    let w = noisy();
    let logged = w.with("SHIPPY_LOG", "trace").build();
    for kind in ["build-script", "build-script-run", "binary"] {
        assert!(logged.stderr().contains(&format!("({kind}): ran")), "{}", logged.stderr());
    }
    assert_holds_no_log(&w, &w.root.join("target"));
    assert_holds_no_log(&w, &w.scratch("store"));
    w.copy().hits();
    w.copy().with("SHIPPY_LOG", "debug").build().assert_all("local");
}

#[test]
fn under_plain_cargo_the_log_goes_to_a_file_in_the_local_store() {
    let w = noisy().with("RUSTC_WRAPPER", SHIPPY);
    w.write(".cargo/config.toml", "[env]\nSHIPPY_LOG = 'debug'");
    assert!(w.cargo("check").status.success());
    assert!(!w.scratch("store/log").exists(), "a repository turned the log on");

    let built = w.with("SHIPPY_LOG", "debug").cargo("build");
    assert!(built.status.success() && !String::from_utf8_lossy(&built.stderr).contains(TARGET));
    assert_holds_no_log(&w, &w.root.join("target"));
    let log = fs::read_to_string(w.scratch("store/log")).unwrap();
    assert!(log.contains("app v0.1.0 (binary): ran"), "{log}");
}

#[test]
fn the_log_file_grows_to_its_bound_and_then_starts_afresh() {
    let w = noisy().with("RUSTC_WRAPPER", SHIPPY).with("SHIPPY_LOG", "info");
    let path = w.write(w.scratch("store/log"), "earlier\n");
    assert!(w.cargo("check").status.success());
    assert!(fs::read_to_string(&path).unwrap().starts_with("earlier\nshippy: "));

    fs::File::options().write(true).open(&path).unwrap().set_len((16 << 20) + 1).unwrap();
    assert!(w.cargo("build").status.success());
    let log = fs::read_to_string(&path).unwrap();
    assert!(log.starts_with("shippy: ") && log.contains("(binary): ran"), "{log:.500}");
}

#[test]
fn an_error_that_only_costs_time_is_logged_with_what_failed() {
    let w = noisy();
    let w = w.with("CARGO_HOME", w.scratch("cargo"));
    w.write(w.scratch("cargo/shippy"), "");
    let log = w.with("SHIPPY_LOG", "debug").build().stderr();
    let line = "shippy_client::roles::agent] cannot install the relay: Not a directory";
    assert!(log.contains(line), "{log}");
}

#[test]
fn the_log_shows_no_token_and_no_variables_value() {
    let (w, test_box) = (Checkout::new(), TestBox::without_toolchain(""));
    let token = test_box.trusted("main");
    // A file's name is one way for a token to reach a message.
    let file = w.write(w.scratch(&token), "");
    w.script(&format!(r#"env::var("PLAIN"); env::var("API_KEY"); fs::read({file:?});"#));
    w.prints("1");
    let w = w.using(&test_box, &token).with("SHIPPY_LOG", "trace").with("API_KEY", "hunter1");
    let w = w.with("RUSTFLAGS", r#"--cfg password="hunter2""#);
    let log = ["hunter3", "hunter4"].map(|it| w.with("PLAIN", it).build().stderr()).concat();
    assert_eq!(log.matches("(build-script-run): ran").count(), 2, "{log}");
    assert!(!log.contains("hunter") && !log.contains(&token), "{log}");
}

#[test]
fn a_miss_is_described_once_and_looked_up_once() {
    let (w, test_box) = (noisy(), TestBox::without_toolchain(""));
    let build = w.using(&test_box, &test_box.trusted("main")).with("SHIPPY_LOG", "debug").build();
    build.assert_all("ran");
    let counts = ["] described ", " missed, "].map(|part| build.stderr().matches(part).count());
    assert_eq!(counts, [build.units.len(); 2], "{}", build.stderr());
}

#[test]
fn the_report_says_when_the_box_has_a_unit_only_under_another_key() {
    let (w, test_box) = (Checkout::new(), TestBox::without_toolchain(""));
    let token = test_box.trusted("main");
    w.prints(r#"env!("COLOUR")"#);
    let reason = |colour| {
        let build = w.copy().using(&test_box, &token).with("COLOUR", colour).build();
        build.unit("app", "binary").reason.clone()
    };
    assert_eq!(reason("red"), "it was not in the cache");
    assert!(reason("blue").starts_with("it was not in the cache; the box has it, but"));
}
