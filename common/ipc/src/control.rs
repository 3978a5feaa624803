//! The control socket, on which local accounts manage themselves and administrators the box.
//!
//! The broker first sends [`Answer::User`], then answers each request in turn. Any request may be
//! answered [`Answer::Error`]; one that is not said to have another answer gets [`Answer::Success`].
//! No field of a request may be `null`. Times are seconds since 1970.

use serde::{Deserialize, Serialize};

use crate::principal::PrincipalId;
use crate::records::{
    CheckReport, ClaimSummary, Page, ResultSummary, Selection, ShareSummary, WithdrawalCounts,
    WorkerSummary,
};
use crate::status::Status;
use crate::store_admin::Toolchain;
use shippy_api::Token;

/// Requests without fields have braces, because serde would let a unit variant take any fields.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Answered [`Answer::User`].
    Whoami {},
    /// What is left out keeps its value.
    Change {
        #[serde(skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pubkeys: Option<Vec<String>>,
    },
    Delete {},
    /// For the caller, unless it names a principal. Answered [`Answer::Token`].
    NewToken {
        #[serde(skip_serializing_if = "Option::is_none")]
        principal: Option<String>,
        #[serde(default)]
        label: String,
        /// How long it lasts, if not for ever.
        #[serde(skip_serializing_if = "Option::is_none")]
        seconds: Option<u32>,
        #[serde(default)]
        read_only: bool,
    },
    /// The caller's, unless it names a principal. Answered [`Answer::Tokens`].
    ListTokens {
        #[serde(skip_serializing_if = "Option::is_none")]
        principal: Option<String>,
    },
    RevokeToken {
        id: String,
    },
    AddPrincipal {
        principal: String,
        #[serde(default)]
        trusted: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pubkeys: Option<Vec<String>>,
    },
    /// What is left out keeps its value.
    ChangePrincipal {
        principal: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        trusted: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pubkeys: Option<Vec<String>>,
    },
    RemovePrincipal {
        principal: String,
    },
    /// Answered [`Answer::Principals`] with the page that follows `after`.
    ListPrincipals {
        #[serde(default)]
        after: String,
    },
    /// Answered [`Answer::Token`].
    AddWorker {
        worker: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pool: Option<String>,
    },
    /// Answered [`Answer::Workers`].
    ListWorkers {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        replicas_of: Option<String>,
        #[serde(default)]
        after: String,
    },
    DrainWorker {
        worker: String,
    },
    ResumeWorker {
        worker: String,
    },
    RevokeWorker {
        worker: String,
    },
    /// Answered [`Answer::Status`].
    Status {},
    /// Answered [`Answer::Metrics`].
    Metrics {},
    /// Answered once no claim is pending.
    Wait {},
    /// Answered [`Answer::Toolchains`].
    ListToolchains {},
    /// Its `success` carries a socket to the store, for `shippy_toolchain::send`.
    AddToolchain {},
    RemoveToolchain {
        id: String,
    },
    /// Without `principal`: everyone's for an administrator, else the caller's. Answered
    /// [`Answer::Claims`].
    ListClaims {
        #[serde(skip_serializing_if = "Option::is_none")]
        principal: Option<String>,
        #[serde(default)]
        after: String,
    },
    /// Answered [`Answer::Results`].
    ListResults {
        #[serde(default)]
        selection: Selection,
        #[serde(default)]
        after: String,
    },
    /// Answered [`Answer::Withdrawn`].
    Withdraw {
        selection: Selection,
    },
    /// Answered [`Answer::Shares`].
    ListShares {
        #[serde(default)]
        after: String,
    },
    /// Without `bytes`, the configuration decides again.
    SetShare {
        holder: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        bytes: Option<u64>,
    },
    /// Answered [`Answer::Checked`].
    Check {
        #[serde(default)]
        repair: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Answer {
    User(User),
    Success {},
    Error {
        #[serde(default)]
        msg: String,
        /// For the failures that a script may want to tell apart.
        #[serde(skip_serializing_if = "Option::is_none")]
        code: Option<ErrorCode>,
    },
    /// The only time that a token is shown.
    Token {
        token: Token,
        id: String,
        expires: Option<u64>,
    },
    Tokens {
        tokens: Vec<TokenSummary>,
    },
    /// In order of name. If `more`, ask again after the last.
    Principals {
        principals: Vec<PrincipalSummary>,
        more: bool,
    },
    Status(Box<Status>),
    /// In Prometheus's text format.
    Metrics {
        text: String,
    },
    Toolchains {
        toolchains: Vec<Toolchain>,
    },
    Claims(Page<ClaimSummary>),
    Results(Page<ResultSummary>),
    Withdrawn(WithdrawalCounts),
    Shares(Page<ShareSummary>),
    Checked(CheckReport),
    Workers(Page<WorkerSummary>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    /// The caller may not do that.
    Denied,
    /// There is no such principal, token, worker or pool.
    NotFound,
    /// The box cannot do it now. Trying again may work.
    Unavailable,
}

/// The caller's record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    /// The account's name, which is also its principal's.
    pub user: String,
    /// What the person likes to be called.
    pub name: String,
    pub pubkeys: Vec<String>,
    pub trusted: bool,
    pub admin: bool,
    pub uid: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TokenSummary {
    pub id: String,
    pub label: String,
    pub created: u64,
    pub expires: Option<u64>,
    pub read_only: bool,
    pub last_used: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PrincipalSummary {
    pub principal: String,
    pub id: PrincipalId,
    pub origin: Origin,
    pub name: String,
    pub trusted: bool,
    pub pubkeys: usize,
    pub tokens: usize,
}

/// How a principal came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Origin {
    /// An administrator added it.
    Added {},
    /// It is a local account's.
    Local { uid: u32 },
    /// A caller without a token asked for it.
    Guest { expires: u64 },
    /// An administrator added it as a worker.
    Worker {},
    /// A rule for CI jobs names it.
    Oidc {},
    /// A person in the directory signed in with an SSH key.
    Directory {},
}
