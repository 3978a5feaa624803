//! Who a caller is.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Names a principal for ever: no id is used twice, even after its principal is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PrincipalId(pub u64);

impl PrincipalId {
    /// Whoever reads without a token. It is always read-only, so it owns nothing.
    pub const ANONYMOUS: Self = Self(0);
}

impl fmt::Display for PrincipalId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Whose share of the store, and whose turn in the queue, a principal uses. It gives no right to
/// read anything. All guests have the same one, and a local account keeps its own when it deletes
/// its principal and comes back as a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ShareId(pub u64);

impl ShareId {
    pub const GUESTS: Self = Self(1);
}

/// What the broker says of the bearer of a token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Caller {
    pub id: PrincipalId,
    pub name: String,
    /// Its results are published as sent.
    pub trusted: bool,
    /// It may look up and download, and nothing else.
    pub read_only: bool,
    pub share: ShareId,
    /// The caller's pool, if it is a worker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// The id of the token that it bears.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    #[serde(default, skip_serializing_if = "Job::is_unknown")]
    pub job: Job,
}

/// What an issuer said of the CI job that obtained a token.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
}

impl Job {
    pub fn is_unknown(&self) -> bool {
        *self == Self::default()
    }
}

/// The rule for the name of a principal that is neither a local account's nor a guest.
pub fn check_name(name: &str) -> Result<(), String> {
    const MAX_BYTES: usize = 64;
    let is_well_formed = name.len() <= MAX_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|each| each.is_ascii_alphanumeric() || "._-@".contains(each));
    is_well_formed.then_some(()).ok_or_else(|| {
        format!(
            "a principal's name has up to {MAX_BYTES} ASCII letters, digits and any of . _ - @, and \
             begins with a letter or digit: {name:?} does not"
        )
    })
}

impl Caller {
    /// The name by which an administrator knows its share.
    pub fn holder(&self) -> &str {
        if self.share == ShareId::GUESTS {
            crate::records::ShareSummary::GUESTS
        } else {
            &self.name
        }
    }
}
