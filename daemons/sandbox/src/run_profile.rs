//! What a run may do, what its first process and the spawner may do besides, and why.

use libc::*;
use shippy_confine::Allow::{self, Calls, OneOf};
use shippy_confine::{Files, Filter, RENAMEAT, Use, basics};

use crate::file_tree::{DEVICES, TEMPORARY};
use crate::protocol::RunSpec;

/// Filters are inherited, so each allows all that the next one does.
pub struct Filters {
    pub spawner: Filter,
    pub first_process: Filter,
    /// The first refuses. The second has the preloaded library report each refusal, since a client's
    /// machine would have answered, and a run that went on without the answer may differ from its.
    pub run: [Filter; 2],
}

impl Filters {
    pub fn compile() -> anyhow::Result<Self> {
        Ok(Self {
            spawner: Filter::allowing(&[RUN, OLDER_FORMS, FIRST_PROCESS, SPAWNER])?,
            first_process: Filter::allowing(&[RUN, OLDER_FORMS, FIRST_PROCESS])?,
            run: [
                Filter::allowing(&[RUN, OLDER_FORMS])?,
                Filter::trapping_all_but(&[RUN, OLDER_FORMS, REFUSED_QUIETLY])?,
            ],
        })
    }
}

/// A second fence behind the read-only mounts.
pub fn files(spec: &RunSpec) -> Files {
    let files = Files::default().allow(Use::Execute, ["/"]).allow(Use::Device, DEVICES);
    let folders = spec.scratch_package().into_iter().chain([&spec.recipe.outputs().folder]);
    files.allow(Use::Work, folders.map(|it| spec.path(it)).chain([TEMPORARY.into()]))
}

/// Both architectures have these, but the `libc` crate names them only on x86-64.
const GETRLIMIT: c_long = if cfg!(target_arch = "x86_64") { 97 } else { 163 };
const SETRLIMIT: c_long = if cfg!(target_arch = "x86_64") { 160 } else { 164 };

