//! Taking a blob from the frontend's pipe.

use std::os::fd::OwnedFd;

use anyhow::Context;
use shippy_daemon::config::Limits;
use shippy_messages::principal::PrincipalId;
use shippy_messages::store::{Cause, Refusal};
use shippy_unit::Digest;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use crate::blobs::{Arrival, Incoming, PIECE};
use crate::index::rights;
use crate::requests::Fault;
use crate::{Store, blocking};

/// Waiting for a slow sender holds no thread, and a small blob takes one trip to the disk's threads.
pub async fn receive(
    pipe: Option<OwnedFd>,
    digest: Digest,
    limits: &Limits,
) -> Result<Arrival, Fault> {
    let pipe = pipe.and_then(|pipe| pipe::Receiver::from_owned_fd(pipe).ok());
    let mut pipe = pipe.ok_or_else(|| Cause::Malformed.because("an upload comes with a pipe"))?;
    let limit = limits.blob_bytes.as_u64();
    let mut so_far: Option<Incoming> = None;
    loop {
        let mut piece = Vec::with_capacity(PIECE);
        let read = (&mut pipe).take(PIECE as u64).read_to_end(&mut piece).await;
        let length = read.context("cannot read an upload")?;
        if so_far.as_ref().map_or(0, Incoming::size) + length as u64 > limit {
            return Err(Cause::TooLarge.because(format!("the blob is over {limit} bytes")).into());
        }
        let append = move || {
            let mut incoming = so_far.map_or_else(Incoming::new, Ok)?;
            incoming.append(&piece).context("cannot write an upload").map(|()| incoming)
        };
        if length < PIECE {
            let arrival = blocking(move || anyhow::Ok(append()?.finish(digest)?)).await?;
            let wrong = || Cause::Malformed.because("the body does not have this BLAKE3 digest");
            return Ok(arrival.ok_or_else(wrong)?);
        }
        so_far = Some(blocking(append).await?);
    }
}

pub async fn keep(store: &Store, sender: PrincipalId, arrival: Arrival) -> Result<(), Fault> {
    let kept = store.index.write(move |change| match rights::is_forgotten(change, sender)? {
        true => Ok(Err(removed())),
        false => change.upload(sender, arrival).map(Ok),
    });
    Ok(kept.await??)
}

/// For a sender that was removed while its request was under way.
pub fn removed() -> Refusal {
    Cause::BadToken.because("the token's principal has been removed")
}
