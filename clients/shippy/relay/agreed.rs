//! What the relay and shippy must agree on.

use core::ffi::CStr;

/// Holds the abstract name of the agent's socket.
pub const VARIABLE: &str = "SHIPPY_AGENT";
/// How the relay's path ends, and that of shippy itself. They are equally long.
pub const RELAY: &str = "fast/shippy";
pub const WHOLE: &str = "full/shippy";
/// The name under which shippy is started for a unit that the agent has looked for in vain.
pub const AFTER_A_MISS: &CStr = c"shippy-missed";
