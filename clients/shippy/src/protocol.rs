//! Between a wrapper and its build's agent. One connection carries one unit.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use shippy_messages::http::{Exec, Found, Keyed};
use shippy_unit::{Digest, Key, Manifest, Offer, OutputArea, Place};

use crate::store::Marks;

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    /// From the relay, with its standard output and error. After [`Reply::Nothing`] it becomes a wrapper.
    Relay {},
    /// Answered with [`Reply::CaughtUp`], once nothing that the box has withdrawn is left here.
    CatchUp { toolchain: Toolchain },
    /// Answered with what was [`Foreseen`], once its blobs are in the local store.
    Foreseen { recipe: Digest },
    /// Answered with the box's `Candidates`.
    Lookup { recipe: Digest },
    /// Answered with the `UnitResult`, once its blobs are in the local store.
    Fetch { key: Key, area: OutputArea },
    /// Answered with nothing, once no upload is under way.
    Flush {},
    /// Comes with an [`Errand`] as a document. Answered with the box's `ExecAnswer`.
    Exec {},
    /// Cargo would keep and replay anything that a wrapper printed, so the agent prints it.
    Warn { fault: Fault, text: String },
    /// The unit is over. Comes with its `Story` as a document, and then with its [`Sharing`] if it is
    /// or may be on the box.
    Done {},
    /// From the agent to itself: every wrapper that connected before this has been accepted.
    Last {},
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Reply {
    /// Comes with a document.
    Found {},
    /// `remote` stands for the box in marks.
    CaughtUp {
        remote: Digest,
    },
    Nothing {},
    /// These three are for the relay, which reads only their first letter.
    Served {},
    Missed {},
    /// The reason has been printed.
    Failed {},
}

/// Each kind of fault is reported once in a build.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    LocalStore,
    Box,
    Observing,
    Priming,
    Git,
    /// A nested cargo has another wrapper.
    Wrapper,
    /// A nested cargo's `shippy.toml` cannot be obeyed.
    Repository,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Toolchain {
    /// `None` for a compiler that is part of the operating system.
    pub root: Option<PathBuf>,
    pub digest: Digest,
}

/// A result that was fetched ahead. It is a unit's only if the unit's own key has this hint.
#[derive(Serialize, Deserialize)]
pub struct Foreseen<M = Manifest> {
    pub hint: Digest,
    pub found: Found<M>,
}

#[derive(Serialize, Deserialize)]
pub struct Sharing {
    pub trace: Trace,
    /// `None` if it came from a box. Unless it is news, it is sent only if the box has lost it.
    pub upload: Option<Box<Upload>>,
}

/// What it takes to make a unit a step of a plan.
#[derive(Serialize, Deserialize)]
pub struct Trace {
    pub unit: Keyed,
    /// The digest of its manifest, which is in the local store.
    pub manifest: Digest,
    /// Its source root, if it has one.
    pub source: Option<PathBuf>,
    pub package: Place,
    /// The mark that is set once the box has it.
    pub shared: Digest,
    /// What it is directly built from, and the marks by which others need it.
    pub needs: Vec<Need>,
    pub gives: Vec<Digest>,
    /// Whether the box's plan may lack it.
    pub is_news: bool,
}

/// Where each blob that is declared to the box is on this machine.
pub type Paths = BTreeMap<Digest, PathBuf>;

/// A unit for the box to run.
#[derive(Serialize, Deserialize)]
pub struct Errand {
    pub exec: Exec,
    pub paths: Paths,
}

/// A unit that may go to the box once all that it was built from has.
#[derive(Serialize, Deserialize)]
pub struct Upload {
    pub offer: Offer,
    pub paths: Paths,
    pub needs: Vec<Need>,
    /// The marks to set, to the recipe's digest, when the box has answered.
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

impl Need {
    pub fn is_met(&self, marks: &Marks) -> bool {
        self.marks.iter().any(|mark| marks.has(*mark))
    }
}
