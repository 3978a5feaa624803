//! Runs a recipe under observation and turns what it read and made into a record. Client and sandbox both
//! use this, so that they arrive at the same manifests. It knows nothing of stores or of the box.

#![forbid(unsafe_code)]

mod cmake;
mod dep_info;
mod execution;
mod instructions;
mod modes;
mod own_path;
mod reads;
mod remap;
mod removal;
mod second_run;
mod shortages;
mod standard_library;

pub use cmake::{has_restored_build_tree, makefiles_fit};
pub use dep_info::{
    named_files, named_variables, real_dep_info, rooted_dep_info, with_prerequisite,
};
pub use execution::{
    ArgumentFile, Edit, Execution, Finished, FinishedEdit, FinishedTest, ObservingCost, Sandboxed,
    Surroundings, archive_site, compiler, rename_compiled_script,
};
pub use instructions::instructions;
pub use own_path::may_use_own_path;
pub use reads::is_plain_compilation;
pub use remap::{FLAGS_VARIABLE, LINKS_FOLDER, REMAP_OPTION, Remap};
pub use removal::{empty_folder, remove_tree};
pub use second_run::{SecondRun, Timing, Verdict};
