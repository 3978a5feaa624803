//! Which commands cache their tests, and how shippy gets between cargo and a test.

use super::{ONE, assert_always_runs, outcome, testing};
use crate::harness::{Checkout, has_tool};

#[test]
fn tests_run_unless_the_user_or_the_repository_asks_for_caching() {
    let w = testing("").with("SHIPPY_TESTS", "");
    let has_unit = |w: &Checkout| w.shippy(ONE).units.iter().any(|it| it.kind == "test-run");
    assert!(!has_unit(&w));
    w.write("shippy.toml", "[tests]\r\ncache = true \r\n");
    assert!(has_unit(&w) && !has_unit(&w.with("SHIPPY_TESTS", "run")));
    w.with("SHIPPY_TESTS", "yes").shippy(ONE).assert_warns_once("neither cached nor run");
}

#[test]
fn a_hit_replays_the_output_and_the_closing_line_counts_it() {
    let w = testing(r#"println!("out"); eprintln!("error stream");"#);
    let [first, second] = [(); 2].map(|()| w.shippy("test --test one -- --nocapture"));
    assert_eq!(second.unit("app", "test-run").outcome, "local");
    assert_eq!(first.stdout(), second.stdout());
    assert!(second.stdout().contains("out\n") && second.stderr().contains("error stream"));
    assert!(second.stderr().contains("; 1 test run spared") && !first.stderr().contains("spared"));
    assert_eq!(outcome(&w), "ran");
    assert_eq!(outcome(&w.copy()), "local");
}

#[test]
fn a_package_or_a_target_can_opt_out() {
    let w = testing("");
    for entry in ["app", "app/one"] {
        w.write("shippy.toml", format!("tests.always_run = ['{entry}']"));
        assert_always_runs(&w, "always run");
    }
    w.write("shippy.toml", "tests.always_run = ['app/other', 'ap']");
    w.shippy(ONE).assert_warns_once("\"ap\"");
    assert_eq!(outcome(&w), "local");
}

#[test]
fn a_test_whose_arguments_may_hold_a_secret_is_not_cached() {
    let w = Checkout::new().with("SHIPPY_TESTS", "cached");
    w.package("app", &["cookie"], "[[test]]\nname = 'one'\nharness = false");
    w.package("cookie", &[], "");
    w.write("cookie/src/lib.rs", "");
    w.write("src/lib.rs", "/// ```\n/// assert!(true);\n/// ```\npub fn f() {}");
    w.write("tests/one.rs", "fn main() {}");
    for secret in [
        "password=hunter2",
        "--password hunter2",
        "--env=API_KEY=hunter2",
        "--db postgres://user:hunter2@host/db",
        "--extern password=hunter2",
        "--args=--password hunter2",
        "--header Authorization: Bearer hunter2",
        "{password:hunter2}",
    ] {
        let build = w.shippy(&format!("{ONE} -- {secret}"));
        build.assert_reason("app", "test-run", "looks like a secret");
    }
    let twice =
        |command: &str, kind| [(); 2].map(|()| w.shippy(command).unit("app", kind).outcome.clone());
    assert_eq!(twice(&format!("{ONE} -- --exact auth::password"), "test-run"), ["ran", "local"]);
    assert_eq!(twice("test --doc -p app", "doctest"), ["ran", "local"]);
}

#[test]
fn the_users_runner_goes_before_tests_and_doc_tests() {
    let check = r#"assert_eq!(std::env::var("WORD").unwrap(), "two words");"#;
    let w = testing(check);
    w.write("src/lib.rs", format!("/// ```\n/// {check}\n/// ```\npub fn f() {{}}"));
    w.write_program("tools/run", "#!/bin/sh\nexport WORD=\"$1\"; shift; exec \"$@\"");
    let platform = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    for (table, expected) in
        [(&*platform, "ran"), ("'cfg(all(unix, target_os = \"linux\"))'", "local")]
    {
        let text = format!(
            "[target.{table}]\nrunner = ['tools/run', 'two words']\n[target.'cfg(windows)']\nrunner = 'false'"
        );
        w.write(".cargo/config.toml", text);
        assert_eq!(outcome(&w), expected);
        assert_eq!(w.shippy("test --doc").unit("app", "doctest").outcome, expected);
    }
    w.write(
        ".cargo/config.toml",
        "build.rustflags = '--cfg mine'\ntarget.'cfg(mine)'.runner = ['tools/run', 'two words']",
    );
    w.shippy(ONE).assert_warns_once("tests and documentation are not cached");
}

#[test]
fn no_test_or_script_sees_how_tests_are_started() {
    let listing = r#"Vec::from_iter(env::vars().filter(|it| it.0.contains("RUNNER") || it.0.contains("RUSTDOC")))"#;
    let w = testing(&format!("assert_eq!({listing}, []);"));
    w.script_gives(listing);
    w.write("src/main.rs", r#"fn main() {} #[test] fn it() { println!("got {}", env!("GOT")) }"#);
    let got = |text: String| text.lines().find(|it| it.contains("got ")).unwrap().to_owned();
    let cached = got(w.shippy("test -- --nocapture").stdout());
    w.clean();
    assert_eq!(cached, got(String::from_utf8(w.cargo("test -- --nocapture").stdout).unwrap()));
}

#[test]
fn nextest_spares_each_test_by_itself_and_stores_no_pass_on_retry() {
    if !has_tool("cargo-nextest") {
        return;
    }
    let w = testing(
        r#"fs::read("fixture").unwrap(); }
        #[test] fn other() {}
        #[test] fn flaky() { assert_ne!(env::var("NEXTEST_ATTEMPT").unwrap(), "1");"#,
    );
    let outcomes = |fixture| {
        w.write("fixture", fixture);
        let units = w.shippy("nextest run --test one --retries 1 -j1").units;
        Vec::from_iter(units.into_iter().filter(|it| it.kind == "test-run").map(|it| it.outcome))
    };
    assert_eq!(outcomes("a"), ["ran", "bypassed", "ran", "ran"]);
    assert_eq!(outcomes("a"), ["ran", "bypassed", "local", "local"]);
    assert_eq!(outcomes("b"), ["ran", "bypassed", "ran", "local"]);
}
