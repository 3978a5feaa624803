//! Which kind of machine a run is from, or is made on.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{ImageId, Invalid};

/// An architecture and a system image. Two machines are of one platform if their images are the same.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Platform {
    pub name: PlatformName,
    pub image: ImageId,
}

/// The architecture, and then the distribution for people to read, as in `x86_64 debian 13`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct PlatformName(String);

impl PlatformName {
    const MAX_BYTES: usize = 64;

    fn allows(letter: char) -> bool {
        letter.is_ascii_alphanumeric() || " ._-".contains(letter)
    }

    /// For this program's architecture. What a name cannot hold is left out.
    pub fn of_distribution(distribution: &str) -> Self {
        let name = format!("{} {distribution}", std::env::consts::ARCH);
        let name: String =
            name.chars().filter(|it| Self::allows(*it)).take(Self::MAX_BYTES).collect();
        Self(name.trim_end().into())
    }

    pub fn architecture(&self) -> &str {
        self.0.split(' ').next().unwrap_or_default()
    }
}

impl TryFrom<String> for PlatformName {
    type Error = Invalid;

    fn try_from(name: String) -> Result<Self, Invalid> {
        match name.len() <= Self::MAX_BYTES && name.chars().all(Self::allows) {
            true => Ok(Self(name)),
            false => Err(Invalid(format!(
                "a platform's name has up to {} ASCII letters, digits, spaces and any of . _ -",
                Self::MAX_BYTES
            ))),
        }
    }
}

impl fmt::Display for PlatformName {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.write_str(&self.0)
    }
}

/// With enough of the image to tell two states of one distribution apart.
impl fmt::Display for Platform {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(to, "{} ({:.12})", self.name, self.image.to_string())
    }
}
