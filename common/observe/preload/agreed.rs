//! What the preloaded library and the observer both know.

use core::ffi::CStr;

/// The library reports as `faccessat(REPORT, name, number, address)`. No descriptor has this number, so
/// the call does nothing; but the observer sees it, and the run cannot take it back.
///
/// The name is that of a variable which is being read, and the address that of its reader's path. Or it
/// is one of the names below, which no variable has.
pub const REPORT: i32 = -0x5348;

/// The library has been loaded.
pub const LOADED: &CStr = c"";
/// Code asks for the C library's release. The address is as for a variable.
pub const C_RELEASE: &CStr = c"=release";
/// The process takes up the locale that its variables name.
pub const LOCALE: &CStr = c"=locale";
/// The code at the address learns the time of day.
pub const CLOCK: &CStr = c"=clock";
/// The code at the address asks about files, or where it is.
pub const SURROUNDINGS: &CStr = c"=surroundings";
/// The code at the address goes through the whole environment. The number is where in the same file it
/// was called from, or 0.
pub const WALK: &CStr = c"=walk";
/// The code at the address has counted the processors. Each time is reported.
pub const PROCESSORS: &CStr = c"=processors";
/// A call failed for want of something. The number is its `errno`.
pub const SHORTAGE: &CStr = c"=shortage";
/// A child ended by the signal with this number.
pub const KILLED: &CStr = c"=killed";
/// The sandbox refused the system call with this number.
pub const REFUSED: &CStr = c"=refused";

/// Holds the arguments that a C compiler is given in front of its own, one a line.
pub const C_ARGUMENTS: &CStr = c"LD_PRELOAD_C_ARGUMENTS";

/// Holds seven numbers, with a space after each: when the run began, in milliseconds since 1970; 1 in the
/// sandbox; 1 if the run is disguised; the real uid and gid; the observer's process id; and the seed of
/// hash tables.
pub const SETTINGS: &CStr = c"LD_PRELOAD_SETTINGS";

/// How far a disguised run's clocks and files are behind. Every field of a date differs. They are not
/// ahead, since a wait until a time of day would then last this long.
pub const SECONDS_BEHIND: i64 = ((437 * 24 + 13) * 60 + 31) * 60 + 17;

/// A disguised run's uid or gid. It is root's exactly if the real one is not.
pub fn disguised_id(real: u32) -> u32 {
    if real == 0 { 1000 } else { 0 }
}
