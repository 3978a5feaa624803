//! Passing requests to the store.

use std::fmt::Display;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use shippy_daemon::Socket;
use shippy_messages::principal::Token;
use shippy_messages::store::{Action, Answer, Cause, Json, Refusal, Request};
use shippy_unit::Digest;
use shippy_wire::{Pool, Received, document};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;

use crate::body::LimitedBody;

/// How long the store may take to answer, once it has the whole request.
const PATIENCE: Duration = Duration::from_secs(60);

pub type Outcome = Result<Received<Answer>, Refusal>;

pub struct Store(Pool);

impl Store {
    pub fn new() -> Self {
        Self(Pool::new(Socket::Store.path()))
    }

    pub async fn ask(&self, token: Option<Token>, action: Action) -> Outcome {
        self.call(Request { token, action }, &[], async { Ok(()) }).await
    }

    pub async fn post(
        &self,
        token: Option<Token>,
        action: fn(Json) -> Action,
        body: Vec<u8>,
    ) -> Outcome {
        let json = Json::carrying(&body);
        if matches!(json, Json::Inline(_)) {
            return self.ask(token, action(json)).await;
        }
        let attached = document::seal_bytes(&body).map_err(unavailable)?;
        drop(body);
        let request = Request { token, action: action(json) };
        self.call(request, &[attached.as_fd()], async { Ok(()) }).await
    }

    pub async fn upload(
        &self,
        token: Option<Token>,
        digest: Digest,
        mut body: LimitedBody,
    ) -> Outcome {
        let (reading, writing) = std::io::pipe().map_err(unavailable)?;
        let mut writing = pipe::Sender::from_owned_fd(writing.into()).map_err(unavailable)?;
        let feed = async move {
            while let Some(bytes) = body.next().await? {
                let written = tokio::time::timeout(PATIENCE, writing.write_all(&bytes)).await;
                written.map_err(unavailable)?.map_err(unavailable)?;
            }
            Ok(())
        };
        self.call(Request { token, action: Action::Upload(digest) }, &[reading.as_fd()], feed).await
    }

    /// Waits for the answer while `feed` supplies the rest of the request. The store may refuse
    /// before that is done.
    async fn call(
        &self,
        request: Request,
        descriptors: &[BorrowedFd<'_>],
        feed: impl Future<Output = Result<(), Refusal>>,
    ) -> Outcome {
        let overdue = async {
            feed.await?;
            tokio::time::sleep(PATIENCE).await;
            Err(unavailable(format!("no answer within {} seconds", PATIENCE.as_secs())))
        };
        let received = tokio::select! {
            biased;
            received = self.0.call(&request, descriptors) => received.map_err(unavailable)?,
            failure = overdue => return failure,
        };
        match received {
            (Answer::Refused(refusal), _) => Err(refusal),
            received => Ok(received),
        }
    }
}

pub fn unavailable(error: impl Display) -> Refusal {
    log::warn!("cannot pass a request to the store: {error}");
    Cause::Unavailable.because("the box's store is not answering; try again later")
}
