//! The local store under concurrent, interrupted and growing builds.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Stdio};
use std::{fs, thread, time::Duration};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::harness::checkout::SHIPPY;
use crate::harness::test_box::is_gone;
use crate::harness::{Checkout, eventually};

fn start(w: &Checkout) -> (Child, Pid) {
    let child =
        w.command(SHIPPY).arg("build").process_group(0).stderr(Stdio::null()).spawn().unwrap();
    let id = Pid::from_raw(child.id().cast_signed());
    (child, id)
}

fn members_of(group: Pid) -> Vec<Pid> {
    let ids = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    ids.map(Pid::from_raw)
        .filter(|id| nix::unistd::getpgid(Some(*id)) == Ok(group) && !is_gone(*id))
        .collect()
}

/// Makes a macro read `data` and then, if `PAUSE` is set, wait for a process called `paused`.
fn pauses_in_a_macro(w: &Checkout) {
    w.write("data", "one");
    // Walking the environment is unseen, so the variable does not keep the runs' keys apart.
    w.macro_gives(
        r#"let data = fs::read_to_string("data").unwrap();
        if env::vars().any(|(name, _)| name == "PAUSE") {
            Command::new("sleep").arg0("paused").arg("120").spawn().unwrap().wait();
        }
        use std::os::unix::process::CommandExt;
        data"#,
    );
}

/// The process that a macro from [`pauses_in_a_macro`] is waiting for.
fn pause_in(group: Pid) -> Pid {
    let is_pause = |id: &Pid| {
        fs::read(format!("/proc/{id}/cmdline")).is_ok_and(|line| line.starts_with(b"paused"))
    };
    let mut found = None;
    eventually("the macro pauses", || {
        found = members_of(group).into_iter().find(is_pause);
        found.is_some()
    });
    found.unwrap()
}

#[test]
fn eight_builds_at_once_run_each_unit_once() {
    let w = Checkout::new();
    w.library("pub fn get() -> i32 { 1 }");
    w.calls_c("int value(void) { return 2; }");
    w.prints_with("extern \"C\" { fn value() -> i32; }", "dep::get() + unsafe { value() }");
    let copies: Vec<_> = (0..8).map(|_| w.copy()).collect();
    let builds: Vec<_> = thread::scope(|scope| {
        let running: Vec<_> = copies.iter().map(|copy| scope.spawn(|| copy.build())).collect();
        running.into_iter().map(|build| build.join().unwrap()).collect()
    });
    let ran: Vec<_> = builds
        .iter()
        .flat_map(|build| &build.units)
        .filter(|unit| unit.outcome != "local")
        .collect();
    assert_eq!(ran.len(), 4, "{ran:#?}");
    for copy in copies {
        assert_eq!(copy.app_prints(), "3\n");
        copy.settles();
    }
}

#[test]
fn a_build_in_one_checkout_changes_no_time_in_another() {
    let w = Checkout::new();
    w.library("pub fn get() -> u8 { 1 }");
    w.prints("dep::get()");
    w.build();
    let (restored, other) = (w.copy(), w.copy());
    restored.build().assert_all("local");
    restored.write("dep/src/lib.rs", "pub fn get() -> u8 { 2 }");
    restored.shippy("build -p dep");
    // If this touched a file that `restored` shares, its stale program would look newer than `dep`.
    other.build().assert_all("local");
    restored.shippy("build");
    assert_eq!(restored.app_prints(), "2\n");
    w.settles();
}

#[test]
fn ctrl_c_ends_the_build_and_leaves_no_process() {
    let w = Checkout::new();
    pauses_in_a_macro(&w);
    let (mut shippy, group) = start(&w.with("PAUSE", "1"));
    pause_in(group);
    killpg(group, Signal::SIGINT).unwrap();
    assert_eq!(shippy.wait().unwrap().signal(), Some(Signal::SIGINT as i32));
    eventually("every process is gone", || members_of(group).is_empty());
    assert_eq!(w.same().unit("app", "binary").outcome, "ran");
}

