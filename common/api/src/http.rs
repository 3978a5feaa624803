//! The bodies of the box's HTTP routes. `PROTOCOL.md` describes each route.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use shippy_unit::{
    BlobId, Digest, Hint, Key, Manifest, PlanId, Read, Readings, Recipe, RecipeId, UnitResult,
};

pub const HEALTH: &str = "/v1/health";
/// `GET` and `PUT`, with `/` and a digest appended. A `PUT` may have an [`Insert`] as its query.
pub const BLOBS: &str = "/v1/blobs";
/// `POST` a [`Lookup`], for [`Candidates`].
pub const LOOKUP: &str = "/v1/lookup";
/// `POST` a [`Fetch`], for a `UnitResult`. The key is in the body, so that no proxy logs it.
pub const FETCH: &str = "/v1/fetch";
/// `POST` a [`FetchMany`], for [`FetchManyResponse`].
pub const FETCH_MANY: &str = "/v1/fetch-many";
/// `POST` a [`Bundle`], for each blob's length in eight bytes, highest first, and then its content.
pub const BUNDLE: &str = "/v1/bundle";
/// `POST` a [`FindPlan`], for a [`Plan`].
pub const FIND_PLAN: &str = "/v1/find-plan";
/// `POST` a [`KeepPlan`].
pub const KEEP_PLAN: &str = "/v1/keep-plan";
/// `POST` a [`Recheck`].
pub const RECHECK: &str = "/v1/recheck";
/// `POST` a [`FindLost`], for [`FindLostResponse`].
pub const FIND_LOST: &str = "/v1/find-lost";
/// `POST` an `Offer`, for an [`OfferResponse`].
pub const OFFER: &str = "/v1/offer";
/// `POST` an [`Exec`], for an [`ExecResponse`]. Until that is known, a live box sends two spaces a second.
pub const EXEC: &str = "/v1/exec";
/// `POST` a [`WithdrawalsRequest`], for [`Withdrawals`].
pub const WITHDRAWALS: &str = "/v1/withdrawals";

/// The largest JSON body, in either direction.
pub const MAX_JSON_BYTES: usize = 32 << 20;
pub const MAX_PLAN_BYTES: usize = 8 << 20;

/// The one content coding.
pub const ZSTD: &str = "zstd";

/// A blob that the sender has a right to, and that an upload leaves out at this offset of its content.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Insert {
    pub blob: BlobId,
    pub at: u64,
}

impl Insert {
    pub fn to_query(self) -> String {
        format!("insert={}&at={}", self.blob, self.at)
    }

