//! The protocol between the preloaded library and the observer. Both crates compile this file.

use core::ffi::CStr;

/// The library sends a report by calling `faccessat(REPORT_FD, name, number, address)`. No descriptor has
/// this number, so the call does nothing, but the observer sees it and the run cannot retract it.
///
/// For a read of a variable, `name` is the variable's, and `address` points to the path of the program or
/// library that read it. Other reports use the names below, which no variable can have.
pub const REPORT_FD: i32 = -0x5348;

/// The library has been loaded.
pub const LOADED: &CStr = c"";
/// Code asks for glibc's version. The address points to the caller's path, as for a variable.
pub const GLIBC_VERSION: &CStr = c"=release";
/// The process loads the locale that its environment names.
pub const LOCALE: &CStr = c"=locale";
/// The code at the address reads the time of day.
pub const CLOCK: &CStr = c"=clock";
/// The code at the address accesses a file, or asks for a real path.
pub const HOST_STATE: &CStr = c"=surroundings";
/// The code at the address scans the whole environment. The number is its caller's offset in the same file, or 0.
pub const ENV_SCAN: &CStr = c"=walk";
/// The code at the address has counted the CPUs. Every such call is reported, not only the first.
pub const CPU_COUNT: &CStr = c"=processors";
/// A call failed for lack of a resource. The number is its `errno`.
pub const RESOURCE_ERROR: &CStr = c"=shortage";
/// A child was killed by the signal with this number.
pub const KILLED: &CStr = c"=killed";
/// The sandbox refused the system call with this number.
pub const REFUSED: &CStr = c"=refused";

/// The variable with the arguments to put before a C compiler's own, one per line.
pub const C_ARGUMENTS: &CStr = c"LD_PRELOAD_C_ARGUMENTS";

/// The variable that configures the library. It has seven numbers, each followed by a space: the run's start
/// time in milliseconds since 1970; 1 in the sandbox; 1 if the run is spoofed; the real uid and gid; the
/// observer's process id; and the seed for hash tables.
pub const SETTINGS: &CStr = c"LD_PRELOAD_SETTINGS";

/// How far back a spoofed run's clocks and timestamps are set, chosen so that every field of a date differs.
/// They are not set forward, because a wait until an absolute time would then last this long.
pub const CLOCK_OFFSET_SECONDS: i64 = ((437 * 24 + 13) * 60 + 31) * 60 + 17;

/// The uid or gid that a spoofed run sees: root if the real one is not, and vice versa.
pub fn spoofed_id(real: u32) -> u32 {
    if real == 0 { 1000 } else { 0 }
}
