//! Where results that were fetched ahead wait for their wrappers.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use shippy_unit::RecipeId;
use tokio::sync::watch;

use crate::remote::protocol::Prefetched;

/// How far downloads may get ahead of the build. It is all that a wrong plan can waste.
const MAX_BUFFERED_BYTES: u64 = 512 << 20;
/// A result waits in memory, where each byte counts as this many.
const MEMORY_WEIGHT: u64 = 32;
/// If no unit takes a result for this long, fetching ahead ends. The box would soon close the connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Downloading,
    Ready,
    QuickerToRun,
}

struct Entry {
    result: Prefetched,
    status: Status,
    /// What it counts for in the buffer.
    bytes: u64,
}

#[derive(Default)]
pub struct PrefetchBuffer(watch::Sender<State>);

#[derive(Default)]
struct State {
    /// The recipes whose results are yet to be fetched. `None` until the plan is open.
    unfetched: Option<HashSet<RecipeId>>,
    entries: HashMap<RecipeId, Entry>,
    bytes: u64,
    wanted: HashSet<RecipeId>,
}

impl State {
    fn is_pending(&self, recipe: &RecipeId) -> bool {
        self.unfetched.as_ref().is_none_or(|unfetched| unfetched.contains(recipe))
            || self.entries.get(recipe).is_some_and(|it| it.status == Status::Downloading)
    }

    fn fits(&self, length: u64) -> bool {
        self.bytes.saturating_add(length) <= MAX_BUFFERED_BYTES
    }
}

impl PrefetchBuffer {
    pub async fn take(&self, recipe: RecipeId) -> Option<Prefetched> {
        self.0.send_modify(|state| _ = state.wanted.insert(recipe));
        let _ = self.0.subscribe().wait_for(|state| !state.is_pending(&recipe)).await;
        let mut taken = None;
        self.0.send_modify(|state| {
            state.wanted.remove(&recipe);
            taken = state.entries.remove(&recipe);
            state.bytes -= taken.as_ref().map_or(0, |it| it.bytes);
        });
        taken.map(|it| Prefetched {
            is_quicker_to_run: it.status == Status::QuickerToRun,
            ..it.result
        })
    }

    pub fn expect(&self, recipes: HashSet<RecipeId>) {
        self.0.send_modify(|state| state.unfetched = Some(recipes));
    }

    /// Takes the box's answer for an expected recipe. Its blobs are yet to be downloaded.
    pub fn add(&self, recipe: RecipeId, result: Option<Prefetched>) {
        self.0.send_modify(|state| {
            let is_expected = state.unfetched.as_mut().is_some_and(|it| it.remove(&recipe));
            let Some(result) = result.filter(|_| is_expected) else { return };
            let bytes = MEMORY_WEIGHT * serde_json::to_vec(&result).map_or(0, |it| it.len() as u64);
            state.bytes += bytes;
            state.entries.insert(recipe, Entry { result, status: Status::Downloading, bytes });
        });
    }

    /// `None` once its unit has taken it.
    pub fn status(&self, recipe: RecipeId) -> Option<Status> {
        self.0.borrow().entries.get(&recipe).map(|it| it.status)
    }

    /// `downloaded` more bytes wait for this result's unit.
    pub fn update(&self, recipe: RecipeId, status: Status, downloaded: u64) {
        self.0.send_modify(|state| {
            if let Some(entry) = state.entries.get_mut(&recipe) {
                (entry.status, entry.bytes) = (status, entry.bytes + downloaded);
                state.bytes += downloaded;
            }
        });
    }

    /// Nothing more will come, so the units that are left ask the box themselves.
    pub fn close(&self) {
        self.0.send_modify(|state| {
            state.unfetched = Some(HashSet::new());
            state.entries.retain(|_, entry| entry.status != Status::Downloading);
        });
    }

    pub fn has_room(&self, length: u64) -> bool {
        self.0.borrow().fits(length)
    }

    /// False means to stop. A wrapper is never kept waiting for room: it asks the box itself.
    pub async fn wait_for_room(&self, length: u64) -> bool {
        let mut changes = self.0.subscribe();
        let is_decided = |state: &State| {
            state.fits(length) || state.wanted.iter().any(|recipe| state.is_pending(recipe))
        };
        let _ = tokio::time::timeout(IDLE_TIMEOUT, changes.wait_for(is_decided)).await;
        self.has_room(length)
    }
}
