//! Who can run what, and who has which run until when. There is no I/O here, and no clock.
//!
//! A *slot* is room for one run. A runner offers it, a job takes it, and for a worker it then becomes
//! a lease. A slot has its lease's id from the start. No id is used again, so a late answer cannot be
//! taken for another run's.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shippy_daemon::config::Pool;
use shippy_unit::{ImageId, LeaseId};

use super::auditors::Auditors;
use super::kinds::Kinds;
use super::queue::JobClass;
use crate::audit::{Role, Runner, RunnerId};

/// A worker that has no slot counts as connected for this long, in which it asks for the next.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(2);

impl JobClass {
    fn is_visible_to(&self, pool: &Pool) -> bool {
        pool.sees.as_ref().is_none_or(|all| all.iter().any(|it| *it == *self.holder))
    }

    fn has_toolchain_on(&self, runner: &Runner) -> bool {
        *self.architecture == *runner.platform.name.architecture()
            && self
                .toolchain
                .zip(runner.toolchains.as_ref())
                .is_none_or(|(it, all)| all.contains(&it))
    }
}

/// Which runner a job wants.
#[derive(Debug, Clone)]
pub struct SlotRequest {
    pub class: JobClass,
    pub role: Role,
    /// The runners that have lost the job. They get it again only if nobody else can.
    pub avoid: Vec<RunnerId>,
    /// The system image that it must have, once a first run has settled that.
    pub image: Option<ImageId>,
}

impl SlotRequest {
    pub fn first(class: JobClass) -> Self {
        Self { class, role: Role::First, avoid: Vec::new(), image: None }
    }
}

struct RunnerState {
    runner: Arc<Runner>,
    slots: BTreeSet<LeaseId>,
    /// `None` once the runner has let a lease expire.
    last_seen: Option<Instant>,
}

impl RunnerState {
    fn is_connected(&self, now: Instant) -> bool {
        self.last_seen.is_some_and(|seen| !self.slots.is_empty() || now < seen + RECONNECT_TIMEOUT)
    }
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
    /// The images whose clients' jobs wait while all their workers are away, with the pools of those.
    pub awaited: Vec<(ImageId, Pool)>,
}

