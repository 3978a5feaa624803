//! Asking the sandbox helper for its status, and for a run.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use shippy_api::http::MAX_JSON_BYTES;
use shippy_daemon::Socket;
use shippy_ipc::sandbox::{Job, Reply, Request};
use shippy_unit::{Blob, Inputs, Recipe, Record, RelativePath};
use shippy_wire::{Channel, document};

use crate::{RunError, Stage, blocking};

/// How long the helper may take over its status.
const STATUS_TIMEOUT: Duration = Duration::from_secs(20);

/// What this machine can run.
#[derive(Clone)]
pub struct Capacity {
    pub slots: usize,
    /// Each protection or ability that this machine lacks, as a sentence.
    pub lacks: Vec<String>,
}

impl Capacity {
    pub fn none(why: impl Into<String>) -> Self {
        Self { slots: 0, lacks: vec![why.into()] }
    }
}

async fn connect() -> anyhow::Result<Channel> {
    Channel::connect(Socket::Sandbox.path()).await.context("cannot reach the sandbox helper")
}

pub async fn capacity() -> Capacity {
    let ask = async || {
        let call = async { anyhow::Ok(connect().await?.call(&Request::Status {}, &[]).await?) };
        match tokio::time::timeout(STATUS_TIMEOUT, call).await??.0 {
            Reply::Status { slots, lacks } => Ok(Capacity { slots, lacks }),
            _ => bail!("it gave another answer"),
        }
    };
    ask().await.unwrap_or_else(|error| {
        Capacity::none(format!("The sandbox helper has no status: {error:#}."))
    })
}

/// A run that succeeded, with its files still to come.
pub struct Finished {
    pub record: Record,
    channel: Channel,
    taken: usize,
}

/// Has the helper run a recipe, whose `inputs` are in `stage`. Dropping the future ends the run.
pub async fn run(recipe: &Recipe, inputs: &Inputs, stage: &Stage) -> Result<Finished, RunError> {
    let (variables, stage) = (inputs.variables.clone(), stage.name().clone());
    let (locations, hides_rust_src) = (inputs.locations.clone(), inputs.hides_rust_src);
    let job = Job { recipe: recipe.clone(), variables, stage, locations, hides_rust_src };
    let (channel, job) = (connect().await?, document::seal(&job).context("cannot write a job")?);
    let reply = channel.call(&Request::Run {}, &[job.as_fd()]).await;
    let (reply, mut attached) = reply.context("the sandbox helper broke off")?;
    match (reply, attached.pop()) {
        (Reply::Finished {}, Some(record)) => blocking(|| document::read(record, MAX_JSON_BYTES))
            .await
            .map(|record| Finished { record, channel, taken: 0 })
            .map_err(|error| RunError::Failed(format!("the run's record is refused: {error}"))),
        (Reply::Failed { reason }, _) => Err(RunError::Failed(reason)),
        (Reply::Unavailable { reason }, _) => Err(anyhow!(reason).into()),
        _ => Err(anyhow!("the sandbox helper answered out of turn").into()),
    }
}

impl Finished {
    /// A few more files, each with the path and the blob that the record gives it. `None` after the last.
    pub async fn next_files(&mut self) -> anyhow::Result<Option<Vec<(RelativePath, Blob, File)>>> {
        let expected = self.record.result.files.iter().skip(self.taken);
        if expected.len() == 0 {
            return Ok(None);
        }
        let reply = self.channel.recv().await.context("the sandbox helper broke off")?;
        let Some((Reply::Files {}, files)) = reply else {
            bail!("the sandbox helper did not send every output");
        };
        let (sent, left) = (files.len(), expected.len());
        ensure!(
            (1..=left).contains(&sent),
            "the sandbox helper sent {sent} outputs, of {left} left"
        );
        self.taken += sent;
        let named =
            expected.zip(files).map(|((path, blob), file)| (path.clone(), *blob, file.into()));
        Ok(Some(named.collect()))
    }
}

#[cfg(test)]
mod tests {
    use shippy_unit::{BlobId, UnitResult};

    use super::*;

    #[tokio::test]
    async fn files_that_the_record_does_not_list_are_refused_and_so_are_none() {
        let blob = Blob { digest: BlobId::of_bytes(b""), executable: false };
        let file = File::open("/dev/null").unwrap();
        for (sent, is_taken) in [(0, false), (1, true), (2, false)] {
            let (helper, channel) = Channel::pair().unwrap();
            let files = [("made".parse().unwrap(), blob)].into();
            let result = UnitResult { files, ..UnitResult::default() };
            let record = Record { readings: Default::default(), result };
            let mut run = Finished { record, channel, taken: 0 };
            helper.send(&Reply::Files {}, &vec![file.as_fd(); sent]).await.unwrap();
            assert_eq!(run.next_files().await.is_ok(), is_taken, "{sent}");
        }
    }
}
