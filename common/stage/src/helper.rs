//! Asking the sandbox helper for its status, and for a run.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use shippy_daemon::Socket;
use shippy_messages::http::MOST_JSON;
use shippy_messages::sandbox::{Job, Reply, Request};
use shippy_unit::{Blob, Record};
use shippy_wire::{Channel, document};

use crate::{Setback, blocking};

/// How long the helper may take over its status.
const PATIENCE: Duration = Duration::from_secs(20);

/// What this machine can run.
#[derive(Clone)]
pub struct Ability {
    pub slots: usize,
    /// What is missing here, a sentence each.
    pub lacks: Vec<String>,
}

impl Ability {
    pub fn none(why: impl Into<String>) -> Self {
        Self { slots: 0, lacks: vec![why.into()] }
    }
}

async fn connect() -> anyhow::Result<Channel> {
    Channel::connect(Socket::Sandbox.path()).await.context("cannot reach the sandbox helper")
}

pub async fn ability() -> Ability {
    let ask = async || {
        let call = async { anyhow::Ok(connect().await?.call(&Request::Status {}, &[]).await?) };
        match tokio::time::timeout(PATIENCE, call).await??.0 {
            Reply::Status { slots, lacks } => Ok(Ability { slots, lacks }),
            _ => bail!("it gave another answer"),
        }
    };
    let asked = ask().await;
    asked.unwrap_or_else(|error| {
        Ability::none(format!("The sandbox helper has no status: {error:#}."))
    })
}

/// A run that succeeded, with its files still to come.
pub struct Finished {
    pub record: Record,
    channel: Channel,
    taken: usize,
}

/// Dropping the future ends the run.
pub async fn run(job: &Job) -> Result<Finished, Setback> {
    let (channel, job) = (connect().await?, document::seal(job).context("cannot write a job")?);
    let reply = channel.call(&Request::Run {}, &[job.as_fd()]).await;
    let (reply, mut attached) = reply.context("the sandbox helper broke off")?;
    match (reply, attached.pop()) {
        (Reply::Finished {}, Some(record)) => blocking(|| document::read(record, MOST_JSON))
            .await
            .map(|record| Finished { record, channel, taken: 0 })
            .map_err(|error| Setback::Failed(format!("the run's record is refused: {error}"))),
        (Reply::Failed { reason }, _) => Err(Setback::Failed(reason)),
        (Reply::Unavailable { reason }, _) => Err(anyhow!(reason).into()),
        _ => Err(anyhow!("the sandbox helper answered out of turn").into()),
    }
}

impl Finished {
    /// A few more files, each with what the record says that it is. `None` after the last.
    pub async fn next_files(&mut self) -> anyhow::Result<Option<Vec<(Blob, File)>>> {
        let expected = self.record.result.files.values().copied().skip(self.taken);
        if expected.len() == 0 {
            return Ok(None);
        }
        let reply = self.channel.recv().await.context("the sandbox helper broke off")?;
        let Some((Reply::Files {}, files)) = reply else {
            bail!("the sandbox helper did not send every output");
        };
        self.taken += files.len();
        Ok(Some(expected.zip(files.into_iter().map(File::from)).collect()))
    }
}
