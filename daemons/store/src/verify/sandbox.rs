//! Asking the sandbox helper for a run, and taking its outputs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use shippy_daemon::{Config, Socket, layout};
use shippy_messages::http::MOST_JSON;
use shippy_messages::principal::Caller;
use shippy_messages::records::Maker;
use shippy_messages::sandbox::{Job, Reply, Request};
use shippy_unit::{Digest, Key, Manifest, Recipe, Record, Rooted};
use shippy_wire::{Channel, document};

use super::stage::Stage;
use super::{Setback, rules};
use crate::blobs::{Arrival, Incoming, PIECE};
use crate::index::results::Entry;
use crate::{Store, blocking};

/// How long the helper may take over its status.
const PATIENCE: Duration = Duration::from_secs(20);
/// How long it may take over a run, beyond the run's own limit.
const GRACE: Duration = Duration::from_secs(300);

/// What the box can run.
pub struct Ability {
    pub slots: usize,
    /// What is missing here, a sentence each.
    pub lacks: Vec<String>,
}

/// A run that may be published, with its outputs copied into the store. Only [`run`] makes one.
pub struct FinishedRun {
    entry: Entry,
    files: Vec<Arrival>,
    asked_by: Caller,
    image: Digest,
    pub manifest: Manifest,
}

impl FinishedRun {
    pub fn key(&self) -> Key {
        self.entry.key()
    }

    /// The last is the system image that it ran on.
    pub fn into_parts(self) -> (Entry, Vec<Arrival>, Caller, Maker, Digest) {
        (self.entry, self.files, self.asked_by, Maker::Box {}, self.image)
    }
}

pub(super) enum Run {
    Finished(Box<FinishedRun>),
    /// It did not read these variables, and must run again without them.
    LeftUnread(BTreeSet<String>),
}

pub(super) fn has_toolchain(digest: Digest) -> bool {
    Path::new(layout::TOOLCHAINS).join(digest.to_string()).is_dir()
}

pub async fn ability(config: &Config) -> Ability {
    let none = |why| Ability { slots: 0, lacks: vec![why] };
    if !config.exec.local {
        return none("exec.local is false, so this box runs no recipes.".into());
    }
    let ask = async || {
        let call = async { anyhow::Ok(connect().await?.call(&Request::Status {}, &[]).await?) };
        match tokio::time::timeout(PATIENCE, call).await??.0 {
            Reply::Status { slots, lacks } => Ok(Ability { slots, lacks }),
            _ => bail!("it gave another answer"),
        }
    };
    ask()
        .await
        .unwrap_or_else(|error| none(format!("The sandbox helper has no status: {error:#}.")))
}

async fn connect() -> anyhow::Result<Channel> {
    Channel::connect(Socket::Sandbox.path()).await.context("cannot reach the sandbox helper")
}

pub(super) async fn run(
    store: &Store,
    asked_by: &Caller,
    recipe: &Recipe,
    variables: &BTreeMap<String, Rooted>,
    stage: &Stage,
) -> Result<Run, Setback> {
    let job =
        Job { recipe: recipe.clone(), variables: variables.clone(), stage: stage.name().clone() };
    let (config, image) = (&store.config, store.image.current());
    let conversation = async {
        let channel = connect().await?;
        let record = start(&channel, &job).await?;
        if store.image.look_again().await != image {
            return Err(anyhow!("the system's files changed during the run").into());
        }
        let unread = rules::unread(variables, &record.readings);
        if !unread.is_empty() {
            return Ok(Run::LeftUnread(unread));
        }
        rules::may_publish(recipe, &stage.links, &record)?;
        let files = take_files(&channel, &record, config.limits.run_write_bytes.as_u64()).await?;
        let entry = Entry::new(recipe, &record.readings, &record.result)?;
        let (asked_by, manifest) = (asked_by.clone(), record.readings.manifest());
        Ok(Run::Finished(Box::new(FinishedRun { entry, files, asked_by, image, manifest })))
    };
    let limit = Duration::from(config.limits.run_seconds) + GRACE;
    let outcome = tokio::time::timeout(limit, conversation).await;
    outcome.context("the sandbox helper did not end the run")?
}

async fn start(channel: &Channel, job: &Job) -> Result<Record, Setback> {
    let job = document::seal(job).context("cannot write a job")?;
    let reply = channel.call(&Request::Run {}, &[job.as_fd()]).await;
    let (reply, mut attached) = reply.context("the sandbox helper broke off")?;
    match (reply, attached.pop()) {
        (Reply::Finished {}, Some(record)) => blocking(|| document::read(record, MOST_JSON))
            .await
            .map_err(|error| Setback::Failed(format!("the run's record is refused: {error}"))),
        (Reply::Failed { reason }, _) => Err(Setback::Failed(reason)),
        (Reply::Unavailable { reason }, _) => Err(anyhow!(reason).into()),
        _ => Err(anyhow!("the sandbox helper answered out of turn").into()),
    }
}

async fn take_files(
    channel: &Channel,
    record: &Record,
    mut room: u64,
) -> Result<Vec<Arrival>, Setback> {
    let mut expected = record.result.files.iter();
    let mut files = Vec::new();
    while expected.len() > 0 {
        let reply = channel.recv().await.context("the sandbox helper broke off")?;
        let Some((Reply::Files {}, outputs)) = reply else {
            return Err(anyhow!("the sandbox helper did not send every output").into());
        };
        for output in outputs {
            let (path, blob) = expected.next().context("the sandbox helper sent extra files")?;
            let copy = blocking(move || copy(output, room)).await?;
            room = room.checked_sub(copy.size()).ok_or_else(|| {
                Setback::Failed("its outputs are larger than a run may write".into())
            })?;
            let digest = blob.digest;
            let arrival = blocking(move || copy.finish(digest)).await;
            files.push(arrival.context("cannot store an output")?.ok_or_else(|| {
                Setback::Failed(format!("{:?} is not what the run's record says", path.as_str()))
            })?);
        }
    }
    Ok(files)
}

/// Copies an output, stopping once it is over `room`.
fn copy(output: OwnedFd, room: u64) -> anyhow::Result<Incoming> {
    let output = File::from(output);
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
