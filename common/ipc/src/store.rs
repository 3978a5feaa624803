//! The store's socket, on which the frontend passes on HTTP requests.
//!
//! A connection carries any number of requests, each answered before the next is read. Every
//! request brings its own token: a connection belongs to no caller.

use serde::{Deserialize, Serialize};
use shippy_unit::{BlobId, LeaseId};

use crate::principal::ShareId;
use shippy_api::Token;
use shippy_api::http::Insert;

/// The longest body that travels inside a message. Escaping at most doubles it.
const MAX_INLINE_BYTES: usize = 24 << 10;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    pub token: Option<Token>,
    pub action: Action,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Action {
    /// Answered [`Answer::Done`], whatever the token.
    Health,
    /// Answered [`Answer::Done`] if the token allows this access. It grants nothing, and spares the
    /// frontend waiting for the body of a request that would be refused.
    Admit(Access),
    /// This and the next are answered [`Answer::Json`].
    About,
    Arriving,
    /// Answered [`Answer::Metrics`].
    Metrics,
    /// Answered [`Answer::Blob`].
    Download(BlobId),
    /// Comes with the reading end of a pipe. Answered [`Answer::Done`] once the blob is on disk.
    Upload(BlobId),
    /// The same, where the pipe carries zstd frames or leaves a part out.
    UploadEncoded {
        blob: BlobId,
        compressed: bool,
        insert: Option<Insert>,
    },
    /// This and the next are answered [`Answer::Done`].
    KeepPlan(Json),
    Recheck(Json),
    /// This and the next six are answered [`Answer::Json`].
    Lookup(Json),
    Fetch(Json),
    FetchMany(Json),
    FindPlan(Json),
    FindLost(Json),
    Offer(Json),
    Withdrawals(Json),
    /// Answered [`Answer::Json`], after any number of [`Answer::Waiting`]. Hanging up ends the run.
    Exec(Json),
    /// This and the next five take a worker's token. It is answered [`Answer::Json`], and hanging up
    /// cancels it.
    Lease(Json),
    /// Answered [`Answer::Json`].
    ListToolchain(Json),
    /// This and the next are answered [`Answer::Done`].
    Heartbeat(Json),
    Finish(Json),
    /// As [`Action::Download`] and [`Action::Upload`], within a lease.
    DownloadInput {
        lease: LeaseId,
        blob: BlobId,
    },
    UploadOutput {
        lease: LeaseId,
        blob: BlobId,
        #[serde(default)]
        compressed: bool,
    },
    /// These four need no token, and are passed to the broker. Answered [`Answer::Json`].
    Challenge,
    SignIn(Json),
    SignInJob(Json),
    Guest,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Read,
    Write,
    /// Leasing runs, which is all that a worker's token allows.
    Work,
}

/// An HTTP body, which the frontend passes on without parsing it.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Json {
    Inline(String),
    /// The body is in the document that comes with the message.
    Attached,
}

impl Json {
    /// How this body travels. Only printable ASCII goes inline, so that no body can make its
    /// message invalid or too long.
    pub fn for_body(body: &[u8]) -> Self {
        let fits =
            body.len() <= MAX_INLINE_BYTES && body.iter().all(|byte| matches!(byte, b' '..=b'~'));
        match fits {
            true => Self::Inline(String::from_utf8_lossy(body).into_owned()),
            false => Self::Attached,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reply {
    pub answer: Answer,
    /// Present if the token was good. It lets the frontend keep one caller from crowding out others.
    pub share: Option<ShareId>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Answer {
    Done,
    /// A keepalive for a run or an upload: the request is accepted, and another reply follows.
    Waiting,
    Json(Json),
    /// Comes with the file, raw or packed, open for reading only.
    Blob,
    /// Comes with a document, in Prometheus's text format.
    Metrics,
    Refused(Refusal),
}

/// Why a request was not carried out. `msg` is for the caller.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Refusal {
    pub cause: Cause,
    pub msg: String,
}

/// Why a request is refused. Each cause has its own HTTP status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Malformed,
    BadToken,
    /// The token is good, but not for this.
    Forbidden,
    /// It does not exist, or the caller has no right to it.
    Missing,
    WrongMethod,
    Stalled,
    TooLarge,
    TooMany,
    /// The caller's share, the store or its disk is full.
    NoRoom,
    /// The box is at fault.
    Unavailable,
}

impl Cause {
    /// A refusal for this cause. The message may quote the caller, so it is cut short.
    pub fn because(self, msg: impl ToString) -> Refusal {
        Refusal { cause: self, msg: msg.to_string().chars().take(1000).collect() }
    }
}
