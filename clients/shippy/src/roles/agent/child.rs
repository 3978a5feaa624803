//! Cargo's process, which under `run` becomes the user's program.
//!
//! Whoever started shippy takes the agent for that process. So the agent forwards each signal that only
//! it has got, stops when cargo stops, and ends as cargo ends.

use std::collections::HashSet;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::{io, thread, time::Duration};

use nix::libc::{self, c_int};
use nix::sys::signal::{SIGKILL, kill};
use nix::unistd::{Pid, getpgid, getpgrp, getpid};
use rustix::process::{Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};
use tokio::sync::{oneshot, watch};

use super::sentinel::Sentinel;
use crate::signals::{self, Received};
use crate::{logging::OrLog, process};

/// How often an interrupted agent checks whether its standard error is blocked.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Cargo {
    id: Pid,
    signals: signals::Inherited,
    descriptors: Rlimit,
    ended: oneshot::Receiver<io::Result<ExitStatus>>,
    interrupted: watch::Receiver<bool>,
}

impl Cargo {
    /// Call it before any thread starts.
    pub fn start(mut command: Command) -> io::Result<Self> {
        process::kill_with_this_thread(&mut command);
        let signals = signals::block_all()?;
        signals.pass_to(&mut command);
        let cargo = Pid::from_raw(command.spawn()?.id().cast_signed());
        // The sentinel starts after cargo, so any group signal that it gets has reached cargo too.
        let sentinel = Sentinel::start(cargo).or_log("cannot start the sentinel");
        // Each unit under way takes a dozen descriptors here. Cargo has started with the user's own
        // limit.
        let descriptors @ Rlimit { maximum: max, .. } = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: max, maximum: max })
            .or_log("cannot raise the limit on descriptors");

        let ((report_end, ended), (interrupt, interrupted)) =
            (oneshot::channel(), watch::channel(false));
        // A thread of its own forwards signals even while the main thread waits to write a warning.
        thread::Builder::new().spawn(move || {
            let status = Supervisor { cargo, sentinel }.run(&interrupt);
            let ended = status.as_ref().ok().copied();
            let _ = report_end.send(status);
            ended.inspect(|status| after_cargo(*status, &interrupt));
        })?;
        Ok(Self { id: cargo, signals, descriptors, ended, interrupted })
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        (&mut self.ended).await.map_err(io::Error::other)?
    }

    /// Kills the cargo that builds, which has yet to be waited for. Its units run on.
    pub fn kill(&self, is_indirect: bool) {
        let id = self.id.as_raw().cast_unsigned();
        let below = if is_indirect { process::children_of(id) } else { Vec::new() };
        for id in [id].into_iter().chain(below) {
            kill(Pid::from_raw(id.cast_signed()), SIGKILL).or_log("cannot end cargo");
        }
    }

    /// Replaces the agent with a program that starts as the agent did. Returns only if that fails.
    pub fn replace_agent(&self, mut command: Command) -> io::Error {
        setrlimit(Resource::Nofile, self.descriptors)
            .or_log("cannot lower the limit on descriptors");
        self.signals.pass_to(&mut command);
        command.exec()
    }

    /// Whether the user has asked for the build to end, as with Ctrl-C.
    pub fn is_interrupted(&self) -> bool {
        *self.interrupted.borrow()
    }

    pub async fn interrupted(&mut self) {
        let _ = self.interrupted.wait_for(|it| *it).await;
    }
}

struct Supervisor {
    cargo: Pid,
    /// Without a sentinel, a signal to the whole group reaches cargo twice.
    sentinel: Option<Sentinel>,
}

impl Supervisor {
    fn run(mut self, interrupt: &watch::Sender<bool>) -> io::Result<ExitStatus> {
        let mut numbers = HashSet::new();
        loop {
            // A SIGCONT that is waiting must reach cargo before cargo is found to be stopped.
            let mut timeout = None;
            while let Some(signal) = Received::next(timeout) {
                numbers.insert(signal.number());
                self.forward(&signal);
                timeout = Some(Duration::ZERO);
            }
            let cargo = rustix::process::Pid::from_raw(self.cargo.as_raw());
            let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
            let Some((_, status)) = waitpid(cargo, options)? else { continue };
            let status = ExitStatus::from_raw(status.as_raw());
            if let Some(number) = status.stopped_signal() {
                // The agent may itself have been stopped and continued since it last looked.
                if let Some(signal) = Received::with_number(libc::SIGCONT, Duration::ZERO) {
                    self.forward(&signal);
                    if !process::is_stopped(self.cargo) {
                        continue;
                    }
                }
                self.sentinel.iter().for_each(Sentinel::announce_stop);
                signals::take_default_action(number);
                continue;
            }
            // Any other signal may mean something else to a program, such as to reload its settings.
            let mut ending = [libc::SIGINT, libc::SIGTERM].into_iter().chain(status.signal());
            interrupt
                .send_replace(ending.any(|it| numbers.contains(&it) && !signals::is_ignored(it)));
            return Ok(status);
        }
    }

    fn forward(&mut self, signal: &Received) {
        let sender = signal.sender();
        // The agent is told of its own children, and of its own writes to a closed pipe.
        if sender.map_or(signal.number() == libc::SIGCHLD, |it| it == getpid()) {
            return;
        }
        let was_for_the_group = self.sentinel.as_ref().and_then(|it| it.has_got(signal));
        self.sentinel.take_if(|_| was_for_the_group.is_none());
        let is_from_below = sender
            .is_some_and(|it| it == self.cargo || self.sentinel.iter().any(|own| own.id() == it));
        let must_forward = match was_for_the_group {
            _ if is_from_below => false,
            _ if signal.number() == libc::SIGCONT && process::is_stopped(self.cargo) => true,
            // A program that leads its group cannot leave it. Here it can, since the agent is the leader.
            Some(true) => getpgrp() == getpid() && getpgid(Some(self.cargo)) != Ok(getpgrp()),
            _ => true,
        };
        if must_forward {
            signal.forward_to(self.cargo);
        }
    }
}

/// Takes the signals that come while the agent finishes its uploads and its report.
fn after_cargo(status: ExitStatus, interrupt: &watch::Sender<bool>) {
    const ENDING: [c_int; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];
    const STOPPING: [c_int; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];
    loop {
        let is_interrupted = *interrupt.borrow();
        if is_interrupted && process::is_blocked(io::stderr()) {
            process::exit_like(status);
            std::process::exit(process::exit_code(status).into());
        }
        let signal = Received::next(is_interrupted.then_some(POLL_INTERVAL));
        match signal.map(|it| it.number()).filter(|it| !signals::is_ignored(*it)) {
            Some(number) if ENDING.contains(&number) => _ = interrupt.send_replace(true),
            Some(number) if STOPPING.contains(&number) => signals::take_default_action(number),
            _ => {}
        }
    }
}
