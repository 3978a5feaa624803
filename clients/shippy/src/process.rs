//! Operations on this process and others that the standard library lacks.

#![allow(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, SystemTime};
use std::{env, fmt::Display};

use nix::libc;
use nix::sys::signal::SigSet;
use nix::sys::signal::{SIGKILL, SIGSTOP, kill};
use nix::sys::time::TimeSpec;
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Access, MemfdFlags};
use rustix::process::{DumpableBehavior, set_dumpable_behavior, set_parent_process_death_signal};
use shippy_inputs::Environment;
use tokio::io::{Interest, unix::AsyncFd};

use crate::{logging::OrLog, signals};

/// Linux counts in hundredths of a second on every architecture that shippy is written for.
const TICK: Duration = Duration::from_millis(10);

/// The variable with a CI job's identity, which can be traded for a token.
pub const OIDC_TOKEN: &str = "SHIPPY_OIDC_TOKEN";

/// Keeps the token from whoever reads this process's `/proc` entry. Call it before any thread starts.
pub fn hide_token() {
    set_dumpable_behavior(DumpableBehavior::NotDumpable).or_log("cannot hide this process");
    // Root can read it all the same, and many CI jobs run as root.
    // SAFETY: `getenv` gives null or a C string in the writable environment, which no other thread reads.
    unsafe {
        let tokens =
            [c"SHIPPY_TOKEN", c"SHIPPY_OIDC_TOKEN"].map(|name| libc::getenv(name.as_ptr()));
        for token in tokens.into_iter().filter(|it| !it.is_null()) {
            token.write_bytes(b'x', libc::strlen(token));
        }
    }
}

/// Starts this program again in another role, with no variables and no standard streams.
pub fn own_program(name: &str, role: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(name).arg(role).env_clear().current_dir("/");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// Has the child killed when the thread that starts it ends, as killing cargo itself would.
pub fn kill_with_this_thread(command: &mut Command) {
    // SAFETY: the hook makes one system call, and allocates nothing.
    unsafe {
        command
            .pre_exec(|| Ok(set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?))
    };
}

/// Ends as the child did: by its signal, or with its code.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    if let Some(fatal) = status.signal() {
        // The child's core is the one worth having.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        signals::take_default_action(fatal);
    }
    exit_code(status).into()
}

/// The code that a shell would report. The first process of a container cannot end itself by a signal.
pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|number| 128 + number)).unwrap_or(1) as u8
}

/// Call it before anything opens a descriptor.
pub fn close_all_but_standard_streams() {
    // SAFETY: nothing owns these descriptors yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0) };
}

/// Leaves standard input and output to a child, so that their other ends see when the child closes them.
pub fn release_stdin_and_stdout() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    Ok(rustix::stdio::dup2_stdin(&null).and(rustix::stdio::dup2_stdout(&null))?)
}

/// Waits at most this long for a descriptor to be ready, or closed at its other end.
pub fn is_ready(descriptor: impl AsFd, flags: PollFlags, timeout: Duration) -> bool {
    poll(&mut [PollFd::new(&descriptor, flags)], timeout.try_into().ok().as_ref()) != Ok(0)
}

/// Whether a stream is full and stays so, as a pipe to a pager does.
pub fn is_blocked(stream: impl AsFd) -> bool {
    const WRITE_TIMEOUT: Duration = Duration::from_millis(250);
    !is_ready(stream, PollFlags::OUT, WRITE_TIMEOUT)
}

/// For a process that outlives its build. It lets go of the terminal and of all that it inherited, such
/// as make's jobserver. Returns whether it has a session of its own now.
pub fn detach() -> bool {
    close_all_but_standard_streams();
    // An agent that started it has blocked every signal.
    let _ = SigSet::empty().thread_set_mask();
    rustix::process::setsid().is_ok()
}

/// Like [`detach`], for a process that runs only when processor and disk have nothing else to do.
pub fn detach_at_idle_priority() {
    const IOPRIO_WHO_PROCESS: libc::c_int = 1;
    const IOPRIO_IDLE: libc::c_int = 3 << 13;
    let has_own_session = detach();
    // SAFETY: the one pointer is to a live value of the right type.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed());
        libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, IOPRIO_IDLE);
    }
    rustix::process::setpriority_process(None, 19).or_log("cannot lower the priority");
    // The kernel may weigh whole sessions against each other, whatever their processes' priorities.
    if has_own_session {
        fs::write("/proc/self/autogroup", "19").or_log("cannot lower the session's priority");
    }
}

