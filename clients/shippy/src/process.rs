//! This process and its child, where the standard library has no safe word for it.

#![allow(unsafe_code)]

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};

use nix::sys::signal::{SigHandler, Signal, raise, signal};
use rustix::process::{DumpableBehavior, set_dumpable_behavior, set_parent_process_death_signal};

/// Keeps the token from whoever reads this process's `/proc` entry. Call it before any thread starts.
pub fn hide_token() {
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    // Root can read it all the same, and many CI jobs run as root.
    // SAFETY: `getenv` gives null or a C string in the writable environment, which no other thread reads.
    unsafe {
        let token = nix::libc::getenv(c"SHIPPY_TOKEN".as_ptr());
        if !token.is_null() {
            token.write_bytes(b'x', nix::libc::strlen(token));
        }
    }
}

/// Has the child killed when the thread that starts it ends, as killing cargo itself would.
pub fn tie_to_this_thread(command: &mut Command) {
    // SAFETY: the hook makes one system call, and allocates nothing.
    unsafe {
        command
            .pre_exec(|| Ok(set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?))
    };
}

/// Ends as the child did: by its signal, or with its code.
pub fn end_like(status: ExitStatus) -> ExitCode {
    if let Some(fatal) = status.signal().and_then(|number| Signal::try_from(number).ok()) {
        // The child's core is the one worth having.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        // SAFETY: the default action runs no code of ours.
        let _ = unsafe { signal(fatal, SigHandler::SigDfl) };
        let _ = raise(fatal);
    }
    ExitCode::from(status.code().or(status.signal().map(|number| 128 + number)).unwrap_or(1) as u8)
}
