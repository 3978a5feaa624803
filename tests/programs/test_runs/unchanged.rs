//! Observing does not change a test.

use std::fs::File;

use super::{ONE, assert_always_runs, outcome, outcome_in, testing};
use crate::harness::{has_tool, program};

const C: &str = r#"extern "C" { fn prctl(_: i32, _: u64, _: u64, _: u64, _: u64) -> i32; fn ptrace(_: i32, _: i32, _: usize, _: usize) -> i64;
    fn raise(_: i32) -> i32; fn signal(_: i32, _: usize) -> usize; }"#;
/// Passes only in a process that is not observed.
const IS_PLAIN: &str =
    r#"assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("shippy-preload"));"#;

#[test]
fn a_test_that_uses_what_observing_changes_runs_plainly_even_after_it_had_an_effect() {
    let effect = r#"let [new, made] = ["new", "made"].map(|it| env::temp_dir().join(it));
        fs::create_dir(&new).and_then(|()| fs::write(new.join("file"), "")).unwrap();
        fs::rename(new, &made).unwrap();"#;
    for (body, reason) in [
        ("unsafe { prctl(39, 0, 0, 0, 0) };", "seccomp"),
        ("unsafe { ptrace(2, -1, 0, 0) };", "ptrace"),
        (r#"Command::new("./privileged").status().unwrap();"#, "gains privileges"),
        (r#"assert!(env::var("LD_PRELOAD").is_err());"#, "LD_PRELOAD"),
    ] {
        let w =
            testing(&format!("{C} {effect} {body} {IS_PLAIN} fs::remove_dir_all(made).unwrap();"));
        w.sh("cp /bin/true privileged; chmod u+s privileged");
        w.write(w.scratch("temporary/other"), "");
        assert_always_runs(&w.with("TMPDIR", w.scratch("temporary")), reason);
    }
}

#[test]
fn what_a_test_does_outside_its_temporary_files_happens_once_and_is_never_cut_short() {
    let w = testing(&format!(
        r#"{C} let temporary = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"));
        fs::write(temporary.join(std::process::id().to_string()), "").unwrap();
        std::thread::sleep(std::time::Duration::from_millis(1200));
        fs::rename("fixture", temporary.join("aside")).unwrap();
        unsafe {{ prctl(39, 0, 0, 0, 0) }};
        fs::rename(temporary.join("aside"), "fixture").unwrap();"#
    ));
    w.write("fixture", "");
    w.shippy(ONE).assert_reason("app", "test-run", "outside its outputs");
    w.shippy(ONE).assert_reason("app", "test-run", "in a recent run");
    assert!(w.root.join("fixture").exists());
}

#[test]
fn a_test_gets_the_users_input() {
    for input in [
        "stdin()",
        r#"fs::File::open("/dev/stdin").unwrap()"#,
        "fs::File::from(std::os::fd::AsFd::as_fd(&stdin()).try_clone_to_owned().unwrap())",
    ] {
        let w = testing(&format!(r#"println!("got [{{}}]", read_to_string({input}).unwrap());"#));
        let arguments = "test --test one -- --nocapture";
        assert_eq!([(); 2].map(|()| outcome_in(&w.shippy(arguments))), ["ran", "local"]);
        let mut command = w.command(program("shippy"));
        command.stdin(File::open(w.write(w.scratch("input"), "typed")).unwrap());
        let build = w.attempt_by(command, arguments);
        assert!(build.stdout().contains("got [typed]"), "{}", build.stdout());
        build.assert_reason("app", "test-run", "standard input");
    }
}

#[test]
fn under_nextest_a_test_that_has_made_a_fixture_for_others_is_not_started_again() {
    if !has_tool("cargo-nextest") {
        return;
    }
    let w = testing(
        r#"let fixture = concat!(env!("CARGO_TARGET_TMPDIR"), "/fixture");
        fs::write(fixture, fs::read_to_string("/proc/self/maps").unwrap()).unwrap();
        std::net::TcpListener::bind("127.0.0.1:0").unwrap();"#,
    );
    w.shippy("nextest run --test one").assert_reason("app", "test-run", "network");
    let made_by = std::fs::read_to_string(w.root.join("target/tmp/fixture")).unwrap();
    assert!(made_by.contains("shippy-preload"));
}

#[test]
fn only_a_test_that_asks_for_its_terminal_runs_again_in_one() {
    if !has_tool("script") {
        return;
    }
    for (body, expected) in [
        ("", "local"),
        (r#"if stdout().is_terminal() { fs::write("had-one", "").unwrap() }"#, "ran"),
    ] {
        let w = testing(body);
        assert_eq!([outcome(&w), outcome(&w)], ["ran", "local"]);
        let mut command = w.command("script");
        command.arg("-qec").arg(format!("{} {ONE}", program("shippy").display()));
        assert_eq!(outcome_in(&w.attempt_by(command, "/dev/null")), expected);
        assert_eq!(w.root.join("had-one").exists(), expected == "ran");
    }
}

#[test]
fn a_test_whose_own_compiler_asks_for_the_terminals_width_always_runs() {
    let body =
        r#"let rustc = std::path::Path::new(&env::var("CARGO").unwrap()).with_file_name("rustc");
        assert!(!Command::new(rustc).arg("broken.rs").output().unwrap().status.success());"#
            .replace('\n', "");
    let w = testing(&body);
    w.write("broken.rs", "fn main() { missing }");
    assert_always_runs(&w, "its terminal");
    w.write(
        "src/lib.rs",
        format!(
            "/// ```\n/// use std::{{env, process::Command}};\n/// {body}\n/// ```\npub fn f() {{}}"
        ),
    );
    w.shippy("test --doc").assert_reason("app", "doctest", "its terminal");
}

#[test]
fn a_test_may_signal_itself_and_one_that_is_killed_ends_as_under_cargo() {
    let w = testing(&format!(
        r#"{C} extern "C" fn ignore(_: i32) {{}}
        unsafe {{ signal(10, ignore as *const () as usize); raise(10); }}
        let mut child = Command::new("sh").args(["-c", "echo; kill -STOP $$"]).stdout(std::process::Stdio::piped()).spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
        if env::var("DIE").is_ok() {{ unsafe {{ raise(9) }}; }}"#
    ));
    assert_eq!([outcome(&w), outcome(&w)], ["ran", "local"]);
    let killed = w.with("DIE", "1").attempt(ONE);
    assert!(killed.stderr().contains("signal: 9"), "{}", killed.stderr());
}

#[test]
fn a_test_may_start_cargo() {
    let w = testing(
        r#"let inner = Command::new(env!("CARGO")).args(["test", "--manifest-path=inner/Cargo.toml"]).output().unwrap();
        assert!(String::from_utf8(inner.stdout).unwrap().contains("1 passed"));"#,
    );
    w.write("inner/Cargo.toml", "[package]\nname = 'inner'\nedition = '2021'\n[workspace]");
    w.write("inner/src/lib.rs", "#[test] fn it() {}");
    assert_always_runs(&w, "not stored");
}
