//! One run as the helper sees it, from asking for its first process until all of it is gone.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, anyhow};
use rustix::process::Signal;
use shippy_daemon::config::Limits;
use shippy_wire::{Channel, blocking, document};
use tokio::io::unix::AsyncFd;

use crate::order::{Failure, Order, Report, Step};
use crate::outputs::Outputs;
use crate::{kernel, limits};

pub struct Runner {
    pub spawner: Channel,
    pub limits: Limits,
}

impl Runner {
    /// Carries out `order`, or kills the run if `abandoned` completes first. Either way, no
    /// process of the run is left when this returns.
    pub async fn run(&self, order: &Order, abandoned: impl Future) -> Result<Outputs, Failure> {
        let channel = self.spawn().await?;
        let first_process = FirstProcess::new(expect(&channel, Step::Born).await?)?;
        let outcome = tokio::select! {
            outcome = follow(&channel, order) => outcome,
            () = tokio::time::sleep(Duration::from_secs(self.limits.run_seconds)) => {
                Err(limits::met("elapsed time"))
            }
            _ = abandoned => Err(anyhow!("the store hung up").into()),
        };
        let over = first_process.end().await?;
        let (folder, record) = outcome?;
        Outputs::check(over, folder, record, order.recipe.outputs(), &self.limits)
    }

    async fn spawn(&self) -> anyhow::Result<Channel> {
        let (ours, theirs) = blocking::Channel::pair()?;
        self.spawner.send(&(), &[theirs.as_fd()]).await.context("cannot reach the spawner")?;
        Ok(Channel::from_fd(ours.into())?)
    }
}

/// Gives the order, and returns the output folder and the record.
async fn follow(channel: &Channel, order: &Order) -> Result<(OwnedFd, OwnedFd), Failure> {
    channel.send(&(), &[document::seal(order)?.as_fd()]).await?;
    Ok((expect(channel, Step::Confined).await?, expect(channel, Step::Recorded).await?))
}

async fn expect(channel: &Channel, expected: Step) -> Result<OwnedFd, Failure> {
    const DIED: &str = "the run's first process died";
    match channel.recv::<Report>().await? {
        Some((Ok(step), mut descriptors)) if step == expected && descriptors.len() == 1 => {
            Ok(descriptors.remove(0))
        }
        Some((Ok(step), _)) => Err(anyhow!("the run reported {step:?} out of turn").into()),
        Some((Err(failure), _)) => Err(failure),
        // A recipe that can bring this about must not be tried for ever.
        None if expected == Step::Recorded => Err(Failure::of_recipe(DIED)),
        None => Err(anyhow!(DIED).into()),
    }
}

/// The pidfd of a run's first process. Dropping it kills the run.
struct FirstProcess(AsyncFd<OwnedFd>);

/// Proof that every process of a run is gone.
pub struct Over(());

#[cfg(test)]
impl Over {
    pub const ASSUMED: Self = Self(());
}

impl FirstProcess {
    fn new(pidfd: OwnedFd) -> io::Result<Self> {
        kernel::watch(pidfd).map(Self)
    }

    /// The kernel lets PID 1 finish exiting only after all others in its namespace have.
    async fn end(self) -> io::Result<Over> {
        self.kill();
        self.0.readable().await.map(|_| Over(()))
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
