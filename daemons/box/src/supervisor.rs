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

/// The delay before a dead daemon is restarted. It doubles up to the maximum, and is reset once the
/// daemon has lived for longer than that.
const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// The longest time between two calls of `on_tick`.
const TICK_INTERVAL: Duration = Duration::from_secs(1);

/// How long a daemon has between SIGTERM and SIGKILL, beyond the time that it may drain for.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

enum State {
    Running { pid: Pid, since: Instant },
    Due(Instant),
}

struct Service<'a> {
    program: Program<'a>,
    state: State,
    backoff: Duration,
    /// Whether the daemon has been ready at least once, so its death is no longer a failure to start.
    was_ready: bool,
}

pub struct Supervisor<'a> {
    services: Vec<Service<'a>>,
    signals: SignalFd,
    stop_requested: bool,
    stop_timeout: Duration,
}

impl<'a> Supervisor<'a> {
    pub fn new(programs: Vec<Program<'a>>, drain: Duration) -> anyhow::Result<Self> {
        let caught =
            SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGCHLD, Signal::SIGHUP]);
        caught.thread_block()?;
        let signals =
            SignalFd::with_flags(&caught, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        let service = |program| Service {
            program,
            state: State::Due(Instant::now()),
            backoff: MIN_BACKOFF,
            was_ready: false,
        };
        let services = programs.into_iter().map(service).collect();
        Ok(Self { services, signals, stop_requested: false, stop_timeout: drain + STOP_TIMEOUT })
    }

    /// Runs the daemons until told to stop, or until one fails to start. Calls `on_ready` when all
    /// first serve, and `on_tick` every second and at SIGHUP.
    pub fn run(mut self, on_ready: impl FnOnce(), on_tick: impl FnMut()) -> anyhow::Result<()> {
        let outcome = self.supervise(on_ready, on_tick);
        // In reverse, so that each can finish its work with those that it depends on.
        for index in (0..self.services.len()).rev() {
            self.stop(index)?;
        }
        outcome
    }

    fn supervise(
        &mut self,
        on_ready: impl FnOnce(),
        mut on_tick: impl FnMut(),
    ) -> anyhow::Result<()> {
        let mut on_ready = Some(on_ready);
        while !self.stop_requested {
            for service in &mut self.services {
                service.poll()?;
            }
            if self.services.iter().all(|service| service.was_ready)
                && let Some(on_ready) = on_ready.take()
            {
                on_ready();
            }
            let next_tick = Instant::now() + TICK_INTERVAL;
            self.wait(self.services.iter().filter_map(Service::due).fold(next_tick, Ord::min))?;
            on_tick();
        }
        Ok(())
    }

    fn stop(&mut self, index: usize) -> anyhow::Result<()> {
        let State::Running { pid, .. } = self.services[index].state else { return Ok(()) };
        signal::kill(pid, Signal::SIGTERM)?;
        let deadline = Instant::now() + self.stop_timeout;
        while exit_reason(pid)?.is_none() {
            if Instant::now() >= deadline {
                let name = self.services[index].program.daemon.program();
                log::warn!("{name} did not stop within {:?}, and is killed", self.stop_timeout);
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
                service.was_ready |= &message[..length] == Readiness::MESSAGE;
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
    fn poll(&mut self) -> anyhow::Result<()> {
        let now = Instant::now();
        let failure = match self.state {
            State::Due(time) if time > now => return Ok(()),
            State::Due(_) => match self.program.start() {
                Ok(pid) => {
                    self.state = State::Running { pid, since: now };
                    return Ok(());
                }
                Err(error) => format!("did not start ({error:#})"),
            },
            State::Running { pid, since } => {
                let Some(exit_reason) = exit_reason(pid)? else { return Ok(()) };
                if now - since > MAX_BACKOFF {
                    self.backoff = MIN_BACKOFF;
                }
                exit_reason
            }
        };
        self.state = State::Due(now + self.backoff);
        let name = self.program.daemon.program();
        if !self.was_ready {
            bail!("{name} {failure} before it was ready");
        }
        log::warn!("{name} {failure}: starting it again in {:?}", self.backoff);
        self.backoff = MAX_BACKOFF.min(self.backoff * 2);
        Ok(())
    }
}

/// How the child ended, if it has.
fn exit_reason(pid: Pid) -> anyhow::Result<Option<String>> {
    Ok(match waitpid(pid, Some(WaitPidFlag::WNOHANG)) {
        Ok(WaitStatus::Exited(_, status)) => Some(format!("exited with status {status}")),
        Ok(WaitStatus::Signaled(_, signal, _)) => Some(format!("was killed by {signal}")),
        // Reaped, but nix has no name for the signal.
        Err(nix::Error::EINVAL) => Some("was killed by a real-time signal".to_owned()),
        other => other.map(|_| None)?,
    })
}
