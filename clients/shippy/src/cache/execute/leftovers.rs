//! A process that outlives its unit, such as a compiler's server, keeps the seccomp filter. A helper
//! process goes on answering its system calls after the wrapper ends, without holding cargo's pipes.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{Command, ExitCode};

use rustix::io::{FdFlags, fcntl_setfd};
use shippy_observe::Listener;
use shippy_record::{Finished, FinishedEdit, FinishedTest};

use crate::{logging::OrLog, process, signals::SignalGuard};

pub const ROLE: &str = "--serve-left-processes";

fn helper(listener: Listener) -> Command {
    let mut command = process::own_program("shippy", ROLE);
    command.stdin(OwnedFd::from(listener)).process_group(0);
    command
}

pub fn hand_over(listener: Listener) {
    helper(listener).spawn().or_log("cannot serve the processes that a unit left running");
}

/// This process is the helper, with the seccomp listener on standard input.
pub fn serve() -> ExitCode {
    let listener = std::io::stdin().as_fd().try_clone_to_owned();
    listener
        .map(|listener| Listener::from(listener).pass_through())
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// A run that has ended.
pub trait Ended {
    /// Keeps its result from being stored, and gives the listener of what it has left running.
    fn void(&mut self, why: &str) -> &mut Option<Listener>;
}

impl Ended for Finished {
    fn void(&mut self, why: &str) -> &mut Option<Listener> {
        self.record = Err(why.into());
        &mut self.left_behind
    }
}

impl Ended for FinishedTest {
    fn void(&mut self, why: &str) -> &mut Option<Listener> {
        self.must_restart = false;
        self.finished.void(why)
    }
}

impl Ended for FinishedEdit {
    fn void(&mut self, why: &str) -> &mut Option<Listener> {
        self.edit = Err(why.into());
        &mut self.left_behind
    }
}

/// Calls `run` without being ended by Ctrl-C or its like. Such a signal reaches the unit too, and the
/// calls of its clean-up fail unless somebody answers them. `library` is the one that the unit preloads.
pub fn outliving_signals<T: Ended, E>(
    library: &File,
    run: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let (cargo, guard) = (parent_id(), SignalGuard::install());
    let mut finished = run()?;
    if !guard.finish() {
        return Ok(finished);
    }
    let left_behind = finished.void("the build got a signal while it ran");
    // A child of the unit is still cleaning up. What it starts finds the library by this process's id and
    // descriptor, so once cargo has gone this very process becomes the helper.
    if let Some(listener) = left_behind.take_if(|_| parent_id() != cargo) {
        fcntl_setfd(library, FdFlags::empty()).or_log("cannot keep the preloaded library open");
        let error = helper(listener).exec();
        log::debug!("cannot serve the processes that a unit left running: {error}");
    }
    Ok(finished)
}
