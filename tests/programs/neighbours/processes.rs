//! Signals, pipes and nested builds behave as under cargo.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc::{self, c_int};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, eventually, has_tool};

/// Each expectation is tried on cargo first, to show that it is cargo's behaviour.
const BOTH: [&str; 2] = ["cargo", SHIPPY];
/// Only turns a hang into a failure.
const TIMEOUT: Duration = Duration::from_secs(120);
/// Real-time signals. The kernel queues them, so two of one number never merge.
const QUEUED: c_int = 40;
const LAST: c_int = 60;

/// A process group, which is killed when this is dropped.
struct Job {
    leader: Child,
    lines: Receiver<String>,
}

impl Job {
    fn start(command: &mut Command) -> Self {
        Self::start_as_it_is(command.process_group(0).stdin(Stdio::piped()))
    }

    fn start_as_it_is(command: &mut Command) -> Self {
        let mut leader = command.stdout(Stdio::piped()).spawn().unwrap();
        let (output, (send, lines)) = (leader.stdout.take().unwrap(), mpsc::channel());
        let mut output = BufReader::new(output).lines().map_while(Result::ok);
        std::thread::spawn(move || output.try_for_each(|line| send.send(line)));
        Self { leader, lines }
    }

    fn id(&self) -> i32 {
        self.leader.id().cast_signed()
    }

    fn line(&self) -> String {
        self.lines.recv_timeout(TIMEOUT).unwrap()
    }

    /// The signal that [`reports_signals`] names next, after which it must name no other.
    #[track_caller]
    fn assert_gets_once(&self, signal: c_int) {
        assert_eq!(self.line(), signal.to_string());
        send(LAST, self.id());
        assert_eq!(self.line(), LAST.to_string(), "after signal {signal}");
    }

    fn wait(&mut self) -> ExitStatus {
        eventually("the job ends", || self.leader.try_wait().unwrap().is_some());
        self.leader.wait().unwrap()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.id()), Signal::SIGKILL);
        let _ = self.leader.wait();
    }
}

/// A negative id is a group's. The shell knows the real-time signals, which `nix` does not.
fn send(signal: c_int, id: i32) {
    let line = format!("kill -{signal} {id}");
    assert!(Command::new("sh").args(["-c", &line]).status().unwrap().success());
}

fn is_stopped(id: i32) -> bool {
    fs::read_to_string(format!("/proc/{id}/status")).unwrap().contains("State:\tT")
}

/// Makes `app` print its id, and then the number of each signal that it catches. Its arguments name those.
/// It exits with 7 at the end of its input.
fn reports_signals() -> Checkout {
    let w = Checkout::new();
    w.write(
        "src/main.rs",
        r#"extern "C" {
            fn signal(number: i32, handler: extern "C" fn(i32)) -> usize;
            fn write(to: i32, bytes: *const u8, length: usize) -> isize;
        }
        extern "C" fn report(number: i32) {
            let text = [b'0' + number as u8 / 10, b'0' + number as u8 % 10, b'\n'];
            let text = &text[usize::from(number < 10)..];
            unsafe { write(1, text.as_ptr(), text.len()) };
        }
        fn main() {
            std::env::args().skip(1).for_each(|it| unsafe { signal(it.parse().unwrap(), report); });
            println!("{}", std::process::id());
            std::io::stdin().lines().map_while(Result::ok).count();
            std::process::exit(7)
        }"#,
    );
    w
}

/// Also returns the id of the program from [`reports_signals`], once that is ready.
fn run_catching(w: &Checkout, tool: &str, signals: &[c_int]) -> (Job, i32) {
    let signals = signals.iter().chain(&[LAST]).map(c_int::to_string);
    let job = Job::start(w.command(tool).args(["run", "-q"]).args(signals));
    let id = job.line().parse().unwrap();
    (job, id)
}