#[test]
fn a_suspended_build_does_not_hold_up_another() {
    let w = Checkout::new();
    pauses_in_a_macro(&w);
    let (mut shippy, group) = start(&w.with("PAUSE", "1"));
    pause_in(group);
    killpg(group, Signal::SIGSTOP).unwrap();
    let other = w.copy().build();
    killpg(group, Signal::SIGKILL).unwrap();
    shippy.wait().unwrap();
    assert_eq!(other.unit("app", "binary").outcome, "ran");
}

#[test]
fn a_file_that_is_edited_during_its_compilation_leaves_no_entry() {
    for edits in [&["two"][..], &["two", "one"]] {
        let w = Checkout::new();
        pauses_in_a_macro(&w);
        let (mut shippy, group) = start(&w.with("PAUSE", "1"));
        let pause = pause_in(group);
        edits.iter().for_each(|text| drop(w.write("data", text)));
        kill(pause, Signal::SIGKILL).unwrap();
        assert!(shippy.wait().unwrap().success());
        for text in ["two", "one"] {
            w.write("data", text);
            assert_eq!(w.same().unit("app", "binary").outcome, "ran");
        }
    }
}

#[test]
fn a_kill_at_any_moment_leaves_no_wrong_entry_and_no_lock() {
    let (w, mut rng) = (Checkout::new(), fastrand::Rng::with_seed(7));
    w.calls_c("");
    for round in 0..12 {
        // Every other round is killed while it restores.
        w.write("value.c", format!("int value(void) {{ return {}; }}", round / 2));
        w.clean();
        let (mut shippy, group) = start(&w);
        thread::sleep(Duration::from_millis(rng.u64(..if round % 2 == 0 { 700 } else { 150 })));
        let _ = killpg(group, Signal::SIGKILL);
        shippy.wait().unwrap();
        eventually("every process is gone", || members_of(group).is_empty());
        for build in [w.shippy("run"), w.doing("run").build()] {
            assert_eq!(
                (build.stdout(), build.warnings()),
                (format!("{}\n", round / 2), Vec::new())
            );
        }
    }
}

#[test]
fn the_store_stays_within_its_bound_and_evicts_what_was_used_longest_ago() {
    // Each result is a little over 2 MB: the text is in the library and in its metadata.
    let w = Checkout::new().with("SHIPPY_MAX_SIZE", "8 MB").doing("build --lib");
    w.write("src/lib.rs", r#"pub static TEXT: [u8; 1_000_000] = *include_bytes!("text");"#);
    let build = |letter: &str| {
        w.write("src/text", letter.repeat(1_000_000));
        let outcome = w.build().units.remove(0).outcome;
        let blobs = w.scratch("store/v1/blobs").read_dir().unwrap();
        assert!(
            blobs.map(|entry| entry.unwrap().metadata().unwrap().len()).sum::<u64>() <= 8_000_000
        );
        outcome
    };
    assert_eq!(build("a"), "ran");
    for letter in ["b", "c", "d", "e"] {
        assert_eq!([build(letter), build("a")], ["ran", "local"], "{letter}");
    }
    assert_eq!([build("e"), build("b")], ["local", "ran"]);
}

#[test]
fn a_hit_writes_through_no_link_in_the_target_directory() {
    let w = Checkout::new();
    w.library("pub fn get() -> u8 { 1 }");
    w.prints("dep::get()");
    w.build();
    let (second, victim) = (w.copy(), w.write(w.scratch("victim"), "untouched"));
    fs::create_dir_all(second.root.join("target/debug/deps")).unwrap();
    for entry in w.root.join("target/debug/deps").read_dir().unwrap() {
        second
            .link(&format!("target/debug/deps/{}", entry.unwrap().file_name().display()), &victim);
    }
    fs::create_dir(w.scratch("elsewhere")).unwrap();
    second.link("target/shippy", w.scratch("elsewhere"));
    second.shippy("build").assert_all("local");
    assert_eq!(
        (fs::read_to_string(victim).unwrap(), second.app_prints()),
        ("untouched".into(), "1\n".into())
    );
    assert_eq!(w.scratch("elsewhere").read_dir().unwrap().count(), 0);
}

#[test]
fn plain_cargo_with_shippy_as_its_wrapper_uses_the_local_store() {
    let w = Checkout::new();
    w.calls_c("int value(void) { return 2; }");
    assert!(w.with("RUSTC_WRAPPER", SHIPPY).cargo("build").status.success());
    w.copy().hits();
}
