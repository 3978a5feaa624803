//! Which job the box runs next: a claim, or a run that a client waits for. There is no I/O here.
//!
//! A claim waits while an earlier, unfinished claim of its principal makes one of its inputs, since
//! the box may have to put its own version in that input's place. Of the claims that are ready, the
//! next is the oldest of whoever has least running, and among equals of whoever has waited longest.
//! Principals with one share, such as all guests, take one turn. In its own turn, a run that a client
//! waits for goes before claims. A job that no free runner can take is passed over.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use shippy_messages::principal::{PrincipalId, ShareId};
use shippy_unit::{Digest, Inputs, Offer, Place, Root};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum JobKind {
    Exec,
    Claim,
}

/// Ordered by kind, and then by age.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId {
    pub kind: JobKind,
    pub sequence: u64,
    pub principal: PrincipalId,
}

impl JobId {
    pub fn claim(principal: PrincipalId, sequence: u64) -> Self {
        Self { kind: JobKind::Claim, sequence, principal }
    }
}

/// Certain bytes at a certain place: what one unit makes and another reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Artifact(Digest);

impl Artifact {
    pub fn new(place: &Place, content: Digest) -> Self {
        Self(Digest::of_value("artifact 1", &(place, content)))
    }

    pub fn made_by(offer: &Offer) -> Vec<Self> {
        offer.outputs().map(|(place, blob)| Self::new(&place, blob.digest)).collect()
    }

    pub fn needed_by(inputs: &Inputs) -> Vec<Self> {
        let built = inputs.files().filter(|(place, _)| place.root == Root::Target);
        built.map(|(place, blob)| Self::new(place, blob.digest)).collect()
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0.0
    }
}

/// What one share's jobs may weigh together: 10,000 small claims, in at most about 128 MiB of memory.
const MOST_WEIGHT: usize = 4_000_000;
const LEAST_WEIGHT: usize = 400;

/// What decides which runners may have a job.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    /// Whose share it uses.
    pub holder: Arc<str>,
    /// `None` if the box does not have it. Such a job needs only a turn, in which to fail.
    pub toolchain: Option<Digest>,
}

/// What the queue knows of a claim.
#[derive(Debug, Clone)]
pub struct Ticket {
    share: ShareId,
    class: Class,
    needs: Vec<Artifact>,
    makes: Vec<Artifact>,
    /// As it came: `needs` shrinks while it waits.
    weight: usize,
}

impl Ticket {
    pub fn new(share: ShareId, class: Class, offer: &Offer, inputs: &Inputs) -> Self {
        Self::of(share, class, Artifact::needed_by(inputs), Artifact::made_by(offer))
    }

    /// For a job that waits for no other.
    pub fn independent(share: ShareId, class: Class) -> Self {
        Self::of(share, class, Vec::new(), Vec::new())
    }

    fn of(share: ShareId, class: Class, needs: Vec<Artifact>, makes: Vec<Artifact>) -> Self {
        Self {
            share,
            class,
            weight: LEAST_WEIGHT.max(needs.len() + 12 * makes.len()),
            needs,
            makes,
        }
    }
}

struct Unfinished {
    ticket: Ticket,
    /// Claims to look at again when this one finishes. Each watches one other at a time.
    watchers: Vec<JobId>,
    /// How many workers have lost it.
    losses: usize,
}

/// The claims of one share that are ready or running.
#[derive(Default)]
struct Lane {
    /// No set is empty.
    ready: BTreeMap<Class, BTreeSet<JobId>>,
    running: BTreeSet<JobId>,
    waiting_since: u64,
}

impl Lane {
    fn make_ready(&mut self, job: JobId, class: &Class) {
        self.ready.entry(class.clone()).or_default().insert(job);
    }

    fn take_out(&mut self, job: JobId, class: &Class) {
        if self.ready.get_mut(class).is_some_and(|jobs| jobs.remove(&job) && jobs.is_empty()) {
            self.ready.remove(class);
        }
    }
}

