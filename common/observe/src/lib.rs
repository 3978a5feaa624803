//! Runs a program and reports the files, variables and system state that it and its children read.
//!
//! Files are observed through seccomp user notification, so raw system calls count too. Variables and clocks
//! are observed by a preloaded library, which reports through the same channel. Each event is delivered while
//! its system call is still blocked, so nothing that the program does later can hide it.

mod allowlist;
mod calls;
mod empty_library;
mod interaction;
mod listener;
mod loaders;
mod memory;
mod process;
#[path = "../preload/protocol.rs"]
mod protocol;
mod run;
mod spoof;
#[path = "../stable_names/agreed.rs"]
mod stable_names;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub use listener::Listener;
pub use run::{EventSink, ObserveError, Observer, RunExit, RunMode, Stream};
pub use stable_names::STABLE_TARGET;

/// The shared library that must be in a run's `LD_PRELOAD`.
pub const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));

/// A shared library with only the part of [`PRELOAD`] that acts on [`stable_names_variable`].
pub const STABLE_NAMES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stable_names.so"));

/// The variable whose lines, `stable=real`, make names in [`STABLE_TARGET`] lead to their files from any folder.
/// The first that matches wins.
pub fn stable_names_variable() -> &'static OsStr {
    OsStr::from_bytes(stable_names::VARIABLE.to_bytes())
}

/// glibc's dynamic loader, at the path that the ABI fixes. The rest of glibc is next to this link's target.
pub const LOADER: &str = if cfg!(target_arch = "x86_64") {
    "/lib64/ld-linux-x86-64.so.2"
} else {
    "/lib/ld-linux-aarch64.so.1"
};

/// What a call does with a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Reads metadata, as `stat`, `access` and `readlink` do, without opening the content.
    Stat,
    Read,
    /// A read or a metadata check by the dynamic loader.
    Load,
    Execute,
    /// Reads a folder's entries.
    List,
    /// Creates or changes a file.
    Write,
    /// Creates a directory. It has no effect if the path exists.
    MakeDir,
    /// Unlinks a path, or renames it away. It has no effect if the path is missing.
    Remove,
    /// Connects to a Unix socket.
    Connect,
}

#[derive(Debug)]
pub enum Event {
    Path {
        /// Absolute, with symlinks and `..` not yet resolved.
        path: PathBuf,
        access: Access,
        /// Whether the call follows a symlink in the last component.
        follow: bool,
        /// The calling thread, which is what `/proc/self` means in `path`.
        thread: u32,
    },
    /// An `access` call with `W_OK`. It follows the [`Event::Path`] for the same call.
    WriteAccessCheck {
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
    /// Code asked for glibc's version.
    GlibcVersion {
        reader: PathBuf,
    },
    /// A process loaded the locale that its environment names.
    Locale {
        thread: u32,
    },
    /// Code queried the system's state. A repeat from the same call site may not be reported.
    Query {
        query: SystemQuery,
        /// The program or library that made the query, if it is known.
        caller: Option<PathBuf>,
    },
    /// The process with this id has loaded [`PRELOAD`].
    Preloaded {
        process: u32,
    },
    /// A thread asked for its user or group ids. It follows the [`Event::Query`] for the same call.
    User {
        thread: u32,
    },
    /// A thread called `uname`. It follows the [`Event::Query`] for the same call.
    Host {
        thread: u32,
    },
    /// Only in a test's run.
    Interaction {
        with: Interaction,
        thread: u32,
    },
    Network,
    /// One of the run's processes is about to signal another.
    Signal,
    /// One of its processes was ended by a signal.
    Killed {
        signal: i32,
    },
    /// A failure that may not recur, such as a full disk.
    TransientFailure(String),
    /// The sandbox refused the system call with this number.
    Refused(u32),
    /// The run did something whose reads or effects cannot be observed.
    Unobservable(String),
}

/// A use of something that observing changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interaction {
    /// Reading the run's standard input, which is empty.
    Input,
    /// Asking whether one of the run's standard streams is a terminal, which none is.
    Terminal,
    Seccomp,
    Tracing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SystemQuery {
    /// The time of day.
    Clock,
    /// File metadata, real paths, the host or the user.
    HostState,
    /// The whole environment. `called_from` is the file offset of the code that called the scanning function,
    /// or 0 if it is unknown.
    Environment { called_from: u32 },
    /// The number of CPUs. The files that this thread has just read were only read to count them.
    CpuCount { thread: u32 },
}
