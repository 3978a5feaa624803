//! Taking a blob from the frontend's pipe.
//!
//! The body goes to a file as it is, and is decompressed and packed only once all of it has come. So a
//! slow sender holds no thread, and none of zstd's memory.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use shippy_api::about::UploadProgress;
use shippy_blobs::{Decompressor, Form, Spliced, is_bad_content};
use shippy_daemon::QuotaPermit;
use shippy_ipc::principal::{Caller, PrincipalId, ShareId};
use shippy_ipc::store::{Cause, Refusal};
use shippy_unit::BlobId;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::Catalog;
use super::index::shares;
use crate::blobs::{CHUNK_BYTES, IncomingBlob, ReceivedBlob};
use crate::error::RequestError;
use crate::sync::{blocking, lock};

/// The counts of unfinished uploads, by the share that pays for them and by their sender. The two are
/// independent: guests have one share, and a worker's outputs use that of whoever asked for the run.
#[derive(Default)]
pub struct Uploads(Mutex<HashMap<(ShareId, PrincipalId), Vec<SharedCounts>>>);

/// The thread that packs an upload updates its counts.
type SharedCounts = Arc<Mutex<Counts>>;

/// How many of an upload's bytes have passed each stage.
#[derive(Default, Clone, Copy)]
struct Counts {
    arrived: u64,
    unpacked: u64,
    packed: u64,
}

impl Counts {
    /// An upload pays for its content, so compressing it gains no room.
    fn cost(self) -> u64 {
        self.arrived.max(self.unpacked)
    }
}

impl Uploads {
    fn sum(&self, wanted: impl Fn(ShareId, PrincipalId) -> bool, of: fn(Counts) -> u64) -> u64 {
        let all = lock(&self.0);
        let chosen = all.iter().filter(|((share, sender), _)| wanted(*share, *sender));
        chosen.flat_map(|(_, uploads)| uploads).map(|counts| of(*lock(counts))).sum()
    }

    pub fn progress_of(&self, sender: PrincipalId) -> UploadProgress {
        let sum = |of| self.sum(|_, it| it == sender, of);
        UploadProgress { bytes: sum(|it| it.arrived), processed: sum(|it| it.unpacked + it.packed) }
    }
}

/// How a body differs from its blob's content.
pub struct Encoding {
    pub is_compressed: bool,
    /// A stored blob that belongs at this offset, and that the body leaves out.
    pub insert: Option<(u64, BlobId, File)>,
}

/// One upload's part of [`Uploads`], until it is dropped. It counts against a share before the index knows
/// of it.
pub struct Reservation {
    catalog: Arc<Catalog>,
    payer: Caller,
    sender: PrincipalId,
    counts: SharedCounts,
    _place: QuotaPermit,
}

impl Reservation {
    fn new(catalog: Arc<Catalog>, sender: &Caller, payer: Caller) -> Result<Self, Refusal> {
        let full = || Cause::TooMany.because("you have too many uploads under way");
        let (_place, sender) =
            (catalog.upload_places.try_take(sender.share, 1).ok_or_else(full)?, sender.id);
        let counts = SharedCounts::default();
        lock(&catalog.uploads.0).entry((payer.share, sender)).or_default().push(counts.clone());
        Ok(Self { catalog, payer, sender, counts, _place })
    }

    /// Refuses an upload that has grown past a limit.
    fn check(&self) -> Result<(), RequestError> {
        let (Catalog { limits, uploads, index, .. }, payer) = (&*self.catalog, &self.payer);
        let (cost, limit) = (lock(&self.counts).cost(), limits.blob_bytes.as_u64());
        if cost > limit {
            return Err(Cause::TooLarge.because(format!("the blob is over {limit} bytes")).into());
        }
        let of_share = || uploads.sum(|share, _| share == payer.share, Counts::cost);
        let wanted = if payer.trusted { cost } else { of_share() };
        shares::refusal(&index.read()?, limits, payer, wanted)?.map_or(Ok(()), |it| Err(it.into()))
    }

