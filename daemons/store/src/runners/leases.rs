//! A run on a worker: what the worker may read and send under its lease, and how the run ends.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use shippy_api::work::{LeasedRun, Outcome, ToolchainFiles};
use shippy_daemon::layout;
use shippy_ipc::principal::Caller;
use shippy_ipc::store::{Cause, Refusal};
use shippy_toolchain::Contents;
use shippy_unit::{BlobId, ImageId, LeaseId, ToolchainId, UnitResult};
use tokio::sync::oneshot;

use super::{Outputs, RUN_TIMEOUT_MARGIN, RunSpec, Runners};
use crate::audit::Attempt;
use crate::blobs::ReceivedBlob;
use crate::error::RequestError;
use crate::sync::{blocking, lock};

pub(super) struct Lease {
    inputs: HashSet<BlobId>,
    toolchain: ToolchainId,
    /// The toolchain's files, once the worker has asked for them.
    toolchain_files: HashMap<BlobId, PathBuf>,
    /// The caller whose share pays for the outputs.
    asked_by: Caller,
    outputs: Outputs,
    /// How many more bytes of outputs the worker may send, and how many more files.
    room: u64,
    uploads_left: usize,
    /// Takes the worker's answer to the job. `None` once the worker has answered.
    answer: Option<oneshot::Sender<(Outcome, Outputs)>>,
}

impl Runners {
    /// Sends a run to the worker that offered the slot `id`, and waits for its answer.
    pub(super) async fn run_on_worker(
        &self,
        id: LeaseId,
        RunSpec { asked_by, recipe, inputs, .. }: &RunSpec<'_>,
        held: Outputs,
        image: ImageId,
    ) -> anyhow::Result<Attempt<ReceivedBlob>> {
        let components = self.inventory.scan(layout::TOOLCHAINS.as_ref()).remove(&recipe.toolchain);
        let components = components.context("its toolchain has been removed")?;
        let (sender, answer) = oneshot::channel();
        let held_outputs = held.keys().map(LeasedRun::hint_of).collect();
        let lease = Lease {
            inputs: inputs.blobs().into_iter().collect(),
            toolchain: recipe.toolchain,
            toolchain_files: HashMap::new(),
            asked_by: Caller::clone(asked_by),
            outputs: held,
            room: self.config.limits.run_write_bytes.as_u64(),
            uploads_left: UnitResult::MAX_FILES,
            answer: Some(sender),
        };
        let seconds = self.config.exec.lease_seconds.get();
        let run = LeasedRun {
            lease: id,
            seconds,
            recipe: (*recipe).clone(),
            inputs: inputs.clone(),
            components,
            held_outputs,
        };
        {
            let mut state = lock(&self.state);
            if state.polling.remove(&id).is_none_or(|worker| worker.send(run).is_err()) {
                return Ok(Attempt::Undelivered);
            }
            state.table.begin(id, Instant::now());
            state.leases.insert(id, lease);
        }
        // Without this limit, a worker could keep a run for ever by heartbeats alone.
        let timeout = Duration::from(self.config.limits.run_seconds) + RUN_TIMEOUT_MARGIN;
        let Ok(Ok((outcome, outputs))) = tokio::time::timeout(timeout, answer).await else {
            return Ok(Attempt::Lost("its lease ended".into()));
        };
        Ok(match outcome {
            Outcome::Finished { record, image: used } if used == image => {
                Attempt::check((recipe, inputs), *record, outputs, image)
            }
            Outcome::Finished { .. } => Attempt::Lost("its system's files changed".into()),
            Outcome::Failed { reason } => Attempt::Failed(format!("{reason:.4000}")),
            Outcome::Unavailable { reason } => Attempt::Lost(format!("{reason:.500}")),
            Outcome::GivenBack {} => Attempt::GivenBack,
        })
    }

