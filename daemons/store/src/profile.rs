//! What the store may do, and why. It executes nothing, and has no network.

use libc::*;
use shippy_confine::Allow::{self, Calls, OneOf};
use shippy_confine::{Confinement, Files, Use, basics};
use shippy_daemon::layout;

#[rustfmt::skip]
const STORE: &[Allow] = &[
    // redb locks its file, writes pages in place, and grows and shrinks it.
    Calls(&[SYS_flock, SYS_pwrite64, SYS_ftruncate]),
    // The same as for any daemon, and redb's locks on ranges.
    OneOf { call: SYS_fcntl, argument: 1, values: &[
        F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_ADD_SEALS, F_GET_SEALS,
        F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW,
    ] },
    // Blobs and toolchains get fixed modes and times.
    Calls(&[SYS_fchmod, SYS_fchmodat, SYS_utimensat]),
    // A stage is made of links.
    Calls(&[SYS_linkat, SYS_symlinkat]),
    // Copying a toolchain, or an executable blob.
    Calls(&[SYS_copy_file_range, SYS_sendfile]),
    // The same as for any daemon, and cloning a toolchain's files where the file system can.
    OneOf { call: SYS_ioctl, argument: 1, values: &[FIONBIO as _, FICLONE as _] },
    // A blob comes back from object storage through a pipe.
    Calls(&[SYS_pipe2]),
    // Whether the disk is full.
    Calls(&[SYS_statfs]),
    // The C library is found by following the link to the loader.
    Calls(&[SYS_readlinkat]),
    // Older forms of the calls above, which only x86-64 has.
    #[cfg(target_arch = "x86_64")]
    Calls(&[SYS_chmod, SYS_readlink, SYS_symlink]),
];

pub fn confinement() -> Confinement {
    let own = [layout::STORE, layout::STAGE, layout::TOOLCHAINS];
    Confinement {
        calls: vec![basics::DAEMON, basics::READS_FILES, basics::WRITES_FILES, STORE],
        // It reads the system's files for their identity.
        files: Files::default().allow(Use::Keep, own).allow(Use::Read, basics::SYSTEM_FOLDERS),
    }
}
