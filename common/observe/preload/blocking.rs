//! Decides whether a system call would block even without the observer. It covers the calls that signal(7)
//! lists as restarted with `SA_RESTART` and interrupted without. The kernel interrupts `poll`, `nanosleep`
//! and the like either way.

use crate::kernel::{self, *};
use crate::real::Arguments;

#[cfg(target_arch = "x86_64")]
const OPEN: usize = 2;
#[cfg(target_arch = "x86_64")]
const CREAT: usize = 85;

#[cfg(target_arch = "x86_64")]
const AT_FDCWD: usize = -100_isize as usize;
const F_GETFL: usize = 3;
/// `F_SETLKW` and `F_OFD_SETLKW`.
const BLOCKING_LOCKS: [u32; 2] = [7, 38];
const FUTEX_COMMAND: usize = 0x7f;
/// `FUTEX_WAIT` and `FUTEX_WAIT_BITSET`.
const FUTEX_WAITS: [usize; 2] = [0, 9];
const LOCK_NB: usize = 4;
const LOCK_UN: usize = 8;
const MSG_DONTWAIT: usize = 0x40;
const O_RDWR: usize = 2;
const O_NONBLOCK: usize = 0o4000;
const O_PATH: usize = 0o1000_0000;
const POLLIN: i16 = 1;
const POLLOUT: i16 = 4;
const S_IFMT: u32 = 0o17_0000;
const S_IFIFO: u32 = 0o1_0000;
const WNOHANG: usize = 1;

/// Whether the call would block now, if it were not observed.
///
/// # Safety
/// The arguments are what this call takes.
pub unsafe fn blocks(number: usize, [a, b, c, d, ..]: Arguments) -> bool {
    match number {
        READ | READV | PREADV2 | ACCEPT | ACCEPT4 | MQ_RECEIVE => would_block(a, POLLIN),
        WRITE | WRITEV | PWRITEV2 | CONNECT | MQ_SEND => would_block(a, POLLOUT),
        RECVFROM | RECVMMSG => d & MSG_DONTWAIT == 0 && would_block(a, POLLIN),
        RECVMSG => c & MSG_DONTWAIT == 0 && would_block(a, POLLIN),
        SENDTO | SENDMMSG => d & MSG_DONTWAIT == 0 && would_block(a, POLLOUT),
        SENDMSG => c & MSG_DONTWAIT == 0 && would_block(a, POLLOUT),
        SENDFILE => would_block(b, POLLIN) || would_block(a, POLLOUT),
        SPLICE => would_block(a, POLLIN) || would_block(c, POLLOUT),
        TEE => would_block(a, POLLIN) || would_block(b, POLLOUT),
        WAIT4 => c & WNOHANG == 0,
        WAITID => d & WNOHANG == 0,
        FLOCK => b & (LOCK_NB | LOCK_UN) == 0,
        FCNTL => BLOCKING_LOCKS.contains(&(b as u32)),
        FUTEX => FUTEX_WAITS.contains(&(b & FUTEX_COMMAND)),
        OPENAT => is_blocking_fifo_open(a, b, c),
        // SAFETY: the third argument points to a structure that begins with the flags.
        OPENAT2 => c != 0 && is_blocking_fifo_open(a, b, unsafe { *(c as *const usize) }),
        #[cfg(target_arch = "x86_64")]
        OPEN => is_blocking_fifo_open(AT_FDCWD, a, b),
        #[cfg(target_arch = "x86_64")]
        CREAT => is_blocking_fifo_open(AT_FDCWD, a, 0),
        _ => false,
    }
}

fn would_block(descriptor: usize, events: i16) -> bool {
    #[repr(C)]
    struct Poll(i32, i16, i16);
    let (mut poll, mut no_time) = (Poll(descriptor as i32, events, 0), [0_i64; 2]);
    let (poll, no_time) = ((&raw mut poll) as usize, (&raw mut no_time) as usize);
    // SAFETY: these are one `pollfd` and a `timespec`.
    unsafe {
        // `ppoll` reports a ready descriptor in preference to a signal, so `EINTR` also means "not ready".
        matches!(kernel::call(PPOLL, [poll, 1, no_time, 0, 0, 0]).wrapping_neg(), 0 | EINTR)
            && kernel::call(FCNTL, [descriptor, F_GETFL, 0, 0, 0, 0]) as usize & O_NONBLOCK == 0
    }
}

/// Whether this opens one end of a FIFO, and so waits for the other end.
fn is_blocking_fifo_open(folder: usize, path: usize, flags: usize) -> bool {
    /// Where a `struct stat` has the mode, in 32-bit words.
    const MODE: usize = if cfg!(target_arch = "x86_64") { 6 } else { 4 };
    let mut status = [0_u32; 36];
    let arguments = [folder, path, (&raw mut status) as usize, 0, 0, 0];
    flags & (O_RDWR | O_NONBLOCK | O_PATH) == 0
        // SAFETY: `status` has room for the structure, and the kernel checks the path's address.
        && unsafe { kernel::call(NEWFSTATAT, arguments) } == 0
        && status[MODE] & S_IFMT == S_IFIFO
}
