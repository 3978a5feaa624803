//! The one transport between shippy's processes: an I-JSON message in each `SOCK_SEQPACKET`
//! datagram, with descriptors for anything bigger.
//!
//! [`Channel`] and [`Listener`] need a tokio runtime; [`blocking`] needs none. A value that may not
//! fit a datagram travels as a [`document`].

#![forbid(unsafe_code)]

mod address;
pub mod blocking;
mod channel;
mod datagram;
pub mod document;
pub mod ijson;
mod pool;
pub mod text;
pub mod tokens;

pub use address::Address;
pub use channel::{Channel, Listener};
pub use datagram::{Credentials, Received};
pub use pool::Pool;

/// The most that one datagram may hold.
pub const MAX_MESSAGE_BYTES: usize = 64 * 1024;

/// The most descriptors that one message may carry. This is the kernel's own limit.
pub const MAX_DESCRIPTORS: usize = 253;

/// Why a message or a document could not be sent or received.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Json(#[from] ijson::Error),
    #[error("the message is larger than the limit of {limit} bytes")]
    TooLarge { limit: usize },
    #[error("the message is empty")]
    Empty,
    #[error("the message has over {MAX_DESCRIPTORS} descriptors, or no more files can be opened")]
    Descriptors,
    #[error("the descriptor is not a sealed memory file")]
    NotSealed,
    #[error("the peer hung up without answering")]
    NoAnswer,
}

impl Error {
    /// Whether the peer has closed the connection.
    pub fn is_hangup(&self) -> bool {
        use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
        matches!(self, Self::Io(error) if matches!(error.kind(), BrokenPipe | ConnectionReset))
    }

    /// Whether only this message was at fault, so that the connection can still be used.
    pub fn is_bad_message(&self) -> bool {
        !matches!(self, Self::Io(_) | Self::NoAnswer)
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}
