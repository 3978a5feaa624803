//! Evaluates manifests: where the roots are, and what each read would find there now. Client and sandbox both
//! use this crate, so that they compute the same keys. It runs nothing.

#![forbid(unsafe_code)]

mod context;
mod files;
mod layout;
mod memo;
pub mod names;
mod surroundings;
mod table;
mod umask;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::{fmt, io};

pub use context::BuildContext;
pub use files::{FileStatus, FileView};
pub use layout::{Layout, PUBLIC_INDEX, replace_path};
pub use memo::{Memo, system_image};
pub use names::is_common;
pub use table::Table;
pub use umask::{own_umask, umask_of};

pub type Environment = BTreeMap<OsString, OsString>;

/// Why a unit is not stored, as a clause such as "it used the network".
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Uncacheable(pub String);

impl fmt::Display for Uncacheable {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        to.write_str(&self.0)
    }
}

impl std::error::Error for Uncacheable {}

impl From<&str> for Uncacheable {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<io::Error> for Uncacheable {
    fn from(error: io::Error) -> Self {
        Self(error.to_string())
    }
}

impl From<shippy_unit::Invalid> for Uncacheable {
    fn from(invalid: shippy_unit::Invalid) -> Self {
        Self(invalid.0)
    }
}
