//! What a pass is keyed on, and which passes are stored.

use super::{ONE, assert_always_runs, assert_fails, outcome, testing, write_test};

#[test]
fn a_pass_is_keyed_on_what_the_test_and_its_children_read() {
    let w = testing(
        r#"
        assert_eq!(fs::read_to_string("fixture").unwrap(), "good");
        assert_eq!(fs::read_dir("cases").unwrap().count(), 1);
        assert!(env::var("MINE").is_err());
        let shell = Command::new("sh").args(["-c", "test -z \"$SHELLS\" && grep -q good child"]).status();
        assert!(shell.unwrap().success());"#,
    );
    for file in ["fixture", "child", "cases/one"] {
        w.write(file, "good");
    }
    assert_eq!(outcome(&w), "ran");
    w.write("unread", "");
    assert_eq!(outcome(&w.with("UNREAD", "1")), "local");
    for file in ["fixture", "child", "cases/two"] {
        let other = w.copy();
        other.write(file, "evil");
        assert_fails(&other);
    }
    ["MINE", "SHELLS"].into_iter().for_each(|name| assert_fails(&w.with(name, "1")));
}

#[test]
fn the_terminals_type_counts_only_if_the_test_itself_reads_it() {
    let [xterm, dumb] = ["xterm", "dumb"];
    let w = testing("");
    assert_eq!([xterm, dumb].map(|it| outcome(&w.with("TERM", it))), ["ran", "local"]);
    write_test(&w, r#"assert_eq!(env::var("TERM").unwrap(), "xterm");"#);
    let passes = |it| {
        w.with("TERM", it)
            .attempt("test --test one -- --nocapture --test-threads=1")
            .output
            .status
            .success()
    };
    assert_eq!([xterm, dumb].map(passes), [true, false]);
}

#[test]
fn a_pass_is_keyed_on_the_umask_and_on_a_shells_options() {
    let w = testing(
        r#"let file = format!("{}/{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
        fs::write(&file, "").unwrap();
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&fs::metadata(file).unwrap()) & 0o777, 0o644);
        assert!(Command::new("bash").args(["-c", "false; true"]).status().unwrap().success());"#,
    );
    let w = w.with_umask(0o022).with("SHELL", "/bin/sh");
    assert_eq!([outcome(&w), outcome(&w)], ["ran", "local"]);
    assert_fails(&w.with_umask(0o002));
    assert_fails(&w.with("SHELLOPTS", "errexit"));
}

