//! The bodies of the box's HTTP routes. `PROTOCOL.md` describes each route.

use serde::{Deserialize, Serialize};
use shippy_unit::{Digest, Key, Manifest, Readings, Recipe};

pub const HEALTH: &str = "/v1/health";
/// `GET` and `PUT`, with `/` and a digest appended.
pub const BLOBS: &str = "/v1/blobs";
/// `POST` a [`Lookup`], for [`Candidates`].
pub const LOOKUP: &str = "/v1/lookup";
/// `POST` a [`Fetch`], for a `UnitResult`. The key is in the body, so that no proxy logs it.
pub const FETCH: &str = "/v1/fetch";
/// `POST` an `Offer`, for an [`Answer`].
pub const OFFER: &str = "/v1/offer";
/// `POST` an [`Exec`], for an [`ExecAnswer`]. Until that is known, the box sends a space each second.
pub const EXEC: &str = "/v1/exec";
/// `POST` a [`Since`], for [`Withdrawals`].
pub const WITHDRAWALS: &str = "/v1/withdrawals";

/// The largest JSON body, in either direction.
pub const MOST_JSON: usize = 32 << 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lookup {
    pub recipe: Digest,
}

/// A manifest that runs of the recipe have had, and a hint of each key that it led to.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Candidate {
    pub manifest: Manifest,
    pub hints: Vec<Digest>,
}

/// The caller's own claims come first.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Candidates {
    pub candidates: Vec<Candidate>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fetch {
    pub key: Key,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Answer {
    /// Nothing was kept. The caller uploads these blobs and offers again.
    Missing { blobs: Vec<Digest> },
    /// The caller is trusted, and the result is public.
    Published,
    /// The result is kept as the caller's claim.
    Claimed,
}

/// A run that the caller waits for.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    pub recipe: Recipe,
    /// What the run may read, declared as in an offer. It need not read all of it.
    pub readings: Readings,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ExecAnswer {
    /// Nothing ran. The caller uploads these blobs and asks again.
    Missing { blobs: Vec<Digest> },
    /// The result is public. The caller fetches it if its own key for this manifest has this hint.
    Finished { manifest: Manifest, hint: Digest },
    /// There is nothing to publish, and the caller runs the unit itself.
    Failed { reason: String },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Since {
    /// `next` from an earlier answer, or 0.
    pub after: u64,
}

/// A page of the results that an administrator has withdrawn, oldest first.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Withdrawals {
    /// Chosen at random when the store is made. `next` from another store means nothing here.
    pub store: Digest,
    /// The hint of each one's key.
    pub withdrawn: Vec<Digest>,
    pub next: u64,
    pub more: bool,
}

/// The body of every answer whose status is not 2xx.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Failure {
    pub msg: String,
}
