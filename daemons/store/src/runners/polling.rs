//! A worker's request for work. It waits here until a job takes the slot that it offers.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use shippy_api::work::{LeaseRequest, LeaseResponse, MAX_SLOTS, MAX_WAIT_SECONDS};
use shippy_daemon::layout;
use shippy_ipc::principal::Caller;
use shippy_ipc::store::Cause;
use shippy_unit::{LeaseId, Platform, PlatformName};
use tokio::sync::oneshot;

use super::{Runners, new_lease_id};
use crate::audit::{Runner, RunnerId};
use crate::error::RequestError;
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
    fn describe(&self, id: RunnerId, worker: &Caller, request: &LeaseRequest) -> Runner {
        let toolchains = request.toolchains.as_ref().map(|theirs| {
            let own = self.inventory.scan(layout::TOOLCHAINS.as_ref());
            let matching = theirs.iter().filter(|(id, parts)| own.get(id) == Some(parts));
            BTreeSet::from_iter(matching.map(|(id, _)| *id))
        });
        let (name, image) =
            (worker.pool.as_deref().unwrap_or_default(), self.catalog.image.current());
        let pool = self.config.pool(name);
        let blocked = match () {
            () if pool.is_none() => Some(format!("the box's configuration has no pool {name:?}")),
            () if request.slots == 0 => Some("it is stopping".into()),
            () if request.image != image && self.config.exec.image.is_some() => {
                Some(format!("its system image is {}, and exec.image is {image}", request.image))
            }
            () if toolchains.as_ref().is_some_and(BTreeSet::is_empty) => {
                Some("none of its toolchains is the box's, with the same components".into())
            }
            () => None,
        };
        Runner {
            id,
            name: worker.name.clone(),
            pool: pool.unwrap_or_default(),
            platform: Platform {
                name: request.platform.clone().unwrap_or_else(|| PlatformName::of_distribution("")),
                image: request.image,
            },
            is_native: request.image == image,
            toolchains,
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
    ) -> Result<LeaseResponse, RequestError> {
        let id =
            self.enrol(worker.id, request.replica.as_deref().unwrap_or_default(), request.image)?;
        lock(&self.state).records.entry(worker.id).or_default().pool =
            worker.pool.clone().unwrap_or_default();
        // After a restart, its other replicas have yet to say which images they have.
        if request.replica.is_none() || self.started.elapsed() > self.replica_lifetime() {
            self.drop_old_images(worker.id).await?;
        }
        let (runner, slot) = (self.describe(id, worker, &request), new_lease_id());
        let (sender, run) = oneshot::channel();
        let idle = || {
            let why = lock(&self.state).table.runner(id).and_then(|it| it.blocked.clone());
            LeaseResponse::Idle { why }
        };
        lock(&self.state).table.register(runner, Instant::now());
        if request.slots == 0 {
            lock(&self.state).close_free(id);
        }
        if !request.wait {
            return Ok(idle());
        }
        {
            let mut state = lock(&self.state);
            // A worker that has just restarted may still have as many leases as it has slots.
            if !state.table.offer(slot, id, 2 * request.slots.min(MAX_SLOTS)) {
                let why = "you have asked for more runs than you have slots";
                return Err(Cause::TooMany.because(why).into());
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
