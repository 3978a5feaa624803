//! Starting a program under the filter, and serving it until it ends.

use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, sync::mpsc, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::process::Loaders;
use crate::{Event, Listener, agreed, calls};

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
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Network {
    Allowed,
    /// Any socket but a Unix one is refused. The attempt is reported all the same.
    Refused,
}

/// How to observe.
#[derive(Clone, Copy)]
pub struct Observation<'a> {
    /// A file that holds [`crate::PRELOAD`]. The loader allows no space or colon in its path.
    pub preload: &'a Path,
    pub network: Network,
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
                    network: self.network,
                    started: false,
                    loaders: Loaders::default(),
                };
                server.serve_until_closed(vec![
                    (stdout, Some(Stream::Stdout)),
                    (stderr, Some(Stream::Stderr)),
                    (running, None),
                ]);
                let outlived = server.serve_stragglers();
                outlived.then_some(server.listener)
            });
            let status = starter.join().expect("the starting thread does not panic")?;
            Ok(Ended { status, left_behind: server.flatten() })
        })
    }
}

struct Server<'a> {
    listener: Listener,
    witness: &'a mut dyn Witness,
    network: Network,
    /// Calls before the first `execve` are the starting thread's own.
    started: bool,
    loaders: Loaders,
}

impl Server<'_> {
    fn serve_until_closed(&mut self, mut pipes: Vec<(PipeReader, Option<Stream>)>) {
        let mut buffer = vec![0; 64 << 10];
        while !pipes.is_empty() {
            let descriptors =
                pipes.iter().map(|(pipe, _)| pipe.as_fd()).chain([self.listener.as_fd()]);
            let mut waits: Vec<_> =
                descriptors.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
            if poll(&mut waits, None).is_err() {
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

    fn serve_call(&mut self) {
        let Some(call) = self.listener.receive() else { return };
        let mut refusal = None;
        if self.started {
            for event in calls::events(&call, &mut self.loaders) {
                match event {
                    Event::Network if self.network == Network::Refused => {
                        refusal = Some(libc::EACCES)
                    }
                    Event::Arguments { thread, .. } => self.loaders.forget(thread),
                    _ => {}
                }
                self.witness.event(event);
            }
        }
        self.started |= calls::is_exec(&call.data);
        self.listener.answer(&call, refusal);
    }
}
