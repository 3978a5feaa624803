//! Starts a program under the seccomp filter, and handles its notifications until it exits.

use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, sync::mpsc, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, getegid, geteuid, kill_process, kill_process_group};

use crate::interaction::StandardStreams;
use crate::listener::Response;
use crate::loaders::Loaders;
use crate::process::{Mappings, Process};
use crate::{Event, Listener, calls, protocol, spoof};

/// How long a program's children may outlive it before they count as left behind.
const ORPHAN_TIMEOUT: Duration = Duration::from_millis(500);
/// How often a test's sink is told that time has passed.
const TICK: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Receives a run's events and output as they happen.
pub trait EventSink {
    fn event(&mut self, event: Event);
    fn output(&mut self, stream: Stream, bytes: &[u8]);
    /// Whether the run has done, or is about to do, something that keeps its unit from being stored.
    fn is_unstorable(&self) -> bool;
    /// Whether to kill the run, even one that a build needs, because the caller is going to restart it.
    fn wants_restart(&self) -> bool {
        false
    }
    /// In a test's run, called at least every [`TICK`].
    fn tick(&mut self) {}
}

/// What a run is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunMode {
    /// A build needs the run's outputs, so it may do whatever it could under cargo.
    Build,
    /// Like `Build`, and it also reports each [`crate::Interaction`]. As under cargo, a test is over once it
    /// has exited, even if a child of it keeps its output open.
    Test,
    /// The run is only for comparison, so it must have no side effects. It is killed before a call that would
    /// keep it from being stored, and at the timeout.
    Repeat {
        timeout: Duration,
        /// Whether the time, host, user and number of CPUs are spoofed.
        spoofed: bool,
    },
}

/// The options for one observed run.
#[derive(Clone, Copy)]
pub struct Observer<'a> {
    /// A file that holds [`crate::PRELOAD`]. The loader allows no space or colon in its path.
    pub preload: &'a Path,
    /// In the sandbox, any socket but a Unix one is refused. The attempt is reported all the same.
    pub is_sandboxed: bool,
    pub mode: RunMode,
    /// The seed for Rust's hash tables in the run's first process. Choose it at random for a first run.
    pub hash_seed: i64,
    /// Applies extra restrictions. It is called on the spawning thread, so the program inherits them.
    pub confine: &'a (dyn Fn() -> io::Result<()> + Sync),
}

pub struct RunExit {
    pub status: ExitStatus,
    /// Present if some processes outlived the program. Their observed calls fail once it is dropped.
    pub left_behind: Option<Listener>,
    /// The outputs of a test that those processes still have open.
    pub open_streams: Vec<(PipeReader, Stream)>,
}

/// Observing could not be set up, and the program was not started.
#[derive(Debug)]
pub struct ObserveError(io::Error);

impl fmt::Display for ObserveError {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "reads cannot be observed here: {}", self.0)
    }
}

impl From<io::Error> for ObserveError {
    fn from(error: io::Error) -> Self {
        Self(error)
    }
}

