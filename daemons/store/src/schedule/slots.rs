//! Who can run what, and who has which run until when. There is no I/O here, and no clock.
//!
//! A *slot* is room for one run. A runner offers it, a job takes it, and for a worker it then becomes
//! a lease. A slot has its lease's id from the start. No id is used again, so a late answer cannot be
//! taken for another run's.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shippy_unit::LeaseId;

use super::queue::JobClass;
use crate::audit::{Role, Runner, RunnerId};

/// A worker that has no slot counts as connected for this long, in which it asks for the next.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(2);

impl JobClass {
    fn is_visible_to(&self, runner: &Runner) -> bool {
        runner.pool.sees.as_ref().is_none_or(|all| all.iter().any(|it| *it == *self.holder))
    }

    fn has_toolchain_on(&self, runner: &Runner) -> bool {
        self.toolchain.zip(runner.toolchains.as_ref()).is_none_or(|(it, all)| all.contains(&it))
    }
}

/// Which runner a job wants.
#[derive(Debug, Clone)]
pub struct SlotRequest {
    pub class: JobClass,
    pub role: Role,
    /// The runners that have lost the job. They get it again only if nobody else can.
    pub avoid: Vec<RunnerId>,
}

impl SlotRequest {
    pub fn first(class: JobClass) -> Self {
        Self { class, role: Role::First, avoid: Vec::new() }
    }
}

struct RunnerState {
    runner: Arc<Runner>,
    slots: BTreeSet<LeaseId>,
    /// `None` once the runner has let a lease expire.
    last_seen: Option<Instant>,
}

struct TakenSlot {
    runner: RunnerId,
    /// `None` until the slot is a lease.
    expires: Option<Instant>,
}

pub struct SlotTable {
    lease_duration: Duration,
    runners: HashMap<RunnerId, RunnerState>,
    /// The free slots, longest waiting first.
    free: VecDeque<(LeaseId, RunnerId)>,
    taken: HashMap<LeaseId, TakenSlot>,
}

impl SlotTable {
    pub fn new(lease_duration: Duration) -> Self {
        Self {
            lease_duration,
            runners: HashMap::new(),
            free: VecDeque::new(),
            taken: HashMap::new(),
        }
    }

    /// Adds a runner, or replaces what is known of it.
    pub fn register(&mut self, runner: Runner, now: Instant) {
        let slots = self.runners.remove(&runner.id).map(|it| it.slots).unwrap_or_default();
        let state = RunnerState { runner: runner.into(), slots, last_seen: Some(now) };
        self.runners.insert(state.runner.id, state);
    }

    pub fn runner(&self, id: RunnerId) -> Option<&Arc<Runner>> {
        self.runners.get(&id).map(|state| &state.runner)
    }

    /// Keeps a runner from further work until it is registered again.
    pub fn block(&mut self, id: RunnerId, why: String) {
        self.runners.entry(id).and_modify(|it| Arc::make_mut(&mut it.runner).blocked = Some(why));
    }

    /// Removes a runner, and returns the slots that it had.
    pub fn remove_runner(&mut self, id: RunnerId) -> BTreeSet<LeaseId> {
        let slots = self.runners.remove(&id).map(|it| it.slots).unwrap_or_default();
        slots.iter().for_each(|slot| self.end(*slot));
        slots
    }

    /// False if the runner is unknown, or has `max_slots` slots already.
    pub fn offer(&mut self, slot: LeaseId, runner: RunnerId, max_slots: usize) -> bool {
        let Some(state) = self.runners.get_mut(&runner).filter(|it| it.slots.len() < max_slots)
        else {
            return false;
        };
        state.slots.insert(slot);
        self.free.push_back((slot, runner));
        true
    }

    pub fn is_taken(&self, slot: LeaseId) -> bool {
        self.taken.contains_key(&slot)
    }

    /// Removes a slot, whatever has become of it.
    pub fn end(&mut self, slot: LeaseId) {
        let runner = self.taken.remove(&slot).map(|it| it.runner).or_else(|| {
            let at = self.free.iter().position(|(free, _)| *free == slot)?;
            self.free.remove(at).map(|(_, runner)| runner)
        });
        if let Some(state) = runner.and_then(|id| self.runners.get_mut(&id)) {
            state.slots.remove(&slot);
        }
    }

    /// Keeps a worker connected between the end of one request for work and the start of the next.
    pub fn note_seen(&mut self, runner: RunnerId, now: Instant) {
        self.runners
            .entry(runner)
            .and_modify(|state| state.last_seen = state.last_seen.and(Some(now)));
    }

    pub fn free_slots(&self, runner: RunnerId) -> Vec<LeaseId> {
        self.free.iter().filter(|(_, it)| *it == runner).map(|(slot, _)| *slot).collect()
    }

    pub fn running(&self, runner: RunnerId) -> usize {
        self.runners
            .get(&runner)
            .map_or(0, |it| it.slots.iter().filter(|slot| self.is_taken(**slot)).count())
    }

