//! How a run ends, and what is taken out of it.

use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::eventually;
use crate::harness::sandbox::{Depth, Helper, Made, OUT};
use crate::harness::test_box::is_gone;

/// Waits until the helper runs `probe.rs`, and returns that process.
pub fn started(helper: &Helper) -> Pid {
    let is_probe =
        |pid: &Pid| std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|it| it == b"probe\n");
    let find = || helper.processes(Depth::Run).into_iter().find(is_probe);
    eventually("the script starts", || find().is_some());
    find().unwrap()
}

#[test]
fn a_run_that_leaves_a_process_fails_and_the_process_is_gone_before_the_store_hears() {
    let helper = Helper::start();
    // The kernel takes a while to free that memory, which an answer sent too soon would beat.
    let reason = helper.script(&["leave touch-memory 500"]).fails();
    let left = helper.processes(Depth::Run);
    assert_eq!(reason, "it left a process running");
    assert_eq!(left, []);
}

#[test]
fn hanging_up_kills_the_run_and_frees_its_slot() {
    let helper = Helper::with("exec.slots = 1");
    let first = helper.script(&["wait"]).begin();
    let script = started(&helper);
    let second = helper.script(&[format!("write {OUT}/file second")]).begin();
    drop(first);
    assert_eq!(Made::receive(&second).files["file"], b"second");
    assert!(is_gone(script));
}

#[test]
fn a_run_dies_with_the_helper_and_gets_no_verdict() {
    for (ending, exits_cleanly) in [(Signal::SIGKILL, false), (Signal::SIGTERM, true)] {
        let mut helper = Helper::start();
        let run = helper.script(&["wait"]).begin();
        let script = started(&helper);
        kill(helper.pid(), ending).unwrap();
        assert_eq!(helper.process.wait().unwrap().success(), exits_cleanly);
        assert!(run.recv::<serde_json::Value>().unwrap().is_none());
        eventually("the script is gone", || is_gone(script));
    }
}

#[test]
fn the_helper_and_its_runs_stop_when_the_spawner_dies() {
    let mut helper = Helper::start();
    let run = helper.script(&["wait"]).begin();
    let script = started(&helper);
    kill(helper.processes(Depth::Spawner)[0], Signal::SIGKILL).unwrap();
    assert!(!helper.process.wait().unwrap().success());
    assert!(run.recv::<serde_json::Value>().unwrap().is_none());
    eventually("the script is gone", || is_gone(script));
}

#[test]
fn an_output_that_is_a_link_or_a_pipe_fails_the_run() {
    let helper = Helper::start();
    let pipe = format!(
        "call {} {} {OUT}/file {}",
        libc::SYS_mknodat,
        libc::AT_FDCWD,
        libc::S_IFIFO | 0o644
    );
    for act in [format!("symlink /etc/passwd {OUT}/file"), format!("symlink /etc {OUT}/file"), pipe]
    {
        let reason = helper.script(&[&act]).fails();
        assert!(reason.ends_with(r#""file" is not a regular file"#), "{act}: {reason}");
    }
}
