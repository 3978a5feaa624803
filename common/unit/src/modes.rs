//! Rules that give an output its permissions, where the umask alone does not.

use std::collections::BTreeSet;
use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Invalid, Place, RelativePath, as_text, invalid};

/// The nine permission bits, written in octal. It cannot hold setuid, setgid or the sticky bit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mode(u32);

impl Mode {
    /// The permission bits among a file's `st_mode`.
    pub fn of(bits: u32) -> Self {
        Self(bits & 0o777)
    }

    /// The mode that programs normally request at creation. A directory counts as executable.
    pub fn usual(executable: bool) -> Self {
        Self(if executable { 0o777 } else { 0o666 })
    }

    /// The bits that a umask allows, or the umask that allows these.
    pub fn complement(self) -> Self {
        Self::of(!self.0)
    }

    pub fn is_read_only(self) -> bool {
        self.bits() & 0o200 == 0
    }

    pub fn bits(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "{:03o}", self.0)
    }
}

impl FromStr for Mode {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match u32::from_str_radix(text, 8).map(Self::of) {
            Ok(mode) if mode.to_string() == text => Ok(mode),
            _ => invalid!("a mode is three octal digits"),
        }
    }
}

as_text!(Mode);

/// Whether the umask applies to the bits that a rule keeps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Masked {
    #[default]
    No,
    Yes,
    /// The two runs did not show whether the umask applies. Where it would matter, the result is unusable.
    Unknown,
}

/// How some outputs get their mode: `set | (kept & source's mode)`, with the umask applied if `masked`.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModeRule {
    /// The empty path is a script's output directory.
    pub outputs: BTreeSet<RelativePath>,
    pub set: Mode,
    pub kept: Mode,
    pub masked: Masked,
    /// The inputs that the mode may have been copied from. If their modes disagree, the result is unusable.
    pub sources: BTreeSet<Place>,
    /// Whether only the owner could read these outputs, and the umask is not known to be the cause.
    pub private: bool,
}

/// The mode to give one output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OutputMode {
    /// The mode to create the file with. The kernel applies the umask to it.
    pub requested: Mode,
    /// The bits to set regardless of the umask.
    pub forced: Mode,
}

impl OutputMode {
    pub fn usual(executable: bool) -> Self {
        Self { requested: Mode::usual(executable), forced: Mode::default() }
    }

    /// The final mode under a umask that permits the `allowed` bits.
    pub fn within(self, allowed: Mode) -> Mode {
        Mode(self.requested.0 & allowed.0 | self.forced.0)
    }
}

impl ModeRule {
    /// `source` is the mode of one of the rule's sources, if it has any. `None` if the mode is undetermined.
    pub fn mode(&self, source: Option<Mode>, umask: Mode) -> Option<OutputMode> {
        let kept = self.kept.0 & source.map_or(0o777, Mode::bits);
        (self.masked != Masked::Unknown || kept & umask.0 == 0).then_some(())?;
        let (requested, unmasked) = if self.masked == Masked::Yes { (kept, 0) } else { (0, kept) };
        Some(OutputMode { requested: Mode(requested), forced: Mode(self.set.0 | unmasked) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mode_with_more_than_permission_bits_is_refused() {
        for text in ["4755", "2755", "1777", "0755", "75", "+75", "800", ""] {
            assert!(text.parse::<Mode>().is_err(), "{text:?}");
        }
        assert_eq!("040".parse::<Mode>().map(Mode::bits), Ok(0o40));
    }
}
