//! One run of a recipe on one runner, and what came of it.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use shippy_messages::principal::Caller;
use shippy_messages::sandbox::Job;
use shippy_messages::work::Outcome;
use shippy_stage::{Setback, Stage, helper};
use shippy_unit::{Digest, Input, Inputs, Manifest, Recipe, Record};

use super::{GRACE, rules};
use crate::blobs::{self, Arrival, Incoming, PIECE};
use crate::fleet::roster::RunnerId;
use crate::fleet::{Leased, Seat};
use crate::index::results::Entry;
use crate::{Store, blocking, lock, overflow};

/// A run that kept every rule, with its outputs copied into the store.
pub struct Made {
    pub(super) entry: Entry,
    pub(super) files: Vec<Arrival>,
    pub(super) image: Digest,
    pub(super) manifest: Manifest,
    /// See [`rules::cannot_vary`].
    pub(super) cannot_vary: bool,
}

pub(super) enum Attempt {
    Made(Box<Made>),
    /// The recipe gave nothing to publish.
    Failed(String),
    /// It did not read these variables, and must run again without them.
    LeftUnread(BTreeSet<String>),
    /// Its worker died, stalled or gave it back.
    Lost(String),
    /// Its worker had gone, and never had it.
    Unheard,
}

/// What to run. `asked_by` has just been seen to have a right to the inputs.
pub(super) struct Task<'a> {
    pub store: &'a Arc<Store>,
    pub asked_by: &'a Caller,
    pub recipe: &'a Recipe,
    pub inputs: Inputs,
}

type Outputs = HashMap<Digest, Arrival>;

impl Task<'_> {
    /// An error is the box's own trouble.
    pub async fn attempt(&self, seat: Seat) -> anyhow::Result<Attempt> {
        let (runner, began) = (seat.runner.id, Instant::now());
        let attempt = self.carry_out(seat).await;
        let activity = &mut *lock(&self.store.activity);
        let counts = match runner {
            RunnerId::Box => &mut activity.box_runs,
            RunnerId::Worker(_) => &mut activity.worker_runs,
        };
        match attempt {
            Ok(Attempt::Made(_) | Attempt::LeftUnread(_)) => counts.succeeded += 1,
            Ok(Attempt::Failed(_)) => counts.failed += 1,
            Ok(Attempt::Lost(_)) | Err(_) => counts.lost += 1,
            Ok(Attempt::Unheard) => {}
        }
        counts.milliseconds += began.elapsed().as_millis() as u64;
        attempt
    }

    async fn carry_out(&self, seat: Seat) -> anyhow::Result<Attempt> {
        let (store, image) = (self.store, self.store.image.current());
        let coming = overflow::bring_back(store, &store.index.read()?, &self.inputs.blobs(), None)?;
        if let Some(coming) = coming {
            ensure!(coming.await?, "object storage does not give an input back");
        }
        crate::damage::check_inputs(store, self.inputs.blobs()).await?;
        let (record, outputs) = match seat.runner.id {
            RunnerId::Box => match self.here(image).await {
                Ok(ran) => ran,
                Err(Setback::Failed(reason)) => return Ok(Attempt::Failed(reason)),
                Err(Setback::Unavailable(error)) => return Err(error),
            },
            RunnerId::Worker(_) => {
                match seat.lease(&store.config, self.asked_by, self.recipe, &self.inputs).await {
                    Leased::Answered(Outcome::Finished { record, image: its }, outputs)
                        if its == image =>
                    {
                        (*record, outputs)
                    }
                    Leased::Answered(Outcome::Finished { .. }, _) => {
                        return Ok(Attempt::Lost("its system's files changed".into()));
                    }
                    Leased::Answered(Outcome::Failed { reason }, _) => {
                        return Ok(Attempt::Failed(format!("{reason:.4000}")));
                    }
                    Leased::Answered(Outcome::Unavailable { reason }, _) => {
                        return Ok(Attempt::Lost(format!("{reason:.500}")));
                    }
                    Leased::Expired => return Ok(Attempt::Lost("its lease ended".into())),
                    Leased::Unheard => return Ok(Attempt::Unheard),
                }
            }
        };
        self.judge(&record, outputs, image)
    }

    fn judge(
        &self,
        record: &Record,
        mut outputs: Outputs,
        image: Digest,
    ) -> anyhow::Result<Attempt> {
        let unread = rules::unread(&self.inputs.variables, &record.readings);
        if !unread.is_empty() {
            return Ok(Attempt::LeftUnread(unread));
        }
        let links = self.inputs.tree.iter().filter(|(_, input)| matches!(input, Input::Link(_)));
        if let Err(invalid) = rules::may_publish(self.recipe, links.map(|(place, _)| place), record)
        {
            return Ok(Attempt::Failed(invalid.0));
        }
        let entry = Entry::new(self.recipe, &record.readings, &record.result)?;
        // Naming a blob is not enough: a worker could make another's private one public.
        let Some(files) = entry.files.iter().map(|blob| outputs.remove(blob)).collect() else {
            return Ok(Attempt::Lost("it did not send an output".into()));
        };
        let (manifest, cannot_vary) =
            (record.readings.manifest(), rules::cannot_vary(self.recipe, &self.inputs, record));
        Ok(Attempt::Made(Box::new(Made { entry, files, image, manifest, cannot_vary })))
    }

    async fn here(&self, image: Digest) -> Result<(Record, Outputs), Setback> {
        let (tree, limits) = (self.inputs.tree.clone(), &self.store.config.limits);
        let stage = blocking(move || Stage::new(&tree, blobs::with_mode)).await?;
        let job = Job {
            recipe: self.recipe.clone(),
            variables: self.inputs.variables.clone(),
            stage: stage.name().clone(),
        };
        let conversation = async {
            let mut run = helper::run(&job).await?;
            if self.store.image.look_again().await != image {
                return Err(anyhow!("the system's files changed during the run").into());
            }
            let outputs = take_files(&mut run, limits.run_write_bytes.as_u64()).await?;
            Ok((run.record, outputs))
        };
        let outcome =
            tokio::time::timeout(Duration::from(limits.run_seconds) + GRACE, conversation).await;
        blocking(move || drop(stage)).await;
        outcome.context("the sandbox helper did not end the run")?
    }
}

async fn take_files(run: &mut helper::Finished, mut room: u64) -> Result<Outputs, Setback> {
    let mut outputs = Outputs::new();
    while let Some(files) = run.next_files().await? {
        for (path, blob, file) in files {
            let copy = blocking(move || copy(file, room)).await?;
            let too_large =
                || Setback::Failed("its outputs are larger than a run may write".into());
            room = room.checked_sub(copy.size()).ok_or_else(too_large)?;
            let arrival = blocking(move || copy.finish(blob.digest))
                .await
                .context("cannot store an output")?;
            let wrong =
                || Setback::Failed(format!("its output {path} is not what the run's record says"));
            outputs.insert(blob.digest, arrival.ok_or_else(wrong)?);
        }
    }
    Ok(outputs)
}

/// Copies an output, stopping once it is over `room`.
fn copy(output: File, room: u64) -> anyhow::Result<Incoming> {
    ensure!(output.metadata()?.is_file(), "an output is not a regular file");
    let (mut copy, mut piece) = (Incoming::new()?, vec![0; PIECE]);
    while copy.size() <= room {
        match output.read_at(&mut piece, copy.size()).context("cannot read an output")? {
            0 => break,
            length => copy.append(&piece[..length]).context("cannot store an output")?,
        }
    }
    Ok(copy)
}
