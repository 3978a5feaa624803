//! Why a request was not carried out.

use std::fmt::Display;

use shippy_ipc::control::{Answer, ErrorCode};
use shippy_wire::tokens::redact;

/// A message may quote a request, and must still fit a datagram.
const MAX_MESSAGE_CHARS: usize = 1000;

#[derive(Debug)]
pub struct Refusal {
    pub code: Option<ErrorCode>,
    pub msg: String,
}

impl Refusal {
    pub fn invalid(why: impl Display) -> Self {
        let msg = redact(&why.to_string()).chars().take(MAX_MESSAGE_CHARS).collect();
        Self { code: None, msg }
    }

    pub fn denied(why: impl Display) -> Self {
        Self { code: Some(ErrorCode::Denied), ..Self::invalid(why) }
    }

    pub fn not_found(why: impl Display) -> Self {
        Self { code: Some(ErrorCode::NotFound), ..Self::invalid(why) }
    }

    pub fn unavailable(why: impl Display) -> Self {
        Self { code: Some(ErrorCode::Unavailable), ..Self::invalid(why) }
    }
}

impl From<Refusal> for Answer {
    fn from(Refusal { code, msg }: Refusal) -> Self {
        Self::Error { msg, code }
    }
}
