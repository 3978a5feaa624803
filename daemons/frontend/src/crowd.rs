//! Who keeps a connection when there are too many.
//!
//! Connections are grouped by the share whose token they last bore, and those that have borne no good
//! token are one more group. The one to go is the least recently used of the largest group, so a
//! flood pushes out only its sender's own.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shippy_messages::principal::ShareId;
use tokio::sync::Notify;

type Group = Option<ShareId>;

#[derive(Clone)]
pub struct Crowd {
    most: usize,
    seating: Arc<Mutex<Seating>>,
}

#[derive(Default)]
struct Seating {
    /// Each group's seats, by when they were last used.
    groups: HashMap<Group, BTreeMap<u64, u64>>,
    seats: HashMap<u64, (Group, u64, Arc<Notify>)>,
    /// Counts events.
    clock: u64,
}

impl Seating {
    fn put(&mut self, seat: u64, group: Group, dismissal: Arc<Notify>) {
        self.clock += 1;
        self.groups.entry(group).or_default().insert(self.clock, seat);
        self.seats.insert(seat, (group, self.clock, dismissal));
    }

    fn take(&mut self, seat: u64) -> Option<Arc<Notify>> {
        let (group, used, dismissal) = self.seats.remove(&seat)?;
        let members = self.groups.get_mut(&group)?;
        members.remove(&used);
        if members.is_empty() {
            self.groups.remove(&group);
        }
        Some(dismissal)
    }

    fn dismiss_one(&mut self) -> Option<()> {
        let largest = self.groups.values().max_by_key(|members| members.len())?;
        self.take(*largest.first_key_value()?.1).map(|dismissal| dismissal.notify_one())
    }
}

/// One connection's place in the crowd.
#[derive(Clone)]
pub struct Seat {
    crowd: Crowd,
    number: u64,
}

impl Crowd {
    pub fn of_at_most(most: usize) -> Self {
        Self { most, seating: Arc::default() }
    }

    fn seating(&self) -> MutexGuard<'_, Seating> {
        self.seating.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Seats a new connection, and serves it until it ends or must make room.
    pub fn seat<F: Future, S: FnOnce(Seat) -> F>(
        &self,
        serve: S,
    ) -> impl Future<Output = ()> + use<F, S> {
        let (mut seating, dismissal) = (self.seating(), Arc::new(Notify::new()));
        if seating.seats.len() >= self.most {
            seating.dismiss_one();
        }
        let seat = Seat { crowd: self.clone(), number: seating.clock };
        seating.put(seat.number, None, dismissal.clone());
        async move {
            tokio::select! {
                _ = serve(seat.clone()) => {}
                () = dismissal.notified() => {}
            }
            seat.crowd.seating().take(seat.number);
        }
    }
}

impl Seat {
    pub fn was_used_by(&self, share: ShareId) {
        let mut seating = self.crowd.seating();
        if let Some(dismissal) = seating.take(self.number) {
            seating.put(self.number, Some(share), dismissal);
        }
    }
}
