//! Runs a recipe under observation and turns what was seen into a record; and gives any manifest its
//! present values. Client and sandbox both use this, so that they arrive at the same keys.

#![forbid(unsafe_code)]

mod argument_file;
mod cmake;
mod crate_search;
mod curiosity;
mod dep_info;
mod elf;
mod execute;
mod expansion;
mod harmless;
mod image;
mod instructions;
mod interpreters;
mod layout;
mod link;
mod memo;
mod messages;
mod modes;
mod names;
mod outputs;
mod own_path;
mod preloads;
mod programs;
mod recorder;
mod remap;
mod removal;
mod resolve;
mod runtime;
mod sandboxed;
mod second_run;
mod settle;
mod shortages;
mod surroundings;
mod table;
mod temporary;
mod variables;
mod writes;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::{fmt, io};

pub use argument_file::ArgumentFile;
pub use cmake::{has_a_restored_build_tree, restored_rules};
pub use curiosity::is_plain;
pub use dep_info::{named_files, named_variables, real_dep_info, rooted_dep_info};
pub use execute::{Execution, Finished, compiler, set_script_aside};
pub use image::system_image;
pub use instructions::instructions;
pub use layout::Layout;
pub use memo::Memo;
pub use modes::{own_umask, umask_of};
pub use names::is_common;
pub use own_path::may_use_its_path;
pub use remap::{FLAGS_VARIABLE, LINKS_FOLDER, REMAP_OPTION, Remap, STANDARD_LIBRARY};
pub use removal::{empty_folder, remove_tree};
pub use runtime::c_library;
pub use sandboxed::Sandboxed;
pub use second_run::{Finding, Occasion, SecondRun};
pub use surroundings::Surroundings;
pub use table::Table;

pub type Environment = BTreeMap<OsString, OsString>;

/// Why a unit is not stored, as a clause such as "it used the network".
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reason(pub String);

impl fmt::Display for Reason {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        to.write_str(&self.0)
    }
}

impl std::error::Error for Reason {}

impl From<&str> for Reason {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<io::Error> for Reason {
    fn from(error: io::Error) -> Self {
        Self(error.to_string())
    }
}

impl From<shippy_unit::Invalid> for Reason {
    fn from(invalid: shippy_unit::Invalid) -> Self {
        Self(invalid.0)
    }
}