#[test]
fn explain_names_the_fixture_that_changed() {
    let w = testing(r#"fs::read("fixture").unwrap();"#);
    for text in ["a", "b"] {
        w.write("fixture", text);
        assert_eq!(outcome(&w), "ran");
    }
    let explained = w.shippy("explain").stdout();
    assert!(
        explained.contains("(test-run one)") && explained.contains("the file fixture changed"),
        "{explained}"
    );
}

#[test]
fn a_test_that_walks_its_environment_is_keyed_on_all_of_it() {
    let w = testing(
        r#"assert!(env::vars().all(|it| it.1.chars().rev().collect::<String>() != "live"));"#,
    );
    assert_eq!([outcome(&w), outcome(&w)], ["ran", "local"]);
    assert_fails(&w.with("QZX", "evil"));
}

#[test]
fn doc_tests_are_keyed_on_their_text_and_on_what_they_read() {
    let w = testing("");
    let write = |expected: &str| {
        let check =
            format!(r#"assert_eq!(std::fs::read_to_string("fixture").unwrap(), "{expected}");"#);
        w.write("src/lib.rs", "pub mod inner;");
        w.write("src/inner.rs", format!("/// ```\n/// {check}\n/// assert!(option_env!(\"CI\").is_none());\n/// assert!(std::env::var(\"MINE\").is_err());\n/// ```\npub fn f() {{}}"));
    };
    let passes = |w: &crate::harness::Checkout| w.attempt("test --doc").output.status.success();
    w.write("fixture", "a");
    write("a");
    assert_eq!(w.shippy("test --doc").unit("app", "doctest").outcome, "ran");
    w.shippy("clippy");
    let again = w.copy().shippy("test --doc");
    assert_eq!(again.unit("app", "doctest").outcome, "local");
    assert!(again.stdout().contains("1 passed"));
    assert!(!passes(&w.with("MINE", "1")) && !passes(&w.with("CI", "1")));
    write("b");
    assert!(!passes(&w));
    write("a");
    w.write("fixture", "b");
    assert!(!passes(&w));
}

#[test]
fn doc_tests_are_keyed_on_ci_which_a_dependencys_macro_may_ask_for() {
    let w = testing("");
    w.package("app", &["dep"], "");
    w.package("dep", &[], "");
    w.write("dep/src/lib.rs", r#"#[macro_export] macro_rules! ci { () => { option_env!("CI") } }"#);
    w.write("src/lib.rs", "/// ```\n/// assert!(dep::ci!().is_none());\n/// ```\npub fn f() {}");
    w.shippy("test --doc");
    assert!(w.with("CI", "1").attempt("test --doc").stdout().contains("1 failed"));
}

#[test]
fn a_test_that_looks_below_or_beside_the_folders_on_path_is_keyed_on_all_of_them() {
    for (folder, file) in [("it", "bin/plugins/bad"), ("it.parent().unwrap()", "plugins/bad")] {
        let w = testing(&format!(
            r#"assert!(!env::split_paths(&env::var("PATH").unwrap()).any(|it| {folder}.join("plugins/bad").exists()));"#
        ));
        let w = w.with_path_first(&w.scratch("usual/bin"));
        assert_eq!([outcome(&w), outcome(&w)], ["ran", "local"]);
        w.write(w.scratch("new").join(file), "");
        assert_fails(&w.with_path_first(&w.scratch("new/bin")));
    }
}

#[test]
fn temporary_files_do_not_keep_a_pass_from_being_stored() {
    let w = testing(
        r#"for folder in [env::temp_dir(), env!("CARGO_TARGET_TMPDIR").into()] {
        let name = [std::process::id().to_string().as_bytes(), b"\xff"].concat();
        let file = folder.join(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(&name));
        fs::write(&file, "a").unwrap();
        assert_eq!(fs::read(&file).unwrap(), b"a");
        let deep = folder.join("one/two/three");
        assert!(!deep.exists());
        fs::create_dir_all(deep).unwrap();
    }"#,
    );
    w.write(w.scratch("temporary/other"), "");
    let w = w.with("TMPDIR", w.scratch("temporary"));
    assert_eq!([outcome(&w), outcome(&w)], ["ran", "local"]);
}

#[test]
fn only_a_clean_pass_is_stored() {
    let w = testing("panic!()");
    (0..2).for_each(|_| assert_fails(&w));
    for (body, reason) in [
        (r#"std::net::TcpListener::bind("127.0.0.1:0").unwrap();"#, "network"),
        (r#"Command::new("sleep").arg("3").spawn().unwrap();"#, "left a process running"),
    ] {
        write_test(&w, body);
        assert_always_runs(&w, reason);
    }
    write_test(&w, "");
    w.shippy("test --test one -- --bench").assert_reason("app", "test-run", "benchmark");
    let covered =
        w.with("RUSTFLAGS", "-Cinstrument-coverage").with("LLVM_PROFILE_FILE", w.scratch("counts"));
    assert_always_runs(&covered, "coverage");
    assert!(w.scratch("counts").exists());
}

#[test]
fn a_snapshot_is_really_updated_and_only_once_a_run() {
    for before in [
        "",
        r#"let file = env::temp_dir().join(std::process::id().to_string()); fs::write(&file, ""); fs::remove_file(file);"#,
    ] {
        let w = testing(&format!(
            r#"{before} fs::File::options().append(true).open("snapshot").unwrap().write_all(b"x");"#
        ));
        w.write("snapshot", "");
        assert_always_runs(&w, "outside its outputs");
        assert_eq!(std::fs::read(w.root.join("snapshot")).unwrap(), b"xx");
        assert!(w.shippy(ONE).warnings().is_empty());
    }
}
