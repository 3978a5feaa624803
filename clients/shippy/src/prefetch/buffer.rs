//! Where results that were fetched ahead wait for their wrappers.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use serde_json::value::RawValue;
use shippy_api::http::{FetchMany, FetchedResult, UnitKey};
use shippy_unit::RecipeId;
use tokio::sync::watch;

use crate::remote::{Backpressure, Download, Remote, protocol::Prefetched};

/// How far downloads may get ahead of the build. It is all that a wrong plan can waste.
const MAX_BUFFERED_BYTES: u64 = 512 << 20;
/// A result waits in memory, where each byte counts as this many.
const MEMORY_WEIGHT: u64 = 32;
/// If no unit takes a result for this long, fetching ahead ends. The box would soon close the connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);

/// A result with its manifest still as JSON, since the agent only passes that on.
type RawResult = FetchedResult<Box<RawValue>>;

#[derive(Default)]
pub struct PrefetchBuffer(watch::Sender<State>);

#[derive(Default)]
struct State {
    /// The recipes whose results are on their way. `None` until the plan is open.
    pending: Option<HashSet<RecipeId>>,
    /// Each result with the bytes that it counts for.
    ready: HashMap<RecipeId, (Prefetched, u64)>,
    bytes: u64,
    wanted: HashSet<RecipeId>,
}

impl State {
    fn is_pending(&self, recipe: &RecipeId) -> bool {
        self.pending.as_ref().is_none_or(|pending| pending.contains(recipe))
    }
}

impl PrefetchBuffer {
    pub async fn take(&self, recipe: RecipeId) -> Option<Prefetched> {
        self.0.send_modify(|state| _ = state.wanted.insert(recipe));
        let _ = self.0.subscribe().wait_for(|state| !state.is_pending(&recipe)).await;
        let mut taken = None;
        self.0.send_modify(|state| {
            state.wanted.remove(&recipe);
            taken = state.ready.remove(&recipe);
            state.bytes -= taken.as_ref().map_or(0, |(_, bytes)| *bytes);
        });
        taken.map(|(item, _)| item)
    }

    /// Fetches these results and their blobs, in order, for as long as the build takes them.
    pub async fn fill(&self, units: &[UnitKey], remote: &Remote) {
        self.0
            .send_modify(|state| state.pending = Some(units.iter().map(|it| it.recipe).collect()));
        for units in units.chunks(FetchMany::MAX_UNITS) {
            if self.fill_batch(units, remote).await.is_none() {
                break;
            }
        }
        self.0.send_modify(|state| state.pending = Some(HashSet::new()));
    }

    async fn fill_batch(&self, units: &[UnitKey], remote: &Remote) -> Option<()> {
        let mut batch =
            Batch { buffer: self, queue: VecDeque::new(), blobs_done: 0, downloaded: 0 };
        batch.wait_for_room(0).await.then_some(())?;
        let mut found = remote.fetch_many(units.into()).await?.found.into_iter();
        let (mut blobs, mut listed) = (Vec::new(), HashSet::new());
        for &unit in units {
            let found = found.next().flatten();
            let files = found.iter().flat_map(|found| Download::all_of(&found.result));
            blobs.extend(
                files.filter(|it| listed.insert(it.blob) && !remote.store.holds_intact(it.blob)),
            );
            batch.queue.push_back((blobs.len(), unit, found));
        }
        batch.publish_complete();
        remote.download_many(&blobs, &mut batch).await
    }
}

/// One batch of results, while their blobs come in.
struct Batch<'a> {
    buffer: &'a PrefetchBuffer,
    /// Each result with the number of blobs after which it is complete.
    queue: VecDeque<(usize, UnitKey, Option<RawResult>)>,
    blobs_done: usize,
    /// The bytes downloaded so far for the queue's first result.
    downloaded: u64,
}

impl Batch<'_> {
    fn publish_complete(&mut self) {
        let whole = self.queue.iter().take_while(|(blobs, ..)| *blobs <= self.blobs_done).count();
        for (_, UnitKey { recipe, key }, found) in self.queue.drain(..whole) {
            let blobs = std::mem::take(&mut self.downloaded);
            self.buffer.0.send_modify(|state| {
                state.pending.iter_mut().for_each(|pending| _ = pending.remove(&recipe));
                let Some(found) = found else { return };
                let length = serde_json::to_vec(&found).map_or(0, |json| json.len() as u64);
                let bytes = blobs + MEMORY_WEIGHT * length;
                state.bytes += bytes;
                state.ready.insert(recipe, (Prefetched { hint: key.hint(), found }, bytes));
            });
        }
    }

    fn fits(&self, state: &State, length: u64) -> bool {
        (state.bytes + self.downloaded).saturating_add(length) <= MAX_BUFFERED_BYTES
    }
}

impl Backpressure for Batch<'_> {
    fn has_room(&self, length: u64) -> bool {
        self.fits(&self.buffer.0.borrow(), length)
    }

    /// A wrapper is never kept waiting for room. It asks the box itself.
    async fn wait_for_room(&self, length: u64) -> bool {
        let mut changes = self.buffer.0.subscribe();
        let is_decided = |state: &State| {
            self.fits(state, length) || state.wanted.iter().any(|recipe| state.is_pending(recipe))
        };
        let _ = tokio::time::timeout(IDLE_TIMEOUT, changes.wait_for(is_decided)).await;
        self.has_room(length)
    }

    fn blob_done(&mut self, length: u64) {
        (self.blobs_done, self.downloaded) = (self.blobs_done + 1, self.downloaded + length);
        self.publish_complete();
    }
}
