//! Talking to the broker.

use std::fmt::Display;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::path::Path;

use shippy_ipc::control::{Answer, ErrorCode, Request, User};
use shippy_wire::blocking::Channel;
use shippy_wire::{Error, Received};

/// A failure whose `code` decides the exit status.
#[derive(Debug, thiserror::Error)]
#[error("{msg}")]
pub struct Failure {
    pub code: Option<ErrorCode>,
    pub msg: String,
}

impl Failure {
    fn unavailable(why: impl Display) -> Self {
        Self { code: Some(ErrorCode::Unavailable), msg: why.to_string() }
    }

    /// For an answer of another type than the request calls for.
    pub fn unexpected() -> Self {
        Self { code: None, msg: "the broker's answer does not fit the request".to_owned() }
    }
}

pub struct Connection {
    channel: Channel,
    /// The caller's record, which the broker sends first.
    pub user: User,
}

impl Connection {
    pub fn open(socket: &Path) -> Result<Self, Failure> {
        let channel = Channel::connect(socket).map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::PermissionDenied => "you must be able to pass through its folders",
                _ => "is the box running? Name its socket with --socket DIR/control.sock",
            };
            let socket = socket.display();
            Failure::unavailable(format!("cannot connect to {socket}: {error}; {advice}"))
        })?;
        match checked(channel.recv().and_then(|greeting| greeting.ok_or(Error::NoAnswer)))? {
            (Answer::User(user), _) => Ok(Self { channel, user }),
            _ => Err(Failure::unexpected()),
        }
    }

    /// Sends a request. An answer that is an error becomes a [`Failure`].
    pub fn ask(&self, request: &Request) -> Result<Answer, Failure> {
        Ok(checked(self.channel.call(request, &[]))?.0)
    }

    /// Sends a request, and returns the descriptor that comes with its answer.
    pub fn ask_for_descriptor(&self, request: &Request) -> Result<OwnedFd, Failure> {
        checked(self.channel.call(request, &[]))?.1.pop().ok_or_else(Failure::unexpected)
    }
}

fn checked(received: Result<Received<Answer>, Error>) -> Result<Received<Answer>, Failure> {
    match received {
        Ok((Answer::Error { msg, code }, _)) => Err(Failure { code, msg }),
        Ok(received) => Ok(received),
        Err(error) if error.is_bad_message() => Err(Failure { code: None, msg: error.to_string() }),
        Err(error) => Err(Failure::unavailable(format!("lost the broker: {error}"))),
    }
}
