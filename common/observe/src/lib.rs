//! Runs a program and reports what it and its children ask of the system.
//!
//! Files are seen through seccomp user notification, so raw system calls count too. Variables are seen
//! by a preloaded `getenv`, which reports through the same channel. Each event is delivered while its
//! call is still waiting, so nothing that a run does later can hide it.

#[path = "../preload/agreed.rs"]
mod agreed;
mod calls;
mod listener;
mod process;
mod run;

use std::ffi::OsString;
use std::path::PathBuf;

pub use listener::Listener;
pub use run::{CannotObserve, Ended, Network, Observation, Stream, Witness};

/// The shared library that must be in a run's `LD_PRELOAD`.
pub const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));

/// What a call does with a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Asks what is there, without opening it for its content.
    Look,
    Read,
    /// A read or a look made by the dynamic loader.
    Load,
    Execute,
    /// Reads a folder's entries.
    List,
    /// Creates or changes a file.
    Write,
    /// Does nothing where something exists.
    MakeFolder,
    /// Does nothing where nothing exists. Also the old name in a rename.
    Remove,
    /// Connects to a Unix socket.
    Connect,
}

#[derive(Debug)]
pub enum Event {
    Path {
        /// Absolute, with its links and `..` still in it.
        path: PathBuf,
        access: Access,
        /// Whether a link in the last position is followed.
        follow: bool,
        /// The calling thread, which is what `/proc/self` means in `path`.
        thread: u32,
    },
    /// The arguments of a program that is being started.
    Arguments {
        arguments: Vec<OsString>,
        thread: u32,
    },
    Variable {
        name: OsString,
        /// The program or library whose code asked.
        reader: PathBuf,
    },
    /// Code asked which release of the C library it runs on.
    CRelease {
        reader: PathBuf,
    },
    /// A process has loaded [`PRELOAD`].
    Preloaded,
    Network,
    /// The run did something whose reads cannot be followed.
    Unseen(&'static str),
}
