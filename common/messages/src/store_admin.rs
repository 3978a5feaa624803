//! The store's administration socket, on which the broker passes on what it has allowed.
//!
//! A connection carries any number of requests, each answered before the next is read. Any request
//! may be answered [`Answer::Error`].
//!
//! The `shippy-toolchain` crate does the work of the three toolchain requests.

use serde::{Deserialize, Serialize};

use crate::principal::{PrincipalId, ShareId};
use crate::records::{
    Checked, ClaimSummary, Page, ResultSummary, Selection, ShareSummary, Withdrawn, WorkerSummary,
};

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Answered [`Answer::Status`].
    Status {},
    /// Answered [`Answer::Success`] once no claim is pending or running. The broker hangs up if its
    /// own caller does. A box that can run nothing itself waits only if it `has_workers`.
    Wait { has_workers: bool },
    /// Each id with its name and pool. Answered [`Answer::Workers`].
    DescribeWorkers { workers: Vec<(PrincipalId, String, String)> },
    /// Otherwise it takes work again, also after a suspension. Answered [`Answer::Success`].
    SetWorker { worker: PrincipalId, drained: bool },
    /// Drops a principal's claims, manifests and private blobs. Answered [`Answer::Success`] only
    /// once that would survive a crash. The broker asks until then, so it must be safe to repeat.
    Forget { principal: PrincipalId },
    /// Answered [`Answer::Toolchains`].
    ListToolchains {},
    /// Answered [`Answer::Success`] at once. It carries one descriptor: a socket on which an
    /// administrator sends the files, and hears how that went (`shippy_toolchain::receive`).
    AddToolchain {},
    /// Answered [`Answer::Success`].
    RemoveToolchain { id: String },
    /// One principal's, or everyone's. Answered [`Answer::Claims`].
    ListClaims { principal: Option<PrincipalId>, after: String },
    /// Answered [`Answer::Results`].
    ListResults { selection: Selection, after: String },
    /// Answered [`Answer::Withdrawn`].
    Withdraw { selection: Selection },
    /// Answered [`Answer::Shares`].
    ListShares { after: String },
    /// Without `bytes`, the configuration decides again. Answered [`Answer::Success`].
    SetShare { share: ShareId, holder: String, bytes: Option<u64> },
    /// Answered [`Answer::Checked`].
    Check { repair: bool },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Answer {
    Success {},
    Error { msg: String },
    Status(Status),
    Toolchains { toolchains: Vec<Toolchain> },
    Claims(Page<ClaimSummary>),
    Results(Page<ResultSummary>),
    Withdrawn(Withdrawn),
    Shares(Page<ShareSummary>),
    Checked(Checked),
    Workers { workers: Vec<WorkerSummary> },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Status {
    pub blobs: u64,
    /// The size of all blobs together.
    pub bytes: u64,
    pub public_results: u64,
    /// Results, claims and uploads that went to make room, or because nobody used them.
    pub evictions: u64,
    /// The identity of the system files that runs use.
    pub image: String,
    pub claims: ClaimCounts,
    pub toolchains: Vec<Toolchain>,
    /// Whether this machine can run recipes. If not, only workers do.
    pub sandbox_runs: bool,
    /// What the sandbox lacks here, a sentence each.
    pub sandbox_lacks: Vec<String>,
    /// How many are connected.
    pub workers: u64,
    /// The first few kinds of run that no runner can take.
    pub stranded: Vec<Stranded>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overflow: Option<OverflowStatus>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stranded {
    pub holder: String,
    /// Those that are ready. More may wait behind them.
    pub runs: u64,
    pub why: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OverflowStatus {
    /// What object storage holds, and how much of that is not on the disk as well.
    pub bytes: u64,
    pub only_there_bytes: u64,
    /// Why its last use failed, if that did.
    pub trouble: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClaimCounts {
    /// Waiting to be run again.
    pub pending: u64,
    pub running: u64,
    /// The box's run gave the same bytes.
    pub matched: u64,
    /// The box's run gave other bytes.
    pub differed: u64,
    /// The box could not run it, or could not publish the run.
    pub failed: u64,
}

/// A toolchain that the box has installed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Toolchain {
    /// The BLAKE3 digest of its `bin/rustc`, in hexadecimal.
    pub id: String,
    /// What `rustc -V` printed when it was installed.
    pub version: String,
}
