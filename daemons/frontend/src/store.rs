//! Passing requests to the store.

use std::fmt::Display;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use shippy_api::Token;
use shippy_daemon::Socket;
use shippy_ipc::principal::ShareId;
use shippy_ipc::store::{Access, Action, Answer, Cause, Json, Refusal, Reply, Request};
use shippy_unit::BlobId;
use shippy_wire::{Channel, Pool, Received, document};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::body::LimitedBody;
use crate::connection_table::ConnectionHandle;
use crate::download::StoredBlob;

/// How long the store may stay silent, once it has the whole request.
pub const STORE_TIMEOUT: Duration = Duration::from_secs(60);

pub type Outcome = Result<Received<Answer>, Refusal>;

/// Calls the store on behalf of one HTTP request, with that request's token.
pub struct StoreClient {
    pub store: Arc<Pool>,
    pub token: Option<Token>,
    pub connection: Option<ConnectionHandle>,
}

/// Puts a body in the message if it fits, or else in a document to attach.
fn pack(body: Vec<u8>) -> Result<(Json, Option<OwnedFd>), Refusal> {
    let json = Json::for_body(&body);
    let attached = matches!(json, Json::Attached).then(|| document::seal_bytes(&body));
    Ok((json, attached.transpose().map_err(unavailable)?))
}

impl StoreClient {
    pub async fn ask(&self, action: Action) -> Outcome {
        self.accept_reply(self.call(action, None).await?)
    }

    /// Has the store check that the token allows `access`, and returns the caller's share.
    pub async fn authorize(&self, access: Access) -> Result<Option<ShareId>, Refusal> {
        let received = self.call(Action::Admit(access), None).await?;
        let share = received.0.share;
        self.accept_reply(received).map(|_| share)
    }

    /// A blob's file, and the caller's share.
    pub async fn open(
        &self,
        action: Action,
        digest: BlobId,
    ) -> Result<(StoredBlob, Option<ShareId>), Refusal> {
        let received = self.call(action, None).await?;
        let share = received.0.share;
        let file =
            self.accept_reply(received)?.1.pop().ok_or_else(|| unavailable("it sent no file"))?;
        Ok((StoredBlob::new(digest, file).map_err(unavailable)?, share))
    }

    pub async fn post(&self, action: fn(Json) -> Action, body: Vec<u8>) -> Outcome {
        let (json, attached) = pack(body)?;
        self.accept_reply(self.call(action(json), attached).await?)
    }

    /// Starts a run. Returns the store's first answer, and the connection on which later ones come.
    pub async fn exec(&self, body: Vec<u8>) -> Result<(Received<Answer>, Channel), Refusal> {
        let (json, attached) = pack(body)?;
        let channel = Channel::connect(Socket::Store.path()).await.map_err(unavailable)?;
        let (request, attached) =
            (self.request(Action::Exec(json)), attached.as_ref().map(AsFd::as_fd));
        let received = timeout(STORE_TIMEOUT, channel.call(&request, attached.as_slice())).await;
        Ok((self.accept_reply(received.map_err(unavailable)?.map_err(unavailable)?)?, channel))
    }

    /// Streams a body to the store through a pipe. The store may refuse before all of it has come.
    pub async fn upload(&self, action: Action, mut body: LimitedBody) -> Outcome {
        let (reading, writing) = std::io::pipe().map_err(unavailable)?;
        let mut writing = pipe::Sender::from_owned_fd(writing.into()).map_err(unavailable)?;
        let keepalives = &Notify::new();
        let is_keepalive = |reply: &Reply| {
            matches!(reply.answer, Answer::Waiting).then(|| keepalives.notify_one()).is_some()
        };
        let feed = async move {
            while let Some(bytes) = body.next().await? {
                let written = timeout(STORE_TIMEOUT, writing.write_all(&bytes)).await;
                written.map_err(unavailable)?.map_err(unavailable)?;
            }
            drop(writing);
            while timeout(STORE_TIMEOUT, keepalives.notified()).await.is_ok() {}
            Err(unavailable("it did not answer an upload"))
        };
        let (request, attached) = (self.request(action), [reading.as_fd()]);
        let call = self.store.call_with_keepalives(&request, &attached, is_keepalive);
        tokio::select! {
            biased;
            received = call => self.accept_reply(received.map_err(unavailable)?),
            failure = feed => failure,
        }
    }

    fn request(&self, action: Action) -> Request {
        Request { token: self.token.clone(), action }
    }

    async fn call(
        &self,
        action: Action,
        attached: Option<OwnedFd>,
    ) -> Result<Received<Reply>, Refusal> {
        let (request, attached) = (self.request(action), attached.as_ref().map(AsFd::as_fd));
        let call = self.store.call_with_retry(&request, attached.as_slice());
        timeout(STORE_TIMEOUT, call).await.map_err(unavailable)?.map_err(unavailable)
    }

    fn accept_reply(&self, (Reply { answer, share }, attached): Received<Reply>) -> Outcome {
        if let Some((connection, share)) = self.connection.as_ref().zip(share) {
            connection.mark_used_by(share);
        }
        match answer {
            Answer::Refused(refusal) => Err(refusal),
            answer => Ok((answer, attached)),
        }
    }
}

pub fn unavailable(error: impl Display) -> Refusal {
    log::warn!("cannot pass a request to the store: {error}");
    Cause::Unavailable.because("the box's store is not answering; try again later")
}
