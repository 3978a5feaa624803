//! What the worker may do, and why. It reaches one port, executes nothing, and writes only its cache,
//! its stages and its toolchains.

use libc::*;
use shippy_confine::Allow::{self, Calls, OneOf};
use shippy_confine::{Confinement, Files, Use, basics};
use shippy_daemon::layout;

#[rustfmt::skip]
const WORKER: &[Allow] = &[
    // Inputs and toolchains get fixed modes and times.
    Calls(&[SYS_fchmod, SYS_fchmodat, SYS_utimensat]),
    // Copying a toolchain's file where it cannot be linked.
    Calls(&[SYS_copy_file_range, SYS_sendfile]),
    OneOf { call: SYS_ioctl, argument: 1, values: &[FIONBIO as _, FICLONE as _] },
    // A compressed output's header is written last.
    Calls(&[SYS_pwrite64]),
    // An input that was never opened is staged by its size alone.
    Calls(&[SYS_ftruncate]),
    // A stage is made of links.
    Calls(&[SYS_linkat, SYS_symlinkat]),
    // Older forms of the calls above, which only x86-64 has.
    #[cfg(target_arch = "x86_64")]
    Calls(&[SYS_chmod, SYS_symlink]),
];

/// `port` is the box's.
pub fn confinement(port: u16) -> Confinement {
    // It reads the system's files for their identity.
    let files = Files::default().allow(Use::Read, basics::SYSTEM_FOLDERS);
    Confinement {
        calls: vec![
            basics::DAEMON,
            basics::READS_FILES,
            basics::WRITES_FILES,
            basics::CONNECTS_OVER_TCP,
            WORKER,
        ],
        files: files
            .allow(Use::Keep, [layout::WORKER, layout::STAGE, layout::TOOLCHAINS])
            .allow_tcp_port(port),
    }
}
