//! BLAKE3 digests, and the identifiers built on them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Invalid, Readings, as_text, invalid};

/// Defines distinct types of BLAKE3 hash, each written as 64 lower-case hexadecimal digits.
macro_rules! digest_types {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub [u8; 32]);

        impl $name {
            pub fn of_bytes(bytes: &[u8]) -> Self {
                blake3::hash(bytes).into()
            }

            /// The digest of a value's JSON. `purpose` keeps values of different kinds apart.
            pub fn of_value(purpose: &str, value: &(impl Serialize + ?Sized)) -> Self {
                let json = serde_json::to_vec(&(purpose, value)).expect("every map has text keys");
                Self::of_bytes(&json)
            }
        }

        impl From<blake3::Hash> for $name {
            fn from(hash: blake3::Hash) -> Self {
                Self(hash.into())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
                to.write_str(&blake3::Hash::from(self.0).to_hex())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
                fmt::Display::fmt(self, to)
            }
        }

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                parse_hex(text).map(Self::from)
            }
        }

        as_text!($name);
    )*};
}

fn parse_hex(text: &str) -> Result<blake3::Hash, Invalid> {
    match blake3::Hash::from_hex(text) {
        Ok(hash) if !text.bytes().any(|digit| digit.is_ascii_uppercase()) => Ok(hash),
        _ => invalid!("a digest is 64 lower-case hexadecimal digits"),
    }
}

digest_types! {
    /// A hash that is none of the ids below.
    Digest,
    /// Identifies a recipe.
    RecipeId,
    /// Identifies a manifest.
    ManifestId,
    /// The digest of a file's content.
    BlobId,
    /// See [`Key::hint`].
    Hint,
    /// The digest of a toolchain's `bin/rustc`.
    ToolchainId,
    /// Identifies a system image.
    ImageId,
    /// Identifies the lease of one run to a worker.
    LeaseId,
    /// The name under which a prefetch plan is stored.
    PlanId,
}

/// A regular file: its content and whether it can be executed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Blob {
    pub digest: BlobId,
    pub executable: bool,
}

/// Identifies one result. Knowing a key is the permission to fetch that result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Key(pub Digest);

impl Key {
    pub fn new(recipe: RecipeId, readings: &Readings) -> Self {
        Self(Digest::of_value("key 1", &(recipe, readings)))
    }

    /// A one-way hash that the box lists instead of the key. A client can check its own key against it.
    pub fn hint(self) -> Hint {
        Hint::of_value("hint 1", &self)
    }
}
