//! What the libraries that redirect stable names agree on with whoever preloads them.

use core::ffi::CStr;

/// The variable with a line `stable=real` for each folder. Each stable name starts with [`STABLE_TARGET`], and the
/// first that matches wins.
pub const VARIABLE: &CStr = c"LD_PRELOAD_STABLE_NAMES";
/// The stable name of the target directory.
pub const STABLE_TARGET: &str = "/proc/self/cwd/target";