/// Compilers, linkers, build scripts and the tools that they start.
///
/// Left out on purpose: mounting, namespaces, tracing, `process_vm_*`, `pidfd_getfd`, BPF, perf,
/// io_uring, keyrings and userfaultfd; `clone3`, whose flags a filter cannot read; memory files
/// and System V IPC, which hold memory that no limit counts; file handles and file notification,
/// which reach files unobserved; and changing another process's priority or processors.
#[rustfmt::skip]
const RUN: &[Allow] = &[
    // Reading and writing what is open.
    Calls(&[
        SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv,
        SYS_pwritev, SYS_preadv2, SYS_pwritev2, SYS_lseek, SYS_getdents64, SYS_fstat, SYS_fstatfs,
    ]),
    // `cp`, `cat` and Rust's `io::copy`.
    Calls(&[SYS_copy_file_range, SYS_sendfile, SYS_splice, SYS_fadvise64]),
    // Linkers size their output first; others lock or flush it.
    Calls(&[SYS_ftruncate, SYS_fallocate, SYS_flock, SYS_fsync, SYS_fdatasync]),
    // Finding files. The mounts and Landlock decide which.
    Calls(&[
        SYS_openat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_faccessat, SYS_faccessat2,
        SYS_readlinkat, SYS_getcwd, SYS_chdir, SYS_fchdir,
    ]),
    // Making and changing files. `mknodat` is for make's jobserver, which is a FIFO.
    Calls(&[
        SYS_mkdirat, SYS_mknodat, SYS_unlinkat, RENAMEAT, SYS_renameat2, SYS_linkat,
        SYS_symlinkat, SYS_truncate, SYS_umask,
    ]),
    // `cp -p`, `install`, `tar` and Python's `shutil` copy attributes, and stop at ENOSYS.
    Calls(&[
        SYS_fchmod, SYS_fchmodat, SYS_fchown, SYS_fchownat, SYS_utimensat, SYS_getxattr,
        SYS_lgetxattr, SYS_fgetxattr, SYS_listxattr, SYS_llistxattr, SYS_flistxattr, SYS_setxattr,
        SYS_fsetxattr, SYS_removexattr, SYS_fremovexattr,
    ]),
    // Descriptors and pipes.
    Calls(&[SYS_close, SYS_close_range, SYS_dup, SYS_dup3, SYS_pipe2, SYS_eventfd2]),
    // No leases, which would stall others who open a shared input, and no signals on I/O.
    OneOf { call: SYS_fcntl, argument: 1, values: &[
        F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_GETLK, F_SETLK, F_SETLKW,
        F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW, F_GETPIPE_SZ, F_SETPIPE_SZ,
    ] },
    // Asking whether a stream is a terminal, and descriptors' flags. No file system's own ioctls.
    OneOf { call: SYS_ioctl, argument: 1, values: &[
        TCGETS as _, TCGETS2 as _, TIOCGWINSZ as _, TIOCGPGRP as _, FIONREAD as _, FIONBIO as _,
        FIOCLEX as _, FIONCLEX as _,
        // The thread that installs the observing filter asks for quick wake-ups.
        SECCOMP_IOCTL_NOTIF_SET_FLAGS as _,
    ] },
    // Waiting.
    Calls(&[
        SYS_futex, SYS_ppoll, SYS_pselect6, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait,
        SYS_nanosleep, SYS_clock_nanosleep, SYS_sched_yield, SYS_restart_syscall,
    ]),
    // Memory.
    Calls(&[
        SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_msync,
        SYS_membarrier,
    ]),
    // Threads and processes, in the namespaces that the run was given.
    basics::NO_NEW_NAMESPACES,
    Calls(&[
        SYS_execve, SYS_execveat, SYS_exit, SYS_exit_group, SYS_wait4, SYS_waitid, SYS_pidfd_open,
        SYS_setpgid, SYS_setsid,
    ]),
    // The C library, for each new thread.
    Calls(&[SYS_set_tid_address, SYS_set_robust_list, SYS_rseq]),
    // Signals. The PID namespace decides whom they reach.
    Calls(&[
        SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigsuspend,
        SYS_rt_sigpending, SYS_rt_sigtimedwait, SYS_sigaltstack, SYS_kill, SYS_tkill, SYS_tgkill,
        SYS_pidfd_send_signal,
    ]),
    // Clocks, and `timeout`.
    Calls(&[
        SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday, SYS_times, SYS_getitimer,
        SYS_setitimer, SYS_timer_create, SYS_timer_settime, SYS_timer_gettime, SYS_timer_delete,
    ]),
    // A process asking about itself and the machine.
    Calls(&[
        SYS_getpid, SYS_getppid, SYS_gettid, SYS_getpgid, SYS_getsid, SYS_getuid, SYS_geteuid,
        SYS_getresuid, SYS_getgid, SYS_getegid, SYS_getresgid, SYS_getgroups, SYS_getrusage,
        SYS_getpriority, SYS_sched_getaffinity, SYS_sched_getparam, SYS_sched_getscheduler,
        SYS_sched_get_priority_max, SYS_sched_get_priority_min, SYS_getcpu, SYS_uname, SYS_sysinfo,
        SYS_getrandom,
    ]),
    // make has `posix_spawn` reset ids. Only one is mapped, so nothing can change.
    Calls(&[SYS_setresuid, SYS_setresgid, SYS_setuid, SYS_setgid]),
    // Its own rlimits only: a first process short of descriptors could misread the run's inputs.
    OneOf { call: SYS_prlimit64, argument: 0, values: &[0] },
    Calls(&[GETRLIMIT, SETRLIMIT]),
    // Not PR_SET_DUMPABLE, which would hide a process from the observer.
    OneOf { call: SYS_prctl, argument: 0, values: &[
        PR_SET_NAME, PR_GET_NAME, PR_SET_NO_NEW_PRIVS, PR_GET_NO_NEW_PRIVS, PR_SET_PDEATHSIG,
        PR_CAPBSET_READ,
    ] },
    // The observing filter is installed under this one. A further filter can only refuse more.
    OneOf { call: SYS_seccomp, argument: 0, values: &[SECCOMP_SET_MODE_FILTER as _] },
    // The observer refuses and notes all but Unix sockets. A refusal here would hide the attempt.
    Calls(&[SYS_socket]),
    // Rust's `Command` hears over a socket pair that `exec` failed.
    OneOf { call: SYS_socketpair, argument: 0, values: &[AF_UNIX] },
    // Unix sockets among the run's own processes. It can name no others.
    Calls(&[
        SYS_bind, SYS_listen, SYS_accept, SYS_accept4, SYS_connect, SYS_shutdown, SYS_sendto,
        SYS_recvfrom, SYS_sendmsg, SYS_recvmsg, SYS_getsockname, SYS_getpeername, SYS_getsockopt,
        SYS_setsockopt,
    ]),
];