    /// Renews a worker's lease, and acts on it. Another worker's lease is refused just like one that is
    /// over.
    fn with_lease<T>(
        &self,
        worker: &Caller,
        id: LeaseId,
        act: impl FnOnce(&mut Lease) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut state = lock(&self.state);
        let runner = state.table.holder_of(id).filter(|it| it.party() == Some(worker.id));
        let is_held = runner.is_some_and(|it| state.table.renew(id, it, Instant::now()));
        let lease = state.leases.get_mut(&id).filter(|lease| is_held && lease.answer.is_some());
        lease.ok_or_else(|| Cause::Missing.because("no such lease, or it is over")).and_then(act)
    }

    pub fn heartbeat(&self, worker: &Caller, id: LeaseId) -> Result<(), Refusal> {
        self.with_lease(worker, id, |_| Ok(()))
    }

    /// Fails unless the run may read this. Gives the path if it is a file of the run's toolchain.
    pub fn find_input(
        &self,
        worker: &Caller,
        id: LeaseId,
        blob: BlobId,
    ) -> Result<Option<PathBuf>, Refusal> {
        self.with_lease(worker, id, |lease| match lease.toolchain_files.get(&blob) {
            None if !lease.inputs.contains(&blob) => {
                Err(Cause::Missing.because("the run has no such input"))
            }
            path => Ok(path.cloned()),
        })
    }

    pub async fn list_toolchain(
        self: &Arc<Self>,
        worker: &Caller,
        id: LeaseId,
    ) -> Result<ToolchainFiles, RequestError> {
        let (toolchain, runners) =
            (self.with_lease(worker, id, |it| Ok(it.toolchain))?, self.clone());
        let folder = Path::new(layout::TOOLCHAINS);
        let listed = blocking(move || {
            let all = shippy_toolchain::list(folder)?;
            let installed = all.iter().filter_map(|it| it.id.parse().ok()).collect();
            let version = all.into_iter().find(|it| it.id == toolchain.to_string());
            let version = version.context("a run's toolchain has been removed")?.version;
            let files = Contents::clone(&*runners.inventory.contents(folder, toolchain)?);
            anyhow::Ok(ToolchainFiles { version, files, installed })
        });
        let (listed, folder) = (listed.await?, folder.join(toolchain.to_string()));
        let paths =
            listed.files.iter().map(|(name, blob)| (blob.digest, folder.join(name))).collect();
        self.with_lease(worker, id, |lease| {
            Ok(std::mem::replace(&mut lease.toolchain_files, paths))
        })?;
        Ok(listed)
    }

    pub fn payer(&self, worker: &Caller, id: LeaseId) -> Result<Caller, Refusal> {
        self.with_lease(worker, id, |lease| Ok(lease.asked_by.clone()))
    }

    pub fn keep_output(
        &self,
        worker: &Caller,
        id: LeaseId,
        blob: BlobId,
        output: ReceivedBlob,
    ) -> Result<(), Refusal> {
        self.with_lease(worker, id, |lease| {
            if output.size() > lease.room || lease.uploads_left == 0 {
                return Err(Cause::TooLarge.because("its outputs are more than a run may write"));
            }
            lease.room -= output.size();
            lease.uploads_left -= usize::from(!lease.outputs.contains_key(&blob));
            lease.outputs.insert(blob, output);
            Ok(())
        })
    }

    pub fn finish(&self, worker: &Caller, id: LeaseId, outcome: Outcome) -> Result<(), Refusal> {
        self.with_lease(worker, id, |lease| {
            let answered = (outcome, std::mem::take(&mut lease.outputs));
            if let Some(job) = lease.answer.take() {
                let _ = job.send(answered);
            }
            Ok(())
        })?;
        let mut state = lock(&self.state);
        *state.runs.entry(worker.id).or_default() += 1;
        let runner = state.table.holder_of(id);
        runner.and_then(|it| state.replica(it)).into_iter().for_each(|it| it.runs += 1);
        state.close([id]);
        Ok(())
    }
}
