//! Sending public blobs to object storage, and bringing them back. Neither the storage nor the daemon
//! that reaches it is believed, and their trouble costs only misses.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use shippy_blobs::{Form, is_bad_content};
use shippy_daemon::{Quotas, Socket};
use shippy_ipc::overflow::{Reply, Request};
use shippy_ipc::status::OverflowStatus;
use shippy_unit::{BlobId, Key};
use shippy_wire::Channel;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::Catalog;
use super::index::eviction::Item;
use super::index::overflow::{self as index, Location};
use super::index::{Timestamp, View, rights};
use crate::blobs::{self, CHUNK_BYTES, IncomingBlob, ReceivedBlob};
use crate::sync::{blocking, lock};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// After a failure, object storage is left alone for this long.
const RETRY_DELAY: Duration = Duration::from_secs(3);
/// How long a download may pause. An upload has this long, plus its time at `MIN_BYTES_PER_SECOND`.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_BYTES_PER_SECOND: u64 = 128 << 10;
const MAX_CONCURRENT_UPLOADS: usize = 4;
const MAX_CONCURRENT_FETCHES: usize = 16;
/// Past this many requests that wait for their blobs, further ones miss.
const MAX_WAITING_REQUESTS: usize = 4096;

pub struct Overflow {
    /// These fail separately: storage that is full can still be read, and a policy may forbid only deleting.
    writes: CircuitBreaker,
    deletions: CircuitBreaker,
    reads: CircuitBreaker,
    waiting: Arc<Semaphore>,
    fetching: Semaphore,
    /// Each blob is fetched by one task at a time.
    per_blob: Quotas<BlobId>,
}

impl Overflow {
    pub fn new() -> Self {
        Self {
            writes: CircuitBreaker::default(),
            deletions: CircuitBreaker::default(),
            reads: CircuitBreaker::default(),
            waiting: Semaphore::new(MAX_WAITING_REQUESTS).into(),
            fetching: Semaphore::new(MAX_CONCURRENT_FETCHES),
            per_blob: Quotas::new(1),
        }
    }
}

/// When the last call to object storage failed, and why. Calls soon after that fail at once.
#[derive(Default)]
struct CircuitBreaker(Mutex<Option<(Instant, String)>>);

impl CircuitBreaker {
    fn last_error(&self) -> Option<String> {
        lock(&self.0).as_ref().map(|(_, why)| why.clone())
    }

    /// Does `work` unless a call has just failed. Logs only when failures begin and end.
    async fn attempt<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        if let Some((since, last_error)) = &*lock(&self.0)
            && since.elapsed() < RETRY_DELAY
        {
            bail!("{last_error}");
        }
        let outcome = work.await;
        let now = outcome.as_ref().err().map(|error| (Instant::now(), format!("{error:#}")));
        match (std::mem::replace(&mut *lock(&self.0), now), &outcome) {
            (None, Err(error)) => log::warn!("object storage fails, which costs misses: {error:#}"),
            (Some(_), Ok(_)) => log::info!("object storage works again"),
            _ => {}
        }
        outcome
    }
}

pub fn status(catalog: &Catalog, view: &impl View) -> Result<Option<OverflowStatus>> {
    let (bytes, only_there_bytes) =
        (view.number(index::SENT_BYTES)?, view.number(index::OFF_DISK_BYTES)?);
    let Overflow { reads, writes, deletions, .. } = &catalog.overflow;
    let trouble = [reads, writes, deletions].into_iter().find_map(CircuitBreaker::last_error);
    Ok(catalog.has_overflow.then_some(OverflowStatus { bytes, only_there_bytes, trouble }))
}

