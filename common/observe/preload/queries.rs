//! Interposes the functions that reveal a process's paths, the time, the machine and the user, where seccomp
//! cannot see the query or cannot tell which code made it. In a spoofed run they return fake values.

use core::ffi::{CStr, c_char};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::real::{Arguments, Real};
use crate::{
    env_scan, failures, interpose_with_caller, program, protocol, quick_realpath, redirect, report,
    settings, value_of,
};

/// `CLOCK_REALTIME`, its coarse and its alarm form, and `CLOCK_TAI`.
const WALL_CLOCKS: [i32; 4] = [0, 5, 8, 11];
/// `_SC_NPROCESSORS_CONF`, `_SC_NPROCESSORS_ONLN` and `_SC_PHYS_PAGES`.
const MACHINE_SIZE_NAMES: [i32; 3] = [83, 84, 85];
/// Files from before the run are set back by this much more than the clock, so that their age differs too.
const OLD_FILE_OFFSET_SECONDS: i64 = protocol::CLOCK_OFFSET_SECONDS / 11;
const GRND_INSECURE: u32 = 4;
const PATH_MAX: usize = 4096;

/// Byte offsets in a `stat` or `statx`: of the uid and gid, and of each timestamp, with the ctime first.
struct StatOffsets {
    ids: usize,
    times: &'static [usize],
}

const STAT: StatOffsets =
    StatOffsets { ids: if cfg!(target_arch = "x86_64") { 28 } else { 24 }, times: &[88, 72, 104] };
const STATX: StatOffsets = StatOffsets { ids: 20, times: &[112, 64, 80, 96] };

unsafe extern "C" {
    /// glibc's own `realpath`. `dlsym` can find an older version, which does not accept a null buffer.
    fn __realpath_chk(path: usize, real: usize, capacity: usize) -> isize;
    /// This and `rawmemchr` are linked directly, because an allocator calls `sysconf` and `strlen` before
    /// `dlsym` can be used.
    safe fn __sysconf(name: i32) -> isize;
    fn rawmemchr(text: usize, byte: i32) -> usize;
    safe fn getrlimit(resource: i32, limit: &mut [u64; 2]) -> i32;
    safe fn setrlimit(resource: i32, limit: &[u64; 2]) -> i32;
}

/// Exports each `$name` as `$body`, which gets the real function, five arguments and the caller's address.
macro_rules! interpose {
    ($($name:ident)* = |$real:pat, $arguments:ident, $caller:ident| $body:expr) => {$(
        const _: () = {
            interpose_with_caller!($name => then, "r9", "x5");
            unsafe extern "C" fn then(a: usize, b: usize, c: usize, d: usize, e: usize, $caller: usize) -> isize {
                let ($real, $arguments) = (Real::$name, [a, b, c, d, e, 0]);
                // SAFETY: the caller's own arguments. What the call has filled can be read and changed.
                unsafe { $body }
            }
        };
    )*};
}

interpose!(
    clock_gettime = |real, args, caller| match real.call(args) as i32 {
        0 if WALL_CLOCKS.contains(&(args[0] as i32)) => on_time(args[1], caller, 0),
        outcome => outcome as isize,
    }
);
interpose!(gettimeofday timespec_get = |real, args, caller| match real.call(args) as i32 {
    -1 => -1,
    outcome => on_time(args[0], caller, outcome as isize),
});
interpose!(
    time = |real, args, caller| {
        let mut now = real.call(args);
        on_time((&raw mut now) as usize, caller, 0);
        on_time(args[0], caller, now)
    }
);

interpose!(stat stat64 lstat lstat64 fstat fstat64 = |real, args, caller| {
    on_stat(real, args, args[1], &STAT, caller)
});
interpose!(fstatat fstatat64 = |real, args, caller| on_stat(real, args, args[2], &STAT, caller));
interpose!(statx = |real, args, caller| on_stat(real, args, args[4], &STATX, caller));

