//! BLAKE3 digests, and the two things that are named by one: blobs and keys.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Invalid, Readings, as_text, invalid};

/// A BLAKE3 hash, written as 64 lower-case hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of_bytes(bytes: &[u8]) -> Self {
        blake3::hash(bytes).into()
    }

    /// The digest of a value's JSON. `purpose` keeps values of different kinds apart.
    pub fn of_value(purpose: &str, value: &(impl Serialize + ?Sized)) -> Self {
        let json = serde_json::to_vec(&(purpose, value)).expect("every map has text keys");
        Self::of_bytes(&json)
    }
}

impl From<blake3::Hash> for Digest {
    fn from(hash: blake3::Hash) -> Self {
        Self(hash.into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        to.write_str(&blake3::Hash::from(self.0).to_hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, to)
    }
}

impl FromStr for Digest {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match blake3::Hash::from_hex(text) {
            Ok(hash) if !text.bytes().any(|digit| digit.is_ascii_uppercase()) => Ok(hash.into()),
            _ => invalid!("a digest is 64 lower-case hexadecimal digits"),
        }
    }
}

as_text!(Digest);

/// A regular file: its content and whether it can be executed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Blob {
    pub digest: Digest,
    pub executable: bool,
}

/// Names one result, and is the right to fetch it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Key(pub Digest);

impl Key {
    /// The key of the recipe with this digest, when what it reads has these values.
    pub fn new(recipe: Digest, readings: &Readings) -> Self {
        Self(Digest::of_value("key 1", &(recipe, readings)))
    }

    /// What the box lists in place of the key: it confirms a key and does not reveal one.
    pub fn hint(self) -> Digest {
        Digest::of_value("hint 1", &self)
    }
}

/// Names a recipe.
pub type RecipeId = Digest;
/// Names a file's content.
pub type BlobId = Digest;
/// Confirms a key and does not reveal it.
pub type Hint = Digest;
/// Names a toolchain: the digest of its `bin/rustc`.
pub type ToolchainId = Digest;
/// Names a system image.
pub type ImageId = Digest;
/// Names one run's lease to a worker.
pub type LeaseId = Digest;
/// Names a prefetch plan.
pub type PlanId = Digest;
/// Names a manifest.
pub type ManifestId = Digest;
