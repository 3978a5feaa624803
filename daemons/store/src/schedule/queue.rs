//! Which job the box runs next: a claim, or a run that a client waits for. There is no I/O here.
//!
//! A claim waits while an earlier, unfinished claim of its principal makes one of its inputs, since
//! the box may have to put its own version in that input's place. Of the claims that are ready, the
//! next is the oldest of whoever has least running, and among equals of whoever has waited longest.
//! Principals with one share, such as all guests, take one turn. In its own turn, a run that a client
//! waits for goes before claims. A job that no free runner can take is passed over.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use shippy_ipc::principal::{PrincipalId, ShareId};
use shippy_unit::{Inputs, Offer, Platform, ToolchainId};

use crate::catalog::index::claims::ClaimId;
use crate::catalog::index::substitutes::Artifact;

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

impl From<ClaimId> for JobId {
    fn from(ClaimId { sequence, principal }: ClaimId) -> Self {
        Self { kind: JobKind::Claim, sequence, principal }
    }
}

/// What one share's jobs may weigh together: 10,000 small claims, in at most about 128 MiB of memory.
const MAX_WEIGHT: usize = 4_000_000;
const MIN_WEIGHT: usize = 400;

/// What decides which runners may have a job.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobClass {
    /// The holder of the share that pays for the job.
    pub holder: Arc<str>,
    /// `None` if the box lacks the toolchain. Such a job fails as it starts, so any runner will do.
    pub toolchain: Option<ToolchainId>,
    /// That of its toolchain, which neither a sender nor a worker can choose.
    pub architecture: Arc<str>,
    /// Its sender's, if that has named one.
    pub platform: Option<Platform>,
}

/// What the queue knows of a job.
#[derive(Debug, Clone)]
pub struct JobSpec {
    share: ShareId,
    class: JobClass,
    needs: Vec<Artifact>,
    makes: Vec<Artifact>,
    /// The job's cost in memory when it was added. It is kept because `needs` shrinks while the job waits.
    weight: usize,
}

impl JobSpec {
    pub fn new(share: ShareId, class: JobClass, offer: &Offer, inputs: &Inputs) -> Self {
        Self::of(share, class, Artifact::needed_by(inputs), Artifact::made_by(offer))
    }

    pub fn class(&self) -> &JobClass {
        &self.class
    }

    /// For a job that waits for no other.
    pub fn independent(share: ShareId, class: JobClass) -> Self {
        Self::of(share, class, Vec::new(), Vec::new())
    }

    fn of(share: ShareId, class: JobClass, needs: Vec<Artifact>, makes: Vec<Artifact>) -> Self {
        Self { share, class, weight: MIN_WEIGHT.max(needs.len() + 12 * makes.len()), needs, makes }
    }
}

struct QueuedJob {
    spec: JobSpec,
    /// Claims to look at again when this one finishes. Each watches one other at a time.
    watchers: Vec<JobId>,
    /// How many times workers have lost the job.
    losses: usize,
}

/// The jobs of one share that are ready or running.
#[derive(Default)]
struct ShareQueue {
    /// A class is removed with its last job.
    ready: BTreeMap<JobClass, BTreeSet<JobId>>,
    running: BTreeSet<JobId>,
    waiting_since: u64,
}

impl ShareQueue {
    fn make_ready(&mut self, job: JobId, class: &JobClass) {
        self.ready.entry(class.clone()).or_default().insert(job);
    }

    fn remove_ready(&mut self, job: JobId, class: &JobClass) {
        if self.ready.get_mut(class).is_some_and(|jobs| jobs.remove(&job) && jobs.is_empty()) {
            self.ready.remove(class);
        }
    }
}

#[derive(Default)]
pub struct Queue {
    jobs: HashMap<JobId, QueuedJob>,
    /// The unfinished claims that make each artifact.
    makers: HashMap<(PrincipalId, Artifact), BTreeSet<JobId>>,
    shares: BTreeMap<ShareId, ShareQueue>,
    weights: HashMap<ShareId, usize>,
    /// A logical clock, to tell which share has waited longest.
    clock: u64,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn has(&self, job: JobId) -> bool {
        self.jobs.contains_key(&job)
    }

