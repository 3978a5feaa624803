//! The bodies of the box's HTTP routes. `PROTOCOL.md` describes each route.

use serde::{Deserialize, Serialize};
use shippy_unit::{Digest, Key, Manifest};

pub const HEALTH: &str = "/v1/health";
/// `GET` and `PUT`, with `/` and a digest appended.
pub const BLOBS: &str = "/v1/blobs";
/// `POST` a [`Lookup`], for [`Candidates`].
pub const LOOKUP: &str = "/v1/lookup";
/// `POST` a [`Fetch`], for a `UnitResult`. The key is in the body, so that no proxy logs it.
pub const FETCH: &str = "/v1/fetch";
/// `POST` an `Offer`, for an [`Answer`].
pub const OFFER: &str = "/v1/offer";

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

/// The body of every answer whose status is not 2xx.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Failure {
    pub msg: String,
}