#[test]
fn a_program_gets_each_signal_once_whether_it_is_sent_to_the_process_or_the_group() {
    let w = reports_signals();
    let catchable = (1..32).filter(|it| ![libc::SIGKILL, libc::SIGSTOP].contains(it));
    let signals = Vec::from_iter(catchable.chain([QUEUED]));
    for tool in BOTH {
        let (mut job, _) = run_catching(&w, tool, &signals);
        for &signal in &signals {
            for id in [job.id(), -job.id(), job.id()] {
                send(signal, id);
                job.assert_gets_once(signal);
            }
        }
        job.leader.stdin.take();
        assert_eq!(job.wait().code(), Some(7));
    }
}

#[test]
fn a_signal_that_ends_the_program_is_in_the_status() {
    let w = reports_signals();
    for tool in BOTH {
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGKILL, libc::SIGPIPE, QUEUED] {
            let (mut job, _) = run_catching(&w, tool, &[]);
            send(signal, job.id());
            // A Rust program ignores SIGPIPE.
            if signal == libc::SIGPIPE {
                job.leader.stdin.take();
                assert_eq!(job.wait().code(), Some(7));
            } else {
                assert_eq!(job.wait().signal(), Some(signal));
            }
            assert_eq!(job.lines.recv_timeout(TIMEOUT), Err(RecvTimeoutError::Disconnected));
        }
    }
}

#[test]
fn a_terminals_keys_and_its_hang_up_reach_the_program_once() {
    if !has_tool("setsid") {
        return;
    }
    let w = reports_signals();
    for tool in BOTH {
        let terminal = nix::pty::openpty(None, None).unwrap();
        fcntl(&terminal.master, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).unwrap();
        let keys = [(0x03, libc::SIGINT), (0x1c, libc::SIGQUIT), (0x1a, libc::SIGTSTP)];
        let mut command = w.command("setsid");
        command.args(["--ctty", tool, "run", "-q", &LAST.to_string()]).stdin(terminal.slave);
        let mut job = Job::start_as_it_is(command.args(keys.map(|(_, it)| it.to_string())));
        let mut keyboard = File::from(terminal.master);
        job.line();
        for (key, signal) in keys {
            keyboard.write_all(&[key]).unwrap();
            job.assert_gets_once(signal);
        }
        // Being in a terminal's foreground does not make each SIGINT a Ctrl-C.
        send(libc::SIGINT, job.id());
        job.assert_gets_once(libc::SIGINT);
        // So that the program cannot exit first, when its input ends.
        send(libc::SIGSTOP, job.id());
        let program_has_stopped = || {
            let children = format!("/proc/{0}/task/{0}/children", job.id());
            let children = fs::read_to_string(children).unwrap();
            is_stopped(children.split(' ').next().unwrap().parse().unwrap_or(job.id()))
        };
        eventually("the program stops", program_has_stopped);
        drop(keyboard);
        assert_eq!(job.wait().signal(), Some(libc::SIGHUP));
    }
}

#[test]
fn the_job_and_its_program_stop_and_continue_together() {
    let w = reports_signals();
    for tool in BOTH {
        let (mut job, program) = run_catching(&w, tool, &[]);
        let (leader, group) = (job.id(), -job.id());
        let ways = [leader, group, program].map(|id| (id, id));
        for signal in [libc::SIGTSTP, libc::SIGSTOP] {
            for (stopped, continued) in ways.into_iter().chain([(group, leader), (leader, group)]) {
                send(signal, stopped);
                eventually("both stop", || is_stopped(leader) && is_stopped(program));
                send(libc::SIGCONT, continued);
                eventually("both continue", || !is_stopped(leader) && !is_stopped(program));
                send(LAST, leader);
                assert_eq!(job.line(), LAST.to_string());
            }
        }
        job.leader.stdin.take();
        assert_eq!(job.wait().code(), Some(7));
    }
}

