//! Taking each claim from the queue to its verdict.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use shippy_ipc::principal::{Caller, PrincipalId};
use shippy_ipc::records::Verdict;
use shippy_unit::{BlobId, Key, Offer, Place, Read, Recipe, ToolchainId, UnitResult, Value};

use super::substitutes::{self, ClaimRun};
use super::{Verifier, has_toolchain, job_class, verdict};
use crate::catalog::Catalog;
use crate::catalog::index::claims::{self, ClaimId, PendingClaim};
use crate::catalog::index::entry::unit_name;
use crate::catalog::index::substitutes::{Artifact, Substitute};
use crate::catalog::index::{Index, Snapshot, results};
use crate::error::RunError;
use crate::runners::{RunSpec, StartedJob};
use crate::schedule::SharedQueue;
use crate::schedule::queue::{JobClass, JobId, JobSpec, Queue};
use crate::sync::blocking;

/// How long to wait after each time that the box itself could not carry out a claim's run.
const RETRY_DELAYS: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(15)];

/// Each costs a link that is removed on the main thread. A compilation has only a few outputs.
const MAX_HELD_OUTPUTS: usize = 64;

enum Progress {
    /// The claim has its verdict, or no longer exists.
    Done,
    /// The claim must wait for a runner of this class.
    Requeue(JobClass),
}

/// The queue as the last process left it. What was running then is waiting now.
pub fn restore_queue(index: &Index) -> anyhow::Result<Queue> {
    let mut queue = Queue::default();
    pending_jobs(&index.read()?, |_| true)?.into_iter().for_each(|(id, spec)| queue.add(id, spec));
    Ok(queue)
}

/// Queues the claims that were waiting for a toolchain, which has just been installed. It blocks.
pub fn resume_claims(index: &Index, queue: &SharedQueue, added: ToolchainId) -> anyhow::Result<()> {
    let jobs = pending_jobs(&index.read()?, |recipe| recipe.toolchain == added)?;
    queue.send_modify(|queue| {
        for (id, spec) in jobs {
            if !queue.has(id) {
                queue.add(id, spec);
            }
        }
    });
    Ok(())
}

fn pending_jobs(
    snapshot: &Snapshot,
    is_wanted: impl Fn(&Recipe) -> bool,
) -> anyhow::Result<Vec<(JobId, JobSpec)>> {
    let mut jobs = Vec::new();
    for claim in claims::all_pending(snapshot)? {
        let PendingClaim { sender, offer } =
            claims::pending(snapshot, claim)?.context("a pending claim is gone")?;
        if is_wanted(&offer.recipe) {
            // A claim whose inputs the rules now refuse is queued too, and fails when it starts.
            let (class, inputs) = (
                job_class(&sender, offer.recipe.toolchain, &offer.platform),
                offer.inputs().unwrap_or_default(),
            );
            jobs.push((claim.into(), JobSpec::new(sender.share, class, &offer, &inputs)));
        }
    }
    Ok(jobs)
}

impl Verifier {
    /// Verifies one claim, and tries again while the box itself is in trouble.
    pub async fn verify_claim(self: Arc<Self>, StartedJob { id, class, mut slot }: StartedJob) {
        for delay in RETRY_DELAYS.map(Some).into_iter().chain([None]) {
            let job = StartedJob { id, class: class.clone(), slot: slot.take() };
            match self.try_claim(job, delay.is_none()).await {
                Ok(Progress::Done) => break,
                Ok(Progress::Requeue(class)) => {
                    return self.queue.send_modify(|queue| queue.put_back(id, class));
                }
                Err(error) => log::warn!("cannot verify claim {}: {error:#}", id.sequence),
            }
            tokio::time::sleep(delay.unwrap_or_default()).await;
            self.runners.probe_sandbox().await;
        }
        self.queue.send_modify(|queue| queue.finish(id));
    }

