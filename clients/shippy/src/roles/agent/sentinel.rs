//! A second process in the agent's process group, which sees what the agent cannot.
//!
//! The kernel does not say whether a signal was sent to one process or to its whole group. Cargo is in
//! that group, so the agent must forward the first kind and not the second. The sentinel gets only the
//! second. Nor can the agent catch SIGSTOP, so the sentinel watches for that too.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, ExitCode};
use std::time::Duration;

use nix::libc::{SIGTERM, c_int};
use nix::sys::signal::{SIGCONT, SIGSTOP, kill};
use nix::unistd::{Pid, getppid};
use rustix::event::PollFlags;
use serde::{Deserialize, Serialize};
use shippy_wire::blocking::Channel;

use crate::logging::OrLog;
use crate::process::{self, is_stopped};
use crate::signals::Received;

pub const ROLE: &str = "--watch-signals";

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// A service manager sends SIGTERM to each of a job's processes in turn, so the sentinel's may come late.
const TERMINATE_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Request {
    /// Answered with whether the sentinel has got this signal too.
    Got { number: c_int, sender: Option<i32> },
    /// Cargo has stopped, and the agent is about to. It is to be continued when cargo is.
    Stopping {},
}

#[derive(Serialize, Deserialize)]
struct Answer {
    got: bool,
}

/// The agent's end. The process is killed when this is dropped.
pub struct Sentinel {
    process: Child,
    channel: Channel,
}

impl Sentinel {
    /// The calling thread has blocked all signals, and the sentinel inherits that.
    pub fn start(cargo: Pid) -> io::Result<Self> {
        let (channel, theirs) = Channel::pair()?;
        channel.set_timeout(Some(ANSWER_TIMEOUT))?;
        // Under shippy's name, the sentinel would take `pkill shippy` for a signal to the whole group.
        let mut command = process::own_program("sentinel", ROLE);
        command.arg(cargo.to_string()).stdin(OwnedFd::from(theirs));
        Ok(Self { process: command.spawn()?, channel })
    }

    pub fn id(&self) -> Pid {
        Pid::from_raw(self.process.id().cast_signed())
    }

    /// Whether the whole group has got this signal. `None` if the sentinel is of no more use.
    pub fn has_got(&self, signal: &Received) -> Option<bool> {
        // The whole group may have been stopped, and only the agent continued. On a busy machine the
        // sentinel may have yet to stop.
        if signal.number() == SIGCONT as c_int || is_stopped(self.id()) {
            kill(self.id(), SIGCONT).or_log("cannot continue the sentinel");
        }
        let (number, sender) = (signal.number(), signal.sender().map(Pid::as_raw));
        let answer = self.channel.call::<Answer>(&Request::Got { number, sender }, &[]);
        Some(answer.or_log("the sentinel gave no answer")?.0.got)
    }

    pub fn announce_stop(&self) {
        self.channel.send(&Request::Stopping {}, &[]).or_log("cannot tell the sentinel");
    }
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).or_log("cannot end the sentinel");
    }
}

/// This process is the sentinel, with the agent's channel on standard input.
pub fn run(cargo: &std::ffi::OsStr) -> ExitCode {
    process::close_all_but_standard_streams();
    let cargo = cargo.to_str().and_then(|id| id.parse().ok()).filter(|id| *id > 0);
    let channel = io::stdin().as_fd().try_clone_to_owned().and_then(Channel::from_fd);
    match cargo.zip(channel.ok()).map(|(cargo, channel)| watch(Pid::from_raw(cargo), &channel)) {
        Some(Ok(())) => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}

fn watch(cargo: Pid, channel: &Channel) -> Result<(), shippy_wire::Error> {
    let (agent, mut agent_follows_cargo) = (getppid(), false);
    loop {
        if !process::is_ready(channel, PollFlags::IN, POLL_INTERVAL) {
            // In this order, a SIGCONT to the group between the two looks cannot pass for a difference.
            if !is_stopped(cargo) && is_stopped(agent) {
                let _ =
                    if agent_follows_cargo { kill(agent, SIGCONT) } else { kill(cargo, SIGSTOP) };
            }
            continue;
        }
        let Some((request, _)) = channel.recv()? else { return Ok(()) };
        agent_follows_cargo = matches!(request, Request::Stopping {});
        if let Request::Got { number, sender } = request {
            let timeout = if number == SIGTERM { TERMINATE_TIMEOUT } else { Duration::ZERO };
            let own = Received::with_number(number, timeout);
            let got = own.is_some_and(|it| it.sender().map(Pid::as_raw) == sender);
            channel.send(&Answer { got }, &[])?;
        }
    }
}