#[test]
fn programs_and_scripts_inherit_ignored_and_blocked_signals() {
    const MASKS: &str = r#"std::fs::read_to_string("/proc/self/status").unwrap().lines()
        .filter_map(|it| it.strip_prefix("SigBlk:\t").or(it.strip_prefix("SigIgn:\t")))
        .map(|it| u64::from_str_radix(it, 16).unwrap() & 0x7fff_ffff).collect::<Vec<_>>()"#;
    let w = Checkout::new();
    w.script_gives(MASKS);
    w.prints(&format!(r#"(env!("GOT"), {MASKS})"#));
    let printed =
        [&[][..], &["--ignore-signal=HUP,INT", "--block-signal=USR1,TERM"]].map(|flags| {
            let [cargos, shippys] = BOTH.map(|tool| {
                w.clean();
                let output =
                    w.command("env").args(flags).args([tool, "run", "-q"]).output().unwrap();
                String::from_utf8(output.stdout).unwrap()
            });
            assert_eq!(shippys, cargos);
            cargos
        });
    assert_ne!(printed[0], printed[1]);
}

#[test]
fn the_reader_sees_a_program_close_its_output() {
    let w = Checkout::new();
    w.write(
        "src/main.rs",
        r#"extern "C" { fn close(descriptor: i32) -> i32; }
        fn main() { unsafe { close(1) }; std::io::stdin().lines().count(); }"#,
    );
    for tool in BOTH {
        let mut job = Job::start(w.command(tool).args(["run", "-q"]));
        assert_eq!(job.lines.recv_timeout(TIMEOUT), Err(RecvTimeoutError::Disconnected));
        assert!(job.leader.try_wait().unwrap().is_none());
    }
    assert!(
        w.with("SHIPPY_REPORT", "/dev/stdout")
            .command(SHIPPY)
            .arg("check")
            .output()
            .is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains(r#""units""#))
    );
}

#[test]
fn a_script_and_its_children_clean_up_after_a_signal_to_the_build() {
    let w = Checkout::new();
    let lock = w.scratch("lock").display().to_string();
    // The shell would say that its child was ended, into a pipe that is closed by then.
    w.write(
        "work.sh",
        format!(
            "exec 3>&2 2>/dev/null; trap 'sleep 1; rmdir {lock} 2>&3; exit 1' HUP INT TERM
            mkdir {lock}; while :; do sleep 0.1; done"
        ),
    );
    w.prints("1");
    // A script that has become the shell lives through the signal. One that waits for it does not.
    for (start, signal) in [
        ("exec", libc::SIGINT),
        ("exec", libc::SIGHUP),
        ("output", libc::SIGINT),
        ("status", libc::SIGTERM),
    ] {
        w.script(&format!(
            r#"use std::os::unix::process::CommandExt; Command::new("sh").arg("work.sh").{start}();"#
        ));
        for tool in BOTH {
            w.clean();
            let mut job = Job::start(w.command(tool).args(["build", "-q"]));
            eventually("the script has its lock", || fs::exists(&lock).unwrap());
            send(signal, -job.id());
            assert_eq!(job.wait().signal(), Some(signal));
            eventually("the script has cleaned up", || !fs::exists(&lock).unwrap());
        }
    }
}

#[test]
fn a_unit_that_was_cut_short_by_ctrl_c_and_succeeded_is_not_stored() {
    let w = Checkout::new();
    // It makes no call that would show the signal, so only its wrapper can know.
    w.script(
        r#"use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
        static STOP: AtomicBool = AtomicBool::new(false);
        extern "C" fn stop(_: i32) { STOP.store(true, SeqCst) }
        extern "C" { fn signal(number: i32, handler: extern "C" fn(i32)) -> usize; }
        unsafe { signal(2, stop) };
        fs::write(format!("{out}/started"), "").unwrap();
        let done = (0..300).take_while(|_| { std::thread::sleep(std::time::Duration::from_millis(10)); !STOP.load(SeqCst) });
        println!("cargo:rustc-env=DONE={}", done.count());"#,
    );
    w.prints(r#"env!("DONE")"#);
    let mut job = Job::start(w.command(SHIPPY).args(["build", "-q"]));
    eventually("the script runs", || {
        let mut folders = w.root.join("target/debug/build").read_dir().into_iter().flatten();
        folders.any(|folder| folder.unwrap().path().join("out/started").exists())
    });
    send(libc::SIGINT, -job.id());
    job.wait();
    assert!(w.shippy("explain").stdout().contains("got a signal"));
    assert_eq!(w.doing("run").build().stdout(), "\"300\"\n");
}

/// Starts a build whose compiler fills every pipe on the way to a reader who never reads. Also returns
/// a copy of the checkout, whose compiler prints nothing.
fn unread_build() -> (Job, Checkout) {
    let w = Checkout::new();
    let started = w.scratch("started");
    w.macro_gives(&format!(
        r#"if Path::new("noisy").exists() {{
            for line in 0..100_000 {{
                eprintln!("{{line:1000}}");
                if line == 100 {{ fs::write({started:?}, "").unwrap() }}
            }}
        }}"#
    ));
    let other = w.copy();
    w.write("noisy", "");
    let job = Job::start(w.command(SHIPPY).arg("build").stderr(Stdio::piped()));
    eventually("the compiler prints", || started.exists());
    (job, other)
}

#[test]
fn a_build_whose_output_nobody_reads_holds_up_no_other() {
    let (_job, other) = unread_build();
    let start = Instant::now();
    assert_eq!(other.build().unit("app", "binary").outcome, "ran");
    // A unit that merely hangs is waited for longer than this.
    assert!(start.elapsed() < Duration::from_secs(14), "{:?}", start.elapsed());
}

#[test]
fn ctrl_c_ends_a_build_whose_output_nobody_reads() {
    let (mut job, _other) = unread_build();
    // A page that is partly filled would still take shippy's closing line.
    let pipe = format!("/proc/{}/fd/2", job.id());
    let mut filler = Command::new("dd");
    filler.args(["if=/dev/zero", &format!("of={pipe}"), "bs=1", "oflag=nonblock", "status=none"]);
    filler.stderr(Stdio::null()).status().unwrap();
    send(libc::SIGINT, -job.id());
    assert_eq!(job.wait().signal(), Some(libc::SIGINT));
}

/// Makes `app` a task runner, which starts `tool run` in another project. That one prints `expression`.
fn runs_another_project(tool: &str, expression: &str) -> (Checkout, Checkout) {
    let w = Checkout::new();
    let inner = w.copy_to("inner");
    inner.prints_with("#![allow(unexpected_cfgs)]", expression);
    let target = w.root.join("target/inner");
    w.write(
        "src/main.rs",
        format!(
            r#"fn main() {{
                let mut inner = std::process::Command::new({tool:?});
                inner.args(["run", "-q", "--target-dir", {target:?}]).current_dir({:?});
                assert!(inner.status().unwrap().success());
            }}"#,
            inner.root
        ),
    );
    inner.write("Cargo.toml", "[package]\nname = 'inner'\nversion = '0.1.0'\nedition = '2021'");
    (w.doing("run"), inner)
}

