//! The processes that share one worker's token. Each is known from its first request until it has been gone a while.

use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;
use std::time::{Duration, Instant};

use shippy_api::work::MAX_REPLICAS;
use shippy_ipc::principal::{PrincipalId, check_name};
use shippy_ipc::records::{AuditRecord, WorkerState, WorkerSummary};
use shippy_ipc::store::{Cause, Refusal};
use shippy_unit::ImageId;

use super::{Runners, State};
use crate::audit::RunnerId;
use crate::sync::lock;

/// A replica is forgotten once it has been gone for this many leases.
const REMEMBERED_LEASES: u32 = 4;
const UNAUDITABLE: &str =
    "no other worker has its platform to audit it: add one, or give its pool audit_percent = 0";

pub(super) struct Replica {
    id: RunnerId,
    pub image: ImageId,
    last_asked: Instant,
    pub runs: u64,
    pub audits: AuditRecord,
}

/// By name. A worker that does not run as replicas has one, whose name is empty.
pub(super) type Replicas = BTreeMap<String, Replica>;

impl State {
    pub(super) fn replica(&mut self, id: RunnerId) -> Option<&mut Replica> {
        self.replicas.get_mut(&id.party()?)?.values_mut().find(|it| it.id == id)
    }

    pub(super) fn runners_of(&self, worker: PrincipalId) -> Vec<RunnerId> {
        self.replicas.get(&worker).into_iter().flat_map(|it| it.values().map(|it| it.id)).collect()
    }

    /// A worker or one replica, with the load of `runners`. Its own counts are left at zero.
    pub(super) fn summary(
        &self,
        worker: PrincipalId,
        runners: &[RunnerId],
        unauditable: &HashSet<RunnerId>,
    ) -> WorkerSummary {
        let (record, now) = (self.records.get(&worker), Instant::now());
        let connected =
            Vec::from_iter(runners.iter().filter_map(|it| self.table.if_connected(*it, now)));
        let blocked = connected.iter().map(|it| it.blocked.clone()).min().flatten();
        let is_unauditable = connected.first().is_some_and(|it| unauditable.contains(&it.id));
        WorkerSummary {
            worker: String::new(),
            pool: String::new(),
            state: match record {
                Some(record) if record.suspended.is_some() => WorkerState::Suspended,
                Some(record) if record.drained => WorkerState::Drained,
                _ if connected.is_empty() => WorkerState::Away,
                _ => WorkerState::Connected,
            },
            running: runners.iter().map(|it| self.table.running(*it)).sum(),
            slots: connected.iter().map(|it| it.slots).sum(),
            runs: 0,
            record: AuditRecord::default(),
            platform: connected.first().map(|it| it.platform.clone()),
            replicas: connected.len(),
            why: (record.and_then(|it| it.blocked()).or(blocked))
                .or(is_unauditable.then(|| UNAUDITABLE.into())),
        }
    }
}

impl Runners {
    pub(super) fn enrol(
        &self,
        worker: PrincipalId,
        name: &str,
        image: ImageId,
    ) -> Result<RunnerId, Refusal> {
        if !name.is_empty() {
            check_name(name)
                .map_err(|why| Cause::Malformed.because(format!("as for a replica, {why}")))?;
        }
        let (state, id, last_asked) =
            (&mut *lock(&self.state), RunnerId::of(worker, name), Instant::now());
        self.forget_gone(state, worker);
        let is_suspended = state.records.get(&worker).is_some_and(|it| it.suspended.is_some());
        let replicas = state.replicas.entry(worker).or_default();
        let is_new = !name.is_empty() && !replicas.contains_key(name);
        if is_new && is_suspended {
            return Err(
                Cause::Unavailable.because("this worker is suspended, and takes no new replica")
            );
        }
        if is_new && replicas.len() >= MAX_REPLICAS {
            return Err(
                Cause::TooMany.because(format!("a worker may have {MAX_REPLICAS} replicas"))
            );
        }
        let new = Replica { id, image, last_asked, runs: 0, audits: AuditRecord::default() };
        let replica = replicas.entry(name.into()).or_insert(new);
        (replica.image, replica.last_asked) = (image, last_asked);
        Ok(id)
    }

    pub(super) fn replica_lifetime(&self) -> Duration {
        Duration::from(self.config.exec.lease_seconds) * REMEMBERED_LEASES
    }

    fn forget_gone(&self, State { replicas, table, .. }: &mut State, worker: PrincipalId) {
        let (limit, now) = (self.replica_lifetime(), Instant::now());
        replicas.entry(worker).or_default().retain(|_, it| {
            let is_gone = now - it.last_asked > limit
                && !table.has_slots(it.id)
                && table.if_connected(it.id, now).is_none();
            if is_gone {
                table.remove_runner(it.id);
            }
            !is_gone
        });
    }

    pub fn replica_summaries(
        &self,
        worker: PrincipalId,
        pool: &str,
        after: &str,
        count: usize,
    ) -> Vec<WorkerSummary> {
        let state = &mut *lock(&self.state);
        self.forget_gone(state, worker);
        let unauditable = state.table.unauditable(Instant::now());
        let following =
            state.replicas[&worker].range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let summaries = following.take(count).map(|(name, it)| WorkerSummary {
            worker: name.clone(),
            pool: pool.into(),
            runs: it.runs,
            record: it.audits,
            ..state.summary(worker, &[it.id], &unauditable)
        });
        summaries.collect()
    }
}
