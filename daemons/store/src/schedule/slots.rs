//! Who can run what, and who has which run until when. There is no I/O here, and no clock.
//!
//! A *slot* is room for one run. A runner offers it, a job takes it, and for a worker it then becomes
//! a lease. A slot has its lease's id from the start. No id is used again, so a late answer cannot be
//! taken for another run's.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shippy_daemon::config::Pool;
use shippy_unit::{ImageId, LeaseId};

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

    /// Whether a worker would escape audits by its platform alone, among the runners that are `fit`. It names its
    /// own platform, so a dishonest one would name one that nobody else has. Where each is alone on its platform,
    /// only one that is more trusted than all others may run.
    fn is_unauditable(&self, runner: &Runner, fit: impl Fn(&Runner) -> bool, now: Instant) -> bool {
        let all = self.connected(now).filter(|it| fit(it));
        let has_peer = |one: &Runner| {
            all.clone().any(|it| {
                it.id.party() != one.id.party() && it.platform.image == one.platform.image
            })
        };
        let needs_no_audit = |it: &Runner| {
            it.id == RunnerId::Box || it.pool.audit_percent.0 == 0 && it.pool.publishes_alone
        };
        let is_covered = |it: &Runner| needs_no_audit(it) || has_peer(it);
        let mut others = all.clone().filter(|it| it.id.party() != runner.id.party());
        !is_covered(runner) && others.any(|it| it.trust() >= runner.trust() || is_covered(it))
    }

    pub fn why_unauditable(&self, runner: &Runner, now: Instant) -> Option<&'static str> {
        let is_fit = |it: &Runner| {
            it.blocked.is_none()
                && it.platform.name.architecture() == runner.platform.name.architecture()
        };
        self.is_unauditable(runner, is_fit, now)
            .then_some("no other worker has its platform to audit it: add one, or give its pool audit_percent = 0")
    }

    fn is_eligible(&self, runner: &Runner, class: &JobClass, role: Role, now: Instant) -> bool {
        let is_fit = |it: &Runner| {
            it.blocked.is_none() && class.is_visible_to(&it.pool) && class.has_toolchain_on(it)
        };
        let is_second = |it: &Arc<Runner>| {
            is_fit(it)
                && Role::Second(runner.id).admits(it)
                && it.platform.image == runner.platform.image
        };
        let may_begin = || match runner.pool.publishes_alone {
            true => !self.is_unauditable(runner, is_fit, now),
            false => self.connected(now).any(is_second),
        };
        is_fit(runner) && role.admits(runner) && (role != Role::First || may_begin())
    }

    /// The runners that could begin a job, whatever their platform.
    pub fn able(
        &self,
        class: &JobClass,
        now: Instant,
    ) -> impl Iterator<Item = &Arc<Runner>> + Clone {
        self.connected(now).filter(move |it| self.is_eligible(it, class, Role::First, now))
    }

    fn is_awaited(&self, class: &JobClass, now: Instant) -> bool {
        let Some(image) = class.platform.as_ref().map(|it| it.image) else { return false };
        self.awaited.iter().any(|(it, pool)| *it == image && class.is_visible_to(pool))
            && self.connected(now).all(|it| it.platform.image != image)
    }

    /// The image that a run is to have: its sender's, or else the box's, or else another of that architecture.
    /// Most units come out the same on each.
    fn image_for(
        &self,
        SlotRequest { class, image, .. }: &SlotRequest,
        now: Instant,
    ) -> Option<ImageId> {
        if image.is_some() || self.is_awaited(class, now) {
            return *image;
        }
        let wanted = class.platform.as_ref();
        let is_able = |it: &&Arc<Runner>| self.is_eligible(it, class, Role::First, now);
        let all = self.connected(now);
        let own =
            all.clone().filter(|it| wanted.is_some_and(|wanted| wanted.image == it.platform.image));
        let found = own.chain(all.clone().filter(|it| it.is_native)).find(is_able);
        found
            .map(|it| it.platform.image)
            .or_else(|| all.filter(is_able).map(|it| it.platform.image).min())
    }

    /// Whether a connected runner is eligible for the request, free or not.
    pub fn can_serve(&self, request: &SlotRequest, now: Instant) -> bool {
        let image = self.image_for(request, now);
        let mut matching = self.connected(now).filter(|it| Some(it.platform.image) == image);
        matching.any(|runner| self.is_eligible(runner, &request.class, request.role, now))
    }

    /// The place in `free` of the first slot that suits a request.
    fn position(&self, request: &SlotRequest, now: Instant) -> Option<usize> {
        let (SlotRequest { class, role, avoid, .. }, image) =
            (request, self.image_for(request, now)?);
        let is_eligible =
            |it: &Runner| it.platform.image == image && self.is_eligible(it, class, *role, now);
        // Another party comes first, and then another replica.
        let dislike = |it: &Runner| {
            (avoid.iter().any(|lost| lost.party() == it.id.party()), avoid.contains(&it.id))
        };
        let least = match avoid.is_empty() {
            true => (false, false),
            false => {
                self.connected(now).filter(|it| is_eligible(it)).map(|it| dislike(it)).min()?
            }
        };
        let fits = |it: &Arc<Runner>| is_eligible(it) && dislike(it) == least;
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
        let seeing = working.clone().filter(|it| class.is_visible_to(&it.pool));
        Some(match () {
            () if self.can_serve(&SlotRequest::first(class.clone()), now) => return None,
            () if self.able(class, now).next().is_some() => {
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
