//! One build waits for another only while that one is at work, and never for long.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::harness::build::Build;
use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, eventually, is_root};

const CONTAINER: &[&str] = &["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"];

/// A build that is running its script, and so holds that unit's lock. It is killed when dropped.
struct Holder(Child);

impl Holder {
    /// The script does `work`. Also returns a copy of the checkout, which lacks the file `holder`.
    fn start(w: &Checkout, launcher: &[&str], work: &str) -> (Self, Checkout) {
        w.script(&format!(
            r#"use std::time::*;
            fs::write(format!("{{out}}/started"), "").unwrap();
            {work}"#
        ));
        w.prints("1");
        let other = w.copy();
        w.write("holder", "");
        let mut command = w.command("env");
        command.args(launcher).args([SHIPPY, "build"]).process_group(0).stderr(Stdio::null());
        let holder = Self(command.spawn().unwrap());
        eventually("the script runs", || {
            let mut folders = w.root.join("target/debug/build").read_dir().into_iter().flatten();
            folders.any(|folder| folder.unwrap().path().join("out/started").exists())
        });
        (holder, other)
    }

    fn signal(&self, signal: Signal) {
        let _ = killpg(Pid::from_raw(self.0.id().cast_signed()), signal);
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
        let _ = self.0.wait();
    }
}

/// The limit only turns a wait that is too long into a failure.
fn within(seconds: u32, w: &Checkout, launcher: &[&str], arguments: &str) -> Build {
    let mut command = w.command("timeout");
    command.args(["--signal=KILL", &seconds.to_string()]).args(launcher).arg(SHIPPY);
    let build = w.attempt_by(command, arguments);
    assert!(build.output.status.success(), "{:?}", build.output);
    build
}

const HANGS: &str = r#"if Path::new("holder").exists() { std::thread::sleep(Duration::MAX) }"#;

#[test]
fn paused_build_in_another_container_holds_up_no_other() {
    if !is_root() {
        return;
    }
    let w = Checkout::new();
    let (holder, other) = Holder::start(&w, CONTAINER, HANGS);
    holder.signal(Signal::SIGSTOP);
    let build = within(40, &other, CONTAINER, "build");
    assert_eq!(build.unit("app", "build-script-run").outcome, "ran");
}

#[test]
fn a_unit_that_hangs_holds_up_no_other_build() {
    let w = Checkout::new();
    let (_holder, other) = Holder::start(&w, &[], HANGS);
    assert_eq!(within(55, &other, &[], "build").unit("app", "build-script-run").outcome, "ran");
}

#[test]
fn a_unit_that_never_stops_working_is_given_up_after_a_minute() {
    let w = Checkout::new();
    let spins = r#"if Path::new("holder").exists() { loop {
        let burst = Instant::now();
        while burst.elapsed() < Duration::from_millis(100) {}
        std::thread::sleep(Duration::from_millis(400));
    } }"#;
    let (_holder, other) = Holder::start(&w, &[], spins);
    let start = std::time::Instant::now();
    assert_eq!(within(120, &other, &[], "build").unit("app", "build-script-run").outcome, "ran");
    assert!(start.elapsed().as_secs() >= 60, "a holder that works was given up early");
}

#[test]
fn a_live_build_in_another_container_spares_the_next_its_work() {
    if !is_root() {
        return;
    }
    let w = Checkout::new();
    let (_holder, other) =
        Holder::start(&w, CONTAINER, "std::thread::sleep(Duration::from_secs(8));");
    let build = within(100, &other, CONTAINER, "build");
    assert_eq!(build.unit("app", "build-script-run").outcome, "local");
}

#[test]
fn a_stuck_writer_of_the_journal_or_the_counts_holds_up_no_build_or_verb() {
    let w = Checkout::new();
    w.prints("1");
    w.build();
    let journals = fs::read_dir(w.scratch("store/v1/builds")).unwrap().map(|it| it.unwrap().path());
    let files = journals.chain([w.scratch("store/v1/tally")]).map(|it| File::open(it).unwrap());
    let held = Vec::from_iter(files);
    held.iter().for_each(|file| file.lock().unwrap());

    w.clean();
    within(40, &w, &[], "build").assert_warns_once("another process keeps");
    w.clean();
    let mut cargo = w.with("RUSTC_WRAPPER", SHIPPY).command("timeout");
    assert!(cargo.args(["40", "cargo", "build"]).output().unwrap().status.success());
    assert!(within(40, &w, &[], "status").stdout().contains("1 unit: 0 local"));
    assert!(within(40, &w, &[], "explain").stdout().contains("app v0.1.0"));
}
