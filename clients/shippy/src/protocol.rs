//! Between a wrapper and its build's agent. One connection carries one unit.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use shippy_unit::{Digest, Key, Offer};

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    /// Answered with the box's `Candidates`.
    Lookup { recipe: Digest },
    /// Answered with the `UnitResult`, once its blobs are in the local store.
    Fetch { key: Key },
    /// Cargo would keep and replay anything that a wrapper printed, so the agent prints it.
    Warn { fault: Fault, text: String },
    /// The unit is over. Comes with an [`Upload`] as a document, if it has something for the box.
    Done { unit: UnitReport },
    /// From the agent to itself: every wrapper that connected before this has been accepted.
    Last {},
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Reply {
    /// Comes with a document.
    Found {},
    Nothing {},
}

/// Each kind of fault is reported once in a build.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    LocalStore,
    Box,
    Observing,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Library,
    Check,
    Clippy,
    Macro,
    Binary,
    Test,
    BuildScript,
    BuildScriptRun,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Local,
    Box,
    Ran,
    Bypassed,
}

/// One entry of `SHIPPY_REPORT`.
#[derive(Serialize, Deserialize)]
pub struct UnitReport {
    pub package: String,
    pub kind: Kind,
    pub outcome: Outcome,
    pub reason: String,
    pub seconds: f64,
}

/// A unit that may go to the box once all that it was built from has.
#[derive(Serialize, Deserialize)]
pub struct Upload {
    pub offer: Offer,
    /// Where each blob that the offer names is on this machine.
    pub paths: BTreeMap<Digest, PathBuf>,
    pub needs: Vec<Need>,
    /// The marks to set when the box has answered.
    pub gives: Vec<Digest>,
}

/// Something that a unit was built from.
#[derive(Serialize, Deserialize)]
pub struct Need {
    /// For people.
    pub name: String,
    /// It is shared if any one of these marks is set.
    pub marks: Vec<Digest>,
}
