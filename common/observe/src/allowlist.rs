//! The system calls that the filter allows without notifying the observer. None takes a path, and none
//! affects anything but the run's own processes and open descriptors.

use libc::*;

#[rustfmt::skip]
const CALLS: &[c_long] = &[
    // Reading and writing what is open. The opening was observed.
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev,
    SYS_preadv2, SYS_pwritev2, SYS_lseek, SYS_fstat, SYS_fstatfs, SYS_fgetxattr, SYS_flistxattr,
    SYS_copy_file_range, SYS_splice, SYS_tee, SYS_vmsplice, SYS_readahead, SYS_ftruncate, SYS_fallocate,
    SYS_flock, SYS_fsync, SYS_fdatasync, SYS_syncfs, SYS_sync, SYS_ioctl, SYS_fcntl, SENDFILE, FADVISE,
    // Descriptors without a path. `inotify_add_watch` takes one, so it is not listed.
    SYS_close, SYS_close_range, SYS_dup, SYS_dup3, SYS_pipe2, SYS_eventfd2, SYS_memfd_create,
    SYS_signalfd4, SYS_timerfd_create, SYS_timerfd_settime, SYS_timerfd_gettime, SYS_inotify_init1,
    // A second run changes the working directory and the umask, which shows whether they matter.
    SYS_getcwd, SYS_fchdir, SYS_umask,
    // Waiting.
    SYS_futex, SYS_futex_waitv, SYS_ppoll, SYS_pselect6, SYS_epoll_create1, SYS_epoll_ctl,
    SYS_epoll_pwait, SYS_epoll_pwait2, SYS_nanosleep, SYS_clock_nanosleep, SYS_sched_yield,
    SYS_restart_syscall,
    // Memory. Large mappings are observed.
    SYS_brk, SYS_munmap, SYS_mprotect, SYS_madvise, SYS_msync, SYS_mincore, SYS_membarrier, SYS_mlock,
    SYS_mlock2, SYS_munlock, SYS_mlockall, SYS_munlockall, SYS_mbind, SYS_get_mempolicy,
    SYS_set_mempolicy, SYS_pkey_alloc, SYS_pkey_free, SYS_pkey_mprotect, MAP_SHADOW_STACK, MSEAL,
    // The run's own threads and processes.
    SYS_clone, SYS_clone3, SYS_exit, SYS_exit_group, SYS_wait4, SYS_waitid, SYS_setpgid, SYS_setsid,
    SYS_set_tid_address, SYS_set_robust_list, SYS_get_robust_list, SYS_rseq, SYS_prctl, SYS_seccomp,
    SYS_prlimit64, GETRLIMIT, SETRLIMIT, SYS_personality, SYS_capget,
    // Signals. `kill` and `pidfd_open`, which name another process, are observed.
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigsuspend, SYS_rt_sigpending,
    SYS_rt_sigtimedwait, SYS_sigaltstack, SYS_tkill, SYS_tgkill, SYS_pidfd_send_signal,
    // Timers and elapsed time.
    SYS_clock_getres, SYS_times, SYS_getitimer, SYS_setitimer, SYS_timer_create, SYS_timer_settime,
    SYS_timer_gettime, SYS_timer_getoverrun, SYS_timer_delete, SYS_getrusage,
    // Values that differ between any two runs, so a second run shows whether they matter.
    SYS_getpid, SYS_getppid, SYS_gettid, SYS_getpgid, SYS_getsid, SYS_getcpu, SYS_getrandom,
    // Scheduling, and the machine's size, which programs use to size thread pools.
    SYS_getpriority, SYS_setpriority, SYS_sched_getaffinity, SYS_sched_setaffinity, SYS_sched_getparam,
    SYS_sched_setparam, SYS_sched_getscheduler, SYS_sched_setscheduler, SYS_sched_getattr,
    SYS_sched_get_priority_max, SYS_sched_get_priority_min, SYS_sysinfo,
    // Sockets that are already open. `socket`, `bind` and `connect` are observed.
    SYS_socketpair, SYS_listen, SYS_accept, SYS_accept4, SYS_shutdown, SYS_sendto, SYS_recvfrom,
    SYS_sendmsg, SYS_recvmsg, SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_setsockopt,
];

/// The `libc` crate does not name these on both architectures.
const SENDFILE: c_long = if cfg!(target_arch = "x86_64") { 40 } else { 71 };
const FADVISE: c_long = if cfg!(target_arch = "x86_64") { 221 } else { 223 };
const GETRLIMIT: c_long = if cfg!(target_arch = "x86_64") { 97 } else { 163 };
const SETRLIMIT: c_long = if cfg!(target_arch = "x86_64") { 160 } else { 164 };
const MAP_SHADOW_STACK: c_long = 453;
const MSEAL: c_long = 462;

/// Older equivalents of the calls above, and `arch_prctl`, by which the loader sets the thread pointer.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const LEGACY_CALLS: &[c_long] = &[
    SYS_dup2, SYS_pipe, SYS_poll, SYS_select, SYS_epoll_create, SYS_epoll_wait, SYS_eventfd, SYS_pause,
    SYS_alarm, SYS_fork, SYS_vfork, SYS_getpgrp, SYS_inotify_init, SYS_arch_prctl,
];
#[cfg(target_arch = "aarch64")]
const LEGACY_CALLS: &[c_long] = &[];

pub fn numbers() -> impl Iterator<Item = u32> {
    CALLS.iter().chain(LEGACY_CALLS).map(|number| *number as u32)
}
