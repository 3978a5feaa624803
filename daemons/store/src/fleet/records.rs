//! Each worker's standing: what audits found, and what an administrator decided.

use std::time::Instant;

use anyhow::Result;
use shippy_messages::principal::PrincipalId;
use shippy_messages::records::{Maker, Selection, WorkerState, WorkerSummary};

use super::Fleet;
use super::roster::{Runner, RunnerId};
use crate::index::Index;
use crate::index::workers::WorkerRecord;
use crate::lock;

/// After a mismatch that may have been its fault, so many of a worker's runs are all audited.
const WATCHED_RUNS: u32 = 20;

pub enum Finding {
    Agreed,
    /// The recipe varies on runners with more trust too.
    Varies,
    /// There was no runner with more trust to ask.
    Unsettled,
    /// The recipe may have varied on purpose.
    Overruled,
    /// With the unit. It cannot have varied.
    Lied(String),
    Lost,
}

impl Fleet {
    pub(super) fn record(&self, worker: PrincipalId) -> WorkerRecord {
        lock(&self.state).records.get(&worker).cloned().unwrap_or_default()
    }

    fn amend(&self, worker: PrincipalId, change: impl FnOnce(&mut WorkerRecord)) -> WorkerRecord {
        let mut state = lock(&self.state);
        let record = state.records.entry(worker).or_default();
        change(record);
        record.clone()
    }

    /// Decided only once the run is over, so that nothing about it could have shown this.
    pub fn picks_for_audit(&self, runner: &Runner) -> bool {
        let RunnerId::Worker(worker) = runner.id else { return false };
        let mut is_watched = false;
        self.amend(worker, |record| {
            is_watched = record.watched > 0;
            record.watched -= u32::from(is_watched);
        });
        // A worker sees lease ids, which come from the other generator.
        let mut dice = [0; 4];
        let rolled = rustix::rand::getrandom(&mut dice, rustix::rand::GetRandomFlags::empty());
        is_watched
            || rolled.is_err()
            || u32::from_le_bytes(dice) % 100 < runner.pool.audit_percent.0.into()
    }

    /// A worker that lied is suspended, and all that it made is withdrawn.
    pub async fn note(&self, index: &Index, runner: &Runner, finding: Finding) -> Result<()> {
        let (RunnerId::Worker(worker), name) = (runner.id, runner.name.clone()) else {
            return Ok(());
        };
        let record = self.amend(worker, |record| {
            let counts = &mut record.audits;
            *match finding {
                Finding::Agreed => &mut counts.agreed,
                Finding::Varies | Finding::Unsettled => &mut counts.unsettled,
                Finding::Overruled | Finding::Lied(_) => &mut counts.overruled,
                Finding::Lost => &mut counts.lost,
            } += 1;
            match &finding {
                Finding::Unsettled | Finding::Overruled => record.watched = WATCHED_RUNS,
                Finding::Lied(unit) => record.suspended = Some(unit.clone()),
                Finding::Agreed | Finding::Varies | Finding::Lost => {}
            }
        });
        let Finding::Lied(unit) = finding else {
            return index.write(move |change| change.set_worker(worker, &record)).await;
        };
        self.dismiss(worker);
        let selection = Selection { maker: Some(Maker::Worker { name }), ..Selection::default() };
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

    /// Ends its leases.
    fn dismiss(&self, worker: PrincipalId) {
        let mut state = lock(&self.state);
        let seats = state.roster.dismiss(RunnerId::Worker(worker));
        state.close(seats);
        self.changed.notify_one();
    }

    pub fn forget(&self, worker: PrincipalId) {
        self.dismiss(worker);
        let mut state = lock(&self.state);
        state.records.remove(&worker);
        state.runs.remove(&worker);
    }

    pub async fn set_drained(
        &self,
        index: &Index,
        worker: PrincipalId,
        drained: bool,
    ) -> Result<()> {
        let record = self.amend(worker, |record| {
            record.drained = drained;
            record.suspended.take_if(|_| !drained);
        });
        {
            // With a free slot it asks again at once, and is then described by its new record.
            let (mut state, id) = (lock(&self.state), RunnerId::Worker(worker));
            if let Some(why) = record.hindrance() {
                state.roster.hinder(id, why);
            }
            let free = state.roster.free_seats(id);
            state.close(free);
        }
        index.write(move |change| change.set_worker(worker, &record)).await
    }

    pub fn summary(&self, (worker, name, pool): (PrincipalId, String, String)) -> WorkerSummary {
        let (record, id, state) =
            (self.record(worker), RunnerId::Worker(worker), lock(&self.state));
        let runner = state.roster.connected(Instant::now()).find(|it| it.id == id);
        WorkerSummary {
            worker: name,
            pool,
            state: match runner {
                _ if record.suspended.is_some() => WorkerState::Suspended,
                _ if record.drained => WorkerState::Drained,
                Some(_) => WorkerState::Connected,
                None => WorkerState::Away,
            },
            running: state.roster.running(id),
            slots: runner.map_or(0, |it| it.slots),
            runs: state.runs.get(&worker).copied().unwrap_or(0),
            record: record.audits,
            why: record.hindrance().or_else(|| runner?.hindrance.clone()),
        }
    }
}