// A program built for glibc before 2.33 calls these instead, with a version as the first argument.
interpose!(__xstat __xstat64 = |real, args, caller| on_versioned_stat(real, Real::stat, args, 2, caller));
interpose!(__lxstat __lxstat64 = |real, args, caller| on_versioned_stat(real, Real::lstat, args, 2, caller));
interpose!(__fxstat __fxstat64 = |real, args, caller| on_versioned_stat(real, Real::fstat, args, 2, caller));
interpose!(__fxstatat __fxstatat64 = |real, args, caller| on_versioned_stat(real, Real::fstatat, args, 3, caller));

interpose!(open openat openat64 = |real, args, caller| {
    report_once(protocol::HOST_STATE, caller);
    failures::check_errno(real.call(args))
});
interpose!(
    open64 = |real, args, caller| {
        report_once(protocol::HOST_STATE, caller);
        let open = |path| real.call([path as usize, args[1], args[2], 0, 0, 0]);
        failures::check_errno(redirect::with_real_path(args[0] as *const c_char, value_of, open))
    }
);
interpose!(opendir getcwd readlink = |real, args, caller| {
    report_once(protocol::HOST_STATE, caller);
    real.call(args)
});

interpose_with_caller!(realpath => on_realpath, "rdx", "x2");

unsafe extern "C" fn on_realpath(path: usize, real: usize, caller: usize) -> isize {
    report_once(protocol::HOST_STATE, caller);
    // SAFETY: `realpath`'s contract is that a path is a C string.
    let text = (path != 0 && real == 0).then(|| unsafe { CStr::from_ptr(path as *const c_char) });
    if let Some(resolved) = text.and_then(quick_realpath::resolve) {
        return resolved as isize;
    }
    // SAFETY: `realpath`'s contract is that a buffer has this room.
    unsafe {
        Real::realpath
            .call_override([path, real, 0])
            .unwrap_or_else(|| __realpath_chk(path, real, PATH_MAX))
    }
}

// A spoofed run sees one CPU, or two if it really has one.
interpose!(
    sched_getaffinity = |real, args, caller| {
        report(protocol::CPU_COUNT, 0, caller);
        let outcome = real.call(args);
        if outcome as i32 == 0 && settings().is_spoofed {
            let set = core::slice::from_raw_parts_mut(args[2] as *mut u8, args[1]);
            let count: u32 = set.iter().map(|byte| byte.count_ones()).sum();
            set.fill(0);
            set.iter_mut().take(1).for_each(|first| *first = if count == 1 { 0b11 } else { 0b1 });
        }
        outcome
    }
);

interpose_with_caller!(sysconf => on_sysconf, "rsi", "x1");

unsafe extern "C" fn on_sysconf(name: i32, caller: usize) -> isize {
    // SAFETY: the caller's own argument.
    let user_override = unsafe { Real::sysconf.call_override([name as usize, 0, 0]) };
    let value = user_override.unwrap_or_else(|| __sysconf(name));
    if !MACHINE_SIZE_NAMES.contains(&name) {
        return value;
    }
    report(protocol::CPU_COUNT, 0, caller);
    match (settings().is_spoofed, value) {
        (false, _) => value,
        (true, 1) => 2,
        (true, _) => value / 2,
    }
}

env_scan::interpose_strlen!(on_strlen);

unsafe extern "C" fn on_strlen(text: usize, caller: usize, frame: usize, stack: usize) -> usize {
    env_scan::report_if_scanning(text, caller, frame, stack);
    // SAFETY: `strlen`'s contract is that the text ends in a NUL.
    unsafe {
        Real::strlen
            .call_override([text, 0, 0])
            .map_or_else(|| rawmemchr(text, 0) - text, |it| it as usize)
    }
}

