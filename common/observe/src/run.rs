//! Starting a program under the filter, and serving it until it ends.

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

use crate::listener::Answer;
use crate::loaders::Loaders;
use crate::process::{Mappings, Process};
use crate::{Event, Listener, agreed, calls, disguise};

/// How long a program's children may outlive it before they count as left behind.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Receives what a run does, as it does it.
pub trait Witness {
    fn event(&mut self, event: Event);
    fn output(&mut self, stream: Stream, bytes: &[u8]);
    /// Whether the run has done, or is about to do, what a stored unit may not.
    fn objects(&self) -> bool;
    /// Whether even a run that a build needs is to be killed, because it will be made again.
    fn has_given_up(&self) -> bool {
        false
    }
}

/// What a run is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Setting {
    /// A build needs it, so it may do whatever it could under cargo.
    Needed,
    /// It is made only to be compared, so it must have no effect. It is killed before a call that its
    /// witness objects to, and after this long.
    Repeated {
        within: Duration,
        /// Whether it is shown another time, host, user and number of processors.
        disguised: bool,
    },
}

/// How to observe.
#[derive(Clone, Copy)]
pub struct Observation<'a> {
    /// A file that holds [`crate::PRELOAD`]. The loader allows no space or colon in its path.
    pub preload: &'a Path,
    /// In the sandbox, any socket but a Unix one is refused. The attempt is reported all the same.
    pub is_sandboxed: bool,
    pub setting: Setting,
    /// What the run's first process seeds Rust's hash tables with. Choose it at random for a first run.
    pub hash_seed: i64,
    /// Called on the thread that starts the program, which inherits what it applies.
    pub confine: &'a (dyn Fn() -> io::Result<()> + Sync),
}

pub struct Ended {
    pub status: ExitStatus,
    /// Present if processes were left behind. Their calls fail once it is dropped.
    pub left_behind: Option<Listener>,
}

/// The program was not started.
#[derive(Debug)]
pub struct CannotObserve(io::Error);

impl fmt::Display for CannotObserve {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "reads cannot be observed here: {}", self.0)
    }
}

impl From<io::Error> for CannotObserve {
    fn from(error: io::Error) -> Self {
        Self(error)
    }
}

impl Observation<'_> {
    /// Runs `command`, whose program is an absolute path and whose environment is given in full. The
    /// start of that one program is not reported. C compilers that it starts get `c_arguments` too.
    pub fn run(
        &self,
        mut command: Command,
        c_arguments: &[String],
        witness: &mut dyn Witness,
    ) -> Result<Ended, CannotObserve> {
        let mut preload = OsString::from(self.preload);
        if let Some((_, Some(theirs))) = command.get_envs().find(|(name, _)| *name == "LD_PRELOAD")
        {
            preload.extend([OsStr::new(":"), theirs]);
        }
        command.env("LD_PRELOAD", preload);
        command.env(OsStr::from_bytes(agreed::C_ARGUMENTS.to_bytes()), c_arguments.join("\n"));
        command.env(OsStr::from_bytes(agreed::SETTINGS.to_bytes()), self.for_the_library());
        let deadline = match self.setting {
            Setting::Needed => None,
            Setting::Repeated { within, .. } => Some(Instant::now() + within),
        };
        if deadline.is_some() {
            command.process_group(0);
        }
        let ((stdout, to_stdout), (stderr, to_stderr), (running, until_it_ends)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        command.stdin(Stdio::null()).stdout(to_stdout).stderr(to_stderr);
        let (send, installed) = mpsc::channel();
        thread::scope(|scope| {
            // A filter binds one thread, so this one alone is observed, and the caller's can serve it.
            let starter = thread::Builder::new().spawn_scoped(scope, move || {
                let _until_it_ends = until_it_ends;
                (self.confine)()?;
                let _ = send.send(Listener::install()?);
                let mut child = command.spawn()?;
                drop(command);
                child.wait()
            })?;
            let server = installed.recv().ok().map(|listener| {
                let mut server = Server {
                    listener,
                    witness,
                    observation: *self,
                    deadline,
                    program: None,
                    mappings: Mappings::default(),
                    loaders: Loaders::default(),
                };
                server.serve_until_closed(vec![
                    (stdout, Some(Stream::Stdout)),
                    (stderr, Some(Stream::Stderr)),
                    (running, None),
                ]);
                let outlived = server.serve_stragglers();
                if outlived && deadline.is_some() {
                    server.kill();
                }
                outlived.then_some(server.listener)
            });
            let status = starter.join().expect("the starting thread does not panic")?;
            Ok(Ended { status, left_behind: server.flatten() })
        })
    }

    fn is_disguised(&self) -> bool {
        matches!(self.setting, Setting::Repeated { disguised: true, .. })
    }

    /// See [`agreed::SETTINGS`].
    fn for_the_library(&self) -> String {
        // Files are stamped by a clock that can be a tick behind.
        let began =
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().saturating_sub(20);
        let [sandboxed, disguised] = [self.is_sandboxed, self.is_disguised()].map(u8::from);
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        format!(
            "{began} {sandboxed} {disguised} {uid} {gid} {} {} ",
            std::process::id(),
            self.hash_seed
        )
    }
}

