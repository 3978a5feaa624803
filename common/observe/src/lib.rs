//! Runs a program and reports what it and its children ask of the system.
//!
//! Files are seen through seccomp user notification, so raw system calls count too. Variables are seen
//! by a preloaded `getenv`, which reports through the same channel. Each event is delivered while its
//! call is still waiting, so nothing that a run does later can hide it.

#[path = "../preload/agreed.rs"]
mod agreed;
mod calls;
mod disguise;
mod empty_library;
mod harmless;
mod listener;
mod loaders;
mod memory;
mod process;
mod run;

use std::ffi::OsString;
use std::path::PathBuf;

pub use calls::is_known;
pub use listener::Listener;
pub use run::{CannotObserve, Ended, Observation, Setting, Stream, Witness};

/// The shared library that must be in a run's `LD_PRELOAD`.
pub const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));

/// glibc's loader, where the platform's ABI puts it. The other libraries are beside what it links to.
pub const LOADER: &str = if cfg!(target_arch = "x86_64") {
    "/lib64/ld-linux-x86-64.so.2"
} else {
    "/lib/ld-linux-aarch64.so.1"
};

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
    /// Comes after the look that it is: a call that asks whether a path may be written.
    AsksToWrite {
        path: PathBuf,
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
        thread: u32,
    },
    /// Code asked which release of the C library it runs on.
    CRelease {
        reader: PathBuf,
    },
    /// A process took up the locale that its variables name.
    Locale {
        thread: u32,
    },
    /// Code asked about its circumstances. Asking again from the same place may not be reported.
    Asked {
        about: Circumstance,
        /// The program or library that asked, if that can be told.
        asker: Option<PathBuf>,
    },
    /// The process with this id has loaded [`PRELOAD`].
    Preloaded {
        process: u32,
    },
    Network,
    /// Something went wrong that may go right next time.
    Trouble(String),
    /// The sandbox refused the system call with this number.
    Refused(u32),
    /// The run did something whose reads or effects cannot be followed.
    Unseen(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Circumstance {
    /// The time of day.
    Clock,
    /// Its files, its paths, its host or its user.
    Surroundings,
    /// All its variables. The function that asks was called from this address in its file, if that is not 0.
    Environment { called_from: u32 },
    /// How many processors there are. What this thread has just read was for that.
    Processors { thread: u32 },
}