#[derive(Default)]
pub struct Queue {
    claims: HashMap<JobId, Unfinished>,
    makers: HashMap<(PrincipalId, Artifact), BTreeSet<JobId>>,
    lanes: BTreeMap<ShareId, Lane>,
    weights: HashMap<ShareId, usize>,
    /// Counts events.
    clock: u64,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.claims.is_empty()
    }

    pub fn running(&self) -> usize {
        self.lanes.values().map(|lane| lane.running.len()).sum()
    }

    pub fn waiting(&self) -> usize {
        self.claims.len() - self.running()
    }

    /// Each class that has ready jobs, with their number.
    pub fn ready(&self) -> impl Iterator<Item = (&Class, usize)> {
        self.lanes.values().flat_map(|lane| &lane.ready).map(|(class, jobs)| (class, jobs.len()))
    }

    pub fn is_full_for(&self, share: ShareId) -> bool {
        self.weights.get(&share).is_some_and(|weight| *weight >= MOST_WEIGHT)
    }

    pub fn add(&mut self, claim: JobId, ticket: Ticket) {
        *self.weights.entry(ticket.share).or_default() += ticket.weight;
        for &artifact in &ticket.makes {
            self.makers.entry((claim.principal, artifact)).or_default().insert(claim);
        }
        self.claims.insert(claim, Unfinished { ticket, watchers: Vec::new(), losses: 0 });
        self.consider(claim);
    }

    /// The next job that `can_run`, which now counts as running.
    pub fn start(&mut self, can_run: impl Fn(&Class) -> bool) -> Option<(JobId, Class)> {
        let mut lanes =
            Vec::from_iter(self.lanes.values_mut().filter(|lane| !lane.ready.is_empty()));
        lanes.sort_by_key(|lane| (lane.running.len(), lane.waiting_since));
        let (lane, job, class) = lanes.into_iter().find_map(|lane| {
            let runnable = lane.ready.iter().filter(|(class, _)| can_run(class));
            let (job, class) =
                runnable.filter_map(|(class, jobs)| Some((*jobs.first()?, class.clone()))).min()?;
            Some((lane, job, class))
        })?;
        lane.take_out(job, &class);
        lane.running.insert(job);
        self.clock += 1;
        lane.waiting_since = self.clock;
        Some((job, class))
    }

    /// Makes a running claim ready again. The box may have been given its toolchain since it came.
    pub fn put_back(&mut self, claim: JobId, class: Class) {
        let Some(Unfinished { ticket, .. }) = self.claims.get_mut(&claim) else { return };
        if let Some(lane) =
            self.lanes.get_mut(&ticket.share).filter(|it| it.running.contains(&claim))
        {
            lane.running.remove(&claim);
            lane.make_ready(claim, &class);
            ticket.class = class;
        }
    }

    /// Returns how many workers have now lost this job.
    pub fn count_loss(&mut self, job: JobId) -> usize {
        self.claims.get_mut(&job).map_or(usize::MAX, |job| {
            job.losses += 1;
            job.losses
        })
    }

    pub fn finish(&mut self, claim: JobId) {
        let Some(Unfinished { ticket, watchers, .. }) = self.claims.remove(&claim) else { return };
        let left = self.weights.remove(&ticket.share).unwrap_or(0) - ticket.weight;
        self.weights.extend((left > 0).then_some((ticket.share, left)));
        for made in ticket.makes.into_iter().map(|artifact| (claim.principal, artifact)) {
            if self.makers.get_mut(&made).is_some_and(|all| all.remove(&claim) && all.is_empty()) {
                self.makers.remove(&made);
            }
        }
        if let Some(lane) = self.lanes.get_mut(&ticket.share) {
            lane.take_out(claim, &ticket.class);
            if lane.running.remove(&claim) {
                self.clock += 1;
                lane.waiting_since = self.clock;
            }
            if lane.ready.is_empty() && lane.running.is_empty() {
                self.lanes.remove(&ticket.share);
            }
        }
        watchers.into_iter().for_each(|watcher| self.consider(watcher));
    }

    /// Drops a principal's claims, but for those that are running.
    pub fn forget(&mut self, principal: PrincipalId) {
        let is_running = |claim| self.lanes.values().any(|lane| lane.running.contains(claim));
        let is_own = |job: &&JobId| job.principal == principal && job.kind == JobKind::Claim;
        let own = self.claims.keys().filter(is_own);
        let dropped: BTreeSet<_> = own.filter(|claim| !is_running(claim)).copied().collect();
        dropped.into_iter().rev().for_each(|claim| self.finish(claim));
    }

    /// Makes a claim ready, or has it watch a claim that it must wait for.
    fn consider(&mut self, claim: JobId) {
        let Some(Unfinished { ticket, .. }) = self.claims.get_mut(&claim) else { return };
        while let Some(&needed) = ticket.needs.last() {
            let makers = self.makers.get(&(claim.principal, needed));
            if let Some(earlier) = makers.and_then(|makers| makers.range(..claim).next_back()) {
                self.claims.entry(*earlier).and_modify(|earlier| earlier.watchers.push(claim));
                return;
            }
            ticket.needs.pop();
        }
        self.clock += 1;
        let new_lane = || Lane { waiting_since: self.clock, ..Lane::default() };
        self.lanes.entry(ticket.share).or_insert_with(new_lane).make_ready(claim, &ticket.class);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn artifacts(random: &mut fastrand::Rng) -> Vec<Artifact> {
        let count = random.usize(..3);
        (0..count).map(|_| Artifact(Digest([random.u8(..6); 32]))).collect()
    }

    fn class(toolchain: u8) -> Class {
        Class { holder: "".into(), toolchain: Some(Digest([toolchain; 32])) }
    }

    /// The rules again, the slow and plain way.
    #[derive(Default)]
    struct Model {
        unfinished: BTreeMap<JobId, Ticket>,
        running: BTreeSet<JobId>,
    }

    impl Model {
        fn ready(&self) -> Vec<JobId> {
            let waits = |claim: &JobId, ticket: &Ticket| {
                self.unfinished.range(..claim).any(|(earlier, other)| {
                    earlier.principal == claim.principal
                        && other.makes.iter().any(|made| ticket.needs.contains(made))
                })
            };
            let idle = self.unfinished.iter().filter(|(claim, _)| !self.running.contains(claim));
            idle.filter(|(claim, ticket)| !waits(claim, ticket)).map(|(claim, _)| *claim).collect()
        }

        fn share(&self, claim: &JobId) -> ShareId {
            self.unfinished[claim].share
        }

        fn load(&self, claim: &JobId) -> usize {
            self.running.iter().filter(|other| self.share(other) == self.share(claim)).count()
        }

        fn check_start(&mut self, started: Option<JobId>, lacking: &Class) {
            let mut ready = self.ready();
            ready.retain(|claim| self.unfinished[claim].class != *lacking);
            let Some(claim) = started else { return assert_eq!(ready, []) };
            let oldest = ready.iter().find(|other| self.share(other) == self.share(&claim));
            assert_eq!(oldest, Some(&claim));
            assert!(ready.iter().all(|other| self.load(other) >= self.load(&claim)));
            self.running.insert(claim);
        }
    }

    #[test]
    fn the_next_claim_is_always_a_ready_one_of_whoever_has_least_running() {
        for seed in 0..200 {
            println!("seed {seed}");
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut queue, mut model) = (Queue::default(), Model::default());
            for sequence in 0..200 {
                let principal = PrincipalId(random.u64(..4));
                match (random.u8(..40), random.choice(&model.running).copied()) {
                    (..14, _) => {
                        let (needs, makes) = (artifacts(&mut random), artifacts(&mut random));
                        let ticket = Ticket::of(
                            ShareId(principal.0.min(2)),
                            class(random.u8(..3)),
                            needs,
                            makes,
                        );
                        model.unfinished.insert(JobId::claim(principal, sequence), ticket.clone());
                        queue.add(JobId::claim(principal, sequence), ticket);
                    }
                    (14, _) => {
                        queue.forget(principal);
                        let stays = |claim: &JobId| model.running.contains(claim);
                        model.unfinished.retain(|id, _| id.principal != principal || stays(id));
                    }
                    (15..17, Some(claim)) => {
                        queue.put_back(claim, model.unfinished[&claim].class.clone());
                        model.running.remove(&claim);
                    }
                    (17..27, Some(claim)) => {
                        queue.finish(claim);
                        model.running.remove(&claim);
                        model.unfinished.remove(&claim);
                    }
                    _ => {
                        let lacking = class(random.u8(..6));
                        model.check_start(
                            queue.start(|it| *it != lacking).map(|(claim, _)| claim),
                            &lacking,
                        );
                    }
                }
                assert_eq!(queue.running(), model.running.len());
                assert_eq!(queue.waiting(), model.unfinished.len() - model.running.len());
                assert_eq!(
                    queue.ready().map(|(_, count)| count).sum::<usize>(),
                    model.ready().len()
                );
            }
            model.running.into_iter().for_each(|claim| queue.finish(claim));
            while let Some((claim, _)) = queue.start(|_| true) {
                queue.finish(claim);
            }
            assert!(queue.is_empty() && queue.makers.is_empty() && queue.lanes.is_empty());
            assert!(queue.weights.is_empty());
        }
    }

    #[test]
    fn with_one_slot_a_flood_costs_another_principal_one_runs_wait() {
        let mut queue = Queue::default();
        let add = |queue: &mut Queue, sequence, sender| {
            let claim = JobId::claim(PrincipalId(sender), sequence);
            queue.add(claim, Ticket::independent(ShareId(sender), class(0)));
            claim
        };
        for sequence in 0..100 {
            add(&mut queue, sequence, 1);
        }
        let (running, _) = queue.start(|_| true).unwrap();
        let modest = add(&mut queue, 100, 2);
        queue.finish(running);
        assert_eq!(queue.start(|_| true), Some((modest, class(0))));
    }
}
