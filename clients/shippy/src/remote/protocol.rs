//! What a unit asks of its build's agent, and how that crosses the agent's socket.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use shippy_api::http::{Exec, ExecResponse, FetchedResult, UnitKey};
use shippy_inputs::Environment;
use shippy_unit::{Blob, BlobId, Digest, Hint, Key, ManifestId, Offer, OutputArea, Place};
use shippy_unit::{Read, RecipeId, RelativePath, ToolchainId, UnitResult};
use shippy_wire::document;

use crate::{history::JournalEntry, local::Marks, report::Fault};

/// [`super::Link`] has a method for each, which says what it does.
#[derive(Serialize, Deserialize)]
pub enum Request {
    CatchUp(Toolchain),
    Prefetched(RecipeId),
    Lookup(RecipeId),
    Fetch(Key, OutputArea),
    Download(Download),
    Demand(Demand),
    Flush,
    Exec(Box<ExecRequest>),
    Warn(Fault, String),
    Log(String),
    Done(Box<(JournalEntry, Option<Sharing>)>),
    RanAfterAll(Vec<Digest>),
    UploadFor(Digest, Box<Upload>),
}

/// Manifests stay JSON, so that the agent's one thread need not parse them.
#[derive(Serialize, Deserialize)]
pub enum Response {
    BoxId(Digest),
    Prefetched(Prefetched),
    Candidates(Box<RawValue>),
    Result(UnitResult),
    Downloaded(Downloaded),
    /// Whether a demand was met.
    Provided(bool),
    Exec(ExecResponse),
}

/// A datagram to the agent's socket.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Message {
    /// From the relay, with its standard output and error.
    Relay {},
    /// From a wrapper that was a relay. The reply's document is what the agent found for that relay.
    Resume {},
    /// Comes with a [`Request`] as a document. The reply's document is the [`Response`].
    Call {},
    /// Comes with a [`Request`] as a document, and gets no reply.
    Notify {},
    /// From a wrapper under plain cargo, to the user's agent. The reply's document is its build's session.
    Join {},
    /// From the agent to itself: every wrapper that connected before this has been accepted.
    Last {},
}

/// A datagram from the agent's socket.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Reply {
    /// Comes with a document, if the agent has one to give.
    Answer {},
    /// The relay exits with success.
    Served {},
    /// The relay exits with failure. The error has been printed.
    Failed {},
    /// The relay becomes a wrapper.
    Declined {},
}

/// A document of plain JSON. I-JSON refuses some characters that a file's name can have.
pub fn encode(value: &impl Serialize) -> Result<OwnedFd> {
    Ok(document::seal_bytes(&serde_json::to_vec(value)?)?)
}