    pub fn from_query(query: &str) -> Option<Self> {
        let (blob, at) = query.strip_prefix("insert=")?.split_once("&at=")?;
        Some(Self { blob: blob.parse().ok()?, at: at.parse().ok()? })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lookup {
    pub recipe: RecipeId,
}

/// A manifest that runs of the recipe have had, and a hint of each key that it led to. `M` is
/// `RawValue` where it is only passed on.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Candidate<M = Manifest> {
    pub manifest: M,
    pub hints: Vec<Hint>,
}

/// The manifests that are known for a recipe. Those of the caller's own claims come first.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Candidates<M = Manifest> {
    pub candidates: Vec<Candidate<M>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fetch {
    pub key: Key,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FetchMany {
    pub units: Vec<UnitKey>,
}

impl FetchMany {
    pub const MAX_UNITS: usize = 256;
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UnitKey {
    pub recipe: RecipeId,
    pub key: Key,
}

/// A result, and the manifest that led to its key. Each is `RawValue` where it is only passed on.
#[derive(Debug, Serialize, Deserialize)]
pub struct FetchedResult<M = Manifest, R = UnitResult> {
    pub manifest: M,
    pub result: R,
    /// About how many bytes it takes to download each of the result's blobs, if all are downloaded.
    #[serde(default)]
    pub transfer_bytes: BTreeMap<BlobId, u64>,
}

/// Results in the order asked for. `None` for one that is missing, or for which the answer had no room.
#[derive(Debug, Serialize, Deserialize)]
pub struct FetchManyResponse<M = Manifest, R = UnitResult> {
    pub found: Vec<Option<FetchedResult<M, R>>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bundle {
    pub blobs: Vec<BlobId>,
    /// Whether each blob may come compressed, as the box keeps it.
    #[serde(default)]
    pub packed: bool,
    /// Blobs that the caller has, or has by then. A packed blob comes without a part that is one of them.
    #[serde(default)]
    pub held: BTreeSet<BlobId>,
    /// For some of the blobs, a similar one that the caller has by then, and that the box may compress it
    /// against.
    #[serde(default)]
    pub bases: BTreeMap<BlobId, BlobId>,
}

impl Bundle {
    pub const MAX_BLOBS: usize = 1024;
    /// Sent in place of the length of a blob that is missing, or not the caller's.
    pub const MISSING: u64 = u64::MAX;
}

/// Reports a blob that arrived with another digest. The box hashes its file, and drops it if it is damaged.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recheck {
    pub blob: BlobId,
}

/// Asks which of the results that the caller once sent the box would no longer serve it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FindLost {
    pub keys: Vec<Key>,
    /// The caller's position in [`Withdrawals`]. If there has been a later one, nothing counts as lost.
    pub after: u64,
}

impl FindLost {
    pub const MAX_KEYS: usize = 512;
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FindLostResponse {
    pub keys: Vec<Key>,
}

/// The units of one build, as a client saw them, for the next client to fetch ahead. It is only advice.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    /// All that its steps read outside the target directory, each once.
    pub reads: Vec<Read>,
    pub steps: Vec<PlanStep>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlanStep {
    pub recipe: RecipeId,
    pub hint: Hint,
    /// The unit's key, encrypted with the values of its reads and the keys of the steps in `after`.
    pub sealed: Digest,
    /// Indexes into [`Plan::reads`].
    pub reads: Vec<usize>,
    /// Indexes of the earlier steps that this one depends on.
    pub after: Vec<usize>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FindPlan {
    pub name: PlanId,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeepPlan {
    pub name: PlanId,
    pub plan: Plan,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OfferResponse {
    /// Nothing was kept. The caller uploads these blobs and offers again.
    Missing { blobs: Vec<BlobId> },
    /// The caller is trusted, and the result is public.
    Published,
    /// The result is kept as the caller's claim.
    Claimed,
    /// The same, and the box cannot run the claim until its toolchain is added.
    AwaitsToolchain,
}

/// A run that the caller waits for.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    pub recipe: Recipe,
    /// What the run may read, declared as in an offer. It need not read all of it.
    pub readings: Readings,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<shippy_unit::Platform>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ExecResponse {
    /// Nothing ran. The caller uploads these blobs and asks again.
    Missing { blobs: Vec<BlobId> },
    /// The result is public. The caller fetches it if its own key for this manifest has this hint.
    Finished { manifest: Manifest, hint: Hint },
    /// There is nothing to publish, and the caller runs the unit itself.
    Failed { reason: String },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WithdrawalsRequest {
    /// `next` from an earlier answer, or 0.
    pub after: u64,
}

/// A page of the results that an administrator has withdrawn, oldest first.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Withdrawals {
    /// Chosen at random when the store is made. `next` from another store means nothing here.
    pub store: Digest,
    /// The store's latest sessions that ended cleanly, followed by the present one.
    #[serde(default)]
    pub sessions: Vec<Session>,
    /// The hint of each withdrawn result's key.
    pub withdrawn: Vec<Hint>,
    /// The widest scope among the withdrawals that end on this page, even those that matched no result.
    pub reach: Option<WithdrawalScope>,
    pub next: u64,
    pub more: bool,
    /// Whether the box takes no uploads from this caller. Every build asks for withdrawals first.
    #[serde(default)]
    pub read_only: bool,
}

/// Names one run of the box's store, from its start to its stop.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Session(pub u64);

/// What a client drops for a withdrawal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WithdrawalScope {
    /// The results that are listed. A client that may have results which the box does not know drops all.
    Known,
    /// All its results: the box has forgotten some that the withdrawal could match.
    Everything,
}

/// The body of every answer whose status is not 2xx.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ErrorBody {
    pub msg: String,
}
