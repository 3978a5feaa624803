//! What the store can tell an administrator about claims, results, shares, workers and its own health.
//!
//! A list comes a page at a time. While a page has a `next`, ask again `after` it.

use serde::{Deserialize, Serialize};
use shippy_unit::BlobId;

use crate::principal::Job;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page<T> {
    pub rows: Vec<T>,
    pub next: Option<String>,
}

/// How a claim compares with the box's result. A difference is no proof of a lie.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "verdict", content = "why", rename_all = "snake_case")]
pub enum Verdict {
    Pending,
    Matched,
    Differed(String),
    Failed(String),
}

impl Verdict {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Matched => "matched",
            Self::Differed(_) => "differed",
            Self::Failed(_) => "failed",
        }
    }

    pub fn why(&self) -> Option<&str> {
        match self {
            Self::Pending | Self::Matched => None,
            Self::Differed(why) | Self::Failed(why) => Some(why),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClaimSummary {
    pub principal: String,
    pub unit: String,
    /// When it was sent.
    pub time: u64,
    #[serde(flatten)]
    pub verdict: Verdict,
}

/// Who or what made a public result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Producer {
    /// The box's own sandbox.
    Box {},
    /// A trusted principal, by the name that it had then.
    Principal {
        name: String,
    },
    Worker {
        name: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResultSummary {
    pub unit: String,
    pub maker: Producer,
    /// The runner that audited the result, and agreed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconded_by: Option<Producer>,
    /// The principal whose claim or request led to the run.
    pub asked_by: Option<String>,
    /// When it was published.
    pub time: u64,
    /// This and all below are missing for a result that the first release published.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub package: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The size of its files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// The id of the token that uploaded it, or that asked for its run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    #[serde(flatten)]
    pub job: Job,
}

/// Selects the public results that meet every condition given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maker: Option<Producer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub asked_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub package: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    /// A commit's id, or its start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
}

impl Selection {
    pub fn picks(&self, result: &ResultSummary) -> bool {
        let is =
            |wanted: &Option<String>, found: &Option<String>| wanted.is_none() || wanted == found;
        let Job { repository, commit, job } = &result.job;
        // A unit's name begins with its package's. A result of unknown version may be of the one that is sought.
        let package = result.package.as_deref().or(result.unit.split(' ').next());
        self.package.as_deref().is_none_or(|it| Some(it) == package)
            && (result.version.is_none() && self.package.is_some()
                || is(&self.version, &result.version))
            && self.min_bytes <= result.bytes
            && is(&self.token, &result.token)
            && is(&self.repository, repository)
            && self
                .commit
                .as_ref()
                .is_none_or(|start| commit.as_ref().is_some_and(|it| it.starts_with(start)))
            && is(&self.job, job)
            && self
                .maker
                .as_ref()
                .is_none_or(|it| *it == result.maker || Some(it) == result.seconded_by.as_ref())
            && (self.asked_by.is_none() || self.asked_by == result.asked_by)
            && (self.since.unwrap_or(0)..=self.until.unwrap_or(u64::MAX)).contains(&result.time)
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct WithdrawalCounts {
    /// The results that the selection matched.
    pub results: u64,
    /// The results that were built on those.
    pub dependents: u64,
    /// Results of either kind that the box no longer stored. Clients may have had copies.
    pub evicted: u64,
    /// Whether clients are told to drop all their results, since the box cannot name every one.
    pub everything: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShareSummary {
    /// A principal's name, or [`ShareSummary::GUESTS`].
    pub holder: String,
    pub used_bytes: u64,
    pub limit_bytes: u64,
}

impl ShareSummary {
    /// The holder of the guests' share. No principal can have this name.
    pub const GUESTS: &str = "guests:";

    /// From 0 to 1, or more once it has been made smaller than what it holds.
    pub fn fullness(&self) -> f64 {
        self.used_bytes as f64 / self.limit_bytes.max(1) as f64
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerSummary {
    pub worker: String,
    pub pool: String,
    pub state: WorkerState,
    /// Its runs under way, and how many it takes at once.
    pub running: usize,
    pub slots: usize,
    /// The runs that it has had since the store started.
    pub runs: u64,
    pub record: AuditRecord,
    /// Of a replica that is connected.
    pub platform: Option<shippy_unit::Platform>,
    /// How many processes with its token are connected.
    pub replicas: usize,
    /// Why the worker gets no runs, if it gets none.
    pub why: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkerState {
    Connected,
    Away,
    Drained,
    Suspended,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct AuditRecord {
    /// Runs for which another runner gave the same result.
    pub agreed: u64,
    /// Runs for which runners with more trust gave another result, twice.
    pub overruled: u64,
    /// Runs for which another runner gave another result, and nothing showed which was right.
    pub unsettled: u64,
    /// Leases that it let expire, or gave back.
    pub lost: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IndexHealth {
    #[default]
    Sound,
    /// The index or its mirror was damaged, and has been rewritten from the other. Nothing is lost.
    Mended,
    /// A page is damaged in both the index and its mirror.
    Damaged,
}

impl IndexHealth {
    /// What an operator does about [`Self::Damaged`].
    pub const RECOVERY: &str = "stop the box, and restore a backup or remove store/index.redb; then \
        start it and run `shippyctl check --repair` (see DAMAGE in shippy-store(8))";
}

/// What a check of the whole store found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CheckReport {
    /// If the index is damaged, nothing else was checked.
    pub index: IndexHealth,
    pub blobs: u64,
    /// Blobs whose file is missing, unreadable or has other content.
    pub damaged: u64,
    /// The first few damaged blobs.
    pub examples: Vec<BlobId>,
    /// The public results and claims that hold a damaged blob.
    pub results: u64,
    /// Files that the index does not know, as a crash can leave.
    pub strays: u64,
    /// Whether the damaged blobs, what held them and the stray files have been dropped.
    pub repaired: bool,
}

impl CheckReport {
    /// Whether it found damage that no repair has dealt with.
    pub fn needs_attention(&self) -> bool {
        !self.repaired && (self.damaged > 0 || self.index != IndexHealth::Sound)
    }
}
