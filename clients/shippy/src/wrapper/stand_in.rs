//! A process that outlives its unit, such as a compiler's server, keeps the filter. A stand-in for the
//! wrapper goes on answering its calls, without holding cargo's pipes.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{Command, Stdio};

use rustix::io::{FdFlags, fcntl_setfd};
use shippy_observe::Listener;
use shippy_record::Finished;

use crate::signals::Shield;

fn stand_in(listener: Listener) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("shippy").arg(crate::WAVE_THROUGH).env_clear().current_dir("/").process_group(0);
    command.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

pub fn hand_over(listener: Listener) {
    let _ = stand_in(listener).spawn();
}

/// Does `run` without being ended by Ctrl-C or its like. Such a signal reaches the unit too, and the
/// calls of its clean-up fail unless somebody answers them. `library` is the one that the unit preloads.
pub fn outliving_signals<E>(
    library: &File,
    run: impl FnOnce() -> Result<Finished, E>,
) -> Result<Finished, E> {
    let (cargo, shield) = (parent_id(), Shield::raise());
    let mut finished = run()?;
    if !shield.lower() {
        return Ok(finished);
    }
    finished.record = Err("the build got a signal while it ran".into());
    // A child of the unit is still cleaning up. What it starts finds the library by this process's id and
    // descriptor, so once cargo has gone this very process becomes the stand-in.
    if let Some(listener) = finished.left_behind.take_if(|_| parent_id() != cargo) {
        let _ = fcntl_setfd(library, FdFlags::empty());
        let _ = stand_in(listener).exec();
    }
    Ok(finished)
}
