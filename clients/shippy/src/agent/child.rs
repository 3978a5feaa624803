//! Cargo's process.

use std::process::{Command, ExitStatus};
use std::{fs::File, io};

use nix::sys::signal::{SIGINT, kill};
use nix::unistd::{Pid, getpgrp, tcgetpgrp};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Stops;
use crate::process;

/// A terminal sends Ctrl-C to its whole foreground group, cargo included.
fn is_in_foreground() -> bool {
    File::open("/dev/tty").is_ok_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()))
}

/// Runs cargo and passes signals on to it. Also says whether there was one.
pub(super) async fn run(mut command: Command, stops: &mut Stops) -> io::Result<(ExitStatus, bool)> {
    process::tie_to_this_thread(&mut command);
    let mut cargo = tokio::process::Command::from(command).spawn()?;
    // Each unit under way takes a dozen here. Cargo has started with the user's own limit.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let mut was_stopped = false;
    loop {
        tokio::select! {
            biased;
            stop = stops.next() => {
                was_stopped = true;
                if let Some(id) = cargo.id().filter(|_| stop != SIGINT || !is_in_foreground()) {
                    let _ = kill(Pid::from_raw(id as i32), stop);
                }
            }
            status = cargo.wait() => return Ok((status?, was_stopped)),
        }
    }
}