/// Refusals that change nothing, because the caller then does the same in an older way.
#[rustfmt::skip]
const REFUSED_QUIETLY: &[Allow] = &[
    // The C library goes on to `clone`.
    Calls(&[SYS_clone3]),
    // `cp` goes on to copy the bytes. These are `RUN`'s own requests, and that one.
    OneOf { call: SYS_ioctl, argument: 1, values: &[
        TCGETS as _, TCGETS2 as _, TIOCGWINSZ as _, TIOCGPGRP as _, FIONREAD as _, FIONBIO as _,
        FIOCLEX as _, FIONCLEX as _, SECCOMP_IOCTL_NOTIF_SET_FLAGS as _, FICLONE as _,
    ] },
];

/// Calls that only x86-64 has.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const OLDER_FORMS: &[Allow] = &[
    // Each does what one in `RUN` does.
    Calls(&[
        SYS_open, SYS_creat, SYS_stat, SYS_lstat, SYS_access, SYS_readlink, SYS_getdents, SYS_mkdir,
        SYS_mknod, SYS_rmdir, SYS_unlink, SYS_rename, SYS_link, SYS_symlink, SYS_chmod, SYS_chown,
        SYS_lchown, SYS_utime, SYS_utimes, SYS_dup2, SYS_pipe, SYS_poll, SYS_select,
        SYS_epoll_create, SYS_epoll_wait, SYS_pause, SYS_alarm, SYS_time, SYS_fork, SYS_vfork,
        SYS_getpgrp,
    ]),
    // The loader sets the thread pointer.
    Calls(&[SYS_arch_prctl]),
];

#[cfg(not(target_arch = "x86_64"))]
const OLDER_FORMS: &[Allow] = &[];

/// What a first process needs besides, once the sandbox is built.
#[rustfmt::skip]
const FIRST_PROCESS: &[Allow] = &[
    // Receiving and answering the observing filter's notifications.
    Calls(&[SYS_ioctl, SYS_seccomp]),
    // Reading the paths that the run names, and giving a second run another host and user.
    Calls(&[SYS_process_vm_readv, SYS_process_vm_writev]),
    // Confining the run.
    Calls(&[SYS_landlock_create_ruleset, SYS_landlock_add_rule, SYS_landlock_restrict_self]),
    // Sealing the record.
    Calls(&[SYS_memfd_create, SYS_fcntl]),
];

/// What the spawner needs besides, mostly for a first process to build the sandbox with.
#[rustfmt::skip]
const SPAWNER: &[Allow] = &[
    // Making namespaces, and naming the host in them.
    Calls(&[SYS_clone, SYS_clone3, SYS_sethostname, SYS_setdomainname]),
    // Building the run's tree and entering it.
    Calls(&[
        SYS_mount, SYS_fsopen, SYS_fsconfig, SYS_fsmount, SYS_open_tree, SYS_mount_setattr,
        SYS_move_mount, SYS_pivot_root, SYS_umount2,
    ]),
    // Becoming undumpable, dropping capabilities, and letting the daemons go first.
    Calls(&[SYS_prctl, SYS_capget, SYS_capset, SYS_setpriority]),
];
