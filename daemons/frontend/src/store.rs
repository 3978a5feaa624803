//! Passing requests to the store.

use std::fmt::Display;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use shippy_daemon::Socket;
use shippy_messages::principal::{ShareId, Token};
use shippy_messages::store::{Access, Action, Answer, Cause, Json, Refusal, Reply, Request};
use shippy_wire::{Channel, Pool, Received, document};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::time::timeout;

use crate::body::LimitedBody;
use crate::crowd::Seat;

/// How long the store may take to answer, once it has the whole request.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub type Outcome = Result<Received<Answer>, Refusal>;

pub struct Store(Arc<Pool>);

/// What is asked on behalf of one HTTP request.
pub struct Errand {
    store: Arc<Pool>,
    token: Option<Token>,
    seat: Option<Seat>,
}

impl Store {
    pub fn new() -> Self {
        Self(Arc::new(Pool::new(Socket::Store.path())))
    }

    pub fn errand(&self, token: Option<Token>, seat: Option<Seat>) -> Errand {
        Errand { store: self.0.clone(), token, seat }
    }
}

/// A body as it travels: in the message, or in the document that this also gives.
fn pack(body: Vec<u8>) -> Result<(Json, Option<OwnedFd>), Refusal> {
    let json = Json::carrying(&body);
    let attached = matches!(json, Json::Attached).then(|| document::seal_bytes(&body));
    Ok((json, attached.transpose().map_err(unavailable)?))
}

impl Errand {
    pub async fn ask(&self, action: Action) -> Outcome {
        self.take(self.call(action, None).await?)
    }

    /// The caller's share, if its token would do.
    pub async fn admit(&self, access: Access) -> Result<Option<ShareId>, Refusal> {
        let received = self.call(Action::Admit(access), None).await?;
        let share = received.0.share;
        self.take(received).map(|_| share)
    }

    pub async fn post(&self, action: fn(Json) -> Action, body: Vec<u8>) -> Outcome {
        let (json, attached) = pack(body)?;
        self.take(self.call(action(json), attached).await?)
    }

    /// The first answer, and the connection on which another may follow.
    pub async fn exec(&self, body: Vec<u8>) -> Result<(Received<Answer>, Channel), Refusal> {
        let (json, attached) = pack(body)?;
        let channel = Channel::connect(Socket::Store.path()).await.map_err(unavailable)?;
        let (request, attached) =
            (self.request(Action::Exec(json)), attached.as_ref().map(AsFd::as_fd));
        let received = timeout(PATIENCE, channel.call(&request, attached.as_slice())).await;
        Ok((self.take(received.map_err(unavailable)?.map_err(unavailable)?)?, channel))
    }

    /// The store may refuse before the whole body has come.
    pub async fn upload(&self, action: Action, mut body: LimitedBody) -> Outcome {
        let (reading, writing) = std::io::pipe().map_err(unavailable)?;
        let mut writing = pipe::Sender::from_owned_fd(writing.into()).map_err(unavailable)?;
        let feed = async move {
            while let Some(bytes) = body.next().await? {
                let written = timeout(PATIENCE, writing.write_all(&bytes)).await;
                written.map_err(unavailable)?.map_err(unavailable)?;
            }
            drop(writing);
            tokio::time::sleep(PATIENCE).await;
            Err(unavailable("it did not answer an upload"))
        };
        let (request, attached) = (self.request(action), [reading.as_fd()]);
        tokio::select! {
            biased;
            received = self.store.call(&request, &attached) => self.take(received.map_err(unavailable)?),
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
        let call = self.store.call_until_answered(&request, attached.as_slice());
        timeout(PATIENCE, call).await.map_err(unavailable)?.map_err(unavailable)
    }

    fn take(&self, (Reply { answer, share }, attached): Received<Reply>) -> Outcome {
        if let Some((seat, share)) = self.seat.as_ref().zip(share) {
            seat.was_used_by(share);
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