/// Changes `RLIMIT_NOFILE` in a spoofed run's first process. All its children inherit the limit.
pub fn lower_descriptor_limit() {
    const RLIMIT_NOFILE: i32 = 7;
    let mut limit = [0; 2];
    if getrlimit(RLIMIT_NOFILE, &mut limit) == 0 {
        limit[0] -= limit[0] / 8;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

// Rust seeds each thread's hash tables with 16 random bytes, and nothing else asks for `GRND_INSECURE`. Code
// generators often write in a table's iteration order, and any order is correct. So runs that are to be
// compared get the same seeds.
interpose!(
    getrandom = |real, args, caller| match settings().hash_seed {
        Some(seed) if args[1] == 16 && args[2] as u32 == GRND_INSECURE => {
            // Each copy of std has its own counter, chosen by the caller's offset in its page, which ASLR keeps.
            static ASKED: [AtomicUsize; 61] = [const { AtomicUsize::new(0) }; 61];
            let count = ASKED[caller % 4096 % ASKED.len()].fetch_add(1, Relaxed);
            (args[0] as *mut [i64; 2]).write_unaligned([seed, count as i64]);
            16
        }
        _ => real.call(args),
    }
);

// glibc reads the locale's variables with an internal `getenv` that cannot be interposed.
interpose!(setlocale newlocale = |real, args, _caller| {
    if args[1] != 0 && *(args[1] as *const c_char) == 0 {
        let all = value_of(c"LC_ALL");
        let is_forced = !all.is_null() && CStr::from_ptr(all) == c"C";
        report(if is_forced { c"LC_ALL" } else { protocol::LOCALE }, 0, program() as usize);
    }
    real.call(args)
});

/// Reports a call site the first time, and again only if another call site has taken its slot in the table.
fn report_once(name: &'static CStr, caller: usize) {
    static REPORTED: [AtomicUsize; 251] = [const { AtomicUsize::new(0) }; 251];
    let event = caller << 1 | usize::from(name == protocol::CLOCK);
    if REPORTED[event % REPORTED.len()].swap(event, Relaxed) != event {
        report(name, 0, caller);
    }
}

/// Reports a read of the clock, and sets `seconds` back in a spoofed run. Returns `outcome`.
///
/// # Safety
/// `seconds` is null, or points to a time that a call has just filled in.
unsafe fn on_time(seconds: usize, caller: usize, outcome: isize) -> isize {
    report_once(protocol::CLOCK, caller);
    if seconds != 0 && settings().is_spoofed {
        // SAFETY: by this function's contract.
        unsafe { *(seconds as *mut i64) -= protocol::CLOCK_OFFSET_SECONDS };
    }
    outcome
}

/// # Safety
/// `given` are the arguments of `older`, which fills the structure that the one at `status` points to.
unsafe fn on_versioned_stat(
    older: Real,
    newer: Real,
    args: Arguments,
    status: usize,
    caller: usize,
) -> isize {
    let (status, [_version, a, b, c, d, _]) = (args[status], args);
    let (real, args) = if older.exists() { (older, args) } else { (newer, [a, b, c, d, 0, 0]) };
    // SAFETY: by this function's contract. On 64-bit systems every version of the structure is the same.
    unsafe { on_stat(real, args, status, &STAT, caller) }
}

/// # Safety
/// `given` are the arguments of `real`, which fills the structure at `status`.
unsafe fn on_stat(
    real: Real,
    args: Arguments,
    status: usize,
    fields: &StatOffsets,
    caller: usize,
) -> isize {
    report_once(protocol::HOST_STATE, caller);
    // SAFETY: by this function's contract. Each field lies inside the structure, and is aligned.
    unsafe {
        let (outcome, settings) = (real.call(args), settings());
        if outcome as i32 != 0 {
            return outcome;
        }
        // The timestamp of a file that the run has just changed reveals the current time.
        let changed = (status + fields.times[0]) as *const i64;
        let milliseconds = i64::from(*changed.add(1).cast::<u32>() / 1_000_000);
        let is_new =
            (*changed).saturating_mul(1000).saturating_add(milliseconds) >= settings.start_time_ms;
        if is_new {
            report_once(protocol::CLOCK, caller);
        }
        if settings.is_spoofed {
            for time in fields.times.iter().map(|at| (status + at) as *mut i64) {
                *time = (*time
                    - protocol::CLOCK_OFFSET_SECONDS
                    - if is_new { 0 } else { OLD_FILE_OFFSET_SECONDS })
                .abs();
            }
            let owners = &mut *((status + fields.ids) as *mut [u32; 2]);
            for (owner, own) in owners.iter_mut().zip(settings.ids).filter(|(a, b)| **a == *b) {
                *owner = protocol::spoofed_id(own);
            }
        }
        outcome
    }
}
