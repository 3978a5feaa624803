//! How outputs get their modes, where that is not from the umask alone.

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

    /// What a program usually asks for when it makes a file. A folder counts as executable.
    pub fn usual(executable: bool) -> Self {
        Self(if executable { 0o777 } else { 0o666 })
    }

    /// The bits that a umask allows, or the umask that allows these.
    pub fn complement(self) -> Self {
        Self::of(!self.0)
    }

    /// Whether its owner may not write.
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
    /// Neither run's umask touched the sources' bits. Where that matters, the result cannot be used.
    Unknown,
}

/// The mode of some outputs: `set`, with those of `kept` that the sources have and the umask allows.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModeRule {
    /// The empty path is a script's own folder.
    pub outputs: BTreeSet<RelativePath>,
    pub set: Mode,
    pub kept: Mode,
    pub masked: Masked,
    /// The mode was copied from one of these inputs. Where they differ in it, the result cannot be used.
    pub sources: BTreeSet<Place>,
    /// Whether the run left these outputs to their owner alone, and the umask is not known to be why.
    pub private: bool,
}

/// The mode to give one output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OutputMode {
    /// The bits to create it with, from which the kernel takes the umask.
    pub requested: Mode,
    /// The bits that it has under any umask.
    pub forced: Mode,
}

impl OutputMode {
    pub fn usual(executable: bool) -> Self {
        Self { requested: Mode::usual(executable), forced: Mode::default() }
    }

    /// The mode where a new file may have only the `allowed` bits.
    pub fn within(self, allowed: Mode) -> Mode {
        Mode(self.requested.0 & allowed.0 | self.forced.0)
    }
}

impl ModeRule {
    /// `source` is the mode of one of the sources, if the rule has any. `None` if the rule cannot tell.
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
