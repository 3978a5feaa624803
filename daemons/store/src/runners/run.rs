//! One run of a recipe on one runner.

use std::time::Instant;

use anyhow::{Result, ensure};
use shippy_ipc::principal::Caller;
use shippy_unit::{BlobId, Inputs, Recipe};

use super::{Outputs, Runners, Slot};
use crate::audit::{Attempt, RunnerId};
use crate::blobs::ReceivedBlob;
use crate::catalog::{damage, overflow};
use crate::sync::{blocking, lock};

/// What to run. `asked_by` has just been seen to have a right to the inputs.
pub struct RunSpec<'a> {
    pub asked_by: &'a Caller,
    pub recipe: &'a Recipe,
    pub inputs: Inputs,
    /// The outputs that `asked_by` claims, and has a right to. If the run makes the same, they need not be
    /// sent and compressed again.
    pub claimed: Vec<BlobId>,
}

impl Runners {
    /// An error is the box's own trouble.
    pub async fn run(&self, slot: Slot, spec: &RunSpec<'_>) -> Result<Attempt<ReceivedBlob>> {
        let (runner, began) = (slot.runner.id, Instant::now());
        let attempt = self.run_uncounted(slot, spec).await;
        let state = &mut *lock(&self.state);
        let counts = match runner {
            RunnerId::Box => &mut state.box_runs,
            RunnerId::Worker(..) => &mut state.worker_runs,
        };
        match attempt {
            Ok(Attempt::Succeeded(_) | Attempt::UnreadVariables(_)) => counts.succeeded += 1,
            Ok(Attempt::Failed(_)) => counts.failed += 1,
            Ok(Attempt::Lost(_)) | Err(_) => counts.lost += 1,
            Ok(Attempt::Undelivered | Attempt::GivenBack) => {}
        }
        counts.milliseconds += began.elapsed().as_millis() as u64;
        attempt
    }

    async fn run_uncounted(&self, slot: Slot, spec: &RunSpec<'_>) -> Result<Attempt<ReceivedBlob>> {
        let (catalog, inputs) = (&self.catalog, spec.inputs.blobs());
        let restoring = overflow::restore(catalog, &catalog.index.read()?, &inputs, None)?;
        if let Some(restoring) = restoring {
            ensure!(restoring.await?, "object storage does not give an input back");
        }
        damage::check_inputs(catalog, inputs).await?;
        let (claimed, room) = (spec.claimed.clone(), self.config.limits.run_write_bytes.as_u64());
        let held = match claimed.is_empty() {
            true => Outputs::default(),
            false => blocking(move || hold(claimed, room)).await,
        };
        match slot.runner.id {
            RunnerId::Box => self.run_in_sandbox(spec, held, catalog.image.current()).await,
            RunnerId::Worker(..) => {
                self.run_on_worker(slot.id, spec, held, slot.runner.platform.image).await
            }
        }
    }
}

/// The stored blobs among `claimed`, up to `room` bytes.
fn hold(claimed: Vec<BlobId>, mut room: u64) -> Outputs {
    let stored = claimed.into_iter().filter_map(|it| Some((it, ReceivedBlob::from_store(it)?)));
    let fitting = stored.map_while(|(digest, blob)| {
        room = room.checked_sub(blob.size())?;
        Some((digest, blob))
    });
    fitting.collect()
}
