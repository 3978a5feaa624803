//! What a process gives up: capabilities, files (Landlock) and system calls (seccomp).
//!
//! Each daemon's `profile.rs` says what it keeps, and why. [`basics`] has what all of them need.

#![forbid(unsafe_code)]

pub mod basics;
mod calls;
mod files;

use std::io;

use anyhow::{Context, ensure};
use rustix::thread::{CapabilitySet, CapabilitySets};

pub use calls::{Allow, Filter, RENAMEAT};
pub use files::{Files, Use};

/// All that a daemon may do.
pub struct Confinement {
    pub calls: Vec<&'static [Allow]>,
    pub files: Files,
}

impl Confinement {
    /// For a daemon that only connects to this TCP port, and resolves names for that.
    pub fn for_client_of(port: u16) -> Self {
        Self {
            calls: vec![basics::DAEMON, basics::READS_FILES, basics::CONNECTS_OVER_TCP],
            files: Files::default().allow_tcp_port(port),
        }
    }

    /// Binds the whole process, for good. It must not have started a thread.
    pub fn apply(&self) -> anyhow::Result<()> {
        let apply = || {
            ensure!(has_one_thread()?, "a thread has already been started");
            self.apply_to_this_thread()
        };
        apply().context("cannot confine itself, and so stops")
    }

    /// Binds this thread, and all that it starts.
    pub fn apply_to_this_thread(&self) -> anyhow::Result<()> {
        drop_capabilities().context("cannot drop capabilities")?;
        self.files.restrict()?;
        Filter::allowing(&self.calls)?.apply().context("cannot install a seccomp filter")
    }
}

pub fn has_one_thread() -> io::Result<bool> {
    Ok(std::fs::read_dir("/proc/self/task")?.count() == 1)
}

/// Drops this thread's capabilities, and sets `no_new_privs` so that no program brings any back.
pub fn drop_capabilities() -> io::Result<()> {
    if rustix::thread::capabilities(None)?.effective.contains(CapabilitySet::SETPCAP) {
        empty_the_bounding_set()?;
    }
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, sets)?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}

pub fn empty_the_bounding_set() -> io::Result<()> {
    for bit in 0..u64::BITS {
        let capability = CapabilitySet::from_bits_retain(1 << bit);
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            // Past the last one that this kernel knows.
            Err(rustix::io::Errno::INVAL) => break,
            outcome => outcome?,
        }
    }
    Ok(())
}
