//! The system calls that several daemons need, and why.

use libc::*;

use crate::Allow::{self, Below, Calls, OneOf, Without};
use crate::RENAMEAT;

const NEW_NAMESPACES: c_int = CLONE_NEWUSER
    | CLONE_NEWNS
    | CLONE_NEWPID
    | CLONE_NEWNET
    | CLONE_NEWIPC
    | CLONE_NEWUTS
    | CLONE_NEWCGROUP;

/// Starting threads and processes, in the namespaces that the caller has.
pub const NO_NEW_NAMESPACES: Allow =
    Without { call: SYS_clone, argument: 0, flags: NEW_NAMESPACES };

/// Every daemon: a Rust program with a tokio runtime, which talks over Unix sockets.
#[rustfmt::skip]
pub const DAEMON: &[Allow] = &[
    // Reading, writing and closing what is open.
    Calls(&[SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_lseek, SYS_close]),
    // Sizes and times. Rust uses the first, and the C library the others.
    Calls(&[SYS_statx, SYS_fstat, SYS_newfstatat]),
    // Duplicating descriptors, their flags, and the seals of documents.
    OneOf { call: SYS_fcntl, argument: 1, values: &[
        F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_ADD_SEALS, F_GET_SEALS,
    ] },
    // Making a socket non-blocking.
    OneOf { call: SYS_ioctl, argument: 1, values: &[FIONBIO as _] },
    // Documents.
    Calls(&[SYS_memfd_create]),
    // The allocator and threads' stacks. No new code.
    Calls(&[SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise]),
    Without { call: SYS_mmap, argument: 2, flags: PROT_EXEC },
    Without { call: SYS_mprotect, argument: 2, flags: PROT_EXEC },
    // Threads, and no processes.
    Allow::With { call: SYS_clone, argument: 0, flags: CLONE_THREAD },
    // The C library and Rust, as a thread starts and ends.
    Calls(&[SYS_set_robust_list, SYS_rseq, SYS_sigaltstack, SYS_sched_getaffinity, SYS_exit]),
    OneOf { call: SYS_prctl, argument: 0, values: &[PR_SET_NAME] },
    // The runtime's event loop, and locks.
    Calls(&[
        SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2, SYS_futex, SYS_sched_yield,
        SYS_restart_syscall,
    ]),
    // Clocks, where the kernel maps none into the process; and random names and hash keys.
    Calls(&[SYS_clock_gettime, SYS_clock_nanosleep, SYS_getrandom]),
    // Hearing SIGTERM.
    Calls(&[SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn]),
    // Exiting, and aborting after a panic.
    Calls(&[SYS_exit_group, SYS_getpid, SYS_gettid, SYS_tgkill]),
    // Knowing its own uid and limit on descriptors.
    Calls(&[SYS_geteuid]),
    OneOf { call: SYS_prlimit64, argument: 0, values: &[0] },
    // Unix sockets, to other daemons and to syslog.
    OneOf { call: SYS_socket, argument: 0, values: &[AF_UNIX] },
    OneOf { call: SYS_socketpair, argument: 0, values: &[AF_UNIX] },
    Calls(&[SYS_connect, SYS_accept4, SYS_getsockname, SYS_getsockopt, SYS_recvfrom, SYS_recvmsg, SYS_shutdown]),
    // With MSG_FASTOPEN, sending would connect a TCP socket.
    Without { call: SYS_sendto, argument: 3, flags: MSG_FASTOPEN },
    Without { call: SYS_sendmsg, argument: 2, flags: MSG_FASTOPEN },
    // Each does what one above does, and only x86-64 has them.
    #[cfg(target_arch = "x86_64")]
    Calls(&[SYS_epoll_wait, SYS_stat, SYS_lstat]),
];

/// Before ABI 4, Landlock lets an accepted TCP socket be connected elsewhere. No internet address
/// fits in so few bytes, and the paths of the store's and syslog's sockets do.
pub const CONNECTS_ONLY_LOCALLY: Allow =
    Below { call: SYS_connect, argument: 2, limit: size_of::<sockaddr_in>() as c_int };

/// Connecting to another machine, which the C library finds by name. Landlock decides the port.
#[rustfmt::skip]
pub const CONNECTS_OVER_TCP: &[Allow] = &[
    OneOf { call: SYS_socket, argument: 0, values: &[AF_UNIX, AF_INET, AF_INET6] },
    // A connection's delay and keep-alive, and its other end.
    Calls(&[SYS_setsockopt, SYS_getpeername]),
    // Asking a name server.
    Calls(&[SYS_ppoll, SYS_sendmmsg, SYS_uname]),
    OneOf { call: SYS_ioctl, argument: 1, values: &[FIONBIO as _, FIONREAD as _] },
    // It does what one above does, and only x86-64 has it.
    #[cfg(target_arch = "x86_64")]
    Calls(&[SYS_poll]),
];

/// Opening and listing files. Landlock decides which.
#[rustfmt::skip]
pub const READS_FILES: &[Allow] = &[
    Calls(&[SYS_openat, SYS_getdents64]),
    // rustix calls the older form, which only x86-64 has.
    #[cfg(target_arch = "x86_64")]
    Calls(&[SYS_open]),
];

/// Making, replacing and removing files and folders. Landlock decides where.
#[rustfmt::skip]
pub const WRITES_FILES: &[Allow] = &[
    Calls(&[SYS_mkdirat, SYS_unlinkat, RENAMEAT, SYS_renameat2]),
    // Making them last.
    Calls(&[SYS_fsync, SYS_fdatasync]),
    // Each does what one above does, and only x86-64 has them.
    #[cfg(target_arch = "x86_64")]
    Calls(&[SYS_mkdir, SYS_rmdir, SYS_unlink, SYS_rename]),
];

/// Where the operating system keeps its programs and libraries.
pub const SYSTEM_FOLDERS: [&str; 5] = ["/usr", "/bin", "/sbin", "/lib", "/lib64"];
