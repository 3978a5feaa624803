//! One run, from its inputs to its outcome, for as long as the box lets this worker have it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use shippy_api::work::{self, FinishRequest, Heartbeat, LeasedRun, Outcome};
use shippy_blobs::TempFile;
use shippy_daemon::layout;
use shippy_http::{Connection, StatusCode, status_of};
use shippy_stage::{RunError, Stage, StoredFile, blocking, helper};
use shippy_unit::{Blob, BlobId};

use crate::{Worker, cache};

/// How long the box may make no progress.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_TRANSFERS: usize = 4;

pub struct Lease<'a> {
    pub worker: &'a Worker,
    pub connection: &'a Connection,
    pub leased: LeasedRun,
}

impl Lease<'_> {
    pub async fn execute(&self) {
        let ended = tokio::select! {
            biased;
            finished = self.finish() => finished,
            lost = self.keep_alive() => lost,
        };
        if let Err(error) = ended {
            log::warn!("lost a run of {}: {error:#}", self.leased.recipe.package());
        }
    }

    /// Sends heartbeats, and returns only once the lease is lost.
    async fn keep_alive(&self) -> Result<()> {
        let (duration, mut renewed) =
            (Duration::from_secs(self.leased.seconds.into()), Instant::now());
        let heartbeat = Heartbeat { lease: self.leased.lease };
        loop {
            tokio::time::sleep(duration / 5).await;
            let sent = self.connection.post(work::HEARTBEAT, &heartbeat, duration);
            match tokio::time::timeout(duration / 3, sent).await {
                Ok(Ok(_)) => renewed = Instant::now(),
                Ok(Err(error)) if status_of(&error).is_some_and(|it| it.is_client_error()) => {
                    bail!(error)
                }
                _ if renewed.elapsed() > duration => {
                    bail!("the box has heard no heartbeat for {duration:?}")
                }
                _ => {}
            }
        }
    }

    async fn finish(&self) -> Result<()> {
        let ended = tokio::select! {
            ended = self.run() => ended,
            () = self.worker.stopped_for(self.worker.drain) => Ok(Outcome::GivenBack {}),
        };
        let outcome = ended.unwrap_or_else(|error| match error {
            RunError::Failed(reason) => Outcome::Failed { reason },
            RunError::Unavailable(error) => match status_of(&error) {
                Some(StatusCode::INSUFFICIENT_STORAGE | StatusCode::PAYLOAD_TOO_LARGE) => {
                    Outcome::Failed { reason: format!("{error:#}") }
                }
                _ => Outcome::Unavailable { reason: format!("{error:#}") },
            },
        });
        let finish = FinishRequest { lease: self.leased.lease, outcome };
        self.connection.post(work::FINISH, &finish, STALL_TIMEOUT).await.map(drop)
    }

    async fn run(&self) -> Result<Outcome, RunError> {
        let LeasedRun { recipe, inputs, held_outputs, .. } = &self.leased;
        self.provide_toolchain().await.context("cannot fetch its toolchain")?;
        let stage = self.stage().await?;
        let finished = helper::run(recipe, inputs, &stage).await;
        blocking(move || drop(stage)).await;
        let (mut finished, image, mut sent) =
            (finished?, self.worker.image.compute().await, BTreeSet::new());
        while let Some(mut files) = finished.next_files().await? {
            files.retain(|(_, Blob { digest, .. }, _)| {
                !held_outputs.contains(&LeasedRun::hint_of(digest)) && sent.insert(*digest)
            });
            let upload = async |(_, blob, file): (_, Blob, _)| {
                let (body, is_compressed) = blocking(|| compress(file)).await?;
                self.connection
                    .put(&self.route(blob.digest), body, is_compressed, STALL_TIMEOUT)
                    .await
            };
            let uploaded =
                stream::iter(files).map(Ok).try_for_each_concurrent(MAX_TRANSFERS, upload);
            uploaded.await.context("cannot send an output")?;
        }
        Ok(Outcome::Finished { record: Box::new(finished.record), image })
    }

    async fn stage(&self) -> Result<Stage, RunError> {
        let (inputs, tree) = (&self.leased.inputs, self.leased.inputs.tree.clone());
        let held = self.download(inputs.files().map(|(_, blob)| blob).collect()).await;
        let _held = held.context("cannot fetch an input")?;
        blocking(move || Stage::new(&tree, |blob| StoredFile::open(cache::path(blob)))).await
    }

    /// Sees to it that the cache has these files.
    pub async fn download(&self, blobs: BTreeSet<Blob>) -> Result<cache::Held<'_>> {
        let cache = &self.worker.cache;
        let held = cache.hold(blobs);
        held.drop_damaged().await;
        let download = async |blob: Blob| {
            let mut answer = self.connection.get(&self.route(blob.digest), STALL_TIMEOUT).await?;
            while let Err(error) = cache.receive(blob, &mut answer).await {
                answer.restart(error).await?;
            }
            anyhow::Ok(())
        };
        let downloaded =
            stream::iter(held.lacking()).map(Ok).try_for_each_concurrent(MAX_TRANSFERS, download);
        downloaded.await.map(|()| held)
    }

    fn route(&self, blob: BlobId) -> String {
        format!("{}/{}/{blob}", work::FILES, self.leased.lease)
    }
}

/// An output's frames and true, or else the output itself if that is no longer.
fn compress(output: File) -> io::Result<(File, bool)> {
    let frames = TempFile::create_in(layout::WORKER.as_ref(), 0o600)?.file;
    shippy_blobs::compress_file(&output, None, &frames, |_| Ok(()))?;
    let is_shorter = frames.metadata()?.len() < output.metadata()?.len();
    Ok((if is_shorter { frames } else { output }, is_shorter))
}
