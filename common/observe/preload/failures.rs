//! Reports failures that a run may survive: a call that lacked a resource, a killed child, or a call that the
//! sandbox refused. A seccomp filter sees only the start of a call, never its result.

use core::ffi::c_int;

use crate::real::Real;
use crate::signals::SA_SIGINFO;
use crate::{errno, protocol, report};

const EAGAIN: i32 = 11;
const ENOSYS: isize = 38;
/// `EIO`, `ENOMEM`, `ENFILE`, `EMFILE`, `EFBIG`, `ENOSPC`, `ENOBUFS`, `ESTALE` and `EDQUOT`.
const RESOURCE_ERRORS: [i32; 9] = [5, 12, 23, 24, 27, 28, 105, 116, 122];

const ANY_CHILD: usize = -1_isize as usize;
const SIGPIPE: i32 = 13;
const SIGSYS: usize = 31;
/// `CLD_KILLED` and `CLD_DUMPED`.
const KILLED_CODES: [i32; 2] = [2, 3];
/// Offsets in a `siginfo_t`, in 32-bit words: of `si_code`, and of `si_status` or `si_syscall`.
const CODE: usize = 2;
const DETAIL: usize = 6;
/// The offset in a `ucontext_t` of the register with a system call's return value.
const RESULT_REGISTER_OFFSET: usize = if cfg!(target_arch = "x86_64") { 144 } else { 184 };

/// The C library's `struct sigaction`.
#[repr(C)]
struct SignalAction {
    handler: usize,
    mask: [u64; 16],
    flags: c_int,
    restorer: usize,
}

macro_rules! interpose {
    ($($name:ident)* = |$outcome:ident| $body:expr) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> isize {
            // SAFETY: the caller's own arguments.
            let $outcome = unsafe { Real::$name.call([a, b, c, d, e, f]) };
            $body;
            $outcome
        }
    )*};
}

interpose!(write writev pwrite64 copy_file_range ftruncate64 mkdir = |it| check_errno(it));
interpose!(fflush fclose pipe pipe2 socketpair = |it| check_errno(it));
interpose!(fopen fopen64 = |file| (file == 0).then(|| report_if_resource_error(errno().get())));
interpose!(fork = |child| (child as i32 == -1).then(|| report_spawn_error(errno().get())));
interpose!(posix_spawn posix_spawnp pthread_create = |error| report_spawn_error(error as i32));
interpose!(system pclose = |status| report_if_killed(status as i32));

/// Reports a resource error from a call that fails with -1 and `errno`. Returns `outcome`.
pub fn check_errno(outcome: isize) -> isize {
    if outcome as i32 == -1 {
        report_if_resource_error(errno().get());
    }
    outcome
}

fn report_if_resource_error(error: i32) {
    if RESOURCE_ERRORS.contains(&error) {
        report(protocol::RESOURCE_ERROR, error, 0);
    }
}

fn report_spawn_error(error: i32) {
    if error == EAGAIN {
        report(protocol::RESOURCE_ERROR, error, 0)
    } else {
        report_if_resource_error(error)
    }
}

fn report_if_killed(status: i32) {
    // 0 means that the child exited, and 0x7f that it only stopped.
    if !matches!(status & 0x7f, 0 | 0x7f) {
        report_signal(status & 0x7f);
    }
}

fn report_signal(signal: i32) {
    // `SIGPIPE` is the normal end of a pipeline's writer.
    if signal != SIGPIPE {
        report(protocol::KILLED, signal, 0);
    }
}

/// Calls `wait` and checks the child's status, even if the caller passed a null pointer for it.
fn wait_with(status: Option<&mut i32>, wait: impl FnOnce(usize) -> isize) -> i32 {
    let mut own = 0;
    let status = status.unwrap_or(&mut own);
    let child = wait((&raw mut *status) as usize) as i32;
    if child > 0 {
        report_if_killed(*status);
    }
    child
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn wait4(
    id: usize,
    status: Option<&mut i32>,
    flags: usize,
    usage: usize,
) -> i32 {
    // SAFETY: the caller's own arguments.
    wait_with(status, |status| unsafe { Real::wait4.call([id, status, flags, usage, 0, 0]) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn wait3(status: Option<&mut i32>, flags: usize, usage: usize) -> i32 {
    // SAFETY: as in the C library, this is `wait4` for any child.
    wait_with(status, |status| unsafe {
        (Real::wait3.call_override([status, flags, usage]))
            .unwrap_or_else(|| Real::wait4.call([ANY_CHILD, status, flags, usage, 0, 0]))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn waitpid(id: usize, status: Option<&mut i32>, flags: usize) -> i32 {
    // SAFETY: as in the C library, this is `wait4` without the usage.
    wait_with(status, |status| unsafe {
        (Real::waitpid.call_override([id, status, flags]))
            .unwrap_or_else(|| Real::wait4.call([id, status, flags, 0, 0, 0]))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn wait(status: Option<&mut i32>) -> i32 {
    // SAFETY: as in the C library, this is `wait4` for any child and without the usage.
    wait_with(status, |status| unsafe {
        (Real::wait.call_override([status, 0, 0]))
            .unwrap_or_else(|| Real::wait4.call([ANY_CHILD, status, 0, 0, 0, 0]))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn waitid(kind: usize, id: usize, about: *mut i32, flags: usize) -> i32 {
    // SAFETY: the caller's own arguments. On success, `about` is null or a whole `siginfo_t`.
    unsafe {
        let outcome = Real::waitid.call([kind, id, about as usize, flags, 0, 0]) as i32;
        if outcome == 0 && !about.is_null() && KILLED_CODES.contains(&*about.add(CODE)) {
            report_signal(*about.add(DETAIL));
        }
        outcome
    }
}

/// Installs a handler for `SIGSYS`, by which the sandbox refuses a call. The handler reports the call and
/// makes it fail with `ENOSYS`. A process that blocks the signal is killed instead, which its parent reports.
pub fn catch_refusals() {
    unsafe extern "C" fn refused(_: c_int, about: *const i32, context: *mut u8) {
        // SAFETY: the kernel gives a `siginfo_t`, and the `ucontext_t` from which the thread goes on.
        unsafe {
            report(protocol::REFUSED, *about.add(DETAIL), 0);
            *context.add(RESULT_REGISTER_OFFSET).cast() = -ENOSYS;
        }
    }
    let handler = refused as *const () as usize;
    let action = SignalAction { handler, mask: [0; 16], flags: SA_SIGINFO as c_int, restorer: 0 };
    // SAFETY: the handler has the signature that `SA_SIGINFO` asks for.
    unsafe { Real::sigaction.call([SIGSYS, (&raw const action) as usize, 0, 0, 0, 0]) };
}
