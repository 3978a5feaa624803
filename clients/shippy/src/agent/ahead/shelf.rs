//! Where results that were fetched ahead wait for their wrappers.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use serde_json::value::RawValue;
use shippy_messages::http::{FetchMany, Found, Keyed};
use shippy_unit::{Blob, Digest};
use tokio::sync::watch;

use crate::agent::remote::{Pace, Remote};
use crate::protocol::Foreseen;
use crate::store::Store;

/// How far downloads may get ahead of the build. It is all that a wrong plan can waste.
const MOST_UNTAKEN_BYTES: u64 = 512 << 20;
/// A result waits in memory, where each byte counts as this many.
const MEMORY_WEIGHT: u64 = 32;
/// After this long without a taker, fetching ahead ends. The box would soon close the connection.
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

/// The agent only passes a manifest on.
type Manifest = Box<RawValue>;
type Item = Foreseen<Manifest>;

#[derive(Default)]
pub struct Shelf(watch::Sender<State>);

#[derive(Default)]
struct State {
    /// The recipes whose results are on their way. `None` until the plan is open.
    coming: Option<HashSet<Digest>>,
    /// Each with the room that it takes.
    ready: HashMap<Digest, (Item, u64)>,
    untaken: u64,
    wanted: HashSet<Digest>,
}

impl State {
    fn is_coming(&self, recipe: &Digest) -> bool {
        self.coming.as_ref().is_none_or(|coming| coming.contains(recipe))
    }
}

impl Shelf {
    pub async fn take(&self, recipe: Digest) -> Option<Item> {
        self.0.send_modify(|state| _ = state.wanted.insert(recipe));
        let _ = self.0.subscribe().wait_for(|state| !state.is_coming(&recipe)).await;
        let mut taken = None;
        self.0.send_modify(|state| {
            state.wanted.remove(&recipe);
            taken = state.ready.remove(&recipe);
            state.untaken -= taken.as_ref().map_or(0, |(_, room)| *room);
        });
        taken.map(|(item, _)| item)
    }

    /// Fetches these results and their blobs, in order, for as long as the build takes them.
    pub async fn fill(&self, units: &[Keyed], remote: &Remote, store: &Store) {
        self.0.send_modify(|state| state.coming = Some(units.iter().map(|it| it.recipe).collect()));
        for units in units.chunks(FetchMany::MOST) {
            if self.fill_some(units, remote, store).await.is_none() {
                break;
            }
        }
        self.0.send_modify(|state| state.coming = Some(HashSet::new()));
    }

    async fn fill_some(&self, units: &[Keyed], remote: &Remote, store: &Store) -> Option<()> {
        let mut filling = Filling { shelf: self, queue: VecDeque::new(), passed: 0, room: 0 };
        filling.wait_for_room(0).await.then_some(())?;
        let mut found = remote.fetch_many(units.into()).await?.found.into_iter();
        let (mut blobs, mut listed) = (Vec::<Blob>::new(), HashSet::new());
        for &unit in units {
            let found = found.next().flatten();
            let files = found.iter().flat_map(|found| found.result.files.values().copied());
            blobs.extend(
                files.filter(|it| listed.insert(*it) && !store.holds(*it).unwrap_or(false)),
            );
            filling.queue.push_back((blobs.len(), unit, found));
        }
        filling.shelve();
        remote.download_many(&blobs, &mut filling).await
    }
}

/// One batch of results, while their blobs come in.
struct Filling<'a> {
    shelf: &'a Shelf,
    /// Each with the number of blobs after which it is whole.
    queue: VecDeque<(usize, Keyed, Option<Found<Manifest>>)>,
    passed: usize,
    /// What the blobs of the first in the queue take so far.
    room: u64,
}

impl Filling<'_> {
    fn shelve(&mut self) {
        let whole = self.queue.iter().take_while(|(blobs, ..)| *blobs <= self.passed).count();
        for (_, Keyed { recipe, key }, found) in self.queue.drain(..whole) {
            let blobs = std::mem::take(&mut self.room);
            self.shelf.0.send_modify(|state| {
                state.coming.iter_mut().for_each(|coming| _ = coming.remove(&recipe));
                let Some(found) = found else { return };
                let length = serde_json::to_vec(&found).map_or(0, |json| json.len() as u64);
                let room = blobs + MEMORY_WEIGHT * length;
                state.untaken += room;
                state.ready.insert(recipe, (Foreseen { hint: key.hint(), found }, room));
            });
        }
    }

    fn fits(&self, state: &State, length: u64) -> bool {
        (state.untaken + self.room).saturating_add(length) <= MOST_UNTAKEN_BYTES
    }
}

impl Pace for Filling<'_> {
    fn has_room(&self, length: u64) -> bool {
        self.fits(&self.shelf.0.borrow(), length)
    }

    /// A wrapper is never kept waiting for room. It asks the box itself.
    async fn wait_for_room(&self, length: u64) -> bool {
        let mut changes = self.shelf.0.subscribe();
        let is_decided = |state: &State| {
            self.fits(state, length) || state.wanted.iter().any(|recipe| state.is_coming(recipe))
        };
        let _ = tokio::time::timeout(LONGEST_PAUSE, changes.wait_for(is_decided)).await;
        self.has_room(length)
    }

    fn passed(&mut self, length: u64) {
        (self.passed, self.room) = (self.passed + 1, self.room + length);
        self.shelve();
    }
}