struct Server<'a> {
    listener: Listener,
    witness: &'a mut dyn Witness,
    observation: Observation<'a>,
    /// A repeated run has one.
    deadline: Option<Instant>,
    /// The run's first process. Calls before its `execve` are the starting thread's own.
    program: Option<Pid>,
    mappings: Mappings,
    loaders: Loaders,
}

impl Server<'_> {
    /// For a repeated run, which has a process group of its own.
    fn kill(&self) {
        let _ = self.program.map(|group| kill_process_group(group, Signal::KILL));
    }

    fn serve_until_closed(&mut self, mut pipes: Vec<(PipeReader, Option<Stream>)>) {
        let mut buffer = vec![0; 64 << 10];
        while !pipes.is_empty() {
            let descriptors =
                pipes.iter().map(|(pipe, _)| pipe.as_fd()).chain([self.listener.as_fd()]);
            let mut waits: Vec<_> =
                descriptors.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
            let left = self.deadline.map(|end| end.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) && self.program.is_some() {
                return self.kill();
            }
            if poll(&mut waits, left.and_then(|it| it.try_into().ok()).as_ref()).is_err() {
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
                    self.witness.output(*stream, &buffer[..length]);
                }
                length > 0
            });
            if ready.any(|flags| flags.contains(PollFlags::IN)) {
                self.serve_call();
            }
        }
    }

    /// Whether any process still has the filter after [`GRACE`].
    fn serve_stragglers(&mut self) -> bool {
        let end = Instant::now() + GRACE;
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

    fn opens_the_library(&mut self, call: &libc::seccomp_notif, events: &[Event]) -> bool {
        let library = self.observation.preload.as_os_str();
        if calls::is_foreign(&call.data) {
            // Its calls are not decoded, so nothing has shown whether it has become another program.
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
            return self.listener.answer(&call, Answer::GoAhead);
        }
        let mut answer = Answer::GoAhead;
        let mut events = calls::events(&call, &mut self.mappings);
        if self.opens_the_library(&call, &events) {
            // A run that has changed its view of the file system is one that its witness objects to.
            let may_be_out_of_reach = self.witness.objects();
            if let Ok((given, unseen)) =
                self.loaders.answer(&call, &mut self.mappings, may_be_out_of_reach)
            {
                answer = given;
                events.extend(unseen);
            }
        }
        for event in events {
            match event {
                Event::Network if self.observation.is_sandboxed => {
                    answer = Answer::Fail(libc::EACCES)
                }
                Event::Arguments { thread, .. } => self.mappings.forget(thread),
                _ => {}
            }
            self.witness.event(event);
        }
        if self.deadline.is_some() && self.witness.objects() {
            // The caller may have left the group.
            let _ = caller.map(|caller| kill_process(caller, Signal::KILL));
            self.kill();
            answer = Answer::Fail(libc::EPERM);
        } else if self.witness.has_given_up() {
            [caller, self.program]
                .into_iter()
                .flatten()
                .for_each(|it| _ = kill_process(it, Signal::KILL));
            answer = Answer::Fail(libc::EPERM);
        } else if self.observation.is_disguised() {
            answer = disguise::answer(&call).unwrap_or(answer);
        }
        self.listener.answer(&call, answer);
    }
}
