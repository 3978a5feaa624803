//! The broker's socket, on which the store asks who its callers are.
//!
//! A connection carries any number of requests, each answered before the next is read.

use serde::{Deserialize, Serialize};

use crate::principal::Caller;
use shippy_api::Token;
use shippy_api::sign_in::{Challenge, IssuedToken, OidcProof, SshProof};

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Asked afresh for every HTTP request, so that revocation is immediate. `token` is `None` for
    /// a request without one: if the box allows anonymous reads, the caller is then the read-only
    /// [`PrincipalId::ANONYMOUS`](crate::principal::PrincipalId::ANONYMOUS).
    Identify { token: Option<Token> },
    /// Answered [`Answer::Admission`].
    Admit { application: SignInRequest },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Answer {
    Caller(Caller),
    Admission {
        admission: SignInResponse,
    },
    /// The caller is not let in (HTTP 401). `msg` may be shown to it.
    Refused {
        msg: String,
    },
    /// The request was malformed, or the broker failed.
    Error {
        msg: String,
    },
}

/// A sign-in request, as the store passes it to the broker.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SignInRequest {
    Challenge,
    Ssh(SshProof),
    Oidc(OidcProof),
    Guest,
}

/// The broker's answer, which the store turns into HTTP's terms.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SignInResponse {
    Challenge(Challenge),
    Issued(IssuedToken),
    /// HTTP 401.
    Refused(String),
    /// HTTP 429.
    Full(String),
    /// HTTP 503.
    Unavailable(String),
}