async fn send_request(request: Request, sent: &[BorrowedFd<'_>]) -> Result<Channel> {
    let channel =
        Channel::connect(Socket::Overflow.path()).await.context("cannot reach shippy-overflow")?;
    channel.send(&request, sent).await?;
    Ok(channel)
}

/// False if the object is missing.
async fn await_reply(channel: Channel, limit: Duration) -> Result<bool> {
    match timeout(limit, channel.recv()).await.context("shippy-overflow does not answer")?? {
        Some((Reply::Done {}, _)) => Ok(true),
        Some((Reply::Missing {}, _)) => Ok(false),
        Some((Reply::Failed { reason }, _)) => bail!("{reason:.500}"),
        None => bail!("shippy-overflow broke off"),
    }
}

/// One task both uploads and deletes objects, so that the two never race.
pub async fn upload_forever(catalog: Arc<Catalog>) {
    if !catalog.has_overflow {
        return;
    }
    let mut after = 0;
    loop {
        match upload_batch(&catalog, after).await {
            Ok(reached) if reached != after => after = reached,
            _ => sleep(POLL_INTERVAL).await,
        }
        tokio::task::yield_now().await;
    }
}

/// Makes a request that changes what object storage holds. Deleting a missing object succeeds.
async fn modify(request: Request, sent: &[BorrowedFd<'_>], limit: Duration) -> Result<()> {
    await_reply(send_request(request, sent).await?, limit).await.map(drop)
}

/// An object that cannot be deleted keeps no other from going.
async fn delete_batch(catalog: &Catalog, unwanted: Vec<BlobId>) -> Result<()> {
    let delete = async |blob| {
        modify(Request::Delete { blob }, &[], STALL_TIMEOUT)
            .await
            .context("cannot delete an object")?;
        catalog.index.write(move |change| change.set_object_to_delete(blob, false)).await
    };
    let outcomes = stream::iter(unwanted).map(delete).buffer_unordered(MAX_CONCURRENT_UPLOADS);
    outcomes.fold(Ok(()), async |first, next| first.and(next)).await
}

async fn upload_batch(catalog: &Catalog, after: Timestamp) -> Result<Timestamp> {
    let Overflow { writes, deletions, .. } = &catalog.overflow;
    let unwanted = index::objects_to_delete(&catalog.index.read()?)?;
    if !unwanted.is_empty() {
        // The breaker has logged a failure, and `status` shows it.
        let _ = deletions.attempt(delete_batch(catalog, unwanted)).await;
    }

    let (blobs, reached) = index::to_send(&catalog.index.read()?, &catalog.limits, after)?;
    let put = async |blob| {
        // The blob may have been evicted since it was listed.
        let Ok(file) = blobs::open(blob) else { return Ok(()) };
        let limit =
            STALL_TIMEOUT + Duration::from_secs(file.metadata()?.len() / MIN_BYTES_PER_SECOND);
        let sent = async {
            catalog.index.write(move |change| change.set_object_to_delete(blob, true)).await?;
            modify(Request::Put { blob }, &[file.as_fd()], limit).await
        };
        writes.attempt(sent).await?;
        catalog.index.write(move |change| change.mark_sent(blob)).await
    };
    stream::iter(blobs).map(Ok).try_for_each_concurrent(MAX_CONCURRENT_UPLOADS, put).await?;
    Ok(reached)
}

/// Starts fetching those of `blobs` that are not on the disk, if any. The task says whether all are there
/// now. If one is lost, the public `result` that holds it is removed, so that it can be made again.
pub fn restore(
    catalog: &Arc<Catalog>,
    view: &impl View,
    blobs: &[BlobId],
    result: Option<Key>,
) -> Result<Option<JoinHandle<bool>>> {
    if view.number(index::OFF_DISK_BYTES)? == 0 {
        return Ok(None);
    }
    let is_off_disk = |blob: &BlobId| {
        matches!(index::location(view, *blob), Ok(Location::Remote | Location::Lost))
    };
    let off_disk = Vec::from_iter(blobs.iter().copied().filter(is_off_disk));
    let permit =
        (!off_disk.is_empty()).then(|| catalog.overflow.waiting.clone().try_acquire_owned().ok());
    let (Some(permit), catalog) = (permit.flatten(), catalog.clone()) else { return Ok(None) };
    Ok(Some(tokio::spawn(async move {
        let (_permit, catalog) = (permit, &*catalog);
        let fetched = stream::iter(off_disk)
            .map(|blob| fetch(catalog, blob))
            .buffer_unordered(MAX_CONCURRENT_FETCHES);
        let fetched: Vec<_> = fetched.collect().await;
        if let Some(key) = result.filter(|_| fetched.iter().any(|it| matches!(it, Ok(false)))) {
            let _ = catalog.index.write(move |change| change.remove(Item::Public(key))).await;
        }
        fetched.iter().all(|it| matches!(it, Ok(true)))
    })))
}

/// Brings one blob back to the disk. False if the blob is lost.
async fn fetch(catalog: &Catalog, blob: BlobId) -> Result<bool> {
    let _permits =
        (catalog.overflow.per_blob.take(blob, 1).await, catalog.overflow.fetching.acquire().await);
    let view = catalog.index.read()?;
    let (location, size) = (index::location(&view, blob)?, rights::size(&view, blob)?);
    drop(view);
    let (Location::Remote, Some(size)) = (location, size) else {
        return Ok(location != Location::Lost);
    };
    let received = match catalog.has_overflow {
        true => catalog.overflow.reads.attempt(receive(blob, size)).await?,
        false => None,
    };
    let Some(received) = received else {
        log::warn!("object storage has lost or damaged the blob {blob}");
        return catalog.index.write(move |change| change.mark_lost(blob).map(|()| false)).await;
    };
    catalog.index.write(move |change| change.restore(blob, received).map(|()| true)).await
}

/// `None` if the object is missing, or is not the blob.
async fn receive(blob: BlobId, size: u64) -> Result<Option<ReceivedBlob>> {
    let (reading, writing) = std::io::pipe()?;
    let channel = send_request(Request::Get { blob }, &[writing.as_fd()]).await?;
    drop(writing);
    let mut pipe = pipe::Receiver::from_owned_fd(reading.into())?;
    let mut copy = IncomingBlob::new()?;
    while copy.size() <= size {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        let mut next = (&mut pipe).take(CHUNK_BYTES as u64);
        let read = timeout(STALL_TIMEOUT, next.read_to_end(&mut chunk)).await;
        if read.context("it has stalled")?? == 0 {
            let exists = await_reply(channel, STALL_TIMEOUT).await?;
            return Ok(blocking(move || unpack(copy, blob, size)).await?.filter(|_| exists));
        }
        copy = blocking(move || copy.append(&chunk).map(|()| copy)).await?;
    }
    Ok(None)
}

/// An object is raw or packed. It is packed anew, so that the storage does not choose what clients are sent.
fn unpack(object: IncomingBlob, blob: BlobId, size: u64) -> io::Result<Option<ReceivedBlob>> {
    let object = object.into_file()?;
    let form = Form::of_file(blob, &object)?;
    if form.size() != size {
        return Ok(None);
    }
    match IncomingBlob::read(form.content_of(object)?, |_| Ok(())) {
        Err(error) if is_bad_content(&error) => Ok(None),
        content => content?.finish(blob),
    }
}
