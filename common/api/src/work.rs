//! The routes by which a worker leases runs. They take a worker's token, and no other route does.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use shippy_unit::{
    Blob, BlobId, Digest, ImageId, Inputs, LeaseId, PlatformName, Recipe, Record, ToolchainId,
};

/// `POST` a [`LeaseRequest`], for a [`LeaseResponse`].
pub const LEASE: &str = "/v1/work/lease";
/// `POST` a [`Heartbeat`]. 404 means that the lease is over.
pub const HEARTBEAT: &str = "/v1/work/heartbeat";
/// `POST` a [`Heartbeat`], for the [`ToolchainFiles`] of its run. Those are then inputs of the run too.
pub const TOOLCHAIN: &str = "/v1/work/toolchain";
/// `GET` an input and `PUT` an output, with `/LEASE/DIGEST` appended.
pub const FILES: &str = "/v1/work/files";
/// `POST` a [`FinishRequest`], once the outputs are there.
pub const FINISH: &str = "/v1/work/finish";

/// How long the box keeps a [`LeaseRequest`] waiting.
pub const MAX_WAIT_SECONDS: u64 = 20;
pub const MAX_SLOTS: usize = 256;
pub const MAX_REPLICAS: usize = 1024;

/// A worker's request for a run, for one free slot.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LeaseRequest {
    pub image: ImageId,
    /// `None` stands for the box's own architecture.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<PlatformName>,
    /// Tells apart the processes that share one token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<String>,
    /// For a worker that fetches no toolchain: each that it has, with the digest of its components.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub toolchains: Option<BTreeMap<ToolchainId, Digest>>,
    /// The most runs that the worker has under way at once. With 0 it leaves, and its waiting requests are answered.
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
    /// The digest of the components of the box's copy of the recipe's toolchain.
    pub components: Digest,
    /// The [hints](Self::hint_of) of the outputs that need not be sent, since the run's claim came with them.
    #[serde(default)]
    pub held_outputs: BTreeSet<Digest>,
}

impl LeasedRun {
    /// A hint does not give its digest away, so a worker can name such an output only once it has made it.
    pub fn hint_of(output: &BlobId) -> Digest {
        Digest::of_value("held output", output)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ToolchainFiles {
    pub version: String,
    /// By their paths in the sysroot.
    pub files: BTreeMap<String, Blob>,
    /// All of the box's toolchains. A worker has no use for any other.
    pub installed: BTreeSet<ToolchainId>,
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
    /// The worker is stopping. Nothing is held against the run.
    GivenBack {},
}
