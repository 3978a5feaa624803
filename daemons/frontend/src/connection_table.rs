//! The open connections, and which one is closed when there are too many.
//!
//! Connections are grouped by the share whose token they last carried. Those that have carried no valid
//! token are one more group. The least recently used of the largest group is evicted, so a flood
//! evicts only its sender's own connections.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shippy_ipc::principal::ShareId;
use tokio::sync::Notify;

type Group = Option<ShareId>;
type ConnectionId = u64;
/// A value of [`Entries::clock`].
type Tick = u64;

#[derive(Clone)]
pub struct ConnectionTable {
    capacity: usize,
    entries: Arc<Mutex<Entries>>,
}

#[derive(Default)]
struct Entries {
    /// Each group's connections, by when they were last used.
    groups: HashMap<Group, BTreeMap<Tick, ConnectionId>>,
    /// Each connection's group and last use, and the signal that closes it.
    connections: HashMap<ConnectionId, (Group, Tick, Arc<Notify>)>,
    /// A logical clock, which advances at every insertion.
    clock: Tick,
}

impl Entries {
    fn insert(&mut self, id: ConnectionId, group: Group, close: Arc<Notify>) {
        self.clock += 1;
        self.groups.entry(group).or_default().insert(self.clock, id);
        self.connections.insert(id, (group, self.clock, close));
    }

    fn remove(&mut self, id: ConnectionId) -> Option<Arc<Notify>> {
        let (group, used, close) = self.connections.remove(&id)?;
        let members = self.groups.get_mut(&group)?;
        members.remove(&used);
        if members.is_empty() {
            self.groups.remove(&group);
        }
        Some(close)
    }

    fn evict_one(&mut self) -> Option<()> {
        let largest = self.groups.values().max_by_key(|members| members.len())?;
        self.remove(*largest.first_key_value()?.1).map(|close| close.notify_one())
    }
}

/// One connection's entry in the table.
#[derive(Clone)]
pub struct ConnectionHandle {
    table: ConnectionTable,
    id: ConnectionId,
}

impl ConnectionTable {
    pub fn with_capacity(capacity: usize) -> Self {
        Self { capacity, entries: Arc::default() }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Registers a new connection, and serves it until it ends or is evicted.
    pub fn register<F: Future, S: FnOnce(ConnectionHandle) -> F>(
        &self,
        serve: S,
    ) -> impl Future<Output = ()> + use<F, S> {
        let (mut entries, close) = (self.entries(), Arc::new(Notify::new()));
        if entries.connections.len() >= self.capacity {
            entries.evict_one();
        }
        let handle = ConnectionHandle { table: self.clone(), id: entries.clock };
        entries.insert(handle.id, None, close.clone());
        async move {
            tokio::select! {
                _ = serve(handle.clone()) => {}
                () = close.notified() => {}
            }
            handle.table.entries().remove(handle.id);
        }
    }
}

impl ConnectionHandle {
    /// Makes the connection the most recently used one of `share`'s group.
    pub fn mark_used_by(&self, share: ShareId) {
        let mut entries = self.table.entries();
        if let Some(close) = entries.remove(self.id) {
            entries.insert(self.id, Some(share), close);
        }
    }
}
