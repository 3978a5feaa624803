//! Matching queued jobs with free slots.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shippy_ipc::principal::Caller;
use tokio::sync::oneshot;

use super::{MAX_LOCAL_SLOTS, Runners, Slot, new_lease_id};
use crate::audit::RunnerId;
use crate::schedule::queue::{JobClass, JobId, JobKind, JobSpec};
use crate::schedule::slots::SlotRequest;
use crate::sync::lock;

const LEASE_CHECK_INTERVAL: Duration = Duration::from_millis(250);
const STRANDED_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// A job that the queue now counts as running.
pub struct StartedJob {
    pub id: JobId,
    /// The class under which the job was queued, and for which `slot` was chosen.
    pub class: JobClass,
    /// The slot for its first run.
    pub slot: Option<Slot>,
}

/// Keeps a job for which a client waits in the queue. Dropping it removes the job, started or not.
pub struct ExecGuard<'a> {
    runners: &'a Runners,
    job: JobId,
}

impl Drop for ExecGuard<'_> {
    fn drop(&mut self) {
        lock(&self.runners.state).execs.remove(&self.job);
        self.runners.queue.send_modify(|queue| queue.finish(self.job));
    }
}

impl Runners {
    /// Queues a job for which a client waits, and returns when it starts. `None` once the runners
    /// that could take it have gone.
    pub async fn queue_exec(
        &self,
        caller: &Caller,
        class: &JobClass,
    ) -> Option<(ExecGuard<'_>, StartedJob)> {
        let (sender, started) = oneshot::channel();
        let guard = {
            let mut state = lock(&self.state);
            let job =
                JobId { kind: JobKind::Exec, sequence: state.next_exec, principal: caller.id };
            state.next_exec += 1;
            state.execs.insert(job, sender);
            ExecGuard { runners: self, job }
        };
        let spec = JobSpec::independent(caller.share, class.clone());
        self.queue.send_modify(|queue| queue.add(guard.job, spec));
        let stranded = async {
            while self.why_stranded(class).is_none() {
                tokio::time::sleep(STRANDED_CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            started = started => Some((guard, started.ok()?)),
            () = stranded => None,
        }
    }

    /// Waits for another slot for a job that has started. `None` once no connected runner is eligible.
    pub async fn request_slot(&self, request: SlotRequest) -> Option<Slot> {
        let (sender, slot) = oneshot::channel();
        lock(&self.state).slot_requests.push((request, sender));
        self.changed.notify_one();
        slot.await.ok()
    }

    /// Keeps every runner busy, for as long as the store runs. Each claim that starts goes to `on_claim`.
    pub async fn dispatch(self: Arc<Self>, on_claim: impl Fn(StartedJob)) {
        let mut changes = self.queue.subscribe();
        loop {
            for job in self.assign_slots() {
                match job.id.kind {
                    JobKind::Claim => on_claim(job),
                    JobKind::Exec => {
                        let Some(client) = lock(&self.state).execs.remove(&job.id) else {
                            continue;
                        };
                        let _ = client.send(job);
                    }
                }
            }
            let is_idle = changes.borrow_and_update().is_empty();
            tokio::select! {
                _ = changes.changed() => {}
                () = self.changed.notified() => {}
                () = tokio::time::sleep(LEASE_CHECK_INTERVAL), if !is_idle => {}
            }
        }
    }

    /// Gives out every slot that a job can use, and returns the jobs that this starts.
    fn assign_slots(self: &Arc<Self>) -> Vec<StartedJob> {
        let (now, mut granted, mut started) = (Instant::now(), Vec::new(), Vec::new());
        let slot = |(id, runner)| Slot { runners: self.clone(), id, runner };
        {
            let state = &mut *lock(&self.state);
            let expired = state.table.expire(now);
            state.close(expired);
            let (table, requests) = (&mut state.table, &mut state.slot_requests);
            let local = table.runner(RunnerId::Box).map_or(0, |it| it.slots.min(MAX_LOCAL_SLOTS));
            while table.offer(new_lease_id(), RunnerId::Box, local) {}
            requests.retain(|(_, sender)| !sender.is_closed());
            // For each kind of request that has found no slot, whether one may come.
            let (mut kinds, mut may_wait) = (None, BTreeMap::new());
            for (request, sender) in std::mem::take(requests) {
                let kind = kinds.get_or_insert_with(|| table.kinds(now)).of(&request);
                if !may_wait.contains_key(&kind)
                    && let Some(taken) = table.take(&request, now)
                {
                    granted.push((sender, slot(taken)));
                } else if *may_wait.entry(kind).or_insert_with(|| table.can_serve(&request, now)) {
                    requests.push((request, sender));
                }
            }
            self.queue.send_if_modified(|queue| {
                while table.has_free_slots()
                    && let Some((id, class)) = queue.start(table.slot_test(now))
                {
                    let slot = table.take(&SlotRequest::first(class.clone()), now).map(slot);
                    started.push(StartedJob { id, class, slot });
                }
                !started.is_empty()
            });
        }
        granted.into_iter().for_each(|(sender, slot)| drop(sender.send(slot)));
        started
    }
}
