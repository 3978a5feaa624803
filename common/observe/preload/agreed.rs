//! What the preloaded library and the observer both know.

/// The library reports a read as `faccessat(REPORT, name, 0, reader)`. No descriptor has this number,
/// so the call does nothing; but the observer sees it, and the run cannot take it back. An empty name
/// says that the library was loaded.
pub const REPORT: i32 = -0x5348;

/// Holds the arguments that a C compiler is given in front of its own, one a line.
pub const C_ARGUMENTS: &core::ffi::CStr = c"LD_PRELOAD_C_ARGUMENTS";

/// Reported in a variable's place, when code asks for the C library's release. No variable has this name.
pub const C_RELEASE: &core::ffi::CStr = c"=release";