impl SlotTable {
    pub fn new(lease_duration: Duration) -> Self {
        Self {
            lease_duration,
            runners: HashMap::new(),
            free: VecDeque::new(),
            taken: HashMap::new(),
            awaited: Vec::new(),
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

    pub fn holder_of(&self, slot: LeaseId) -> Option<RunnerId> {
        self.taken.get(&slot).map(|it| it.runner)
    }

    pub fn has_slots(&self, runner: RunnerId) -> bool {
        self.runners.get(&runner).is_some_and(|it| !it.slots.is_empty())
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
        self.runners.values().filter(move |it| it.is_connected(now)).map(|state| &state.runner)
    }

    pub fn if_connected(&self, id: RunnerId, now: Instant) -> Option<&Arc<Runner>> {
        self.runners.get(&id).filter(|it| it.is_connected(now)).map(|state| &state.runner)
    }

    /// The workers that get no run because nobody could audit them.
    pub fn unauditable(&self, now: Instant) -> HashSet<RunnerId> {
        let mut by_architecture = HashMap::<_, Vec<&Runner>>::new();
        for runner in self.connected(now).filter(|it| it.blocked.is_none()) {
            by_architecture.entry(runner.platform.name.architecture()).or_default().push(runner);
        }
        let found = by_architecture.into_values().flat_map(|runners| {
            let auditors = Auditors::among(&runners);
            runners.into_iter().filter(move |it| auditors.is_unauditable(it))
        });
        found.map(|it| it.id).collect()
    }

    /// The connected runners that may have a job in this role, whatever their platform.
    fn eligible(&self, class: &JobClass, role: Role, now: Instant) -> Vec<&Runner> {
        let fit = self.connected(now).map(Arc::as_ref).filter(|it| {
            it.blocked.is_none() && class.is_visible_to(&it.pool) && class.has_toolchain_on(it)
        });
        let mut runners = Vec::from_iter(fit.filter(|it| role.admits(it)));
        if role == Role::First {
            let auditors = Auditors::among(&runners);
            runners.retain(|it| match it.pool.publishes_alone {
                true => !auditors.is_unauditable(it),
                false => auditors.has_peer(it),
            });
        }
        runners
    }

    /// The runners that could begin a job, whatever their platform.
    pub fn able(&self, class: &JobClass, now: Instant) -> Vec<&Runner> {
        self.eligible(class, Role::First, now)
    }

    fn is_awaited(&self, class: &JobClass, now: Instant) -> bool {
        let Some(image) = class.platform.as_ref().map(|it| it.image) else { return false };
        self.awaited.iter().any(|(it, pool)| *it == image && class.is_visible_to(pool))
            && self.connected(now).all(|it| it.platform.image != image)
    }

    /// The image that a run is to have: its sender's, or else the box's, or else another that the runners who are
    /// `able` have. Most units come out the same on each.
    fn image_for(&self, class: &JobClass, able: &[&Runner], now: Instant) -> Option<ImageId> {
        let wanted = class.platform.as_ref().map(|it| it.image);
        let preference =
            |it: &&Runner| (Some(it.platform.image) != wanted, !it.is_native, it.platform.image);
        let (.., image) = able.iter().map(preference).min()?;
        (!self.is_awaited(class, now)).then_some(image)
    }

    /// The connected runners that suit a request, free or not.
    fn suitable(&self, request: &SlotRequest, now: Instant) -> Vec<&Runner> {
        let SlotRequest { class, role, image, .. } = request;
        let mut runners = self.eligible(class, *role, now);
        let image = image.or_else(|| match role {
            Role::First => self.image_for(class, &runners, now),
            _ => self.image_for(class, &self.able(class, now), now),
        });
        runners.retain(|it| Some(it.platform.image) == image);
        runners
    }

    pub fn can_serve(&self, request: &SlotRequest, now: Instant) -> bool {
        !self.suitable(request, now).is_empty()
    }

    /// The place in `free` of the first slot that suits a request.
    fn position(&self, request: &SlotRequest, now: Instant) -> Option<usize> {
        let (avoid, runners) = (&request.avoid, self.suitable(request, now));
        // Another party comes first, and then another replica.
        let dislike = |id: &RunnerId| {
            (avoid.iter().any(|lost| lost.party() == id.party()), avoid.contains(id))
        };
        let least = runners.iter().map(|it| dislike(&it.id)).min()?;
        let best = runners.iter().map(|it| it.id).filter(|it| dislike(it) == least);
        let best = BTreeSet::from_iter(best);
        self.free.iter().position(|(_, id)| best.contains(id))
    }

    pub fn has_free_slots(&self) -> bool {
        !self.free.is_empty()
    }

    pub fn kinds(&self, now: Instant) -> Kinds {
        let connected = self.connected(now).map(|it| (it.platform.image, &it.pool));
        Kinds::new(connected.chain(self.awaited.iter().map(|(image, pool)| (*image, pool))))
    }

    /// `answer` for a job's first run, worked out once for each kind of job.
    pub fn once_per_kind<T: Copy>(
        &self,
        now: Instant,
        answer: impl Fn(&SlotRequest) -> T,
    ) -> impl FnMut(&JobClass) -> T {
        let (kinds, mut answers) = (self.kinds(now), BTreeMap::new());
        move |class| {
            let request = SlotRequest::first(class.clone());
            *answers.entry(kinds.of(&request)).or_insert_with(|| answer(&request))
        }
    }

    /// Tells whether a job of a class could begin now.
    pub fn slot_test(&self, now: Instant) -> impl FnMut(&JobClass) -> bool {
        self.once_per_kind(now, move |request| self.position(request, now).is_some())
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
        let seeing = working.clone().filter(|it| class.is_visible_to(&it.pool));
        Some(match () {
            () if self.can_serve(&SlotRequest::first(class.clone()), now) => return None,
            () if !self.able(class, now).is_empty() => {
                "No worker of its sender's platform is connected."
            }
            () if all.count() == 0 => "No worker is connected.",
            () if working.count() == 0 => {
                "No connected worker takes work: `shippyctl worker list` says why."
            }
            () if seeing.clone().count() == 0 => {
                "No connected worker is in a pool that may see this work."
            }
            () if !seeing.clone().any(|it| class.has_toolchain_on(it)) => {
                "No worker that may see this work has its architecture and can have its toolchain."
            }
            () if seeing.clone().any(|it| it.pool.publishes_alone) => {
                "No worker can be audited on its platform: `shippyctl worker list` says more."
            }
            () => "Its one worker needs a second to agree.",
        })
    }
}

#[cfg(test)]
#[path = "slots_tests.rs"]
mod tests;
