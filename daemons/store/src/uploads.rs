//! Taking a blob from the frontend's pipe.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use anyhow::Context;
use shippy_messages::principal::{Caller, ShareId};
use shippy_messages::store::Cause;
use shippy_unit::Digest;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use crate::blobs::{Arrival, Incoming, PIECE};
use crate::index::shares;
use crate::requests::Fault;
use crate::{Store, blocking, lock};

/// The bytes of each share's unfinished uploads, which take room before the index knows of them.
#[derive(Default)]
pub struct Arriving(Mutex<HashMap<ShareId, u64>>);

/// One upload's part of [`Arriving`], until it is dropped.
pub struct Room<'a> {
    arriving: &'a Arriving,
    share: ShareId,
    bytes: u64,
}

impl Room<'_> {
    /// Returns what the share now has arriving.
    fn grow(&mut self, bytes: u64) -> u64 {
        self.bytes += bytes;
        *lock(&self.arriving.0).entry(self.share).and_modify(|it| *it += bytes).or_insert(bytes)
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        let mut arriving = lock(&self.arriving.0);
        let left = arriving.remove(&self.share).unwrap_or(0) - self.bytes;
        arriving.extend((left > 0).then_some((self.share, left)));
    }
}

/// Waiting for a slow sender holds no thread, and a small blob takes one trip to the disk's threads.
pub async fn receive<'a>(
    store: &'a Store,
    sender: &Caller,
    pipe: Option<OwnedFd>,
    digest: Digest,
) -> Result<(Arrival, Room<'a>), Fault> {
    let pipe = pipe.and_then(|pipe| pipe::Receiver::from_owned_fd(pipe).ok());
    let mut pipe = pipe.ok_or_else(|| Cause::Malformed.because("an upload comes with a pipe"))?;
    let (limits, limit) = (&store.config.limits, store.config.limits.blob_bytes.as_u64());
    let mut room = Room { arriving: &store.arriving, share: sender.share, bytes: 0 };
    let mut so_far: Option<Incoming> = None;
    loop {
        let mut piece = Vec::with_capacity(PIECE);
        let read = (&mut pipe).take(PIECE as u64).read_to_end(&mut piece).await;
        let length = read.context("cannot read an upload")?;
        let arriving = room.grow(length as u64);
        if room.bytes > limit {
            return Err(Cause::TooLarge.because(format!("the blob is over {limit} bytes")).into());
        }
        let wanted = if sender.trusted { room.bytes } else { arriving };
        if let Some(refusal) = shares::refusal(&store.index.read()?, limits, sender, wanted)? {
            return Err(refusal.into());
        }
        let append = move || {
            let incoming = so_far.map_or_else(Incoming::new, Ok);
            incoming.and_then(|mut it| it.append(&piece).map(|()| it))
        };
        if length < PIECE {
            let arrival = blocking(move || append()?.finish(digest)).await;
            let wrong = || Cause::Malformed.because("the body does not have this BLAKE3 digest");
            return Ok((arrival.context("cannot write an upload")?.ok_or_else(wrong)?, room));
        }
        so_far = Some(blocking(append).await.context("cannot write an upload")?);
    }
}
