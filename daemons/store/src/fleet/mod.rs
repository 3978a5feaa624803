//! The runners: the box's own sandbox, and the workers. Jobs get their seats here.

mod leases;
mod records;
pub mod roster;
pub mod routes;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shippy_daemon::Config;
use shippy_daemon::config::Pool;
use shippy_messages::principal::PrincipalId;
use shippy_messages::work::Order;
use shippy_stage::helper::{self, Ability};
use shippy_toolchain::Inventory;
use shippy_unit::Digest;
use tokio::sync::{Notify, oneshot};

use crate::index::Index;
use crate::index::workers::{self, WorkerRecord};
use crate::queue::{Class, JobKind, Queue};
use crate::{Store, lock, verify};
use leases::Lease;
pub use leases::Leased;
pub use records::Finding;
use roster::{Roster, Runner, RunnerId, SeatId, Wish};

/// How often leases are checked, and how often a sandbox is asked what it can do.
const TICK: Duration = Duration::from_millis(250);
pub const ASK_AGAIN: Duration = Duration::from_secs(2);

/// Each takes a little memory here, whatever the configuration says.
const MOST_LOCAL_SLOTS: usize = 4096;

pub struct Fleet {
    state: Mutex<State>,
    /// There may be a seat to give out.
    changed: Notify,
    inventory: Inventory,
}

struct State {
    roster: Roster,
    /// The workers that wait for an order, by their seats.
    asking: HashMap<SeatId, oneshot::Sender<Order>>,
    leases: HashMap<SeatId, Lease>,
    /// Jobs that have begun, and need another seat. They go before new ones.
    waiting: Vec<(Wish, oneshot::Sender<Seat>)>,
    records: HashMap<PrincipalId, WorkerRecord>,
    /// Each worker's, since the store started.
    runs: HashMap<PrincipalId, u64>,
}

impl State {
    /// A job that holds one of these seats learns that it has lost it.
    fn close(&mut self, seats: impl IntoIterator<Item = SeatId>) {
        for seat in seats {
            self.roster.end(seat);
            self.asking.remove(&seat);
            self.leases.remove(&seat);
        }
    }
}

pub struct Census {
    /// Those that are connected.
    pub workers: usize,
    pub suspended: usize,
    /// Of all runners that take work.
    pub slots: usize,
}

/// Room for one run. Dropping it ends the run, and must not happen while the state is locked.
pub struct Seat {
    fleet: Arc<Fleet>,
    id: SeatId,
    pub runner: Arc<Runner>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.fleet.state).close([self.id]);
        self.fleet.changed.notify_one();
    }
}

fn new_seat() -> SeatId {
    Digest::of_bytes(&fastrand::u128(..).to_le_bytes())
}

impl Fleet {
    pub fn new(config: &Config, index: &Index) -> anyhow::Result<Self> {
        let (roster, records) =
            (Roster::new(config.exec.lease_seconds.into()), workers::all(&index.read()?)?);
        let (asking, leases, waiting, runs) = Default::default();
        let state = Mutex::new(State { roster, asking, leases, waiting, records, runs });
        Ok(Self { state, changed: Notify::new(), inventory: Inventory::default() })
    }

    /// `None` once no connected runner suits the wish.
    pub async fn seat(&self, wish: Wish) -> Option<Seat> {
        let (give, seat) = oneshot::channel();
        lock(&self.state).waiting.push((wish, give));
        self.changed.notify_one();
        seat.await.ok()
    }

    pub fn why_stranded(&self, class: &Class) -> Option<&'static str> {
        lock(&self.state).roster.why_stranded(class, Instant::now())
    }

    pub fn census(&self) -> Census {
        let state = lock(&self.state);
        let connected = state.roster.connected(Instant::now());
        let working = connected.clone().filter(|it| it.hindrance.is_none());
        Census {
            workers: connected.filter(|it| it.id != RunnerId::Box).count(),
            suspended: state.records.values().filter(|it| it.suspended.is_some()).count(),
            slots: working.map(|it| it.slots.min(MOST_LOCAL_SLOTS)).sum(),
        }
    }

    /// Asks the box's own sandbox what it can do, and goes by that from now on.
    pub async fn look_at_sandbox(&self, config: &Config) -> Ability {
        let ability = match config.exec.local {
            true => helper::ability().await,
            false => Ability::none("exec.local is false, so this machine runs no recipes."),
        };
        let (id, name, pool) = (RunnerId::Box, "the box".into(), Pool::default());
        let hindrance = (ability.slots == 0).then(String::new);
        let runner = Runner { id, name, pool, toolchains: None, slots: ability.slots, hindrance };
        lock(&self.state).roster.greet(runner, Instant::now());
        self.changed.notify_one();
        ability
    }

    /// Gives out every seat that a job can use.
    fn assign(self: &Arc<Self>, store: &Arc<Store>) {
        let (now, mut again, mut started) = (Instant::now(), Vec::new(), Vec::new());
        let seat = |(id, runner)| Seat { fleet: self.clone(), id, runner };
        {
            let state = &mut *lock(&self.state);
            let expired = state.roster.expire(now);
            state.close(expired);
            let (roster, waiting) = (&mut state.roster, &mut state.waiting);
            let slots = roster.runner(RunnerId::Box).map_or(0, |it| it.slots.min(MOST_LOCAL_SLOTS));
            while roster.offer(new_seat(), RunnerId::Box, slots) {}
            for (wish, give) in
                std::mem::take(waiting).into_iter().filter(|(_, give)| !give.is_closed())
            {
                match roster.take(&wish, now) {
                    Some(taken) => again.push((give, seat(taken))),
                    None if roster.can_serve(&wish, now) => waiting.push((wish, give)),
                    None => {}
                }
            }
            store.queue.send_if_modified(|queue| {
                while roster.has_free_seats()
                    && let Some((job, class)) =
                        queue.start(|it| roster.has_seat_for(&Wish::first(it.clone()), now))
                {
                    started.push((
                        job,
                        roster.take(&Wish::first(class.clone()), now).map(seat),
                        class,
                    ));
                }
                !started.is_empty()
            });
        }
        again.into_iter().for_each(|(give, seat)| drop(give.send(seat)));
        for (job, seat, class) in started {
            let turn = verify::Turn { job, class, seat };
            match job.kind {
                JobKind::Exec => store.execs.give_turn(turn),
                JobKind::Claim => drop(tokio::spawn(verify::attend(store.clone(), turn))),
            }
        }
    }
}

/// Keeps every runner busy, for as long as the store runs.
pub async fn dispatch(store: Arc<Store>) {
    let mut changes = store.queue.subscribe();
    loop {
        store.fleet.assign(&store);
        let is_idle = changes.borrow_and_update().is_empty();
        tokio::select! {
            _ = changes.changed() => {}
            () = store.fleet.changed.notified() => {}
            () = tokio::time::sleep(TICK), if !is_idle => {}
        }
    }
}

/// The sandbox helper may start after the store, or start again with other means.
pub async fn watch_sandbox(store: Arc<Store>) {
    let mut changes = store.queue.subscribe();
    while changes.wait_for(|queue: &Queue| !queue.is_empty()).await.is_ok() {
        store.fleet.look_at_sandbox(&store.config).await;
        tokio::time::sleep(ASK_AGAIN).await;
    }
}
