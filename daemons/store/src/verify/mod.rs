//! Taking a job from its start to a public result: this layer makes the runs that an audit asks for,
//! applies what it finds, and publishes what it verifies. It decides none of that itself.

mod archives;
mod claims;
mod substitutes;
mod verdict;

use std::path::Path;
use std::sync::{Arc, Mutex};

use shippy_daemon::layout;
use shippy_ipc::principal::Caller;
use shippy_ipc::status::AuditCounts;
use shippy_unit::{Invalid, Key, Manifest, Platform, Recipe, ToolchainId};

use crate::audit::{Audit, Effect, Finding, Role, Step, VerifiedRun, rules};
use crate::blobs::ReceivedBlob;
use crate::catalog::Catalog;
use crate::catalog::index::entry::unit_name;
use crate::catalog::index::results::Warrant;
use crate::error::RunError;
use crate::runners::{RunSpec, Runners, StartedJob};
use crate::schedule::SharedQueue;
use crate::schedule::queue::{JobClass, JobId};
use crate::schedule::slots::SlotRequest;
use crate::sync::{FairLimiter, lock};
pub use claims::{restore_queue, resume_claims};

const MAX_CONCURRENT_COMPARISONS: usize = 4;

pub struct Verifier {
    catalog: Arc<Catalog>,
    queue: SharedQueue,
    runners: Arc<Runners>,
    comparisons: FairLimiter,
    audit_counts: Mutex<AuditCounts>,
}

pub fn has_toolchain(toolchain: ToolchainId) -> bool {
    Path::new(layout::TOOLCHAINS).join(toolchain.to_string()).is_dir()
}

pub fn job_class(
    asked_by: &Caller,
    toolchain: ToolchainId,
    platform: &Option<Platform>,
) -> JobClass {
    let architecture =
        shippy_toolchain::architecture(&Path::new(layout::TOOLCHAINS).join(toolchain.to_string()));
    JobClass {
        holder: asked_by.holder().into(),
        toolchain: Some(toolchain).filter(|it| has_toolchain(*it)),
        architecture: architecture.into(),
        platform: platform.clone(),
    }
}

/// Why the box does not run a recipe, if it does not.
pub fn check_runnable(recipe: &Recipe) -> Result<(), Invalid> {
    rules::may_run(recipe)?;
    match has_toolchain(recipe.toolchain) {
        true => Ok(()),
        false => Err(Invalid(format!("its toolchain {} is not installed", recipe.toolchain))),
    }
}

impl Verifier {
    pub fn new(catalog: Arc<Catalog>, queue: SharedQueue, runners: Arc<Runners>) -> Self {
        let comparisons = FairLimiter::new(MAX_CONCURRENT_COMPARISONS);
        Self { catalog, queue, runners, comparisons, audit_counts: Mutex::default() }
    }

    pub fn audit_counts(&self) -> AuditCounts {
        *lock(&self.audit_counts)
    }

    /// Returns the key and the manifest under which the result is public.
    pub async fn run_and_publish(
        &self,
        job: StartedJob,
        mut spec: RunSpec<'_>,
    ) -> Result<(Key, Manifest), RunError> {
        check_runnable(spec.recipe)?;
        let run = self.audit(job, &mut spec).await?;
        let manifest = run.record().readings.manifest();
        for worker in Vec::from_iter(run.workers()) {
            self.runners.keep_image(worker, run.image()).await?;
        }
        let warrant = Warrant::for_run(run, spec.asked_by.clone())?;
        let (key, catalog) = (warrant.key(), self.catalog.clone());
        let published =
            self.catalog.index.write(move |change| change.publish(warrant, &catalog.image));
        published.await?.map(|()| (key, manifest)).map_err(|refusal| RunError::Failed(refusal.msg))
    }

    /// Drives an [`Audit`] to its end.
    async fn audit(
        &self,
        job: StartedJob,
        spec: &mut RunSpec<'_>,
    ) -> Result<VerifiedRun<ReceivedBlob>, RunError> {
        let class = job_class(spec.asked_by, spec.recipe.toolchain, &job.class.platform);
        // The toolchain may have been installed since the job was queued, and the slot's runner lack it.
        let mut first_slot = job.slot.filter(|_| job.class == class);
        let mut step = Step::Run(Audit::new(self.queue.borrow().losses(job.id)));
        // That of the first run. Only runs on one platform can be compared.
        let mut image = None;
        loop {
            let mut effects = Vec::new();
            step = match step {
                Step::Run(audit) => {
                    let (role, avoid) = (audit.role(), audit.lost_by().to_vec());
                    image = image.filter(|_| role != Role::First);
                    let request = SlotRequest { class: class.clone(), role, avoid, image };
                    let attempt = async {
                        let slot = match first_slot.take() {
                            None => self.runners.request_slot(request).await,
                            first => first,
                        };
                        let slot = slot.ok_or(RunError::NoRunner)?;
                        Ok((slot.runner.clone(), self.runners.run(slot, spec).await?))
                    };
                    match attempt.await {
                        Ok((runner, attempt)) => {
                            image = Some(runner.platform.image);
                            audit.on_attempt(runner, attempt, &mut effects)
                        }
                        Err(error) => audit.on_error(error, &mut effects),
                    }
                }
                Step::Sample(sampling) => {
                    let is_sampled = self.runners.sample_for_audit(sampling.runner());
                    sampling.decide(is_sampled)
                }
                Step::Done(outcome) => return outcome,
            };
            for effect in effects {
                self.apply(effect, job.id, spec).await?;
            }
        }
    }

    async fn apply(
        &self,
        effect: Effect,
        job: JobId,
        spec: &mut RunSpec<'_>,
    ) -> anyhow::Result<()> {
        let unit = unit_name(spec.recipe);
        match effect {
            Effect::DropVariables(names) => {
                spec.inputs.variables.retain(|name, _| !names.contains(name));
                spec.claimed.clear();
            }
            Effect::Record(runner, finding) => {
                if let Finding::Lost(why) = &finding {
                    log::warn!("the worker {} lost a run of {unit}: {why}", runner.name);
                    self.queue.send_modify(|queue| queue.count_loss(job));
                }
                self.runners.record_finding(&runner, finding, &unit).await?;
            }
            Effect::Agreed => lock(&self.audit_counts).agreed += 1,
            Effect::Differed([one, other]) => {
                log::warn!("{} and {} differ about {unit}", one.name, other.name);
                lock(&self.audit_counts).differed += 1;
            }
            Effect::Abandoned(runner) => {
                let worker = &runner.name;
                log::warn!("no second run of {unit} could be finished, so {worker} is not audited");
                lock(&self.audit_counts).abandoned += 1;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use shippy_ipc::principal::ShareId;

    use super::*;

    #[tokio::test]
    async fn at_most_four_comparisons_are_under_way_and_one_for_any_principal() {
        let limiter = Arc::new(FairLimiter::new(MAX_CONCURRENT_COMPARISONS));
        let under_way = Arc::new(Mutex::new(Vec::new()));
        let mut all = tokio::task::JoinSet::new();
        for share in (0..24).map(|number| ShareId(number / 3)) {
            let (limiter, under_way) = (limiter.clone(), under_way.clone());
            let work = move || {
                lock(&under_way).push(share);
                std::thread::sleep(Duration::from_millis(5));
                let mut under_way = lock(&under_way);
                let count = under_way.len();
                under_way.retain(|other| *other != share);
                (count, count - under_way.len())
            };
            all.spawn(async move { limiter.run(share, work).await });
        }
        assert!(all.join_all().await.iter().all(|&(all, own)| all <= 4 && own == 1));
    }
}