    async fn try_claim(&self, job: StartedJob, is_last_try: bool) -> anyhow::Result<Progress> {
        let claim = ClaimId { sequence: job.id.sequence, principal: job.id.principal };
        let snapshot = self.catalog.index.read()?;
        let pending = blocking(move || claims::pending(&snapshot, claim)).await?;
        let Some(PendingClaim { sender, offer }) = pending else { return Ok(Progress::Done) };
        let toolchain = offer.recipe.toolchain;
        if !has_toolchain(toolchain) {
            let why =
                format!("its toolchain {toolchain} is not installed; it runs once that is added");
            let (key, verdict) = (offer.key(), verdict::failed(&why));
            self.catalog.index.write(move |change| change.park(claim, key, verdict)).await?;
            // One that has been added meanwhile found this claim still in the queue.
            if !has_toolchain(toolchain) {
                let unit = unit_name(&offer.recipe);
                log::info!("claim {} of {} for {unit} failed: {why}", claim.sequence, sender.name);
                return Ok(Progress::Done);
            }
        }
        let offer = Arc::new(offer);
        let (verdict, substitute) = match self.reproduce(job, &sender, offer.clone()).await {
            // What a test prints has times in it, and is no part of its claim to have passed.
            Ok(_) if offer.recipe.policy().only_passes => (Verdict::Matched, None),
            Ok((key, public)) => {
                let (substitute, claimed) =
                    (Substitute::if_needed(&offer, key, &public), offer.clone());
                let compare = move || verdict::compare(&claimed.result, &public);
                (self.comparisons.run(sender.share, compare).await, substitute)
            }
            Err(RunError::Failed(reason)) => (verdict::failed(&reason), None),
            Err(RunError::Unavailable(error)) if is_last_try => {
                (verdict::failed(&format!("the box could not run it: {error:#}")), None)
            }
            Err(RunError::Unavailable(error)) => return Err(error),
            Err(RunError::NoRunner) => {
                return Ok(Progress::Requeue(job_class(
                    &sender,
                    offer.recipe.toolchain,
                    &offer.platform,
                )));
            }
        };
        let why = verdict.why().map(|why| format!(": {why}")).unwrap_or_default();
        let outcome = format!("{} {}{why}", unit_name(&offer.recipe), verdict.name());
        let (key, claimed, index) = (offer.key(), Artifact::made_by(&offer), &self.catalog.index);
        let settled = index
            .write(move |change| change.settle(claim, key, verdict, claimed, substitute.as_ref()));
        if settled.await? {
            log::info!("claim {} of {} for {outcome}", claim.sequence, sender.name);
        }
        Ok(Progress::Done)
    }

    /// Sees to it that a claim's unit has a public result, and returns that.
    async fn reproduce(
        &self,
        job: StartedJob,
        sender: &Caller,
        offer: Arc<Offer>,
    ) -> Result<(Key, UnitResult), RunError> {
        let (catalog, index, principal) =
            (self.catalog.clone(), &self.catalog.index, job.id.principal);
        let (ClaimRun { recipe, inputs, expected, is_public }, claimed) =
            blocking(move || prepare(&catalog, principal, &offer)).await?;
        let key = if is_public {
            let (key, sender) = (expected.key(), sender.clone());
            index.write(move |change| change.relist(&sender, &expected)).await?;
            key
        } else {
            let spec = RunSpec { asked_by: sender, recipe: &recipe, inputs, claimed };
            self.run_and_publish(job, spec).await?.0
        };
        // The public result need not be this run's, since the first result under a key stays.
        let public = results::public(&index.read()?, key, &self.catalog.image)?;
        Ok((key, public.context("its result went as soon as it was public")?))
    }
}

/// The run, and the claimed outputs that the box may hold for it.
fn prepare(
    catalog: &Catalog,
    principal: PrincipalId,
    offer: &Offer,
) -> Result<(ClaimRun, Vec<BlobId>), RunError> {
    let (snapshot, inputs) = (catalog.index.read()?, offer.inputs()?);
    if let Some(blob) = catalog.missing(&snapshot, principal, &inputs.blobs())?.first() {
        return Err(RunError::Failed(format!("its sender has no right to the input {blob}")));
    }
    let run = substitutes::prepare(&snapshot, &catalog.image, principal, offer, &inputs)?;
    // A worker can test guesses against these, so they must hold nothing that it is not given.
    let is_from_inputs = run.inputs == inputs && !offer.readings.0.iter().any(is_senders_own);
    let files = offer.result.files.values().filter(|_| is_from_inputs).take(MAX_HELD_OUTPUTS);
    let mut claimed = BTreeSet::from_iter(files.map(|it| it.digest));
    for blob in catalog.missing(&snapshot, principal, &Vec::from_iter(claimed.clone()))? {
        claimed.remove(&blob);
    }
    Ok((run, Vec::from_iter(claimed)))
}

/// Whether this stands for something on a sender's machine that is neither sent nor public.
fn is_senders_own((read, value): (&Read, &Value)) -> bool {
    let is_local_file = |it: &Place| it.is_system() && !it.is_distribution_file();
    read.needs_second_run()
        || matches!(read, Read::Location(_))
        || !matches!(value, Value::Absent | Value::Folder)
            && read.place().is_some_and(is_local_file)
}
