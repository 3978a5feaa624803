//! What went wrong in a run that may yet succeed: a call that failed for want of something, a child that
//! was killed, a call that the sandbox refused. A filter sees calls begin, and never how they end.

use core::ffi::c_int;

use crate::real::Real;
use crate::signals::SA_SIGINFO;
use crate::{agreed, errno, report};

const EAGAIN: i32 = 11;
const ENOSYS: isize = 38;
/// `EIO`, `ENOMEM`, `ENFILE`, `EMFILE`, `EFBIG`, `ENOSPC`, `ENOBUFS`, `ESTALE` and `EDQUOT`.
const SHORTAGES: [i32; 9] = [5, 12, 23, 24, 27, 28, 105, 116, 122];

const ANY_CHILD: usize = -1_isize as usize;
const SIGPIPE: i32 = 13;
const SIGSYS: usize = 31;
/// `CLD_KILLED` and `CLD_DUMPED`.
const BY_A_SIGNAL: [i32; 2] = [2, 3];
/// In a `siginfo_t`, counted in 32-bit words: its code, and a child's status or a call's number.
const CODE: usize = 2;
const DETAIL: usize = 6;
/// Where a `ucontext_t` has the register that holds a call's outcome.
const OUTCOME_REGISTER: usize = if cfg!(target_arch = "x86_64") { 144 } else { 184 };

/// The C library's `struct sigaction`.
#[repr(C)]
struct SignalAction {
    handler: usize,
    mask: [u64; 16],
    flags: c_int,
    restorer: usize,
}

macro_rules! replace {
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

replace!(write writev pwrite64 copy_file_range ftruncate64 mkdir = |it| unless_minus_one(it));
replace!(fflush fclose pipe pipe2 socketpair = |it| unless_minus_one(it));
replace!(fopen fopen64 = |file| (file == 0).then(|| failed_with(errno().get())));
replace!(fork = |child| (child as i32 == -1).then(|| could_not_start(errno().get())));
replace!(posix_spawn posix_spawnp pthread_create = |error| could_not_start(error as i32));
replace!(system pclose = |status| ended_with(status as i32));

/// For a call that fails with -1 and `errno`. Returns its outcome.
pub fn unless_minus_one(outcome: isize) -> isize {
    if outcome as i32 == -1 {
        failed_with(errno().get());
    }
    outcome
}

fn failed_with(error: i32) {
    if SHORTAGES.contains(&error) {
        report(agreed::SHORTAGE, error, 0);
    }
}

fn could_not_start(error: i32) {
    if error == EAGAIN { report(agreed::SHORTAGE, error, 0) } else { failed_with(error) }
}

fn ended_with(status: i32) {
    // These two mean that it exited, or has only stopped.
    if !matches!(status & 0x7f, 0 | 0x7f) {
        killed_by(status & 0x7f);
    }
}

fn killed_by(signal: i32) {
    // That is how a pipeline's writer ordinarily ends.
    if signal != SIGPIPE {
        report(agreed::KILLED, signal, 0);
    }
}

/// Has `wait` fill in a child's status, also where the caller gave no place for one.
fn wait_with(status: Option<&mut i32>, wait: impl FnOnce(usize) -> isize) -> i32 {
    let mut own = 0;
    let status = status.unwrap_or(&mut own);
    let child = wait((&raw mut *status) as usize) as i32;
    if child > 0 {
        ended_with(*status);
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
        (Real::wait3.call_replacement([status, flags, usage]))
            .unwrap_or_else(|| Real::wait4.call([ANY_CHILD, status, flags, usage, 0, 0]))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn waitpid(id: usize, status: Option<&mut i32>, flags: usize) -> i32 {
    // SAFETY: as in the C library, this is `wait4` without the usage.
    wait_with(status, |status| unsafe {
        (Real::waitpid.call_replacement([id, status, flags]))
            .unwrap_or_else(|| Real::wait4.call([id, status, flags, 0, 0, 0]))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn wait(status: Option<&mut i32>) -> i32 {
    // SAFETY: as in the C library, this is `wait4` for any child and without the usage.
    wait_with(status, |status| unsafe {
        (Real::wait.call_replacement([status, 0, 0]))
            .unwrap_or_else(|| Real::wait4.call([ANY_CHILD, status, 0, 0, 0, 0]))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn waitid(kind: usize, id: usize, about: *mut i32, flags: usize) -> i32 {
    // SAFETY: the caller's own arguments. On success, `about` is null or a whole `siginfo_t`.
    unsafe {
        let outcome = Real::waitid.call([kind, id, about as usize, flags, 0, 0]) as i32;
        if outcome == 0 && !about.is_null() && BY_A_SIGNAL.contains(&*about.add(CODE)) {
            killed_by(*about.add(DETAIL));
        }
        outcome
    }
}

/// The sandbox refuses a call with `SIGSYS`. This reports it, and has the call fail with `ENOSYS`. A
/// process that blocks the signal dies of it instead, which its parent reports.
pub fn catch_refusals() {
    unsafe extern "C" fn refused(_: c_int, about: *const i32, context: *mut u8) {
        // SAFETY: the kernel gives a `siginfo_t`, and the `ucontext_t` from which the thread goes on.
        unsafe {
            report(agreed::REFUSED, *about.add(DETAIL), 0);
            *context.add(OUTCOME_REGISTER).cast() = -ENOSYS;
        }
    }
    let handler = refused as *const () as usize;
    let action = SignalAction { handler, mask: [0; 16], flags: SA_SIGINFO as c_int, restorer: 0 };
    // SAFETY: the handler has the signature that `SA_SIGINFO` asks for.
    unsafe { Real::sigaction.call([SIGSYS, (&raw const action) as usize, 0, 0, 0, 0]) };
}
