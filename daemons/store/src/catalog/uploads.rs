//! Taking a blob from the frontend's pipe.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use anyhow::Context;
use shippy_ipc::principal::{Caller, PrincipalId, ShareId};
use shippy_ipc::store::Cause;
use shippy_unit::BlobId;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::Catalog;
use super::index::shares;
use crate::blobs::{CHUNK_BYTES, IncomingBlob, ReceivedBlob};
use crate::error::RequestError;
use crate::sync::{blocking, lock};

/// The bytes of unfinished uploads, by the share that pays for them and by their sender. The two are
/// independent: guests have one share, and a worker's outputs use that of whoever asked for the run.
#[derive(Default)]
pub struct Uploads(Mutex<HashMap<(ShareId, PrincipalId), u64>>);

impl Uploads {
    pub fn bytes_from(&self, sender: PrincipalId) -> u64 {
        lock(&self.0).iter().filter(|((_, it), _)| *it == sender).map(|(_, bytes)| bytes).sum()
    }

    /// Uploads count against a share before the index knows of them.
    fn bytes_paid_by(&self, share: ShareId) -> u64 {
        lock(&self.0).iter().filter(|((it, _), _)| *it == share).map(|(_, bytes)| bytes).sum()
    }
}

/// One upload's part of [`Uploads`], until it is dropped.
pub struct Reservation<'a> {
    uploads: &'a Uploads,
    key: (ShareId, PrincipalId),
    bytes: u64,
}

impl Reservation<'_> {
    /// The next chunk, which is short only at the end. Each read counts at once, because on a slow
    /// link a whole chunk takes longer than its sender waits for a sign of progress.
    async fn read_chunk(&mut self, pipe: &mut pipe::Receiver) -> io::Result<Vec<u8>> {
        let (mut chunk, mut pipe) =
            (Vec::with_capacity(CHUNK_BYTES), pipe.take(CHUNK_BYTES as u64));
        while chunk.len() < CHUNK_BYTES
            && let bytes @ 1.. = pipe.read_buf(&mut chunk).await? as u64
        {
            self.bytes += bytes;
            *lock(&self.uploads.0).entry(self.key).or_default() += bytes;
        }
        Ok(chunk)
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut sums = lock(&self.uploads.0);
        let left = sums.remove(&self.key).unwrap_or(0) - self.bytes;
        sums.extend((left > 0).then_some((self.key, left)));
    }
}

/// Reads a blob from `pipe`, at the cost of `payer`'s share.
///
/// Waiting for a slow sender holds no thread, and a small blob takes one trip to the disk's threads.
pub async fn receive<'a>(
    catalog: &'a Catalog,
    sender: PrincipalId,
    payer: &Caller,
    pipe: Option<OwnedFd>,
    digest: BlobId,
) -> Result<(ReceivedBlob, Reservation<'a>), RequestError> {
    let pipe = pipe.and_then(|pipe| pipe::Receiver::from_owned_fd(pipe).ok());
    let mut pipe = pipe.ok_or_else(|| Cause::Malformed.because("an upload comes with a pipe"))?;
    let (limits, limit) = (&catalog.limits, catalog.limits.blob_bytes.as_u64());
    let uploads = &catalog.uploads;
    let mut reservation = Reservation { uploads, key: (payer.share, sender), bytes: 0 };
    let mut so_far: Option<IncomingBlob> = None;
    loop {
        let chunk = reservation.read_chunk(&mut pipe).await.context("cannot read an upload")?;
        let is_last = chunk.len() < CHUNK_BYTES;
        if reservation.bytes > limit {
            return Err(Cause::TooLarge.because(format!("the blob is over {limit} bytes")).into());
        }
        let wanted =
            if payer.trusted { reservation.bytes } else { uploads.bytes_paid_by(payer.share) };
        if let Some(refusal) = shares::refusal(&catalog.index.read()?, limits, payer, wanted)? {
            return Err(refusal.into());
        }
        let append = move || {
            let incoming = so_far.map_or_else(IncomingBlob::new, Ok);
            incoming.and_then(|mut it| it.append(&chunk).map(|()| it))
        };
        if is_last {
            let received = blocking(move || append()?.finish(digest)).await;
            let wrong = || Cause::Malformed.because("the body does not have this BLAKE3 digest");
            let received = received.context("cannot write an upload")?.ok_or_else(wrong)?;
            return Ok((received, reservation));
        }
        so_far = Some(blocking(append).await.context("cannot write an upload")?);
    }
}
