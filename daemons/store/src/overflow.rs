//! Sending public blobs to object storage, and bringing them back. Neither the storage nor the daemon
//! that reaches it is believed, and their trouble costs only misses.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use shippy_daemon::{Allowances, Socket};
use shippy_messages::overflow::{Reply, Request};
use shippy_messages::status::OverflowStatus;
use shippy_unit::{Digest, Key};
use shippy_wire::Channel;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::blobs::{self, Arrival, Incoming, PIECE};
use crate::index::eviction::Holding;
use crate::index::overflow::{self as index, Whereabouts};
use crate::index::{Stamp, View, rights};
use crate::{Store, blocking, lock};

const PAUSE: Duration = Duration::from_millis(200);
/// After a failure, nothing is asked for this long.
const REST: Duration = Duration::from_secs(3);
/// How long a blob that is coming back may pause. One that is sent has this, and a second more for
/// each so many bytes.
const PATIENCE: Duration = Duration::from_secs(30);
const SLOWEST_BYTES: u64 = 128 << 10;
const SENT_AT_ONCE: usize = 4;
const FETCHED_AT_ONCE: usize = 16;
/// Past this many requests that wait for their blobs, further ones miss.
const MOST_WAITING: usize = 4096;

pub struct Overflow {
    /// Apart, since storage that is full can still be read.
    writes: Trouble,
    reads: Trouble,
    waiting: Arc<Semaphore>,
    fetching: Semaphore,
    /// Each blob is fetched by one task at a time.
    turns: Allowances<Digest>,
}

impl Overflow {
    pub fn new() -> Self {
        let (waiting, fetching) =
            (Arc::new(Semaphore::new(MOST_WAITING)), Semaphore::new(FETCHED_AT_ONCE));
        Self {
            writes: Trouble::default(),
            reads: Trouble::default(),
            waiting,
            fetching,
            turns: Allowances::new(1),
        }
    }
}

/// When the last try failed, and why.
#[derive(Default)]
struct Trouble(Mutex<Option<(Instant, String)>>);

impl Trouble {
    fn why(&self) -> Option<String> {
        lock(&self.0).as_ref().map(|(_, why)| why.clone())
    }

