//! How a caller without a token obtains one over HTTP: by proving an SSH key or a CI job's identity, or
//! as a guest.

use serde::{Deserialize, Serialize};

use crate::Token;

/// `POST`, with no body. Answered [`Challenge`].
pub const CHALLENGE_PATH: &str = "/v1/auth/challenge";
/// `POST` an [`SshProof`]. Answered [`IssuedToken`].
pub const SSH_PATH: &str = "/v1/auth/ssh";
/// `POST` an [`OidcProof`]. Answered [`IssuedToken`].
pub const OIDC_PATH: &str = "/v1/auth/oidc";
/// `POST`, with no body. Answered [`IssuedToken`].
pub const GUEST_PATH: &str = "/v1/auth/guest";

/// The largest body that a sign-in route takes.
pub const MAX_BODY_BYTES: u64 = 8 << 10;

/// The namespace of the signature (`ssh-keygen -Y sign -n`), which makes it useless elsewhere.
pub const NAMESPACE: &str = "shippy-sign-in";

#[derive(Debug, Serialize, Deserialize)]
pub struct Challenge {
    pub challenge: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SshProof {
    pub principal: String,
    /// The box's URL as the client knows it. If the box supplied it, one box could relay another's
    /// challenge, and sign in there as its own user.
    pub url: String,
    pub challenge: String,
    /// An armoured SSH signature of the [`statement`].
    pub signature: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OidcProof {
    /// The ID token that the CI system gave the job.
    pub token: Token,
}

/// The text that an [`SshProof`] signs.
pub fn statement(principal: &str, url: &str, challenge: &str) -> String {
    format!("principal {principal}\nurl {url}\nchallenge {challenge}\n")
}

#[derive(Debug, Serialize, Deserialize)]
pub struct IssuedToken {
    pub principal: String,
    pub token: Token,
    /// Seconds since 1970.
    pub expires: u64,
}
