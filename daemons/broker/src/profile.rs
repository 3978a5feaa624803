//! What the broker may do, and why. It writes only its own folder, and has no network.

use libc::*;
use shippy_confine::Allow::{self, Calls};
use shippy_confine::{Confinement, Files, Use, basics};
use shippy_daemon::layout;

/// Account look-ups load NSS modules, which read files or ask their own daemon (nscd, nslcd, sssd,
/// systemd-userdbd) over a Unix socket.
#[rustfmt::skip]
const NSS: &[Allow] = &[
    // Loading a module.
    Calls(&[SYS_mmap, SYS_mprotect]),
    // Finding its files and sockets.
    Calls(&[SYS_faccessat, SYS_faccessat2, SYS_readlinkat, SYS_fstatfs, SYS_getcwd]),
    // Talking to its daemon, with a time-out.
    Calls(&[SYS_ppoll, SYS_pselect6, SYS_setsockopt, SYS_timerfd_create, SYS_timerfd_settime]),
    // Noticing that the process has forked or changed its ids.
    Calls(&[SYS_getuid, SYS_getgid, SYS_getegid, SYS_uname]),
    // Each does what one above does, and only x86-64 has them.
    #[cfg(target_arch = "x86_64")]
    Calls(&[SYS_access, SYS_readlink, SYS_poll, SYS_select]),
];

/// What those modules read, besides their own code.
const NSS_FOLDERS: [&str; 9] = [
    "/etc",
    "/proc/sys/kernel",
    "/run/systemd/userdb",
    "/run/userdb",
    "/var/cache/nscd",
    "/var/db",
    "/var/lib/extrausers",
    "/var/lib/misc",
    "/var/lib/sss",
];

pub fn confinement() -> Confinement {
    let files = Files::default().allow(Use::Keep, [layout::BROKER]).allow(Use::Read, NSS_FOLDERS);
    Confinement {
        calls: vec![basics::DAEMON, basics::READS_FILES, basics::WRITES_FILES, NSS],
        files: files.allow(Use::Read, basics::SYSTEM_FOLDERS),
    }
}