    pub fn running(&self) -> usize {
        self.shares.values().map(|share| share.running.len()).sum()
    }

    pub fn waiting(&self) -> usize {
        self.jobs.len() - self.running()
    }

    /// Each class that has ready jobs, with their number.
    pub fn ready(&self) -> impl Iterator<Item = (&JobClass, usize)> {
        self.shares.values().flat_map(|share| &share.ready).map(|(class, jobs)| (class, jobs.len()))
    }

    pub fn is_full_for(&self, share: ShareId) -> bool {
        self.weights.get(&share).is_some_and(|weight| *weight >= MAX_WEIGHT)
    }

    pub fn add(&mut self, claim: JobId, spec: JobSpec) {
        *self.weights.entry(spec.share).or_default() += spec.weight;
        for &artifact in &spec.makes {
            self.makers.entry((claim.principal, artifact)).or_default().insert(claim);
        }
        self.jobs.insert(claim, QueuedJob { spec, watchers: Vec::new(), losses: 0 });
        self.consider(claim);
    }

    /// The next job that `can_run`, which now counts as running.
    pub fn start(
        &mut self,
        mut can_run: impl FnMut(&JobClass) -> bool,
    ) -> Option<(JobId, JobClass)> {
        let mut shares =
            Vec::from_iter(self.shares.values_mut().filter(|share| !share.ready.is_empty()));
        shares.sort_by_key(|share| (share.running.len(), share.waiting_since));
        let (share, job, class) = shares.into_iter().find_map(|share| {
            let runnable = share.ready.iter().filter(|(class, _)| can_run(class));
            let (job, class) =
                runnable.filter_map(|(class, jobs)| Some((*jobs.first()?, class.clone()))).min()?;
            Some((share, job, class))
        })?;
        share.remove_ready(job, &class);
        share.running.insert(job);
        self.clock += 1;
        share.waiting_since = self.clock;
        Some((job, class))
    }

    /// Makes a running claim ready again. The box may have been given its toolchain since it came.
    pub fn put_back(&mut self, claim: JobId, class: JobClass) {
        let Some(QueuedJob { spec, .. }) = self.jobs.get_mut(&claim) else { return };
        if let Some(share) =
            self.shares.get_mut(&spec.share).filter(|it| it.running.contains(&claim))
        {
            share.running.remove(&claim);
            share.make_ready(claim, &class);
            spec.class = class;
        }
    }

    /// How many times workers have lost this job. The count outlasts [`Self::put_back`].
    pub fn losses(&self, job: JobId) -> usize {
        self.jobs.get(&job).map_or(0, |job| job.losses)
    }

    pub fn count_loss(&mut self, job: JobId) {
        self.jobs.entry(job).and_modify(|job| job.losses += 1);
    }

    pub fn finish(&mut self, claim: JobId) {
        let Some(QueuedJob { spec, watchers, .. }) = self.jobs.remove(&claim) else { return };
        let left = self.weights.remove(&spec.share).unwrap_or(0) - spec.weight;
        self.weights.extend((left > 0).then_some((spec.share, left)));
        for made in spec.makes.into_iter().map(|artifact| (claim.principal, artifact)) {
            if self.makers.get_mut(&made).is_some_and(|all| all.remove(&claim) && all.is_empty()) {
                self.makers.remove(&made);
            }
        }
        if let Some(share) = self.shares.get_mut(&spec.share) {
            share.remove_ready(claim, &spec.class);
            if share.running.remove(&claim) {
                self.clock += 1;
                share.waiting_since = self.clock;
            }
            if share.ready.is_empty() && share.running.is_empty() {
                self.shares.remove(&spec.share);
            }
        }
        watchers.into_iter().for_each(|watcher| self.consider(watcher));
    }

    /// Drops a principal's claims, but for those that are running.
    pub fn forget(&mut self, principal: PrincipalId) {
        let is_running = |claim| self.shares.values().any(|share| share.running.contains(claim));
        let is_own = |job: &&JobId| job.principal == principal && job.kind == JobKind::Claim;
        let own = self.jobs.keys().filter(is_own);
        let dropped: BTreeSet<_> = own.filter(|claim| !is_running(claim)).copied().collect();
        dropped.into_iter().rev().for_each(|claim| self.finish(claim));
    }

