//! What the worker may do, and why. It reaches one port, executes nothing, and writes only its cache
//! and its stages.

use libc::*;
use shippy_confine::Allow::{self, Calls};
use shippy_confine::{Confinement, Files, Use, basics};
use shippy_daemon::layout;

#[rustfmt::skip]
const WORKER: &[Allow] = &[
    // Inputs get fixed modes and times.
    Calls(&[SYS_fchmod, SYS_utimensat]),
    // A compressed blob gets its header last.
    Calls(&[SYS_pwrite64]),
    // Copying a blob.
    Calls(&[SYS_copy_file_range, SYS_sendfile]),
    // A stage is made of links.
    Calls(&[SYS_linkat, SYS_symlinkat]),
    // It does what one above does, and only x86-64 has it.
    #[cfg(target_arch = "x86_64")]
    Calls(&[SYS_symlink]),
];

/// `port` is the box's.
pub fn confinement(port: u16) -> Confinement {
    // It reads the system's files and the toolchains for their identity.
    let files = Files::default()
        .allow(Use::Read, basics::SYSTEM_FOLDERS)
        .allow(Use::List, [layout::TOOLCHAINS]);
    Confinement {
        calls: vec![
            basics::DAEMON,
            basics::READS_FILES,
            basics::WRITES_FILES,
            basics::CONNECTS_OVER_TCP,
            WORKER,
        ],
        files: files.allow(Use::Keep, [layout::WORKER, layout::STAGE]).allow_tcp_port(port),
    }
}
