//! The frontend's socket: what each request needs of its caller.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use shippy_api::http::{Fetch, FindPlan, Insert, Lookup, Recheck, WithdrawalsRequest};
use shippy_api::work::Heartbeat;
use shippy_ipc::broker::SignInRequest;
use shippy_ipc::principal::{Caller, ShareId};
use shippy_ipc::store::{Access, Action, Answer, Cause, Refusal, Reply, Request};
use shippy_unit::BlobId;
use shippy_wire::{Channel, document};

use super::body::{Body, Response, json, json_of};
use super::keepalive::{during_upload, while_wanted};
use super::{Api, about, exec, hits, metrics, offers, plans, refill, status, workers};
use crate::blobs::ReceivedBlob;
use crate::catalog::index::withdrawals;
use crate::catalog::uploads::{self, Encoding, Reservation};
use crate::catalog::{Catalog, damage};
use crate::error::RequestError;
use crate::sync::lock;

pub async fn serve(api: Arc<Api>, channel: Channel) {
    loop {
        let share = OnceLock::new();
        let received = channel.recv().await;
        // A stop does not wait for a worker that waits for work.
        let is_idle = matches!(received, Ok(Some((Request { action: Action::Lease(_), .. }, _))));
        let _in_flight = if is_idle { None } else { Some(api.in_flight.read().await) };
        let answered = match received {
            Ok(Some((request, mut attached))) => {
                answer(&api, &channel, request, attached.pop(), &share).await
            }
            Err(error) if error.is_bad_message() => Err(Cause::Malformed.because(error).into()),
            Ok(None) | Err(_) => return,
        };
        let (answer, file) = answered.unwrap_or_else(|error| (refusal(error), None));
        if let Answer::Refused(Refusal { cause: Cause::NoRoom, .. }) = answer {
            lock(&api.activity).no_room += 1;
        }
        let reply = Reply { answer, share: share.into_inner() };
        if channel.send(&reply, file.as_ref().map(AsFd::as_fd).as_slice()).await.is_err() {
            return;
        }
    }
}

fn refusal(error: RequestError) -> Answer {
    let is_full = |error: &io::Error| {
        matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
    };
    Answer::Refused(match error {
        RequestError::Refused(refusal) => refusal,
        RequestError::Internal(error) => {
            log::error!("cannot serve a request: {error:#}");
            match error.downcast_ref().is_some_and(is_full) {
                true => Cause::NoRoom.because("the box's disk is full"),
                false => Cause::Unavailable.because("the box failed; its log says why"),
            }
        }
    })
}

/// Takes a client's blob. A part that is damaged counts as missing, so that the client sends it all.
async fn receive(
    catalog: &Arc<Catalog>,
    sender: &Caller,
    pipe: Option<OwnedFd>,
    blob: BlobId,
    is_compressed: bool,
    insert: Option<Insert>,
) -> Result<(ReceivedBlob, Reservation), RequestError> {
    let mut encoding = Encoding { is_compressed, insert: None };
    if let Some(Insert { blob, at }) = insert {
        encoding.insert = Some((at, blob, hits::download(catalog, sender, blob).await?));
    }
    let received = uploads::receive(catalog, sender, sender, pipe, blob, encoding).await;
    if let Err(RequestError::Refused(Refusal { cause: Cause::Malformed, .. })) = received
        && let Some(part) = insert
        && !damage::is_intact(catalog, sender, part.blob).await?
    {
        return Err(hits::no_such_blob());
    }
    received
}