    /// The next chunk, which is short only at the end. Each read counts at once, because on a slow
    /// link a whole chunk takes longer than its sender waits for a sign of progress.
    async fn read_chunk(&self, pipe: &mut pipe::Receiver) -> io::Result<Vec<u8>> {
        let (mut chunk, mut pipe) =
            (Vec::with_capacity(CHUNK_BYTES), pipe.take(CHUNK_BYTES as u64));
        while chunk.len() < CHUNK_BYTES
            && let bytes @ 1.. = pipe.read_buf(&mut chunk).await? as u64
        {
            lock(&self.counts).arrived += bytes;
        }
        Ok(chunk)
    }

    async fn read_body(&self, mut pipe: pipe::Receiver) -> Result<IncomingBlob, RequestError> {
        let mut so_far: Option<IncomingBlob> = None;
        loop {
            let chunk = self.read_chunk(&mut pipe).await.context("cannot read an upload")?;
            let is_last = chunk.len() < CHUNK_BYTES;
            self.check()?;
            let body = blocking(move || {
                let body = so_far.map_or_else(IncomingBlob::new, Ok);
                body.and_then(|mut it| it.append(&chunk).map(|()| it))
            });
            match body.await? {
                body if is_last => return Ok(body),
                body => so_far = Some(body),
            }
        }
    }

    fn decode(&self, body: IncomingBlob, encoding: Encoding) -> Result<IncomingBlob, RequestError> {
        if !encoding.is_compressed && encoding.insert.is_none() {
            return Ok(body);
        }
        let mut content: Box<dyn Read> = Box::new(body.into_file()?);
        if encoding.is_compressed {
            // `check` sets the limit.
            content = Box::new(Decompressor::new(content, u64::MAX)?);
        }
        if let Some((at, digest, file)) = encoding.insert {
            let part = Form::of_file(digest, &file)?.content_of(file)?;
            content = Box::new(Spliced::new(content, at, part));
        }
        IncomingBlob::read(content, |bytes| {
            lock(&self.counts).unpacked += bytes;
            self.check()
        })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (mut all, key) = (lock(&self.catalog.uploads.0), (self.payer.share, self.sender));
        let mut others = all.remove(&key).unwrap_or_default();
        others.retain(|counts| !Arc::ptr_eq(counts, &self.counts));
        all.extend((!others.is_empty()).then_some((key, others)));
    }
}

impl From<io::Error> for RequestError {
    fn from(error: io::Error) -> Self {
        match is_bad_content(&error) {
            true => Cause::Malformed.because(format!("cannot decompress the body: {error}")).into(),
            false => anyhow::Error::new(error).context("cannot write an upload").into(),
        }
    }
}

/// Reads a blob from `pipe`, at the cost of `payer`'s share.
pub async fn receive(
    catalog: &Arc<Catalog>,
    sender: &Caller,
    payer: &Caller,
    pipe: Option<OwnedFd>,
    digest: BlobId,
    encoding: Encoding,
) -> Result<(ReceivedBlob, Reservation), RequestError> {
    let pipe = pipe.and_then(|pipe| pipe::Receiver::from_owned_fd(pipe).ok());
    let pipe = pipe.ok_or_else(|| Cause::Malformed.because("an upload comes with a pipe"))?;
    let reservation = Reservation::new(catalog.clone(), sender, payer.clone())?;
    let body = reservation.read_body(pipe).await?;
    let packing = catalog.compressors.run(payer.share, move || {
        let content = reservation.decode(body, encoding)?;
        let packed = content.pack(digest, |bytes| lock(&reservation.counts).packed += bytes)?;
        Ok::<_, RequestError>((packed, reservation))
    });
    let (packed, reservation) = packing.await?;
    let packed = packed
        .ok_or_else(|| Cause::Malformed.because("the body does not have this BLAKE3 digest"))?;
    Ok(blocking(|| packed.sync().map(|received| (received, reservation))).await?)
}
