//! The types that client, box and worker must agree on: a unit's recipe, manifest, key and result. Nothing
//! here does I/O. Every type is validated when parsed, so any value is well formed, whoever sent it.

#![forbid(unsafe_code)]

mod claim;
mod digest;
mod kind;
mod locations;
mod manifest;
mod modes;
mod place;
mod platform;
mod reason;
mod recipe;
mod result;
mod rooted;
pub mod rust_src;
pub mod rustc;
mod site;
mod surrounding;
pub mod variables;

pub use claim::{Input, Inputs, Offer};
pub use digest::{
    Blob, BlobId, Digest, Hint, ImageId, Key, LeaseId, ManifestId, PlanId, RecipeId, ToolchainId,
};
pub use kind::{Policy, UnitKind};
pub use locations::Locations;
pub use manifest::{EntryKind, Manifest, Read, Readings, Unopened, Value};
pub use modes::{Masked, Mode, ModeRule, OutputMode};
pub use place::{FileName, Place, RelativePath, Root};
pub use platform::{Platform, PlatformName};
pub use reason::Reason;
pub use recipe::{Action, Driver, OutputArea, Recipe, RecipeFields};
pub use result::{Record, UnitResult};
pub use rooted::Rooted;
/// Prefixes whose `bin` and `lib` belong to the whole operating system. A compiler there has no root of its own.
pub const SHARED_PREFIXES: [&str; 3] = ["/usr", "/usr/local", "/"];

pub use site::{DocumentedCrate, Site};
pub use surrounding::Surrounding;

/// Why a value is not well formed. Anything quoted in it is escaped.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

macro_rules! invalid {
    ($($message:tt)*) => { Err($crate::Invalid(format!($($message)*))) };
}
pub(crate) use invalid;

/// Serializes a type through its `Display` and `FromStr`.
macro_rules! as_text {
    ($name:ty) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use as_text;
