//! What the box holds and is doing. `shippyctl status` and the metrics both show this.

use serde::{Deserialize, Serialize};

use crate::records::ShareSummary;
use crate::store_admin::Toolchain;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub blobs: u64,
    /// The size of all blobs together.
    pub bytes: u64,
    /// What counts against `limits.store_bytes`, and that limit.
    pub used_bytes: u64,
    pub limit_bytes: u64,
    pub public_results: u64,
    /// Results, claims, plans and uploads that went to make room, or because nobody used them.
    pub evictions: u64,
    /// The identity of the system files that runs use.
    pub image: String,
    pub claims: ClaimCounts,
    pub toolchains: Vec<Toolchain>,
    /// Whether this machine can run recipes. If not, only workers do.
    pub sandbox_runs: bool,
    /// What the sandbox lacks here, a sentence each.
    pub sandbox_lacks: Vec<String>,
    /// How many workers are connected.
    pub workers: u64,
    pub suspended_workers: u64,
    /// How many runs the box and its connected workers take at once.
    pub slots: u64,
    /// The runs that are ready and that no runner can take, and the first few kinds of them.
    pub stranded_runs: u64,
    pub stranded: Vec<StrandedRuns>,
    pub platforms: Vec<PlatformStatus>,
    pub activity: Activity,
    pub shares: Shares,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overflow: Option<OverflowStatus>,
}

/// A platform that a runner has, or that work has lately come from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlatformStatus {
    pub platform: shippy_unit::Platform,
    /// Those that take work now.
    pub runners: u64,
    /// Its clients' jobs that are ready to start.
    pub jobs: u64,
}

/// Runs of one share that no runner can take, and why.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StrandedRuns {
    pub holder: String,
    /// The holder's runs that are ready. More may depend on them.
    pub runs: u64,
    pub why: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OverflowStatus {
    /// What object storage holds, and how much of that is not on the disk as well.
    pub bytes: u64,
    pub only_there_bytes: u64,
    /// The error of the last request to object storage, if that failed.
    pub trouble: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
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

/// What has happened since the store started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    pub lookups: u64,
    /// Look-ups for which no result was listed. The others miss too if their client's files differ.
    pub empty_lookups: u64,
    /// Results served one at a time, which is after a look-up.
    pub hits: u64,
    /// Results served to a client that follows a plan, which needs no look-up.
    pub hits_ahead: u64,
    pub box_runs: RunCounts,
    pub worker_runs: RunCounts,
    pub audits: AuditCounts,
    /// Requests answered 507.
    pub no_room: u64,
    /// Blobs that were found damaged as they were used, and dropped.
    pub damaged_blobs: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RunCounts {
    pub succeeded: u64,
    /// The recipe gave nothing to publish.
    pub failed: u64,
    /// The runner did not finish the run.
    pub lost: u64,
    pub milliseconds: u64,
}

/// Runs that were given to a second runner.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct AuditCounts {
    pub agreed: u64,
    pub differed: u64,
    /// No second run could be finished, and the first stood alone.
    pub abandoned: u64,
}

/// The shares that are in use or have been set.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Shares {
    pub count: u64,
    pub used_bytes: u64,
    /// How many have used nine tenths of their size.
    pub nearly_full: u64,
    /// At most [`Shares::MAX_LISTED`], fullest first, and no holder twice.
    pub fullest: Vec<ShareSummary>,
}

impl Shares {
    pub const MAX_LISTED: usize = 10;
}