    /// Makes a claim ready, or has it watch a claim that it must wait for.
    fn consider(&mut self, claim: JobId) {
        let Some(QueuedJob { spec, .. }) = self.jobs.get_mut(&claim) else { return };
        while let Some(&needed) = spec.needs.last() {
            let makers = self.makers.get(&(claim.principal, needed));
            if let Some(earlier) = makers.and_then(|makers| makers.range(..claim).next_back()) {
                self.jobs.entry(*earlier).and_modify(|earlier| earlier.watchers.push(claim));
                return;
            }
            spec.needs.pop();
        }
        self.clock += 1;
        let new_share = || ShareQueue { waiting_since: self.clock, ..ShareQueue::default() };
        self.shares.entry(spec.share).or_insert_with(new_share).make_ready(claim, &spec.class);
    }
}

#[cfg(test)]
mod tests {
    use shippy_unit::{BlobId, Root};

    use super::*;

    fn claim_job(principal: PrincipalId, sequence: u64) -> JobId {
        ClaimId { sequence, principal }.into()
    }

    fn artifacts(random: &mut fastrand::Rng) -> Vec<Artifact> {
        let (count, place) = (random.usize(..3), Root::Target.into());
        (0..count).map(|_| Artifact::new(&place, BlobId::of_bytes(&[random.u8(..6)]))).collect()
    }

    fn class(toolchain: u8) -> JobClass {
        JobClass {
            holder: "".into(),
            toolchain: Some(ToolchainId::of_bytes(&[toolchain])),
            architecture: std::env::consts::ARCH.into(),
            platform: None,
        }
    }

    /// The queue's rules, written the slow and plain way.
    #[derive(Default)]
    struct Model {
        unfinished: BTreeMap<JobId, JobSpec>,
        running: BTreeSet<JobId>,
    }

    impl Model {
        fn ready(&self) -> Vec<JobId> {
            let waits = |claim: &JobId, spec: &JobSpec| {
                self.unfinished.range(..claim).any(|(earlier, other)| {
                    earlier.principal == claim.principal
                        && other.makes.iter().any(|made| spec.needs.contains(made))
                })
            };
            let idle = self.unfinished.iter().filter(|(claim, _)| !self.running.contains(claim));
            idle.filter(|(claim, spec)| !waits(claim, spec)).map(|(claim, _)| *claim).collect()
        }

        fn share(&self, claim: &JobId) -> ShareId {
            self.unfinished[claim].share
        }

        fn load(&self, claim: &JobId) -> usize {
            self.running.iter().filter(|other| self.share(other) == self.share(claim)).count()
        }

        fn check_start(&mut self, started: Option<JobId>, unavailable: &JobClass) {
            let mut ready = self.ready();
            ready.retain(|claim| self.unfinished[claim].class != *unavailable);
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
                        let share = ShareId(principal.0.min(2));
                        let spec = JobSpec::of(share, class(random.u8(..3)), needs, makes);
                        model.unfinished.insert(claim_job(principal, sequence), spec.clone());
                        queue.add(claim_job(principal, sequence), spec);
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
                        let unavailable = class(random.u8(..6));
                        let started = queue.start(|it| *it != unavailable).map(|(claim, _)| claim);
                        model.check_start(started, &unavailable);
                    }
                }
                assert_eq!(queue.running(), model.running.len());
                assert_eq!(queue.waiting(), model.unfinished.len() - model.running.len());
                let ready: usize = queue.ready().map(|(_, count)| count).sum();
                assert_eq!(ready, model.ready().len());
            }
            model.running.into_iter().for_each(|claim| queue.finish(claim));
            while let Some((claim, _)) = queue.start(|_| true) {
                queue.finish(claim);
            }
            assert!(queue.is_empty() && queue.makers.is_empty() && queue.shares.is_empty());
            assert!(queue.weights.is_empty());
        }
    }

    #[test]
    fn with_one_slot_a_flood_costs_another_principal_one_runs_wait() {
        let mut queue = Queue::default();
        let add = |queue: &mut Queue, sequence, sender| {
            let claim = claim_job(PrincipalId(sender), sequence);
            queue.add(claim, JobSpec::independent(ShareId(sender), class(0)));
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
