//! Keeping the daemons running, and stopping them.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::bail;
use nix::sys::signal::{self, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, Timespec};
use shippy_daemon::Readiness;

use crate::launch::Program;

/// A daemon that dies is started again after a pause, which doubles from the first to the longest
/// for as long as it keeps dying within the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

/// How long a daemon has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(10);

enum State {
    Running { pid: Pid, since: Instant },
    Due(Instant),
}

struct Service<'a> {
    program: Program<'a>,
    state: State,
    pause: Duration,
    /// It has been ready at least once, so its death is no longer a failure to start.
    has_served: bool,
}

pub struct Supervisor<'a> {
    services: Vec<Service<'a>>,
    signals: SignalFd,
    stop_requested: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(programs: Vec<Program<'a>>) -> anyhow::Result<Self> {
        let caught =
            SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGCHLD, Signal::SIGHUP]);
        caught.thread_block()?;
        let signals =
            SignalFd::with_flags(&caught, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        let service = |program| Service {
            program,
            state: State::Due(Instant::now()),
            pause: FIRST_PAUSE,
            has_served: false,
        };
        let services = programs.into_iter().map(service).collect();
        Ok(Self { services, signals, stop_requested: false })
    }

    /// Runs the daemons until told to stop, or until one fails to start. Calls `on_ready` when all
    /// first serve, and `look_around` every second and at SIGHUP.
    pub fn run(mut self, on_ready: impl FnOnce(), look_around: impl FnMut()) -> anyhow::Result<()> {
        let outcome = self.supervise(on_ready, look_around);
        // In reverse, so that each can finish its work with those that it depends on.
        for index in (0..self.services.len()).rev() {
            self.stop(index)?;
        }
        outcome
    }

    fn supervise(
        &mut self,
        on_ready: impl FnOnce(),
        mut look_around: impl FnMut(),
    ) -> anyhow::Result<()> {
        let mut on_ready = Some(on_ready);
        while !self.stop_requested {
            for service in &mut self.services {
                service.tend()?;
            }
            if self.services.iter().all(|service| service.has_served)
                && let Some(on_ready) = on_ready.take()
            {
                on_ready();
            }
            let next_look = Instant::now() + BETWEEN_LOOKS;
            self.wait(self.services.iter().filter_map(Service::due).fold(next_look, Ord::min))?;
            look_around();
        }
        Ok(())
    }

    fn stop(&mut self, index: usize) -> anyhow::Result<()> {
        let State::Running { pid, .. } = self.services[index].state else { return Ok(()) };
        signal::kill(pid, Signal::SIGTERM)?;
        let deadline = Instant::now() + GRACE;
        while ending(pid)?.is_none() {
            if Instant::now() >= deadline {
                let name = self.services[index].program.daemon.program();
                log::warn!("{name} did not stop within {GRACE:?}, and is killed");
                signal::kill(pid, Signal::SIGKILL)?;
                waitpid(pid, None)?;
                break;
            }
            self.wait(deadline)?;
        }
        Ok(())
    }

    /// Sleeps until a signal, a daemon's notification or `deadline`, and takes note of what came.
    fn wait(&mut self, deadline: Instant) -> anyhow::Result<()> {
        let notifications = self.services.iter().map(|each| each.program.notifications.as_fd());
        let mut watched: Vec<_> = notifications
            .chain([self.signals.as_fd()])
            .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN))
            .collect();
        let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now()))?;
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, Some(&timeout)))?;

        while let Some(caught) = self.signals.read_signal()? {
            let stops = [Signal::SIGTERM, Signal::SIGINT].map(|signal| signal as u32);
            self.stop_requested |= stops.contains(&caught.ssi_signo);
        }
        for service in &mut self.services {
            let mut message = [0; 64];
            if let Ok(length) = service.program.notifications.recv(&mut message) {
                service.has_served |= &message[..length] == Readiness::MESSAGE;
            }
        }
        Ok(())
    }
}

impl Service<'_> {
    fn due(&self) -> Option<Instant> {
        match self.state {
            State::Due(time) => Some(time),
            State::Running { .. } => None,
        }
    }

    /// Notices the daemon's death, or starts it when that is due.
    fn tend(&mut self) -> anyhow::Result<()> {
        let now = Instant::now();
        let trouble = match self.state {
            State::Due(time) if time > now => return Ok(()),
            State::Due(_) => match self.program.start() {
                Ok(pid) => {
                    self.state = State::Running { pid, since: now };
                    return Ok(());
                }
                Err(error) => format!("did not start ({error:#})"),
            },
            State::Running { pid, since } => {
                let Some(ending) = ending(pid)? else { return Ok(()) };
                if now - since > LONGEST_PAUSE {
                    self.pause = FIRST_PAUSE;
                }
                ending
            }
        };
        self.state = State::Due(now + self.pause);
        let name = self.program.daemon.program();
        if !self.has_served {
            bail!("{name} {trouble} before it was ready");
        }
        log::warn!("{name} {trouble}: starting it again in {:?}", self.pause);
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        Ok(())
    }
}

/// How the child ended, if it has.
fn ending(pid: Pid) -> anyhow::Result<Option<String>> {
    Ok(match waitpid(pid, Some(WaitPidFlag::WNOHANG)) {
        Ok(WaitStatus::Exited(_, status)) => Some(format!("exited with status {status}")),
        Ok(WaitStatus::Signaled(_, signal, _)) => Some(format!("was killed by {signal}")),
        // Reaped, but nix has no name for the signal.
        Err(nix::Error::EINVAL) => Some("was killed by a real-time signal".to_owned()),
        other => other.map(|_| None)?,
    })
}
