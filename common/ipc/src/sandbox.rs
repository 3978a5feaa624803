//! Between the store, or a worker, and the sandbox helper. One connection carries one run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shippy_unit::{FileName, Locations, Recipe, Root, Rooted};

/// Where a root lies in a run, unless its job says otherwise. No remapped path looks like these, so an output that holds one was
/// made from the real path.
pub fn path_in_run(root: Root) -> String {
    format!("/shippy-run/{root}")
}

/// The most descriptors beside one [`Reply::Files`].
pub const FILES_PER_MESSAGE: usize = 16;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Answered with [`Reply::Status`].
    Status {},
    /// Comes with a [`Job`] as a document. Hanging up ends the run.
    Run {},
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Job {
    pub recipe: Recipe,
    /// Variables beyond cargo's.
    pub variables: BTreeMap<String, Rooted>,
    /// The run's folder in the staging area. It holds one folder for each supplied root, named as
    /// the root is, and the recipe's output folder exists in it.
    pub stage: FileName,
    pub locations: Locations,
    /// See [`shippy_unit::Inputs`].
    pub hides_rust_src: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Reply {
    Status {
        /// How many runs the helper takes at once. It may be zero.
        slots: usize,
        /// Each protection or ability that this machine lacks, as a sentence.
        lacks: Vec<String>,
    },
    /// The run succeeded within its limits, and all its processes are gone. Comes with a `Record`
    /// as a document. [`Reply::Files`] follow, until there is one descriptor for each of its files.
    Finished {},
    /// The next of the record's files, in the record's order.
    Files {},
    /// The recipe gave nothing that may be published. Running it again would not help.
    Failed { reason: String },
    /// The helper could not carry out the run, through no fault of the recipe.
    Unavailable { reason: String },
}
