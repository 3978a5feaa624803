//! The variables by which the primer tells the library what to divert.

use core::ffi::CStr;

/// The output folder, as the compiler's command spells it.
pub const FROM: &CStr = c"SHIPPY_DIVERT_FROM";
pub const TO: &CStr = c"SHIPPY_DIVERT_TO";
/// How the names of the unit's own files begin.
pub const STEM: &CStr = c"SHIPPY_DIVERT_STEM";