/// A library in a memory file, and a path to it. A path in the store could have a space in it, which
/// the loader would take for a separator, or be on a file system that allows no execution.
pub fn memory_file(library: &[u8]) -> io::Result<(File, PathBuf)> {
    let mut file = File::from(rustix::fs::memfd_create(c"shippy-preload", MemfdFlags::CLOEXEC)?);
    file.write_all(library)?;
    let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    Ok((file, path.into()))
}

/// The NUL-separated strings of a file such as `/proc/PID/cmdline`.
pub fn strings_in(file: &Path) -> io::Result<Vec<OsString>> {
    let mut bytes = Vec::with_capacity(16 << 10);
    File::open(file)?.read_to_end(&mut bytes)?;
    let strings = bytes.strip_suffix(b"\0").unwrap_or(&bytes).split(|&byte| byte == 0);
    Ok(strings.map(|it| OsStr::from_bytes(it).into()).collect())
}

/// The variables that a process started with, by its folder in `/proc`.
pub fn environment_of(process: &Path) -> io::Result<Environment> {
    let entries = strings_in(&process.join("environ"))?;
    let variables = entries.iter().map(|it| it.as_bytes()).filter_map(|entry| {
        let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
        Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into()))
    });
    Ok(variables.collect())
}

/// A field of `/proc/PID/stat`, where 0 is the state. The name before that can hold spaces.
pub fn stat_field(process: impl Display, number: usize) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    Some(status.rsplit(')').next()?.split_whitespace().nth(number)?.into())
}

pub fn parent_of(process: u32) -> Option<u32> {
    stat_field(process, 1)?.parse().ok()
}

/// When a process started. With its id, this names it for good, also across `exec`.
pub fn start_time(process: impl Display) -> Option<String> {
    stat_field(process, 19)
}

/// When a process started by the wall clock, at most a tick early.
pub fn started_at(process: u32) -> Option<SystemTime> {
    let since_boot =
        Duration::from_millis(TICK.as_millis() as u64 * start_time(process)?.parse::<u64>().ok()?);
    // SAFETY: the one pointer is to a live value of the right type, for which zeroes are valid.
    let now = unsafe {
        let mut now = std::mem::zeroed();
        (libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut now) == 0).then_some(now)?
    };
    SystemTime::now().checked_sub(Duration::from(TimeSpec::from(now)).checked_sub(since_boot)?)
}

/// A descriptor that becomes readable when the process ends.
pub fn exit_of(process: u32) -> io::Result<AsyncFd<OwnedFd>> {
    let id =
        rustix::process::Pid::from_raw(process.cast_signed()).ok_or(io::ErrorKind::NotFound)?;
    let descriptor = rustix::process::pidfd_open(id, rustix::process::PidfdFlags::empty())?;
    // SAFETY: an `OwnedFd` always names the same open descriptor.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

pub fn is_stopped(process: impl Display) -> bool {
    stat_field(process, 0).is_some_and(|state| state == "T")
}

/// The processor time of all the processes below this one, living or waited for.
pub fn time_of_descendants() -> Duration {
    // In `stat`: a process's user and system time, and then those of the children that it waited for.
    let (own, waited_for) = (11..13, 13..15);
    let (mut ticks, mut pending) = (0u32, vec![(std::process::id(), waited_for.clone())]);
    while let Some((process, fields)) = pending.pop() {
        let times = fields.filter_map(|number| stat_field(process, number)?.parse::<u32>().ok());
        ticks = times.fold(ticks, u32::saturating_add);
        pending.extend(children_of(process).into_iter().map(|it| (it, own.start..waited_for.end)));
    }
    TICK * ticks
}

pub fn kill_descendants() {
    let mut pending = children_of(std::process::id());
    while let Some(id) = pending.pop() {
        // A process that has stopped starts no other, and its children are still its own.
        let send =
            |signal| kill(Pid::from_raw(id.cast_signed()), signal).or_log("cannot end a run");
        send(SIGSTOP);
        pending.extend(children_of(id));
        send(SIGKILL);
    }
}

pub fn children_of(process: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let lists = threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok());
    String::from_iter(lists).split_whitespace().filter_map(|id| id.parse().ok()).collect()
}

/// How many units this machine can run at once.
pub fn cores() -> u32 {
    static CORES: std::sync::LazyLock<u32> = std::sync::LazyLock::new(|| {
        std::thread::available_parallelism().map_or(1, |it| it.get() as u32)
    });
    *CORES
}

/// Every program of this name on `PATH`, in the order of search. An absolute path gives itself.
pub fn on_path(name: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    let folders = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    let paths = folders.into_iter().filter(|it| it.is_absolute()).map(move |it| it.join(&name));
    paths.filter(|path| is_executable(path))
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok()
}
