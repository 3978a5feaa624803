//! The frontend's socket: what each request needs of its caller, and the requests that only read.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::Context;
use serde::de::DeserializeOwned;
use shippy_messages::http::{Fetch, Lookup, MOST_JSON};
use shippy_messages::principal::PrincipalId;
use shippy_messages::sign_in::Application;
use shippy_messages::store::{Access, Action, Answer, Cause, Json, Refusal, Request};
use shippy_unit::{Digest, Key};
use shippy_wire::{Channel, document, ijson};

use crate::index::{listings, results};
use crate::{Store, blobs, lock, offers, uploads};

/// Why a request was not carried out.
pub enum Fault {
    Refused(Refusal),
    /// The box's own trouble. It goes to the log and not to the caller.
    Internal(anyhow::Error),
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<anyhow::Error> for Fault {
    fn from(error: anyhow::Error) -> Self {
        Self::Internal(error)
    }
}

type Answered = Result<(Answer, Option<OwnedFd>), Fault>;

pub async fn serve(store: Arc<Store>, channel: Channel) {
    loop {
        let answered = match channel.recv().await {
            Ok(Some((request, mut attached))) => answer(&store, request, attached.pop()).await,
            Err(error) if error.is_bad_message() => Err(Cause::Malformed.because(error).into()),
            Ok(None) | Err(_) => return,
        };
        let (answer, file) = answered.unwrap_or_else(|fault| (refusal(fault), None));
        if channel.send(&answer, file.as_ref().map(AsFd::as_fd).as_slice()).await.is_err() {
            return;
        }
    }
}

fn refusal(fault: Fault) -> Answer {
    Answer::Refused(match fault {
        Fault::Refused(refusal) => refusal,
        Fault::Internal(error) => {
            log::error!("cannot serve a request: {error:#}");
            Cause::Unavailable.because("the box failed; its log says why")
        }
    })
}

async fn answer(store: &Arc<Store>, request: Request, attached: Option<OwnedFd>) -> Answered {
    let Request { token, action } = request;
    let caller = |access| store.callers.admit(&token, access);
    match action {
        Action::Health => Ok((Answer::Done, None)),
        Action::Admit(access) => caller(access).await.map(|_| (Answer::Done, None)),
        Action::Download(digest) => download(store, caller(Access::Read).await?.id, digest),
        Action::Lookup(body) => {
            let caller = caller(Access::Read).await?;
            let Lookup { recipe } = parse(body, attached)?;
            json(&listings::candidates(&store.index.read()?, caller.id, recipe)?)
        }
        Action::Fetch(body) => {
            let caller = caller(Access::Read).await?;
            let Fetch { key } = parse(body, attached)?;
            fetch(store, caller.id, key)
        }
        Action::Challenge => json(&store.callers.apply(Application::Challenge).await?),
        Action::Guest => json(&store.callers.apply(Application::Guest).await?),
        Action::SignIn(body) => {
            json(&store.callers.apply(Application::Ssh(parse(body, attached)?)).await?)
        }
        Action::Upload(digest) => {
            caller(Access::Write).await?;
            let arrival = uploads::receive(attached, digest, &store.config.limits).await?;
            // An upload can take long, and the token may have been revoked meanwhile.
            uploads::keep(store, caller(Access::Write).await?.id, arrival).await?;
            Ok((Answer::Done, None))
        }
        Action::Offer(body) => {
            let answer = offers::take(store, caller(Access::Write).await?, body, attached).await?;
            json(&ijson::to_vec(&answer).context("cannot write an answer")?)
        }
    }
}

fn download(store: &Store, caller: PrincipalId, digest: Digest) -> Answered {
    if !store.lacking(&store.index.read()?, caller, &[digest])?.is_empty() {
        return Err(Cause::Missing.because("no such blob, or it is not yours").into());
    }
    let file = blobs::open(digest).with_context(|| format!("cannot open the blob {digest}"))?;
    Ok((Answer::Blob, Some(file.into())))
}

fn fetch(store: &Store, caller: PrincipalId, key: Key) -> Answered {
    let found = results::fetch(&store.index.read()?, caller, key)?;
    let found = found.ok_or_else(|| Cause::Missing.because("no result has this key"))?;
    lock(&store.grants).add(caller, &found.files);
    json(&found.json)
}

pub fn parse<T: DeserializeOwned>(body: Json, attached: Option<OwnedFd>) -> Result<T, Refusal> {
    match (body, attached) {
        (Json::Inline(text), _) => ijson::from_slice(text.as_bytes()).map_err(Into::into),
        (Json::Attached, Some(attached)) => document::read(attached, MOST_JSON),
        (Json::Attached, None) => Err(shippy_wire::Error::Empty),
    }
    .map_err(|error| Cause::Malformed.because(format!("the body is refused: {error}")))
}

fn json(body: &[u8]) -> Answered {
    let json = Json::carrying(body);
    let attached = matches!(json, Json::Attached).then(|| document::seal_bytes(body));
    Ok((Answer::Json(json), attached.transpose().context("cannot attach an answer")?))
}
