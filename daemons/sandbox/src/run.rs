//! One run as the helper sees it, from asking for its first process until all of it is gone.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, anyhow};
use rustix::process::Signal;
use shippy_daemon::config::Limits;
use shippy_unit::Record;
use shippy_wire::{Channel, blocking, document};
use tokio::io::unix::AsyncFd;

use crate::cgroups::{Cgroup, Subtree};
use crate::outputs::{Output, Outputs};
use crate::protocol::{Failure, MAX_DOCUMENT_BYTES, Report, RunSpec, Step};
use crate::{kernel, limits};

pub struct Runner {
    pub spawner: Channel,
    pub limits: Limits,
    pub cgroups: Option<Subtree>,
}

impl Runner {
    /// Carries out `spec`, or kills the run if `cancelled` completes first. Either way, no
    /// process of the run is left when this returns.
    pub async fn run(&self, spec: &RunSpec, cancelled: impl Future) -> Result<Outputs, Failure> {
        let cgroup = self.cgroups.as_ref().map(|subtree| subtree.make(&self.limits)).transpose();
        let cgroup = cgroup.context("cannot make a cgroup")?;
        let kills_before = cgroup.is_none().then(limits::kills_for_memory).transpose()?;
        let channel = self.spawn(cgroup.as_ref()).await?;
        let first_process = FirstProcess::new(only(expect(&channel, Step::Born).await?)?)?;
        let outcome = tokio::select! {
            outcome = collect_outputs(&channel, spec) => outcome,
            () = tokio::time::sleep(self.limits.run_seconds.into()) => Err(limits::exceeded("elapsed time")),
            _ = cancelled => Err(anyhow!("the store hung up").into()),
        };
        // The cgroup's verdict comes first: an exceeded limit explains a failure, and voids a success.
        let emptied = match cgroup {
            Some(cgroup) => cgroup.end().await,
            None => Ok(()),
        };
        let exited = first_process.end().await?;
        emptied?;
        // A limit around the helper, such as a pod's, may have cost the run a process that it did without.
        if kills_before.is_some() && kills_before != Some(limits::kills_for_memory()?) {
            return Err(anyhow!("the kernel killed a process for want of memory meanwhile").into());
        }
        outcome?.check(exited, &self.limits)
    }

    async fn spawn(&self, cgroup: Option<&Cgroup>) -> anyhow::Result<Channel> {
        let (ours, theirs) = blocking::Channel::pair()?;
        let cgroup = cgroup.map(Cgroup::open).transpose()?;
        let sent =
            Vec::from_iter([theirs.as_fd()].into_iter().chain(cgroup.iter().map(AsFd::as_fd)));
        self.spawner.send(&(), &sent).await.context("cannot reach the spawner")?;
        Ok(Channel::from_fd(ours.into())?)
    }
}

async fn collect_outputs(channel: &Channel, spec: &RunSpec) -> Result<Outputs, Failure> {
    channel.send(&(), &[document::seal(spec)?.as_fd()]).await?;
    expect(channel, Step::Confined).await?;
    let record = only(expect(channel, Step::Recorded).await?)?;
    let Record { result, .. } = document::read(&record, MAX_DOCUMENT_BYTES)
        .map_err(|error| Failure::of_recipe(format!("the run's record is unusable: {error}")))?;
    result.fits(spec.recipe.outputs()).map_err(Failure::of_recipe)?;
    let mut sent = expect(channel, Step::Opened).await?.into_iter();
    let mut next = || sent.next().context("the run's report lacks a descriptor");
    let lengths: Vec<Option<u64>> = document::read(next()?, MAX_DOCUMENT_BYTES)?;
    let (pack, mut end) = (File::from(next()?), 0_u64);
    let files = lengths.into_iter().take(result.files.len()).map(|length| match length {
        None => next().map(|it| Output::Open(it.into())),
        Some(length) => {
            let start = end;
            end = end.saturating_add(length);
            Ok(Output::Packed(start..end))
        }
    });
    Ok(Outputs { record, files: files.collect::<Result<_, _>>()?, pack })
}

async fn expect(channel: &Channel, expected: Step) -> Result<Vec<OwnedFd>, Failure> {
    const DIED: &str = "the run's first process died";
    match channel.recv::<Report>().await? {
        Some((Ok(step), descriptors)) if step == expected => Ok(descriptors),
        Some((Ok(step), _)) => Err(anyhow!("the run reported {step:?} out of turn").into()),
        Some((Err(failure), _)) => Err(failure),
        // A recipe that can bring this about must not be tried for ever.
        None if matches!(expected, Step::Recorded | Step::Opened) => Err(Failure::of_recipe(DIED)),
        None => Err(anyhow!(DIED).into()),
    }
}

fn only(mut descriptors: Vec<OwnedFd>) -> anyhow::Result<OwnedFd> {
    descriptors.pop().context("the run's report lacks a descriptor")
}

/// The pidfd of a run's first process. Dropping it kills the run.
struct FirstProcess(AsyncFd<OwnedFd>);

/// Proof that every process of a run is gone.
pub struct AllExited(());

impl FirstProcess {
    fn new(pidfd: OwnedFd) -> io::Result<Self> {
        kernel::watch(pidfd).map(Self)
    }

    /// The kernel lets PID 1 finish exiting only after all others in its namespace have.
    async fn end(self) -> io::Result<AllExited> {
        self.kill();
        self.0.readable().await.map(|_| AllExited(()))
    }

    fn kill(&self) {
        // It fails only if the process is gone already.
        let _ = rustix::process::pidfd_send_signal(&self.0, Signal::KILL);
    }
}

impl Drop for FirstProcess {
    fn drop(&mut self) {
        self.kill();
    }
}
