//! The box's own sandbox as a runner.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use shippy_daemon::config::Pool;
use shippy_stage::helper::{self, Capacity};
use shippy_stage::{RunError, Stage};
use shippy_unit::{ImageId, Record};

use super::{Outputs, RUN_TIMEOUT_MARGIN, RunSpec, Runners};
use crate::audit::{Attempt, Runner, RunnerId};
use crate::blobs::{self, CHUNK_BYTES, IncomingBlob, ReceivedBlob};
use crate::sync::{blocking, lock};

pub const SANDBOX_PROBE_INTERVAL: Duration = Duration::from_secs(2);

impl Runners {
    /// Asks the sandbox helper what it can do, and schedules by that from now on.
    pub async fn probe_sandbox(&self) -> Capacity {
        let capacity = match self.config.exec.local {
            true => helper::capacity().await,
            false => Capacity::none("exec.local is false, so this machine runs no recipes."),
        };
        let (id, name, pool) = (RunnerId::Box, "the box".into(), Pool::default());
        let blocked = (capacity.slots == 0).then(String::new);
        let platform = self.catalog.image.platform();
        let runner = Runner {
            id,
            name,
            pool,
            platform,
            is_native: true,
            toolchains: None,
            slots: capacity.slots,
            blocked,
        };
        lock(&self.state).table.register(runner, Instant::now());
        self.changed.notify_one();
        capacity
    }

    /// Probes while there are jobs, since the helper may start after the store, or restart with another
    /// capacity.
    pub async fn watch_sandbox(self: Arc<Self>) {
        let mut changes = self.queue.subscribe();
        while changes.wait_for(|queue| !queue.is_empty()).await.is_ok() {
            self.probe_sandbox().await;
            tokio::time::sleep(SANDBOX_PROBE_INTERVAL).await;
        }
    }

    pub(super) async fn run_in_sandbox(
        &self,
        spec: &RunSpec<'_>,
        held: Outputs,
        image: ImageId,
    ) -> anyhow::Result<Attempt<ReceivedBlob>> {
        match self.stage_and_run(spec, held, image).await {
            Ok((record, outputs)) => {
                Ok(Attempt::check((spec.recipe, &spec.inputs), record, outputs, image))
            }
            Err(RunError::Failed(reason)) => Ok(Attempt::Failed(reason)),
            Err(RunError::Unavailable(error)) => Err(error),
        }
    }

    async fn stage_and_run(
        &self,
        spec: &RunSpec<'_>,
        held: Outputs,
        image: ImageId,
    ) -> Result<(Record, Outputs), RunError> {
        let (tree, limits) = (spec.inputs.tree.clone(), &self.config.limits);
        let stage = blocking(move || Stage::new(&tree, blobs::copies::with_mode)).await?;
        let running = async {
            let mut run = helper::run(spec.recipe, &spec.inputs, &stage).await?;
            if self.catalog.image.refresh().await != image {
                return Err(anyhow!("the system's files changed during the run").into());
            }
            let outputs = collect_outputs(&mut run, held, limits.run_write_bytes.as_u64()).await?;
            Ok((run.record, outputs))
        };
        let timeout = Duration::from(limits.run_seconds) + RUN_TIMEOUT_MARGIN;
        let outcome = tokio::time::timeout(timeout, running).await;
        blocking(move || drop(stage)).await;
        outcome.context("the sandbox helper did not end the run")?
    }
}

/// Adds the run's files to those that the box holds.
async fn collect_outputs(
    run: &mut helper::Finished,
    mut outputs: Outputs,
    mut room: u64,
) -> Result<Outputs, RunError> {
    while let Some(files) = run.next_files().await? {
        for (path, blob, file) in files {
            let copy = blocking(move || copy(file, room)).await?;
            let too_large =
                || RunError::Failed("its outputs are larger than a run may write".into());
            room = room.checked_sub(copy.size()).ok_or_else(too_large)?;
            let held = outputs.remove(&blob.digest);
            let received = blocking(move || match held {
                Some(held) => Ok(copy.checked(blob.digest).map(|_| held)),
                None => copy.finish(blob.digest),
            });
            let received = received.await.context("cannot store an output")?;
            let wrong =
                || RunError::Failed(format!("its output {path} is not what the run's record says"));
            outputs.insert(blob.digest, received.ok_or_else(wrong)?);
        }
    }
    Ok(outputs)
}

/// Copies an output, stopping once it is over `room` bytes.
fn copy(output: File, room: u64) -> anyhow::Result<IncomingBlob> {
    ensure!(output.metadata()?.is_file(), "an output is not a regular file");
    let (mut copy, mut chunk) = (IncomingBlob::new()?, vec![0; CHUNK_BYTES]);
    while copy.size() <= room {
        match output.read_at(&mut chunk, copy.size()).context("cannot read an output")? {
            0 => break,
            length => copy.append(&chunk[..length]).context("cannot store an output")?,
        }
    }
    Ok(copy)
}
