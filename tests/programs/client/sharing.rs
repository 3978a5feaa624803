//! One principal's build serves the next.

use std::fs;

use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, TestBox, skip};

/// A macro, a library, C from a script, and a program that uses them all.
fn every_kind_of_unit() -> Checkout {
    let w = Checkout::new();
    w.macro_gives(r#"fs::read_to_string(package.join("page.html")).unwrap()"#);
    w.write("page.html", "page");
    w.library("pub fn get() -> u8 { 1 }");
    w.package("app", &["dep", "mac"], "");
    w.calls_c("#include <limits.h>\nint value(void) { return CHAR_BIT; }");
    w.prints_with(
        "extern \"C\" { fn value() -> i32; }",
        "(mac::text!(), dep::get(), unsafe { value() })",
    );
    w
}

/// `dep` holds a word that comes from the seed of a hash table. So no two first runs give the same bytes.
fn with_an_unseen_input() -> Checkout {
    let w = Checkout::new();
    w.package("app", &["mid"], "");
    w.package("mid", &["dep"], "");
    w.package("dep", &[], "");
    w.script_in(
        "dep",
        r#"let word = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0).to_string();
        fs::write(format!("{out}/word"), &word).unwrap();
        fs::write(format!("{out}/also-{word}"), "").unwrap();"#,
    );
    w.write(
        "dep/src/lib.rs",
        r#"pub const WORD: &str = include_str!(concat!(env!("OUT_DIR"), "/word"));"#,
    );
    w.write("mid/src/lib.rs", "pub fn get() -> &'static str { dep::WORD }");
    w.prints("mid::get()");
    w
}

fn claims(test_box: &TestBox, state: &str) -> u64 {
    test_box.status()["claims"][state].as_u64().unwrap()
}

#[test]
fn an_untrusted_build_serves_the_next_principal_and_nothing_runs_there() {
    let (w, test_box) = (every_kind_of_unit(), TestBox::start());
    let first = w.using(&test_box, &test_box.untrusted("fork")).build();
    assert!(
        first.stderr().ends_with("shippy: 5 units: 0 local, 0 from the box, 5 ran\n"),
        "{}",
        first.stderr()
    );
    test_box.wait();
    assert_eq!((claims(&test_box, "matched"), claims(&test_box, "differed")), (5, 0));

    let second = w
        .copy()
        .using(&test_box, &test_box.untrusted("laptop"))
        .with("CARGO_HOME", w.scratch("cargo"));
    if second.command("strace").arg("-V").output().is_err() {
        return skip("strace is not installed");
    }
    let (mut strace, log) = (second.command("strace"), w.scratch("programs"));
    strace.args(["-f", "-qq", "-z", "-s", "300", "-e", "trace=execve", "-o"]).arg(&log).arg(SHIPPY);
    let build = second.attempt_by(strace, "build");
    build.assert_all("box");
    assert!(
        build.stderr().ends_with("shippy: 5 units: 0 local, 5 from the box, 0 ran\n"),
        "{}",
        build.stderr()
    );
    assert_eq!(second.app_prints(), w.app_prints());
    let log = fs::read_to_string(log).unwrap();
    assert!(log.contains("/cargo\""), "strace did not follow shippy's children: {log}");
    for line in log.lines().filter(|line| line.contains("execve(\"")) {
        let name = line.split('"').nth(1).unwrap().rsplit('/').next().unwrap();
        let is_a_question = name == "rustc" && !line.contains("--emit");
        // `/proc/self/exe` is shippy too.
        assert!(
            is_a_question || ["shippy", "exe", "cargo", "build-script-build"].contains(&name),
            "{line}"
        );
    }
    second.hits();
}

#[test]
fn a_differing_claim_goes_back_to_its_sender_and_others_get_the_boxs_output() {
    let (w, test_box) = (with_an_unseen_input(), TestBox::start());
    let sender = test_box.untrusted("fork");
    w.using(&test_box, &sender).build();
    let claimed = w.app_prints();
    test_box.wait();
    assert!(claims(&test_box, "differed") > 0);

    let served = [test_box.untrusted("laptop"), sender, test_box.trusted("main")].map(|token| {
        let next = w.copy().using(&test_box, &token);
        next.build().assert_all("box");
        next.app_prints()
    });
    assert!(served[1] == claimed && served[0] != claimed && served[0] == served[2], "{served:?}");
}

#[test]
fn a_trusted_result_is_served_without_a_run() {
    let (w, test_box) = (with_an_unseen_input(), TestBox::start_with("exec.local = false"));
    w.using(&test_box, &test_box.trusted("main")).build();
    let next = w.copy().using(&test_box, &test_box.untrusted("laptop"));
    next.build().assert_all("box");
    assert_eq!(next.app_prints(), w.app_prints());
    assert_eq!(claims(&test_box, "pending"), 0);
}

#[test]
fn results_and_pending_claims_survive_a_restart() {
    let (w, mut test_box) = (every_kind_of_unit(), TestBox::start_with("exec.local = false"));
    let (sender, reader) = (test_box.untrusted("fork"), test_box.untrusted("laptop"));
    w.using(&test_box, &sender).build();
    assert_eq!(claims(&test_box, "pending"), 5);
    w.copy().using(&test_box, &sender).build().assert_all("box");
    // A claim that has not been run serves nobody else.
    w.copy()
        .using(&test_box, &test_box.untrusted("early"))
        .doing("build -p dep")
        .build()
        .assert_all("ran");

    test_box.kill();
    test_box.configure("");
    test_box.restart();
    test_box.wait();
    test_box.restart();
    let next = w.copy().using(&test_box, &reader);
    next.build().assert_all("box");
    assert_eq!(next.app_prints(), w.app_prints());
}

#[test]
fn a_warm_local_store_fills_a_box_that_lacks_its_results() {
    let (w, test_box) = (every_kind_of_unit(), TestBox::start());
    w.build();
    w.using(&test_box, &test_box.untrusted("laptop"))
        .with("SHIPPY_DIR", w.scratch("store"))
        .build()
        .assert_all("local");
    test_box.wait();
    w.copy().using(&test_box, &test_box.untrusted("other")).build().assert_all("box");
}

#[test]
fn a_later_build_shares_what_it_adds_to_fetched_dependencies() {
    let (w, test_box) = (every_kind_of_unit(), TestBox::start());
    w.using(&test_box, &test_box.trusted("main")).build();
    let fork = w.copy().using(&test_box, &test_box.untrusted("fork"));
    fork.shippy("build -p dep").assert_all("box");
    fork.write("page.html", "another page");
    assert_eq!(fork.shippy("build").unit("app", "binary").outcome, "ran");
    test_box.wait();
    fork.copy().using(&test_box, &test_box.untrusted("reviewer")).same().assert_all("box");
}

#[test]
fn the_box_keys_the_files_links_listings_and_variables_that_its_run_read() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.macro_gives(r#"(fs::read_dir("pages").unwrap().count(), fs::read("link").ok(), Path::new("extra").exists(), env::var("MODE"))"#);
    w.write("pages/read", "one");
    w.write("pages/unread", "two");
    w.link("link", "pages/read");
    let w = w.with("MODE", "a");
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();

    let reader = test_box.untrusted("laptop");
    let outcome_after = |change: &dyn Fn(Checkout) -> Checkout| {
        change(w.copy().using(&test_box, &reader)).same().unit("app", "binary").outcome.clone()
    };
    let writing = |path: &'static str| {
        move |copy: Checkout| {
            copy.write(path, "changed");
            copy
        }
    };
    assert_eq!(outcome_after(&writing("pages/unread")), "box");
    assert_eq!(outcome_after(&|copy| copy.with("MODE", "b")), "ran");
    for path in ["pages/read", "pages/third", "extra"] {
        assert_eq!(outcome_after(&writing(path)), "ran", "{path}");
    }
}

#[test]
fn a_script_that_is_given_a_path_in_a_vendored_package_is_shared() {
    let (w, test_box) = (Checkout::new().with_registry(), TestBox::start());
    w.script_in(
        "packages/lower-1.0.0",
        r#"println!("cargo:include={}", package.join("src").display());"#,
    );
    w.write("packages/lower-1.0.0/src/lib.rs", "");
    w.publish("lower", "1.0.0", None, "links = 'lower'");
    w.package("app", &[], "[dependencies]\nlower = '1'");
    w.script_gives(r#"env::var("DEP_LOWER_INCLUDE").is_ok()"#);
    assert!(w.cargo("vendor --respect-source-config").status.success());
    w.write(
        ".cargo/config.toml",
        "source.crates-io.replace-with = 'local'\nsource.local.directory = 'vendor'",
    );
    w.using(&test_box, &test_box.trusted("main")).build();
    test_box.wait();
    w.copy().using(&test_box, &test_box.untrusted("laptop")).same().assert_all("box");
}
