//! Each worker's record: what audits found, and what an administrator decided.

use std::time::Instant;

use anyhow::Result;
use shippy_ipc::principal::PrincipalId;
use shippy_ipc::records::{AuditRecord, Producer, Selection, WorkerSummary};

use super::Runners;
use crate::audit::{Finding, Runner};
use crate::catalog::index::workers::WorkerRecord;
use crate::sync::lock;

/// After a mismatch that may have been a worker's fault, this many of its runs are all audited.
const WATCHED_RUNS: u32 = 20;

impl Runners {
    pub(super) fn record(&self, worker: PrincipalId) -> WorkerRecord {
        lock(&self.state).records.get(&worker).cloned().unwrap_or_default()
    }

    fn update_record(
        &self,
        worker: PrincipalId,
        change: impl FnOnce(&mut WorkerRecord),
    ) -> WorkerRecord {
        let mut state = lock(&self.state);
        let record = state.records.entry(worker).or_default();
        change(record);
        record.clone()
    }

    /// Whether a run that could be published alone is repeated elsewhere. This is decided only once the
    /// run is over, so that its worker cannot know.
    pub fn sample_for_audit(&self, runner: &Runner) -> bool {
        let Some(worker) = runner.id.party() else { return false };
        let mut is_watched = false;
        self.update_record(worker, |record| {
            is_watched = record.watched > 0;
            record.watched -= u32::from(is_watched);
        });
        // `fastrand` would not do: a worker could predict it from the lease ids that it sees.
        let mut random = [0; 4];
        let rolled = rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty());
        is_watched
            || rolled.is_err()
            || u32::from_le_bytes(random) % 100 < runner.pool.audit_percent.0.into()
    }

    /// Adds a finding about `unit` to a worker's record. A worker that lied is suspended, and all that
    /// it made is withdrawn.
    pub async fn record_finding(
        &self,
        runner: &Runner,
        finding: Finding,
        unit: &str,
    ) -> Result<()> {
        let index = &self.catalog.index;
        let (Some(worker), name) = (runner.id.party(), runner.name.clone()) else {
            return Ok(());
        };
        let count = |counts: &mut AuditRecord| {
            *match finding {
                Finding::Agreed => &mut counts.agreed,
                Finding::Varies | Finding::Unsettled => &mut counts.unsettled,
                Finding::Overruled | Finding::Lied => &mut counts.overruled,
                Finding::Lost(_) => &mut counts.lost,
            } += 1;
        };
        lock(&self.state).replica(runner.id).into_iter().for_each(|it| count(&mut it.audits));
        let record = self.update_record(worker, |record| {
            count(&mut record.audits);
            match &finding {
                Finding::Unsettled | Finding::Overruled => record.watched = WATCHED_RUNS,
                Finding::Lied => record.suspended = Some(unit.into()),
                Finding::Agreed | Finding::Varies | Finding::Lost(_) => {}
            }
        });
        if finding != Finding::Lied {
            return index.write(move |change| change.set_worker(worker, &record)).await;
        }
        self.disconnect(worker);
        let selection =
            Selection { maker: Some(Producer::Worker { name }), ..Selection::default() };
        let withdrawn = index.write(move |change| {
            change.set_worker(worker, &record).and_then(|()| change.withdraw(&selection))
        });
        let withdrawn = withdrawn.await?;
        log::warn!(
            "the worker {} lied about {unit}, and is suspended; {} results of its are withdrawn, and {} built on them",
            runner.name,
            withdrawn.results,
            withdrawn.dependents
        );
        Ok(())
    }

    /// Takes a worker out of the slot table, and ends its leases.
    fn disconnect(&self, worker: PrincipalId) {
        let mut state = lock(&self.state);
        for id in state.runners_of(worker) {
            let slots = state.table.remove_runner(id);
            state.close(slots);
        }
        self.update_platforms(&mut state);
        self.changed.notify_one();
    }

    pub fn forget(&self, worker: PrincipalId) {
        self.disconnect(worker);
        let mut state = lock(&self.state);
        state.records.remove(&worker);
        state.runs.remove(&worker);
        state.replicas.remove(&worker);
        self.update_platforms(&mut state);
    }

    pub async fn set_drained(&self, worker: PrincipalId, drained: bool) -> Result<()> {
        let record = self.update_record(worker, |record| {
            record.drained = drained;
            record.suspended.take_if(|_| !drained);
        });
        {
            // Closing the worker's free slots makes it ask again at once, and register with its new record.
            let mut state = lock(&self.state);
            for id in state.runners_of(worker) {
                if let Some(why) = record.blocked() {
                    state.table.block(id, why);
                }
                state.close_free(id);
            }
            self.update_platforms(&mut state);
        }
        self.catalog.index.write(move |change| change.set_worker(worker, &record)).await
    }

    /// Each worker comes with its name and its pool's.
    pub fn summaries(&self, workers: Vec<(PrincipalId, String, String)>) -> Vec<WorkerSummary> {
        let unauditable = lock(&self.state).table.unauditable(Instant::now());
        let summary = |(worker, name, pool)| {
            let (record, state) = (self.record(worker).audits, lock(&self.state));
            let runs = state.runs.get(&worker).copied().unwrap_or(0);
            let of_runners = state.summary(worker, &state.runners_of(worker), &unauditable);
            WorkerSummary { worker: name, pool, runs, record, ..of_runners }
        };
        workers.into_iter().map(summary).collect()
    }
}