/// A wrapper that sets `cfg(wrapped)`, and then starts the compiler behind `before`.
fn wrapper_in(w: &Checkout, before: &str) -> PathBuf {
    w.write(".cargo/config.toml", "build.rustc-wrapper = 'tools/wrap'");
    w.write_program("tools/wrap", &format!("#!/bin/sh\nexec {before} \"$@\" --cfg wrapped\n"))
}

#[test]
fn a_nested_cargo_has_the_cache_and_its_own_projects_opt_outs() {
    let (w, inner) = runs_another_project("cargo", "1");
    w.same();
    w.hits();
    inner.write("shippy.toml", "packages.inner.cache = false");
    let build = w.same();
    build.assert_reason("inner", "binary", "opts this package out");
    assert_eq!(build.unit("app", "binary").outcome, "local");

    w.write("shippy.toml", "packages.inner.cache = false");
    inner.write("shippy.toml", "");
    w.hits();
    // A project without the file may be one that a tool has made for the outer one's packages.
    fs::remove_file(inner.root.join("shippy.toml")).unwrap();
    w.same().assert_reason("inner", "binary", "opts this package out");
}

#[test]
fn a_nested_build_keeps_its_projects_wrapper_and_that_is_said() {
    for tool in BOTH {
        let (w, inner) = runs_another_project(tool, r#"(cfg!(wrapped), env!("GOT"))"#);
        let probe = r#"run(&[&env::var("RUSTC_WRAPPER").ok().filter(|it| !it.is_empty()).unwrap_or("env".into()), &env::var("RUSTC").unwrap(), "--print=cfg"])"#;
        inner.script(&format!(
            r#"println!("cargo:rustc-env=GOT={{}}", {probe}.contains("wrapped"));"#
        ));
        // What is in the store must not be served in the wrapper's place.
        assert_eq!(w.build().stdout(), "(false, \"false\")\n");
        wrapper_in(&inner, "");
        let build = w.same();
        assert_eq!(build.stdout(), "(true, \"true\")\n");
        build.assert_warns_once("inner/.cargo/config.toml names the wrapper");
        assert_eq!(w.with("RUSTC_WRAPPER", "").same().warnings(), [""; 0]);
    }
}

#[test]
fn a_program_that_becomes_cargo_for_another_project_gets_that_projects_wrapper() {
    let (w, inner) = runs_another_project("cargo", "cfg!(wrapped)");
    wrapper_in(&inner, "");
    w.write(
        "src/main.rs",
        r#"use std::{os::unix::process::CommandExt, process::Command};
        fn main() { panic!("{}", Command::new("cargo").args(["run", "-q"]).current_dir("../inner").exec()) }"#,
    );
    assert_eq!(w.build().stdout(), "true\n");
}

#[test]
fn a_nested_projects_wrapper_may_start_shippy_in_turn() {
    let (w, inner) = runs_another_project("cargo", "cfg!(wrapped)");
    wrapper_in(&inner, SHIPPY);
    let mut limited = w.command("timeout");
    limited.args(["60", SHIPPY]);
    assert_eq!(w.attempt_by(limited, "run").stdout(), "true\n");
}

#[test]
fn a_subcommands_wrapper_that_starts_shippy_in_turn_runs_once_and_has_the_cache() {
    let w = Checkout::new();
    w.prints("1");
    // rustc refuses this option if it is given twice.
    let wrapper = w.write_program(
        w.scratch("tools/wrap"),
        "#!/bin/sh\nexec $CARGO_BUILD_RUSTC_WRAPPER \"$@\" --cap-lints=allow\n",
    );
    let start = format!("#!/bin/sh\nRUSTC_WRAPPER={wrapper:?} exec cargo run -q\n");
    w.write_program(w.scratch("tools/cargo-wrapped"), &start);
    let w = w.with_path_first(&w.scratch("tools")).doing("wrapped");
    assert_eq!(w.same().warnings(), [""; 0]);
    w.hits();
}

#[test]
fn what_a_nested_cargo_cannot_have_of_its_shippy_toml_is_said() {
    let (w, inner) = runs_another_project("cargo", "1");
    inner.write("shippy.toml", "env.COLOUR = 'red'");
    w.same().assert_warns_once("[env] in shippy.toml has no effect");
    inner.write("shippy.toml", "packages.inner.cache = 'no'");
    let build = w.same();
    build.assert_warns_once("inner/shippy.toml, line 1");
    assert!(!build.units.is_empty() && build.units.iter().all(|unit| unit.package == "app"));
}
