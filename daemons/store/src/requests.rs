//! The frontend's socket: what each request needs of its caller.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use serde::Serialize;
use serde::de::DeserializeOwned;
use shippy_messages::about::Arriving;
use shippy_messages::http::{Fetch, FindPlan, Lookup, MOST_JSON, Recheck, Since};
use shippy_messages::principal::ShareId;
use shippy_messages::sign_in::Application;
use shippy_messages::store::{Access, Action, Answer, Cause, Json, Refusal, Reply, Request};
use shippy_messages::work::Heartbeat;
use shippy_wire::{Channel, document, ijson};

use crate::fleet::routes;
use crate::index::withdrawals;
use crate::{Store, about, exec, hits, lock, metrics, offers, plans, refill, uploads};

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
        let share = OnceLock::new();
        let received = channel.recv().await;
        // A stop does not wait for a worker that waits for work.
        let is_idle = matches!(received, Ok(Some((Request { action: Action::Lease(_), .. }, _))));
        let _under_way = if is_idle { None } else { Some(store.under_way.read().await) };
        let answered = match received {
            Ok(Some((request, mut attached))) => {
                answer(&store, &channel, request, attached.pop(), &share).await
            }
            Err(error) if error.is_bad_message() => Err(Cause::Malformed.because(error).into()),
            Ok(None) | Err(_) => return,
        };
        let (answer, file) = answered.unwrap_or_else(|fault| (refusal(fault), None));
        if let Answer::Refused(Refusal { cause: Cause::NoRoom, .. }) = answer {
            lock(&store.activity).no_room += 1;
        }
        let reply = Reply { answer, share: share.into_inner() };
        if channel.send(&reply, file.as_ref().map(AsFd::as_fd).as_slice()).await.is_err() {
            return;
        }
    }
}

fn refusal(fault: Fault) -> Answer {
    let is_full = |error: &io::Error| {
        matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
    };
    Answer::Refused(match fault {
        Fault::Refused(refusal) => refusal,
        Fault::Internal(error) => {
            log::error!("cannot serve a request: {error:#}");
            match error.downcast_ref().is_some_and(is_full) {
                true => Cause::NoRoom.because("the box's disk is full"),
                false => Cause::Unavailable.because("the box failed; its log says why"),
            }
        }
    })
}

/// `share` is set once the token has been found good.
async fn answer(
    store: &Arc<Store>,
    channel: &Channel,
    Request { token, action }: Request,
    attached: Option<OwnedFd>,
    share: &OnceLock<ShareId>,
) -> Answered {
    let token = &token;
    let caller = |access| async move {
        let caller = store.callers.admit(token, access).await?;
        share.get_or_init(|| caller.share);
        Ok::<_, Fault>(caller)
    };
    match action {
        Action::Health => Ok((Answer::Done, None)),
        Action::Admit(access) => caller(access).await.map(|_| (Answer::Done, None)),
        Action::About => json_of(&about::tell(store, caller(Access::Read).await?).await?),
        Action::Arriving => {
            json_of(&Arriving { bytes: store.arriving.from(caller(Access::Write).await?.id) })
        }
        Action::Metrics => {
            metrics::admit(&store.config.access, &caller(Access::Read).await?)?;
            let text = document::seal_bytes(metrics::text(store).await?.as_bytes());
            Ok((Answer::Metrics, Some(text.context("cannot attach an answer")?)))
        }
        Action::Download(digest) => {
            let file = hits::download(store, &caller(Access::Read).await?, digest).await?;
            Ok((Answer::Blob, Some(file.into())))
        }
        Action::Recheck(body) => {
            let caller = caller(Access::Read).await?;
            let Recheck { blob } = parse(body, attached)?;
            hits::recheck(store, &caller, blob).await?;
            Ok((Answer::Done, None))
        }
        Action::FindLost(body) => {
            let caller = caller(Access::Write).await?;
            json_of(&refill::find_lost(store, caller, parse(body, attached)?).await?)
        }
        Action::Lookup(body) => {
            let caller = caller(Access::Read).await?;
            let Lookup { recipe } = parse(body, attached)?;
            json(&hits::lookup(store, caller.id, recipe)?)
        }
        Action::Fetch(body) => {
            let caller = caller(Access::Read).await?;
            let Fetch { key } = parse(body, attached)?;
            json(&hits::fetch(store, caller.id, key)?)
        }
        Action::FetchMany(body) => {
            let caller = caller(Access::Read).await?;
            json(&hits::fetch_many(store, caller.id, parse(body, attached)?).await?)
        }
        Action::FindPlan(body) => {
            let caller = caller(Access::Read).await?;
            let FindPlan { name } = parse(body, attached)?;
            json(&plans::find(store, caller.id, name)?)
        }
        Action::KeepPlan(body) => {
            plans::take(store, caller(Access::Write).await?, body, attached).await?;
            Ok((Answer::Done, None))
        }
        Action::Withdrawals(body) => {
            caller(Access::Read).await?;
            let Since { after } = parse(body, attached)?;
            json_of(&withdrawals::since(&store.index.read()?, after, store.session)?)
        }
        Action::Lease(body) => {
            let worker = caller(Access::Work).await?;
            json_of(&routes::lease(store, channel, (worker, token), parse(body, attached)?).await?)
        }
        Action::Heartbeat(body) => {
            let worker = caller(Access::Work).await?;
            let Heartbeat { lease } = parse(body, attached)?;
            store.fleet.heartbeat(&worker, lease)?;
            Ok((Answer::Done, None))
        }
        Action::DownloadInput { lease, blob } => {
            let file = routes::input(store, &caller(Access::Work).await?, lease, blob).await?;
            Ok((Answer::Blob, Some(file.into())))
        }
        Action::UploadOutput { lease, blob } => {
            routes::output(store, &caller(Access::Work).await?, (lease, blob), attached).await?;
            Ok((Answer::Done, None))
        }
        Action::Finish(body) => {
            routes::finish(store, &caller(Access::Work).await?, body, attached).await?;
            Ok((Answer::Done, None))
        }
        Action::Challenge => json(&store.callers.apply(Application::Challenge).await?),
        Action::Guest => json(&store.callers.apply(Application::Guest).await?),
        Action::SignIn(body) => {
            json(&store.callers.apply(Application::Ssh(parse(body, attached)?)).await?)
        }
        Action::Upload(digest) => {
            let sender = caller(Access::Write).await?;
            let (arrival, _room) =
                uploads::receive(store, sender.id, &sender, attached, digest).await?;
            // An upload can take long, and the token may have been revoked meanwhile.
            let sender = caller(Access::Write).await?;
            store.index.write(move |change| change.upload(&sender, arrival)).await??;
            Ok((Answer::Done, None))
        }
        Action::Offer(body) => {
            json_of(&offers::take(store, caller(Access::Write).await?, body, attached).await?)
        }
        Action::Exec(body) => {
            let caller = caller(Access::Write).await?;
            json_of(&exec::serve(store, channel, (caller, token), body, attached).await?)
        }
    }
}

fn json_of(value: &impl Serialize) -> Answered {
    json(&ijson::to_vec(value).context("cannot write an answer")?)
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