/// Sets `share` once the token has been found good, so that the frontend can limit callers by it.
async fn answer(
    api: &Api,
    channel: &Channel,
    Request { token, action }: Request,
    attached: Option<OwnedFd>,
    share: &OnceLock<ShareId>,
) -> Response {
    let (token, catalog) = (&token, &api.catalog);
    let caller = |access| async move {
        let caller = api.auth.admit(token, access).await?;
        share.get_or_init(|| caller.share);
        Ok::<_, RequestError>(caller)
    };
    match action {
        Action::Health => Ok((Answer::Done, None)),
        Action::Admit(access) => caller(access).await.map(|_| (Answer::Done, None)),
        Action::About => json_of(&about::describe(api, caller(Access::Read).await?).await?),
        Action::Arriving => json_of(&catalog.uploads.progress_of(caller(Access::Write).await?.id)),
        Action::Metrics => {
            metrics::admit(&api.config.access, &caller(Access::Read).await?)?;
            let text = document::seal_bytes(metrics::text(status::now(api).await?)?.as_bytes());
            Ok((Answer::Metrics, Some(text.context("cannot attach an answer")?)))
        }
        Action::Download(digest) => {
            let file = hits::download(catalog, &caller(Access::Read).await?, digest).await?;
            Ok((Answer::Blob, Some(file.into())))
        }
        Action::Recheck(body) => {
            let caller = caller(Access::Read).await?;
            let Recheck { blob } = Body(body, attached).parse()?;
            while_wanted(channel, hits::recheck(catalog, &caller, blob)).await?;
            Ok((Answer::Done, None))
        }
        Action::FindLost(body) => {
            let caller = caller(Access::Write).await?;
            let lost = refill::find_lost(catalog, caller, Body(body, attached).parse()?);
            json_of(&while_wanted(channel, lost).await?)
        }
        Action::Lookup(body) => {
            let caller = caller(Access::Read).await?;
            let Lookup { recipe } = Body(body, attached).parse()?;
            json(&hits::lookup(api, caller, recipe).await?)
        }
        Action::Fetch(body) => {
            let caller = caller(Access::Read).await?;
            let Fetch { key } = Body(body, attached).parse()?;
            json(&hits::fetch(api, caller, key).await?)
        }
        Action::FetchMany(body) => {
            let caller = caller(Access::Read).await?;
            json(&hits::fetch_many(api, caller, Body(body, attached).parse()?).await?)
        }
        Action::FindPlan(body) => {
            let caller = caller(Access::Read).await?;
            let FindPlan { name } = Body(body, attached).parse()?;
            json(&plans::find(catalog, caller.id, name)?)
        }
        Action::KeepPlan(body) => {
            let put = plans::put(api, caller(Access::Write).await?, Body(body, attached));
            while_wanted(channel, put).await?;
            Ok((Answer::Done, None))
        }
        Action::Withdrawals(body) => {
            let caller = caller(Access::Read).await?;
            let WithdrawalsRequest { after } = Body(body, attached).parse()?;
            json_of(&withdrawals::since(&catalog.index.read()?, &caller, after, catalog.session)?)
        }
        Action::Lease(body) => {
            let worker = caller(Access::Work).await?;
            json_of(
                &workers::lease(api, channel, worker, token, Body(body, attached).parse()?).await?,
            )
        }
        Action::ListToolchain(body) => {
            let worker = caller(Access::Work).await?;
            let Heartbeat { lease } = Body(body, attached).parse()?;
            json_of(&while_wanted(channel, api.runners.list_toolchain(&worker, lease)).await?)
        }
        Action::Heartbeat(body) => {
            let worker = caller(Access::Work).await?;
            let Heartbeat { lease } = Body(body, attached).parse()?;
            api.runners.heartbeat(&worker, lease)?;
            Ok((Answer::Done, None))
        }
        Action::DownloadInput { lease, blob } => {
            let file = workers::input(api, &caller(Access::Work).await?, lease, blob).await?;
            Ok((Answer::Blob, Some(file.into())))
        }
        Action::UploadOutput { lease, blob, compressed } => {
            let worker = caller(Access::Work).await?;
            let output = workers::output(api, &worker, lease, blob, compressed, attached);
            during_upload(channel, worker.share, output).await?;
            Ok((Answer::Done, None))
        }
        Action::Finish(body) => {
            let worker = caller(Access::Work).await?;
            while_wanted(channel, workers::finish(api, &worker, Body(body, attached))).await?;
            Ok((Answer::Done, None))
        }
        Action::Challenge => json(&api.auth.sign_in(SignInRequest::Challenge).await?),
        Action::Guest => json(&api.auth.sign_in(SignInRequest::Guest).await?),
        Action::SignInJob(body) => {
            json(&api.auth.sign_in(SignInRequest::Oidc(Body(body, attached).parse()?)).await?)
        }
        Action::SignIn(body) => {
            json(&api.auth.sign_in(SignInRequest::Ssh(Body(body, attached).parse()?)).await?)
        }
        Action::Upload(blob) | Action::UploadEncoded { blob, .. } => {
            let sender = caller(Access::Write).await?;
            let (is_compressed, insert) = match action {
                Action::UploadEncoded { compressed, insert, .. } => (compressed, insert),
                _ => (false, None),
            };
            let upload = receive(catalog, &sender, attached, blob, is_compressed, insert);
            let (received, _reservation) = during_upload(channel, sender.share, upload).await?;
            // An upload can take long, and the token may have been revoked meanwhile.
            let sender = caller(Access::Write).await?;
            catalog.index.write(move |change| change.upload(&sender, received)).await??;
            Ok((Answer::Done, None))
        }
        Action::Offer(body) => {
            let sender = caller(Access::Write).await?;
            json_of(&offers::accept(api, channel, sender, Body(body, attached)).await?)
        }
        Action::Exec(body) => {
            let caller = caller(Access::Write).await?;
            json_of(&exec::serve(api, channel, caller, token, Body(body, attached)).await?)
        }
    }
}
