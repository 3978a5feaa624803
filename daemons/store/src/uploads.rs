//! Taking a blob from the frontend's pipe.

use std::collections::HashMap;
use std::hash::Hash;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use anyhow::Context;
use shippy_messages::principal::{Caller, PrincipalId, ShareId};
use shippy_messages::store::Cause;
use shippy_unit::Digest;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use crate::blobs::{Arrival, Incoming, PIECE};
use crate::index::shares;
use crate::requests::Fault;
use crate::{Store, blocking, lock};

/// The bytes of unfinished uploads.
#[derive(Default)]
pub struct Arriving {
    /// They take room before the index knows of them.
    by_share: Sums<ShareId>,
    /// Guests have one share, and a worker's outputs use that of whoever asked for the run.
    by_sender: Sums<PrincipalId>,
}

impl Arriving {
    pub fn from(&self, sender: PrincipalId) -> u64 {
        self.by_sender.of(sender)
    }
}

/// It keeps no sum that is zero.
struct Sums<K>(Mutex<HashMap<K, u64>>);

impl<K> Default for Sums<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Copy + Eq + Hash> Sums<K> {
    fn of(&self, key: K) -> u64 {
        lock(&self.0).get(&key).copied().unwrap_or(0)
    }

    fn change(&self, key: K, change: impl FnOnce(u64) -> u64) {
        let mut sums = lock(&self.0);
        let sum = change(sums.remove(&key).unwrap_or(0));
        sums.extend((sum > 0).then_some((key, sum)));
    }
}

/// One upload's part of [`Arriving`], until it is dropped.
pub struct Room<'a> {
    arriving: &'a Arriving,
    share: ShareId,
    sender: PrincipalId,
    bytes: u64,
}

impl Room<'_> {
    /// The next piece, which is short only at the end. Each read counts at once, because on a slow
    /// link a whole piece takes longer than its sender waits for a sign of progress.
    async fn take(&mut self, pipe: &mut pipe::Receiver) -> io::Result<Vec<u8>> {
        let (mut piece, mut pipe) = (Vec::with_capacity(PIECE), pipe.take(PIECE as u64));
        while piece.len() < PIECE
            && let bytes @ 1.. = pipe.read_buf(&mut piece).await? as u64
        {
            self.bytes += bytes;
            self.arriving.by_share.change(self.share, |sum| sum + bytes);
            self.arriving.by_sender.change(self.sender, |sum| sum + bytes);
        }
        Ok(piece)
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.arriving.by_share.change(self.share, |sum| sum - self.bytes);
        self.arriving.by_sender.change(self.sender, |sum| sum - self.bytes);
    }
}

/// Waiting for a slow sender holds no thread, and a small blob takes one trip to the disk's threads.
pub async fn receive<'a>(
    store: &'a Store,
    sender: PrincipalId,
    payer: &Caller,
    pipe: Option<OwnedFd>,
    digest: Digest,
) -> Result<(Arrival, Room<'a>), Fault> {
    let pipe = pipe.and_then(|pipe| pipe::Receiver::from_owned_fd(pipe).ok());
    let mut pipe = pipe.ok_or_else(|| Cause::Malformed.because("an upload comes with a pipe"))?;
    let (limits, limit) = (&store.config.limits, store.config.limits.blob_bytes.as_u64());
    let mut room = Room { arriving: &store.arriving, share: payer.share, sender, bytes: 0 };
    let mut so_far: Option<Incoming> = None;
    loop {
        let piece = room.take(&mut pipe).await.context("cannot read an upload")?;
        let is_last = piece.len() < PIECE;
        if room.bytes > limit {
            return Err(Cause::TooLarge.because(format!("the blob is over {limit} bytes")).into());
        }
        let wanted =
            if payer.trusted { room.bytes } else { store.arriving.by_share.of(payer.share) };
        if let Some(refusal) = shares::refusal(&store.index.read()?, limits, payer, wanted)? {
            return Err(refusal.into());
        }
        let append = move || {
            let incoming = so_far.map_or_else(Incoming::new, Ok);
            incoming.and_then(|mut it| it.append(&piece).map(|()| it))
        };
        if is_last {
            let arrival = blocking(move || append()?.finish(digest)).await;
            let wrong = || Cause::Malformed.because("the body does not have this BLAKE3 digest");
            return Ok((arrival.context("cannot write an upload")?.ok_or_else(wrong)?, room));
        }
        so_far = Some(blocking(append).await.context("cannot write an upload")?);
    }
}