/// Both ends are the same user's, so the size has no limit.
pub fn decode<T: DeserializeOwned>(document: &OwnedFd) -> Result<T> {
    let json = document::read_bytes(document, usize::MAX)?;
    // serde's own message could quote a variable's value.
    serde_json::from_slice(&json).ok().context("the document is of another version of shippy")
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Toolchain {
    /// `None` for a compiler that is part of the operating system.
    pub root: Option<PathBuf>,
    pub digest: ToolchainId,
    /// See [`crate::session::Session::cargo`].
    pub cargo: Option<u32>,
    pub flags: Option<Digest>,
}

/// A result that was fetched ahead. It is a unit's only if the unit's own key has this hint.
#[derive(Serialize, Deserialize)]
pub struct Prefetched {
    pub hint: Hint,
    pub found: FetchedResult<Box<RawValue>>,
    /// If so, its blobs have not been downloaded.
    pub is_quicker_to_run: bool,
}

/// Blobs to bring into the local store.
#[derive(Serialize, Deserialize)]
pub struct Download {
    /// The results that hold them.
    pub units: Vec<UnitKey>,
    pub blobs: Vec<Blob>,
    /// How long it would take to make them here.
    pub time_limit: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Downloaded {
    Complete,
    Incomplete,
    TooSlow,
}

/// Metadata comes first, because a library holds a copy of it that then need not be sent.
pub fn in_download_order<'a>(
    files: impl Iterator<Item = (&'a RelativePath, &'a Blob)>,
) -> Vec<Blob> {
    let (metadata, others): (Vec<_>, Vec<_>) =
        files.partition(|(path, _)| path.name().ends_with(".rmeta"));
    metadata.into_iter().chain(others).map(|(_, blob)| *blob).collect()
}

/// Deferred files that must now be in the target directory. Paths are real ones.
#[derive(Serialize, Deserialize)]
pub enum Demand {
    Path(PathBuf),
    /// Every entry of a folder.
    Listing(PathBuf),
    /// These files, and all that rustc loads along with them.
    WithDependencies(Vec<PathBuf>),
    ScriptOutputs,
    Everything,
}

/// A unit that is on the box, or may go there.
#[derive(Serialize, Deserialize)]
pub struct Sharing {
    pub plan_unit: PlanUnit,
    /// `None` if the result came from a box. One that is not new is sent only if the box has lost it.
    pub upload: Option<Box<Upload>>,
}

/// What it takes to make a unit a step of a plan.
#[derive(Serialize, Deserialize)]
pub struct PlanUnit {
    pub keyed: UnitKey,
    /// The manifest itself is in the local store.
    pub manifest: ManifestId,
    /// The folder of the unit's workspace or lone package, if it has a source root; and its path in that.
    pub source: Option<PathBuf>,
    pub workspace: RelativePath,
    /// Whether it found something in the repository around that folder, which no plan covers.
    pub reads_beside: bool,
    /// The digests of the values that it found for its variables, and for its paths in that root.
    pub seen: Vec<(Read, Digest)>,
    /// Those of the unit's cargo.
    pub flags: Option<Digest>,
    pub package: Place,
    /// Whether the package is in the checkout, and not vendored.
    pub is_member: bool,
    /// The mark that is set once the box has the result.
    pub shared: Digest,
    /// What the unit is directly built from.
    pub needs: Vec<Prerequisite>,
    /// The marks by which its dependents name it.
    pub provides: Vec<Digest>,
    /// Whether the box's plan may lack this unit.
    pub is_new: bool,
}

impl PlanUnit {
    /// What [`Self::seen`] holds for a variable of cargo's.
    pub fn variable(environment: &Environment, name: &str) -> Digest {
        Digest::of_value("variable", &environment.get(OsStr::new(name)))
    }
}

/// Where each blob that is declared to the box is on this machine.
pub type Paths = BTreeMap<BlobId, PathBuf>;

/// A unit for the box to run.
#[derive(Serialize, Deserialize)]
pub struct ExecRequest {
    pub exec: Exec,
    pub paths: Paths,
}

/// A unit that may go to the box once all that it was built from has.
#[derive(Serialize, Deserialize)]
pub struct Upload {
    pub recipe: RecipeId,
    /// `None` for a script that stays here while its dependents go.
    pub offer: Option<Offer>,
    pub paths: Paths,
    pub needs: Vec<Prerequisite>,
    /// The marks to set, to the recipe's digest, when the box has answered.
    pub provides: Vec<Digest>,
}

/// Something that a unit was built from.
#[derive(Serialize, Deserialize)]
pub struct Prerequisite {
    /// How the report names it.
    pub name: String,
    /// It is shared if any one of these marks is set.
    pub marks: Vec<Digest>,
}

impl Prerequisite {
    pub fn is_met(&self, marks: &Marks) -> bool {
        self.marks.iter().any(|mark| marks.has(*mark))
    }
}

#[cfg(test)]
mod tests {
    use shippy_wire::ijson;

    use super::*;
    use crate::relay::agreed;

    #[test]
    fn the_relay_spells_its_messages_as_the_agent_does() {
        assert!(matches!(ijson::from_slice(agreed::REQUEST.as_bytes()), Ok(Message::Relay {})));
        assert_eq!(ijson::to_vec(&Reply::Served {}).unwrap(), agreed::SERVED.as_bytes());
        assert_eq!(ijson::to_vec(&Reply::Failed {}).unwrap(), agreed::FAILED.as_bytes());
    }
}
