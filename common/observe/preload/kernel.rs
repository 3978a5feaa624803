//! Raw system calls that bypass the C library, and the interposed `syscall` function, which programs use for
//! calls that the C library does not wrap.

use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::real::{Arguments, ENOSYS, Real};
use crate::{errno, objects, signals};

pub const EINTR: isize = 4;
/// Return values from `-MAX_ERRNO` to -1 are errors.
const MAX_ERRNO: isize = 4095;

/// Defines each system call's number, given for x86-64 and for aarch64.
macro_rules! numbers {
    ($($name:ident $x86:literal $arm:literal)*) => {$(
        pub const $name: usize = if cfg!(target_arch = "x86_64") { $x86 } else { $arm };
    )*};
}

numbers! {
    ACCEPT 43 202          ACCEPT4 288 242        CONNECT 42 203         FACCESSAT 269 48
    FCNTL 72 25            FLOCK 73 32            FUTEX 202 98           IO_URING_SETUP 425 425
    MQ_RECEIVE 243 183     MQ_SEND 242 182        NEWFSTATAT 262 79      OPENAT 257 56
    OPENAT2 437 437        PPOLL 271 73           PREADV2 327 286        PWRITEV2 328 287
    READ 0 63              READV 19 65            RECVFROM 45 207        RECVMMSG 299 243
    RECVMSG 47 212         RT_SIGACTION 13 134    SENDFILE 40 71         SENDMMSG 307 269
    SENDMSG 46 211         SENDTO 44 206          SPLICE 275 76          TEE 276 77
    WAIT4 61 260           WAITID 247 95          WRITE 1 64             WRITEV 20 66
}

/// Makes a system call. Returns its result or the negated error, and leaves `errno` alone.
///
/// # Safety
/// The arguments are what this call takes.
pub unsafe fn call(number: usize, [a, b, c, d, e, f]: Arguments) -> isize {
    let outcome;
    // SAFETY: these are the registers that the kernel reads and changes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        core::arch::asm!(
            "syscall", inlateout("rax") number => outcome,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        core::arch::asm!(
            "svc 0", in("x8") number, inlateout("x0") a => outcome,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f, options(nostack),
        );
    }
    outcome
}

#[unsafe(no_mangle)]
#[unsafe(naked)]
pub unsafe extern "C" fn syscall() {
    #[cfg(target_arch = "x86_64")]
    core::arch::naked_asm!(
        "cmp edi, {}", "jne {}", "mov rcx, [rsp]", "jmp {}",
        const IO_URING_SETUP, sym raw_syscall, sym set_up_io_uring,
    );
    #[cfg(target_arch = "aarch64")]
    core::arch::naked_asm!(
        "cmp w0, {}", "b.eq 2f", "b {}", "2:", "mov x3, x30", "b {}",
        const IO_URING_SETUP, sym raw_syscall, sym set_up_io_uring,
    );
}

type Syscall = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize) -> isize;

unsafe extern "C" fn raw_syscall(
    number: usize,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    // SAFETY: the caller's own arguments.
    let make = || unsafe {
        if let Some(user_override) = Real::syscall.user_override() {
            return core::mem::transmute::<_, Syscall>(user_override)(number, a, b, c, d, e, f);
        }
        match call(number, [a, b, c, d, e, f]) {
            error if (-MAX_ERRNO..0).contains(&error) => fail_with(-error as i32),
            outcome => outcome,
        }
    };
    if number as u32 as usize == RT_SIGACTION { signals::while_unwrapped(a, make) } else { make() }
}

fn fail_with(error: i32) -> isize {
    errno().set(error);
    -1
}

/// I/O through io_uring cannot be observed. libuv, which CMake and Node.js use, falls back to ordinary calls
/// if the kernel lacks io_uring, so it gets `ENOSYS`. Any other code gets a real ring.
unsafe extern "C" fn set_up_io_uring(
    number: usize,
    entries: usize,
    parameters: usize,
    caller: usize,
) -> isize {
    static IN_LIBUV: AtomicUsize = AtomicUsize::new(0);
    // libuv is often linked statically, so it is recognized by the name of a variable that it reads.
    if IN_LIBUV.load(Relaxed) == caller || objects::has_text(caller, b"UV_USE_IO_URING") {
        IN_LIBUV.store(caller, Relaxed);
        return fail_with(ENOSYS);
    }
    // SAFETY: the caller's own arguments.
    unsafe { raw_syscall(number, entries, parameters, 0, 0, 0, 0) }
}