impl Observer<'_> {
    /// Runs `command`, which must have an absolute program path and a complete environment. Its own `execve`
    /// is not reported. Any C compiler that it starts gets `c_arguments` in addition to its own.
    pub fn run(
        &self,
        mut command: Command,
        c_arguments: &[String],
        sink: &mut dyn EventSink,
    ) -> Result<RunExit, ObserveError> {
        let mut preload = OsString::from(self.preload);
        if let Some((_, Some(theirs))) = command.get_envs().find(|(name, _)| *name == "LD_PRELOAD")
        {
            preload.extend([OsStr::new(":"), theirs]);
        }
        command.env("LD_PRELOAD", preload);
        command.env(OsStr::from_bytes(protocol::C_ARGUMENTS.to_bytes()), c_arguments.join("\n"));
        command.env(OsStr::from_bytes(protocol::SETTINGS.to_bytes()), self.preload_settings());
        let deadline = match self.mode {
            RunMode::Build | RunMode::Test => None,
            RunMode::Repeat { timeout, .. } => Some(Instant::now() + timeout),
        };
        if deadline.is_some() {
            command.process_group(0);
        }
        let ((stdout, to_stdout), (stderr, to_stderr), (exit_reader, exit_writer)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        command.stdin(Stdio::null()).stdout(to_stdout).stderr(to_stderr);
        let (is_test, mut streams) = (self.mode == RunMode::Test, None);
        if is_test {
            // Unlike `/dev/null`, an empty pipe can be told from the input that a test gives its child.
            let (stdin, _) = io::pipe()?;
            streams = Some(StandardStreams::of([&stdin, &stdout, &stderr])?);
            command.stdin(stdin);
        }
        let (send, installed) = mpsc::channel();
        thread::scope(|scope| {
            // A seccomp filter applies to one thread and its children. So a new thread installs it and spawns
            // the program, while the calling thread stays unfiltered and handles the notifications.
            let starter = thread::Builder::new().spawn_scoped(scope, move || {
                let _exit_writer = exit_writer;
                (self.confine)()?;
                let _ = send.send(Listener::install(is_test)?);
                let mut child = command.spawn()?;
                drop(command);
                child.wait()
            })?;
            let server = installed.recv().ok().map(|listener| {
                let mut server = Server {
                    listener,
                    sink,
                    observation: *self,
                    deadline,
                    streams,
                    program: None,
                    mappings: Mappings::default(),
                    loaders: Loaders::default(),
                };
                let open_streams = server.serve_until_closed(vec![
                    (stdout, Some(Stream::Stdout)),
                    (stderr, Some(Stream::Stderr)),
                    (exit_reader, None),
                ]);
                let outlived = !open_streams.is_empty() || server.serve_orphans();
                if outlived && deadline.is_some() {
                    server.kill();
                }
                (outlived.then_some(server.listener), open_streams)
            });
            let status = starter.join().expect("the starting thread does not panic")?;
            let (left_behind, open_streams) = server.unwrap_or_default();
            Ok(RunExit { status, left_behind, open_streams })
        })
    }

    fn is_spoofed(&self) -> bool {
        matches!(self.mode, RunMode::Repeat { spoofed: true, .. })
    }

    /// The value of the variable [`protocol::SETTINGS`].
    fn preload_settings(&self) -> String {
        // File timestamps come from a coarse clock, which can be a tick behind this one.
        let start_time_ms =
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().saturating_sub(20);
        let [sandboxed, spoofed] = [self.is_sandboxed, self.is_spoofed()].map(u8::from);
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        format!(
            "{start_time_ms} {sandboxed} {spoofed} {uid} {gid} {} {} ",
            std::process::id(),
            self.hash_seed
        )
    }
}

struct Server<'a> {
    listener: Listener,
    sink: &'a mut dyn EventSink,
    observation: Observer<'a>,
    /// When to kill the run. Only a repeated run has a deadline.
    deadline: Option<Instant>,
    /// Only for a test.
    streams: Option<StandardStreams>,
    /// The run's first process, once it has called `execve`. Earlier calls come from spawning it.
    program: Option<Pid>,
    mappings: Mappings,
    loaders: Loaders,
}