    /// Logs when trouble begins and ends.
    async fn attempt<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        if let Some((_, why)) = lock(&self.0).as_ref().filter(|(since, _)| since.elapsed() < REST) {
            bail!("{why}");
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

pub fn status(store: &Store, view: &impl View) -> Result<Option<OverflowStatus>> {
    let (bytes, only_there_bytes) =
        (view.number(index::SENT_BYTES)?, view.number(index::AWAY_BYTES)?);
    let trouble = store.overflow.reads.why().or_else(|| store.overflow.writes.why());
    Ok(store.config.overflow.as_ref().map(|_| OverflowStatus { bytes, only_there_bytes, trouble }))
}

async fn begin(request: Request, sent: &[BorrowedFd<'_>]) -> Result<Channel> {
    let channel =
        Channel::connect(Socket::Overflow.path()).await.context("cannot reach shippy-overflow")?;
    channel.send(&request, sent).await?;
    Ok(channel)
}

/// False if the object is missing.
async fn end(channel: Channel, patience: Duration) -> Result<bool> {
    match timeout(patience, channel.recv()).await.context("shippy-overflow does not answer")?? {
        Some((Reply::Done {}, _)) => Ok(true),
        Some((Reply::Missing {}, _)) => Ok(false),
        Some((Reply::Failed { reason }, _)) => bail!("{reason:.500}"),
        None => bail!("shippy-overflow broke off"),
    }
}

/// One task both sends and deletes, so that the two never cross.
pub async fn send(store: Arc<Store>) {
    let mut after = 0;
    while store.config.overflow.is_some() {
        match send_some(&store, after).await {
            Ok(reached) if reached != after => after = reached,
            _ => sleep(PAUSE).await,
        }
        tokio::task::yield_now().await;
    }
}

async fn send_some(store: &Store, after: Stamp) -> Result<Stamp> {
    let unwanted = index::unwanted(&store.index.read()?)?;
    let delete = async |blob| {
        store
            .overflow
            .writes
            .attempt(async { end(begin(Request::Delete { blob }, &[]).await?, PATIENCE).await })
            .await?;
        store.index.write(move |change| change.set_unwanted(blob, false)).await
    };
    stream::iter(unwanted).map(Ok).try_for_each_concurrent(SENT_AT_ONCE, delete).await?;

    let (blobs, reached) = index::to_send(&store.index.read()?, &store.config.limits, after)?;
    let put = async |blob| {
        // It may have been evicted since.
        let Ok(file) = blobs::open(blob) else { return Ok(()) };
        let patience = PATIENCE + Duration::from_secs(file.metadata()?.len() / SLOWEST_BYTES);
        let sent = async {
            store.index.write(move |change| change.set_unwanted(blob, true)).await?;
            end(begin(Request::Put { blob }, &[file.as_fd()]).await?, patience).await
        };
        store.overflow.writes.attempt(sent).await?;
        store.index.write(move |change| change.note_sent(blob)).await
    };
    stream::iter(blobs).map(Ok).try_for_each_concurrent(SENT_AT_ONCE, put).await.map(|()| reached)
}

/// Starts bringing back those of `blobs` that are away, if any are. The task says whether all are on the
/// disk now. If one is lost, the public `result` that holds it goes, so that it can be made again.
pub fn bring_back(
    store: &Arc<Store>,
    view: &impl View,
    blobs: &[Digest],
    result: Option<Key>,
) -> Result<Option<JoinHandle<bool>>> {
    if view.number(index::AWAY_BYTES)? == 0 {
        return Ok(None);
    }
    let is_away = |blob: &Digest| {
        matches!(index::whereabouts(view, *blob), Ok(Whereabouts::Away | Whereabouts::Lost))
    };
    let away = Vec::from_iter(blobs.iter().copied().filter(is_away));
    let place = (!away.is_empty()).then(|| store.overflow.waiting.clone().try_acquire_owned().ok());
    let (Some(place), store) = (place.flatten(), store.clone()) else { return Ok(None) };
    Ok(Some(tokio::spawn(async move {
        let (_place, store) = (place, &*store);
        let fetched =
            stream::iter(away).map(|blob| fetch(store, blob)).buffer_unordered(FETCHED_AT_ONCE);
        let fetched: Vec<_> = fetched.collect().await;
        if let Some(key) = result.filter(|_| fetched.iter().any(|it| matches!(it, Ok(false)))) {
            let _ = store.index.write(move |change| change.remove(Holding::Public(key))).await;
        }
        fetched.iter().all(|it| matches!(it, Ok(true)))
    })))
}

/// False if it is lost.
async fn fetch(store: &Store, blob: Digest) -> Result<bool> {
    let _turn = (store.overflow.turns.take(blob, 1).await, store.overflow.fetching.acquire().await);
    let (whereabouts, size) = store
        .index
        .read()
        .and_then(|it| Ok((index::whereabouts(&it, blob)?, rights::size(&it, blob)?)))?;
    let (Whereabouts::Away, Some(size)) = (whereabouts, size) else {
        return Ok(whereabouts != Whereabouts::Lost);
    };
    let arrival = match store.config.overflow {
        Some(_) => store.overflow.reads.attempt(receive(blob, size)).await?,
        None => None,
    };
    let Some(arrival) = arrival else {
        log::warn!("object storage has lost or damaged the blob {blob}");
        return store.index.write(move |change| change.note_lost(blob).map(|()| false)).await;
    };
    store.index.write(move |change| change.bring_back(blob, arrival).map(|()| true)).await
}

/// `None` if the object is missing, or is not the blob.
async fn receive(blob: Digest, size: u64) -> Result<Option<Arrival>> {
    let (reading, writing) = std::io::pipe()?;
    let channel = begin(Request::Get { blob }, &[writing.as_fd()]).await?;
    drop(writing);
    let (mut pipe, mut copy) = (pipe::Receiver::from_owned_fd(reading.into())?, Incoming::new()?);
    while copy.size() <= size {
        let mut piece = Vec::with_capacity(PIECE);
        let read = timeout(PATIENCE, (&mut pipe).take(PIECE as u64).read_to_end(&mut piece)).await;
        if read.context("it has stalled")?? == 0 {
            let exists = end(channel, PATIENCE).await?;
            return Ok(blocking(move || copy.finish(blob)).await?.filter(|_| exists));
        }
        copy = blocking(move || copy.append(&piece).map(|()| copy)).await?;
    }
    Ok(None)
}
