//! `shippy explain` names what differed, root causes first.

use serde_json::Value;

use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, TestBox};

/// Each root cause of the last build, with its units as `package kind`.
fn causes(w: &Checkout) -> Vec<(String, Vec<String>)> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let name = |unit: &Value| format!("{} {}", text(&unit["package"]), text(&unit["kind"]));
    let root = |root: &Value| {
        (text(&root["cause"]), root["units"].as_array().unwrap().iter().map(name).collect())
    };
    w.json("explain")["causes"].as_array().unwrap().iter().map(root).collect()
}

/// The build has this one cause, and this unit is its first.
#[track_caller]
fn is_explained(w: &Checkout, arguments: &str, cause: &str, first: &str) {
    let ran = w
        .shippy(arguments)
        .units
        .iter()
        .filter(|it| !["local", "box"].contains(&&*it.outcome))
        .count();
    let found = causes(w);
    assert!(
        matches!(&found[..], [(only, units)] if only == cause && units[0] == first && units.len() == ran),
        "{found:#?}"
    );
}

fn with_two_modules() -> Checkout {
    let w = Checkout::new();
    w.library("mod a; mod b; pub const SUM: u8 = a::N + b::N;");
    w.write("dep/src/a.rs", "pub const N: u8 = 1;");
    w.write("dep/src/b.rs", "pub const N: u8 = 1;");
    w.prints("dep::SUM");
    w
}

#[test]
fn each_edit_names_its_own_file_and_dependents_follow_it() {
    let w = with_two_modules();
    assert!(w.attempt("explain").stderr().contains("no build to explain"));
    is_explained(&w, "build", "it is new to the local store", "dep library");
    for name in ["a", "b"] {
        w.write(format!("dep/src/{name}.rs"), "pub const N: u8 = 2;");
        is_explained(&w, "build", &format!("the file dep/src/{name}.rs changed"), "dep library");
    }
    let told = w.shippy("explain app").stdout();
    assert!(told.contains(" s in 2 units: the file dep/src/b.rs changed\n"), "{told}");
    assert!(told.contains("app v0.1.0 (binary), after dep v0.1.0 (library)"), "{told}");
    assert!(!w.shippy("explain dep").stdout().contains("(binary)"));
    assert!(w.attempt("explain other").stderr().contains("had no unit of \"other\""));

    let second = w.copy();
    second.write("dep/src/b.rs", "pub const N: u8 = 1;");
    is_explained(&second, "build", "the file dep/src/a.rs changed", "dep library");
    w.shippy("build");
    assert!(w.shippy("explain").stdout().contains("Nothing ran"));
    assert_eq!(causes(&second).len(), 1);
}

#[test]
fn a_flag_a_feature_and_a_version_are_named() {
    let w = with_two_modules();
    w.package("app", &["dep"], "[features]\nloud = []");
    w.build();
    is_explained(&w, "build --features loud", "the feature loud was added", "app binary");
    w.write("dep/Cargo.toml", "[package]\nname = 'dep'\nversion = '0.2.0'\nedition = '2021'");
    is_explained(
        &w,
        "build --features loud",
        "dep is at v0.2.0, and was last built at v0.1.0",
        "dep library",
    );
    w.with("RUSTFLAGS", "--cfg tuned").shippy("build --features loud");
    assert!(matches!(&causes(&w)[..], [(only, _)] if only == "the flag `--cfg tuned` was added"));
}

#[test]
fn a_second_version_in_the_same_build_is_not_taken_for_a_change() {
    for program in [SHIPPY, "cargo"] {
        let w = Checkout::new();
        w.library("");
        let older = w.scratch("older");
        w.write(older.join("Cargo.toml"), "[package]\nname = 'dep'\nversion = '0.0.1'");
        w.write(older.join("src/lib.rs"), "");
        let on_older = format!("[dependencies]\nolder = {{ package = 'dep', path = {older:?} }}");
        w.package("dep", &[], &on_older);
        w.prints("1");
        let mut command = w.command(program);
        command.env("RUSTC_WRAPPER", SHIPPY);
        assert!(w.attempt_by(command, "build --jobs 1").output.status.success());
        let found = causes(&w);
        assert!(
            matches!(&found[..], [(only, _)] if only == "it is new to the local store"),
            "{found:#?}"
        );
    }
}