impl Server<'_> {
    /// Kills the run's process group. Only a repeated run has a group of its own.
    fn kill(&self) {
        let _ = self.program.map(|group| kill_process_group(group, Signal::KILL));
    }

    /// Returns the outputs that are still open [`ORPHAN_TIMEOUT`] after a test has exited.
    fn serve_until_closed(
        &mut self,
        mut pipes: Vec<(PipeReader, Option<Stream>)>,
    ) -> Vec<(PipeReader, Stream)> {
        let (mut buffer, mut exited) = (vec![0; 64 << 10], None);
        let is_test = self.streams.is_some();
        while !pipes.is_empty() {
            if is_test {
                self.sink.tick();
                let has_exited = pipes.iter().all(|(_, stream)| stream.is_some());
                if has_exited && exited.get_or_insert_with(Instant::now).elapsed() > ORPHAN_TIMEOUT
                {
                    break;
                }
            }
            let descriptors =
                pipes.iter().map(|(pipe, _)| pipe.as_fd()).chain([self.listener.as_fd()]);
            let mut waits: Vec<_> =
                descriptors.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
            let left = self.deadline.map(|end| end.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) && self.program.is_some() {
                self.kill();
                return Vec::new();
            }
            let timeout = left.or(is_test.then_some(TICK));
            if poll(&mut waits, timeout.and_then(|it| it.try_into().ok()).as_ref()).is_err() {
                continue;
            }
            let ready: Vec<_> = waits.iter().map(PollFd::revents).collect();
            let mut ready = ready.into_iter();
            pipes.retain_mut(|(pipe, stream)| {
                if ready.next().is_some_and(|flags| flags.is_empty()) {
                    return true;
                }
                let length = pipe.read(&mut buffer).unwrap_or(0);
                if let Some(stream) = stream {
                    self.sink.output(*stream, &buffer[..length]);
                }
                length > 0
            });
            if ready.any(|flags| flags.contains(PollFlags::IN)) {
                self.serve_call();
            }
        }
        pipes.into_iter().filter_map(|(pipe, stream)| Some((pipe, stream?))).collect()
    }

    /// Serves the processes that outlive the program. Returns whether any is left after [`ORPHAN_TIMEOUT`].
    fn serve_orphans(&mut self) -> bool {
        let end = Instant::now() + ORPHAN_TIMEOUT;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let mut waits = [PollFd::new(&self.listener, PollFlags::IN)];
            let _ = poll(&mut waits, Timespec::try_from(left).ok().as_ref());
            match waits[0].revents() {
                flags if flags.contains(PollFlags::HUP) => return false,
                flags if flags.contains(PollFlags::IN) => self.serve_call(),
                _ => {}
            }
        }
        true
    }

    fn opens_preload(&mut self, call: &libc::seccomp_notif, events: &[Event]) -> bool {
        let library = self.observation.preload.as_os_str();
        if calls::is_foreign(&call.data) {
            // Another architecture's calls are not decoded, so an `execve` may have changed the mappings unseen.
            self.mappings.forget(call.pid);
            let path = calls::opened_path(&call.data).map(|it| Process(call.pid).string(it));
            return path.is_some_and(|path| path.is_ok_and(|path| path == library));
        }
        matches!(events, [Event::Path { path, .. }] if path.as_os_str() == library)
            && calls::opened_path(&call.data).is_some()
    }

    fn serve_call(&mut self) {
        let Some(call) = self.listener.receive() else { return };
        let caller = Pid::from_raw(call.pid as i32);
        if self.program.is_none() {
            self.program = caller.filter(|_| calls::is_exec(&call.data));
            return self.listener.respond(&call, Response::Continue);
        }
        let mut response = Response::Continue;
        let of_a_test = self.streams.as_ref().and_then(|it| it.events(&call));
        let mut events = of_a_test.unwrap_or_else(|| calls::events(&call, &mut self.mappings));
        if self.opens_preload(&call, &events) {
            // After `chroot` or `mount` the library's path may not resolve. Such a run is always unstorable.
            let may_be_unreachable = self.sink.is_unstorable();
            if let Ok((given, unseen)) =
                self.loaders.respond(&call, &mut self.mappings, may_be_unreachable)
            {
                response = given;
                events.extend(unseen);
            }
        }
        for event in events {
            match event {
                Event::Network if self.observation.is_sandboxed => {
                    response = Response::Fail(libc::EACCES)
                }
                Event::Arguments { thread, .. } => self.mappings.forget(thread),
                _ => {}
            }
            self.sink.event(event);
        }
        if self.deadline.is_some() && self.sink.is_unstorable() {
            // The calling process may have left the process group, so it is killed separately.
            let _ = caller.map(|caller| kill_process(caller, Signal::KILL));
            self.kill();
            response = Response::Fail(libc::EPERM);
        } else if self.sink.wants_restart() {
            [caller, self.program]
                .into_iter()
                .flatten()
                .for_each(|it| _ = kill_process(it, Signal::KILL));
            response = Response::Fail(libc::EPERM);
        } else if self.observation.is_spoofed() {
            response = spoof::respond(&call).unwrap_or(response);
        }
        self.listener.respond(&call, response);
    }
}