    pub fn connected(&self, now: Instant) -> impl Iterator<Item = &Arc<Runner>> + Clone {
        let is_connected = move |state: &&RunnerState| {
            state.last_seen.is_some_and(|last_seen| {
                !state.slots.is_empty() || now < last_seen + RECONNECT_TIMEOUT
            })
        };
        self.runners.values().filter(is_connected).map(|state| &state.runner)
    }

    fn is_eligible(&self, runner: &Runner, class: &JobClass, role: Role, now: Instant) -> bool {
        let has_a_second = || {
            self.connected(now).any(|it| self.is_eligible(it, class, Role::Second(runner.id), now))
        };
        runner.blocked.is_none()
            && class.is_visible_to(runner)
            && class.has_toolchain_on(runner)
            && role.admits(runner)
            && (role != Role::First || runner.pool.publishes_alone || has_a_second())
    }

    /// Whether a connected runner is eligible for the request, free or not.
    pub fn can_serve(&self, request: &SlotRequest, now: Instant) -> bool {
        self.connected(now)
            .any(|runner| self.is_eligible(runner, &request.class, request.role, now))
    }

    /// The place in `free` of the first slot that suits a request.
    fn position(&self, request: &SlotRequest, now: Instant) -> Option<usize> {
        let SlotRequest { class, role, avoid } = request;
        let is_eligible = |runner: &Runner| self.is_eligible(runner, class, *role, now);
        let is_preferred = |runner: &Runner| is_eligible(runner) && !avoid.contains(&runner.id);
        let has_alternative = avoid.is_empty() || self.connected(now).any(|it| is_preferred(it));
        let fits = |runner: &Arc<Runner>| {
            if has_alternative { is_preferred(runner) } else { is_eligible(runner) }
        };
        self.free.iter().position(|(_, id)| self.runner(*id).is_some_and(fits))
    }

    pub fn has_free_slots(&self) -> bool {
        !self.free.is_empty()
    }

    pub fn has_slot_for(&self, request: &SlotRequest, now: Instant) -> bool {
        self.position(request, now).is_some()
    }

    pub fn take(&mut self, request: &SlotRequest, now: Instant) -> Option<(LeaseId, Arc<Runner>)> {
        let (slot, runner) = self.free.remove(self.position(request, now)?)?;
        self.taken.insert(slot, TakenSlot { runner, expires: None });
        Some((slot, self.runner(runner)?.clone()))
    }

    /// Makes a taken slot a lease.
    pub fn begin(&mut self, slot: LeaseId, now: Instant) {
        self.taken.entry(slot).and_modify(|it| it.expires = Some(now + self.lease_duration));
    }

    /// Whether this runner has this lease, which then lasts longer.
    pub fn renew(&mut self, slot: LeaseId, runner: RunnerId, now: Instant) -> bool {
        let holds = |it: &TakenSlot| it.runner == runner && it.expires.is_some_and(|end| now < end);
        let is_held = self.taken.get(&slot).is_some_and(holds);
        if is_held {
            self.begin(slot, now);
            self.runners.entry(runner).and_modify(|state| state.last_seen = Some(now));
        }
        is_held
    }

    /// Ends the leases whose time is up, and their workers' free slots, since those workers may be dead.
    pub fn expire(&mut self, now: Instant) -> Vec<LeaseId> {
        let expired = self.taken.iter().filter(|(_, it)| it.expires.is_some_and(|end| end <= now));
        let (mut slots, silent): (Vec<_>, Vec<_>) =
            expired.map(|(slot, it)| (*slot, it.runner)).unzip();
        slots.extend(silent.iter().flat_map(|runner| self.free_slots(*runner)));
        slots.iter().for_each(|slot| self.end(*slot));
        for runner in silent {
            self.runners.entry(runner).and_modify(|state| state.last_seen = None);
        }
        slots
    }

    /// Why no runner can take a job, if none can. It names no worker.
    pub fn why_stranded(&self, class: &JobClass, now: Instant) -> Option<&'static str> {
        let all = self.connected(now).filter(|it| it.id != RunnerId::Box);
        let working = all.clone().filter(|it| it.blocked.is_none());
        let seeing = working.clone().filter(|it| class.is_visible_to(it));
        Some(match () {
            () if self.can_serve(&SlotRequest::first(class.clone()), now) => return None,
            () if all.count() == 0 => "No worker is connected.",
            () if working.count() == 0 => {
                "No connected worker takes work: `shippyctl worker list` says why."
            }
            () if seeing.clone().count() == 0 => {
                "No connected worker is in a pool that may see this work."
            }
            () if !seeing.clone().any(|it| class.has_toolchain_on(it)) => {
                "No worker that may see this work has its toolchain, with the same components as the box's."
            }
            () => "Its one worker needs a second to agree.",
        })
    }
}

#[cfg(test)]
#[path = "slots_tests.rs"]
mod tests;
