//! A worker's request for work. It waits here until a job takes the slot that it offers.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use shippy_api::work::{LeaseRequest, LeaseResponse, MAX_SLOTS, MAX_WAIT_SECONDS};
use shippy_daemon::layout;
use shippy_ipc::principal::Caller;
use shippy_ipc::store::{Cause, Refusal};
use shippy_unit::LeaseId;
use tokio::sync::oneshot;

use super::{Runners, new_lease_id};
use crate::audit::{Runner, RunnerId};
use crate::sync::lock;

/// Withdraws a slot when its worker stops waiting, unless a job has taken it by then.
struct OfferedSlot<'a>(&'a Runners, LeaseId, RunnerId);

impl OfferedSlot<'_> {
    fn withdraw(&self) {
        let &Self(runners, slot, worker) = self;
        let mut state = lock(&runners.state);
        state.table.note_seen(worker, Instant::now());
        if !state.table.is_taken(slot) {
            state.close([slot]);
        }
    }
}

impl Drop for OfferedSlot<'_> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl Runners {
    /// The worker as a runner. Its pool comes from its token, and the rest is its own word.
    fn describe(&self, worker: &Caller, request: &LeaseRequest) -> Runner {
        let own = self.inventory.scan(layout::TOOLCHAINS.as_ref());
        let matching = request.toolchains.iter().filter(|(id, parts)| own.get(id) == Some(parts));
        let toolchains = BTreeSet::from_iter(matching.map(|(id, _)| *id));
        let (name, image) =
            (worker.pool.as_deref().unwrap_or_default(), self.catalog.image.current());
        let pool = self.config.pool(name);
        let blocked = match () {
            () if pool.is_none() => Some(format!("the box's configuration has no pool {name:?}")),
            () if request.image != image => {
                Some(format!("its system image is {}, and the box's is {image}", request.image))
            }
            () if toolchains.is_empty() => {
                Some("none of its toolchains is the box's, with the same components".into())
            }
            () => None,
        };
        Runner {
            id: RunnerId::Worker(worker.id),
            name: worker.name.clone(),
            pool: pool.unwrap_or_default(),
            toolchains: Some(toolchains),
            slots: request.slots.min(MAX_SLOTS),
            blocked: self.record(worker.id).blocked().or(blocked),
        }
    }

    /// Registers a worker, and waits for a run for it if it asks to. `hangup` ends when the worker goes.
    pub async fn poll(
        &self,
        worker: &Caller,
        request: LeaseRequest,
        hangup: impl Future,
    ) -> Result<LeaseResponse, Refusal> {
        let (runner, slot) = (self.describe(worker, &request), new_lease_id());
        let (id, (sender, run)) = (runner.id, oneshot::channel());
        let idle = || {
            let why = lock(&self.state).table.runner(id).and_then(|it| it.blocked.clone());
            LeaseResponse::Idle { why }
        };
        lock(&self.state).table.register(runner, Instant::now());
        if !request.wait {
            return Ok(idle());
        }
        {
            let mut state = lock(&self.state);
            // A worker that has just restarted may still have as many leases as it has slots.
            if !state.table.offer(slot, id, 2 * request.slots.min(MAX_SLOTS)) {
                let why = "you have asked for more runs than you have slots";
                return Err(Cause::TooMany.because(why));
            }
            state.polling.insert(slot, sender);
        }
        let offered = OfferedSlot(self, slot, id);
        self.changed.notify_one();
        // Withdrawing the slot closes `run`. If a job has the slot, its run is still to come.
        let timeout = async {
            tokio::time::sleep(Duration::from_secs(MAX_WAIT_SECONDS)).await;
            offered.withdraw();
            std::future::pending().await
        };
        let run = tokio::select! {
            run = run => run.ok(),
            never = timeout => never,
            _ = hangup => None,
        };
        Ok(run.map_or_else(idle, |run| LeaseResponse::Run(run.into())))
    }
}
