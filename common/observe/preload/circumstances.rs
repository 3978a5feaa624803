//! The ways to learn where, when and as whom a process runs, as far as a system-call filter cannot see
//! them or cannot tell whose code asks. In a disguised run they give other answers.

use core::ffi::{CStr, c_char};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::real::{Arguments, Real};
use crate::{
    agreed, program, report, reports_its_caller, rustc, settings, trouble, value_of, walk,
};

/// `CLOCK_REALTIME`, its coarse and its alarm form, and `CLOCK_TAI`.
const WALL_CLOCKS: [i32; 4] = [0, 5, 8, 11];
/// `_SC_NPROCESSORS_CONF`, `_SC_NPROCESSORS_ONLN` and `_SC_PHYS_PAGES`.
const MACHINES_SIZE: [i32; 3] = [83, 84, 85];
/// How much further behind than the clock a file from before the run is, so that its age differs too.
const SECONDS_OLDER: i64 = agreed::SECONDS_BEHIND / 11;
const GRND_INSECURE: u32 = 4;
const PATH_MAX: usize = 4096;

/// Where the owner, the group and the times are in a structure. The first time is the last change's.
struct Fields {
    ids: usize,
    times: &'static [usize],
}

const STAT: Fields =
    Fields { ids: if cfg!(target_arch = "x86_64") { 28 } else { 24 }, times: &[88, 72, 104] };
const STATX: Fields = Fields { ids: 20, times: &[112, 64, 80, 96] };

unsafe extern "C" {
    /// glibc's own `realpath`. A look-up by name can find an older one, which takes no null buffer.
    fn __realpath_chk(path: usize, real: usize, room: usize) -> isize;
    /// These two are glibc's own too, since an allocator calls them before anything can be looked up.
    safe fn __sysconf(name: i32) -> isize;
    fn rawmemchr(text: usize, byte: i32) -> usize;
    safe fn getrlimit(resource: i32, limit: &mut [u64; 2]) -> i32;
    safe fn setrlimit(resource: i32, limit: &[u64; 2]) -> i32;
}

/// Defines functions that go on to `$body`, with five of their arguments and their caller's address.
macro_rules! replace {
    ($($name:ident)* = |$real:pat, $arguments:ident, $caller:ident| $body:expr) => {$(
        const _: () = {
            reports_its_caller!($name => then, "r9", "x5");
            unsafe extern "C" fn then(a: usize, b: usize, c: usize, d: usize, e: usize, $caller: usize) -> isize {
                let ($real, $arguments) = (Real::$name, [a, b, c, d, e, 0]);
                // SAFETY: the caller's own arguments. What the call has filled can be read and changed.
                unsafe { $body }
            }
        };
    )*};
}

replace!(
    clock_gettime = |real, given, caller| match real.call(given) as i32 {
        0 if WALL_CLOCKS.contains(&(given[0] as i32)) => tell_time(given[1], caller, 0),
        outcome => outcome as isize,
    }
);
replace!(gettimeofday timespec_get = |real, given, caller| match real.call(given) as i32 {
    -1 => -1,
    outcome => tell_time(given[0], caller, outcome as isize),
});
replace!(
    time = |real, given, caller| {
        let mut now = real.call(given);
        tell_time((&raw mut now) as usize, caller, 0);
        tell_time(given[0], caller, now)
    }
);

replace!(stat stat64 lstat lstat64 fstat fstat64 = |real, given, caller| {
    tell_status(real, given, given[1], &STAT, caller)
});
replace!(fstatat fstatat64 = |real, given, caller| tell_status(real, given, given[2], &STAT, caller));
replace!(statx = |real, given, caller| tell_status(real, given, given[4], &STATX, caller));

// A program that was built for glibc before 2.33 calls these instead, with a version in front.
replace!(__xstat __xstat64 = |real, given, caller| tell_older_status(real, Real::stat, given, 2, caller));
replace!(__lxstat __lxstat64 = |real, given, caller| tell_older_status(real, Real::lstat, given, 2, caller));
replace!(__fxstat __fxstat64 = |real, given, caller| tell_older_status(real, Real::fstat, given, 2, caller));
replace!(__fxstatat __fxstatat64 = |real, given, caller| tell_older_status(real, Real::fstatat, given, 3, caller));

replace!(open open64 openat openat64 = |real, given, caller| {
    report_once(agreed::SURROUNDINGS, caller);
    trouble::unless_minus_one(real.call(given))
});
replace!(opendir getcwd readlink = |real, given, caller| {
    report_once(agreed::SURROUNDINGS, caller);
    real.call(given)
});

reports_its_caller!(realpath => resolve, "rdx", "x2");

unsafe extern "C" fn resolve(path: usize, real: usize, caller: usize) -> isize {
    report_once(agreed::SURROUNDINGS, caller);
    // SAFETY: `realpath`'s contract is that a path is a C string.
    let text = (path != 0 && real == 0).then(|| unsafe { CStr::from_ptr(path as *const c_char) });
    if let Some(copy) = text.and_then(rustc::copy_if_real) {
        return copy as isize;
    }
    // SAFETY: `realpath`'s contract is that a buffer has this room.
    unsafe {
        Real::realpath
            .call_replacement([path, real, 0])
            .unwrap_or_else(|| __realpath_chk(path, real, PATH_MAX))
    }
}

// A disguised run seems to have one processor, or two if it has just one.
replace!(
    sched_getaffinity = |real, given, caller| {
        report(agreed::PROCESSORS, 0, caller);
        let outcome = real.call(given);
        if outcome as i32 == 0 && settings().is_disguised {
            let set = core::slice::from_raw_parts_mut(given[2] as *mut u8, given[1]);
            let count: u32 = set.iter().map(|byte| byte.count_ones()).sum();
            set.fill(0);
            set.iter_mut().take(1).for_each(|first| *first = if count == 1 { 0b11 } else { 0b1 });
        }
        outcome
    }
);