#[test]
fn a_scripts_variable_is_the_root_of_what_it_prints_and_no_value_is_shown() {
    let w = Checkout::new();
    w.script_gives(r#"println!("cargo:rerun-if-env-changed=PLAIN"); env::var("PLAIN").ok()"#);
    w.build();
    let first = "app build-script-run";
    is_explained(&w.with("PLAIN", "hunter1"), "build", "the variable PLAIN was set", first);
    is_explained(&w.with("PLAIN", "hunter2"), "build", "the variable PLAIN changed", first);
    let mut told = w.shippy("explain").stdout() + &w.shippy("explain --json").stdout();

    w.script("");
    w.prints(r#"option_env!("API_TOKEN").is_some()"#);
    w.build();
    w.with("API_TOKEN", "hunter3")
        .with("RUSTFLAGS", r#"--cfg password="hunter4" --cfg db="hunter5" -L s3://me:hunter6@host"#)
        .build();
    told += &w.shippy("explain").stdout();
    told += &w.with("SHIPPY_SERVER", "https://me:hunter7@host").shippy("status").stdout();
    for part in ["API_TOKEN was set", "--cfg password=…", "stays on this machine"] {
        assert!(told.contains(part), "{told}");
    }
    assert!(!told.contains("hunter"), "{told}");
}

#[test]
fn a_unit_that_is_bypassed_or_cannot_be_stored_says_why() {
    let w = with_two_modules();
    w.write("shippy.toml", "[packages.dep]\ncache = false");
    w.build();
    assert!(
        causes(&w).iter().any(|(it, _)| it == "it was bypassed: shippy.toml opts this package out")
    );
    w.script(r#"std::net::UdpSocket::bind("127.0.0.1:0").unwrap();"#);
    w.build();
    assert!(causes(&w).iter().any(|(it, _)| it == "it cannot be stored: it used the network"));
}

#[test]
fn a_machine_without_history_learns_which_variable_keeps_it_from_the_boxs_result() {
    let (w, test_box) = (Checkout::new(), TestBox::without_toolchain(""));
    let token = test_box.trusted("main");
    w.calls_c("int value(void) { return 1; }");
    w.using(&test_box, &token).build();
    let runner = w.copy().using(&test_box, &token).with("CFLAGS", "-O1");
    let cause = "the variable CFLAGS is set here, and was not for the box's result";
    is_explained(&runner, "build", cause, "app build-script-run");
}

#[test]
fn a_build_by_plain_cargo_is_explained_and_an_editors_check_does_not_hide_it() {
    let w = with_two_modules();
    assert!(w.cargo("build").status.success());
    w.write("dep/src/b.rs", "pub const N: u8 = 2;");
    for arguments in ["build", "check --message-format=json"] {
        assert!(w.with("RUSTC_WRAPPER", SHIPPY).cargo(arguments).status.success());
    }
    let units = vec!["dep library".to_owned(), "app binary".to_owned()];
    assert_eq!(causes(&w), [("the file dep/src/b.rs changed".to_owned(), units)]);
}

#[test]
fn a_build_that_finds_all_fresh_is_the_last_one() {
    let w = with_two_modules();
    w.build();
    w.shippy("--color never build");
    assert!(w.shippy("explain").stdout().contains("Nothing ran"));
}

#[test]
fn a_files_name_cannot_steer_the_terminal() {
    let w = Checkout::new();
    w.prints(r#"include_str!("a\x1b[2Jb")"#);
    for text in ["1", "2"] {
        w.write("src/a\x1b[2Jb", text);
        w.build();
    }
    assert!(w.shippy("explain").stdout().contains(r"src/a\u{1b}[2Jb changed"));
}
