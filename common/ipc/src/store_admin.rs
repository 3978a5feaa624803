//! The store's administration socket, on which the broker passes on what it has allowed.
//!
//! A connection carries any number of requests, each answered before the next is read. Any request
//! may be answered [`Answer::Error`].
//!
//! The `shippy-toolchain` crate does the work of the three toolchain requests.

use serde::{Deserialize, Serialize};

use crate::principal::{PrincipalId, ShareId};
use crate::records::{
    CheckReport, ClaimSummary, Page, ResultSummary, Selection, ShareSummary, WithdrawalCounts,
    WorkerSummary,
};
use crate::status::Status;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Answered [`Answer::Status`].
    Status {},
    /// Answered [`Answer::Metrics`].
    Metrics {},
    /// Answered [`Answer::Success`] once no claim is pending or running. The broker hangs up if its
    /// own caller does. A box that can run nothing itself waits only if it `has_workers`.
    Wait { has_workers: bool },
    /// Gives each worker's id, name and pool. Answered [`Answer::Workers`].
    DescribeWorkers { workers: Vec<(PrincipalId, String, String)> },
    /// One worker's first `count` replicas whose names sort after `after`. Answered [`Answer::Workers`].
    DescribeReplicas { worker: PrincipalId, pool: String, after: String, count: usize },
    /// Unless `drained`, the worker gets runs again, also after a suspension. Answered [`Answer::Success`].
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
    /// One principal's claims, or everyone's. Answered [`Answer::Claims`].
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
    Status(Box<Status>),
    Metrics { text: String },
    Toolchains { toolchains: Vec<Toolchain> },
    Claims(Page<ClaimSummary>),
    Results(Page<ResultSummary>),
    Withdrawn(WithdrawalCounts),
    Shares(Page<ShareSummary>),
    Checked(CheckReport),
    Workers { workers: Vec<WorkerSummary> },
}

/// A toolchain that the box has installed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Toolchain {
    /// The BLAKE3 digest of its `bin/rustc`, in hexadecimal.
    pub id: String,
    /// What `rustc -V` printed when it was installed.
    pub version: String,
}
