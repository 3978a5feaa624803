//! The runners, which are the box's own sandbox and the workers: giving their slots to jobs, and
//! carrying out one run on one of them.
//!
//! This layer does not know why a run is wanted, and publishes nothing.

mod dispatch;
mod leases;
mod platforms;
mod polling;
mod records;
mod replicas;
mod run;
mod sandbox;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shippy_api::work::LeasedRun;
use shippy_daemon::Config;
use shippy_ipc::principal::PrincipalId;
use shippy_ipc::status::{RunCounts, StrandedRuns};
use shippy_toolchain::Inventory;
use shippy_unit::{BlobId, LeaseId};
use tokio::sync::{Notify, oneshot};

use crate::audit::{Runner, RunnerId};
use crate::blobs::ReceivedBlob;
use crate::catalog::Catalog;
use crate::catalog::index::workers::{self, WorkerRecord};
use crate::schedule::SharedQueue;
use crate::schedule::queue::{JobClass, JobId};
use crate::schedule::slots::{SlotRequest, SlotTable};
use crate::sync::lock;
pub use dispatch::StartedJob;
use leases::Lease;
pub use run::RunSpec;
pub use sandbox::SANDBOX_PROBE_INTERVAL;

/// How long a runner may take over a run, beyond the run's own limit.
const RUN_TIMEOUT_MARGIN: Duration = Duration::from_secs(300);
/// Each of the sandbox's slots takes a little memory here, whatever the configuration says.
const MAX_LOCAL_SLOTS: usize = 4096;

/// The files that a run made.
type Outputs = HashMap<BlobId, ReceivedBlob>;

pub struct Runners {
    config: Arc<Config>,
    catalog: Arc<Catalog>,
    queue: SharedQueue,
    state: Mutex<State>,
    /// Wakes the dispatcher when there may be a slot to give out.
    changed: Notify,
    inventory: Inventory,
    started: Instant,
}

struct State {
    table: SlotTable,
    /// The workers that wait for a run, by the slots that they offered.
    polling: HashMap<LeaseId, oneshot::Sender<LeasedRun>>,
    leases: HashMap<LeaseId, Lease>,
    /// Jobs that have started, and need another slot. They go before new ones.
    slot_requests: Vec<(SlotRequest, oneshot::Sender<Slot>)>,
    /// The queued jobs for which a client waits.
    execs: HashMap<JobId, oneshot::Sender<StartedJob>>,
    next_exec: u64,
    records: HashMap<PrincipalId, WorkerRecord>,
    replicas: HashMap<PrincipalId, replicas::Replicas>,
    /// The platforms that work has come from, latest first.
    client_platforms: Vec<shippy_unit::Platform>,
    /// How many runs each worker has finished since the store started.
    runs: HashMap<PrincipalId, u64>,
    box_runs: RunCounts,
    worker_runs: RunCounts,
}

impl State {
    /// Answers a runner's waiting requests with no run.
    fn close_free(&mut self, runner: RunnerId) {
        self.close(self.table.free_slots(runner));
    }

    /// Removes slots. A job or a worker that waits on one of them learns that it has gone.
    fn close(&mut self, slots: impl IntoIterator<Item = LeaseId>) {
        for slot in slots {
            self.table.end(slot);
            self.polling.remove(&slot);
            self.leases.remove(&slot);
        }
    }
}

pub struct RunnerStats {
    pub connected_workers: usize,
    pub suspended_workers: usize,
    /// The slots of all runners that take work.
    pub slots: usize,
    pub box_runs: RunCounts,
    pub worker_runs: RunCounts,
}

/// Room for one run. Dropping it ends the run, and must not happen while the state is locked.
pub struct Slot {
    runners: Arc<Runners>,
    id: LeaseId,
    pub runner: Arc<Runner>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.runners.state).close([self.id]);
        self.runners.changed.notify_one();
    }
}

fn new_lease_id() -> LeaseId {
    LeaseId::of_bytes(&fastrand::u128(..).to_le_bytes())
}

impl Runners {
    pub fn new(
        config: Arc<Config>,
        catalog: Arc<Catalog>,
        queue: SharedQueue,
    ) -> anyhow::Result<Self> {
        let state = Mutex::new(State {
            table: SlotTable::new(config.exec.lease_seconds.into()),
            polling: HashMap::new(),
            leases: HashMap::new(),
            slot_requests: Vec::new(),
            execs: HashMap::new(),
            next_exec: 0,
            records: workers::all(&catalog.index.read()?)?,
            replicas: HashMap::new(),
            client_platforms: Vec::new(),
            runs: HashMap::new(),
            box_runs: RunCounts::default(),
            worker_runs: RunCounts::default(),
        });
        let (changed, inventory) = Default::default();
        let runners =
            Self { config, catalog, queue, state, changed, inventory, started: Instant::now() };
        runners.update_platforms(&mut lock(&runners.state));
        Ok(runners)
    }

    /// Why no connected runner can take a job of this class, if none can.
    pub fn why_stranded(&self, class: &JobClass) -> Option<&'static str> {
        lock(&self.state).table.why_stranded(class, Instant::now())
    }

    /// The ready jobs that no connected runner can take.
    pub fn stranded(&self) -> Vec<StrandedRuns> {
        let ready =
            Vec::from_iter(self.queue.borrow().ready().map(|(class, runs)| (class.clone(), runs)));
        let (table, now) = (&lock(&self.state).table, Instant::now());
        let mut why_stranded = table.once_per_kind(now, |it| table.why_stranded(&it.class, now));
        let stranded = ready.into_iter().filter_map(|(class, runs)| {
            let why = why_stranded(&class)?.into();
            Some(StrandedRuns { holder: class.holder.to_string(), runs: runs as u64, why })
        });
        stranded.collect()
    }

    pub fn stats(&self) -> RunnerStats {
        let state = lock(&self.state);
        let connected = state.table.connected(Instant::now());
        let working = connected.clone().filter(|it| it.blocked.is_none());
        RunnerStats {
            connected_workers: connected.filter(|it| it.id != RunnerId::Box).count(),
            suspended_workers: state.records.values().filter(|it| it.suspended.is_some()).count(),
            slots: working.map(|it| it.slots.min(MAX_LOCAL_SLOTS)).sum(),
            box_runs: state.box_runs,
            worker_runs: state.worker_runs,
        }
    }
}
