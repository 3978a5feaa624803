//! The routes by which a worker leases runs. They take a worker's token, and no other route does.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shippy_unit::{Digest, ImageId, Inputs, LeaseId, Recipe, Record, ToolchainId};

/// `POST` a [`LeaseRequest`], for a [`LeaseResponse`].
pub const LEASE: &str = "/v1/work/lease";
/// `POST` a [`Heartbeat`]. 404 means that the lease is over.
pub const HEARTBEAT: &str = "/v1/work/heartbeat";
/// `GET` an input and `PUT` an output, with `/LEASE/DIGEST` appended.
pub const FILES: &str = "/v1/work/files";
/// `POST` a [`FinishRequest`], once the outputs are there.
pub const FINISH: &str = "/v1/work/finish";

/// How long the box keeps a [`LeaseRequest`] waiting.
pub const MAX_WAIT_SECONDS: u64 = 20;
pub const MAX_SLOTS: usize = 256;

/// A worker's request for a run, for one free slot.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LeaseRequest {
    pub image: ImageId,
    /// Each toolchain of the worker's, with the digest of its components.
    pub toolchains: BTreeMap<ToolchainId, Digest>,
    /// The most runs that the worker has under way at once.
    pub slots: usize,
    /// If false, the worker only registers, and is answered [`LeaseResponse::Idle`] at once.
    pub wait: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum LeaseResponse {
    Run(Box<LeasedRun>),
    /// There is no run. `why` says what keeps this worker from getting any, if something does.
    Idle {
        why: Option<String>,
    },
}

/// A leased run. Nothing in it says whose run it is, or whether another runner has had it.
#[derive(Debug, Serialize, Deserialize)]
pub struct LeasedRun {
    pub lease: LeaseId,
    /// How long the lease lasts after each heartbeat.
    pub seconds: u32,
    pub recipe: Recipe,
    pub inputs: Inputs,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Heartbeat {
    pub lease: LeaseId,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FinishRequest {
    pub lease: LeaseId,
    pub outcome: Outcome,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Outcome {
    /// `image` is the worker's system image after the run.
    Finished { record: Box<Record>, image: ImageId },
    /// The recipe gave nothing to publish.
    Failed { reason: String },
    /// The worker could not carry out the run.
    Unavailable { reason: String },
}