reports_its_caller!(sysconf => configured, "rsi", "x1");

unsafe extern "C" fn configured(name: i32, caller: usize) -> isize {
    // SAFETY: the caller's own argument.
    let theirs = unsafe { Real::sysconf.call_replacement([name as usize, 0, 0]) };
    let value = theirs.unwrap_or_else(|| __sysconf(name));
    if !MACHINES_SIZE.contains(&name) {
        return value;
    }
    report(agreed::PROCESSORS, 0, caller);
    match (settings().is_disguised, value) {
        (false, _) => value,
        (true, 1) => 2,
        (true, _) => value / 2,
    }
}

walk::strlen_with_its_callers_frame!(measure);

unsafe extern "C" fn measure(text: usize, caller: usize, frame: usize, stack: usize) -> usize {
    walk::notice(text, caller, frame, stack);
    // SAFETY: `strlen`'s contract is that the text ends in a NUL.
    unsafe {
        Real::strlen
            .call_replacement([text, 0, 0])
            .map_or_else(|| rawmemchr(text, 0) - text, |it| it as usize)
    }
}

/// For a disguised run's first process, and so for all that it starts.
pub fn change_what_is_inherited() {
    const RLIMIT_NOFILE: i32 = 7;
    let mut limit = [0; 2];
    if getrlimit(RLIMIT_NOFILE, &mut limit) == 0 {
        limit[0] -= limit[0] / 8;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

// Rust seeds each thread's hash tables with 16 bytes, and is alone in asking for insecure ones. Generators
// often write in a table's order, and any order is right. So the runs that are compared get the same seeds.
replace!(
    getrandom = |real, given, caller| match settings().hash_seed {
        Some(seed) if given[1] == 16 && given[2] as u32 == GRND_INSECURE => {
            // Each copy of the standard library is counted apart, by its place in a page, which never moves.
            static ASKED: [AtomicUsize; 61] = [const { AtomicUsize::new(0) }; 61];
            let count = ASKED[caller % 4096 % ASKED.len()].fetch_add(1, Relaxed);
            (given[0] as *mut [i64; 2]).write_unaligned([seed, count as i64]);
            16
        }
        _ => real.call(given),
    }
);

// glibc reads the locale's variables with a `getenv` that cannot be replaced.
replace!(setlocale newlocale = |real, given, _caller| {
    if given[1] != 0 && *(given[1] as *const c_char) == 0 {
        let all = value_of(c"LC_ALL");
        let is_forced = !all.is_null() && CStr::from_ptr(all) == c"C";
        report(if is_forced { c"LC_ALL" } else { agreed::LOCALE }, 0, program() as usize);
    }
    real.call(given)
});

/// Each place in the code is reported the first time, and again only if another has taken its slot.
fn report_once(name: &'static CStr, caller: usize) {
    static REPORTED: [AtomicUsize; 251] = [const { AtomicUsize::new(0) }; 251];
    let event = caller << 1 | usize::from(name == agreed::CLOCK);
    if REPORTED[event % REPORTED.len()].swap(event, Relaxed) != event {
        report(name, 0, caller);
    }
}

/// Returns `outcome`.
///
/// # Safety
/// `seconds` is null, or points to a time that a call has just filled in.
unsafe fn tell_time(seconds: usize, caller: usize, outcome: isize) -> isize {
    report_once(agreed::CLOCK, caller);
    if seconds != 0 && settings().is_disguised {
        // SAFETY: by this function's contract.
        unsafe { *(seconds as *mut i64) -= agreed::SECONDS_BEHIND };
    }
    outcome
}

/// # Safety
/// `given` are the arguments of `older`, which fills the structure that the one at `status` points to.
unsafe fn tell_older_status(
    older: Real,
    newer: Real,
    given: Arguments,
    status: usize,
    caller: usize,
) -> isize {
    let (status, [_version, a, b, c, d, _]) = (given[status], given);
    let (real, given) = if older.exists() { (older, given) } else { (newer, [a, b, c, d, 0, 0]) };
    // SAFETY: by this function's contract. On 64-bit systems every version of the structure is the same.
    unsafe { tell_status(real, given, status, &STAT, caller) }
}

/// # Safety
/// `given` are the arguments of `real`, which fills the structure at `status`.
unsafe fn tell_status(
    real: Real,
    given: Arguments,
    status: usize,
    fields: &Fields,
    caller: usize,
) -> isize {
    report_once(agreed::SURROUNDINGS, caller);
    // SAFETY: by this function's contract. Each field lies inside the structure, and is aligned.
    unsafe {
        let (outcome, settings) = (real.call(given), settings());
        if outcome as i32 != 0 {
            return outcome;
        }
        // A file that the run has just made is a clock.
        let changed = (status + fields.times[0]) as *const i64;
        let milliseconds = i64::from(*changed.add(1).cast::<u32>() / 1_000_000);
        let is_new = (*changed).saturating_mul(1000).saturating_add(milliseconds) >= settings.began;
        if is_new {
            report_once(agreed::CLOCK, caller);
        }
        if settings.is_disguised {
            for time in fields.times.iter().map(|at| (status + at) as *mut i64) {
                *time =
                    (*time - agreed::SECONDS_BEHIND - if is_new { 0 } else { SECONDS_OLDER }).abs();
            }
            let owners = &mut *((status + fields.ids) as *mut [u32; 2]);
            for (owner, own) in owners.iter_mut().zip(settings.ids).filter(|(a, b)| **a == *b) {
                *owner = agreed::disguised_id(own);
            }
        }
        outcome
    }
}
