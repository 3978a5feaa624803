//! The sandbox's socket. Its one peer, the store or a worker, may send either request.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use shippy_daemon::{Daemon, PeerListener, Startup};
use shippy_ipc::sandbox::{FILES_PER_MESSAGE, Job, Reply, Request};
use shippy_wire::{Channel, blocking, document};
use tokio::sync::Semaphore;

use crate::cgroups::Subtree;
use crate::outputs::Outputs;
use crate::protocol::{Failure, MAX_DOCUMENT_BYTES};
use crate::run::Runner;
use crate::self_test;

struct Helper {
    runner: Runner,
    /// How many runs go at once, or why none does.
    slots: Result<usize, String>,
    free_slots: Semaphore,
    lacks: Vec<String>,
}

/// Serves until SIGTERM. Returning kills every run: the store sees a hang-up, and no verdict on the recipe.
pub async fn until_terminated(
    startup: Startup,
    socket: OwnedFd,
    spawner: blocking::Channel,
    cgroups: anyhow::Result<Subtree>,
    unsafe_setting: Option<&'static str>,
) -> anyhow::Result<()> {
    let Startup { config, accounts, readiness, .. } = startup;
    let mut listener = PeerListener::new(socket, accounts.uid(Daemon::Store)?)?;
    let mut terminated = std::pin::pin!(shippy_daemon::termination()?);
    // Descriptors that are on their way to the store count against the sender's limit.
    shippy_daemon::raise_descriptor_limit()?;

    let lacks = Vec::from_iter(cgroups.as_ref().err().map(|why| {
        format!("Runs have no cgroup, so their limits rest on rlimits and on sampling: {why:#}.")
    }));
    let (spawner, cgroups) = (Channel::from_fd(spawner.into())?, cgroups.ok());
    let runner = Runner { spawner, limits: config.limits, cgroups };
    let tested = match (!config.exec.local).then_some("exec.local is false").or(unsafe_setting) {
        None => self_test::pass(&runner).await,
        Some(why) => Err(anyhow!(why)),
    };
    let slots = tested
        .map(|()| config.exec.slots.get().min(Semaphore::MAX_PERMITS))
        .map_err(|error| format!("Nothing runs on this machine: {error:#}."))
        .inspect_err(|reason| log::warn!("{reason}"));
    let free_slots = Semaphore::new(*slots.as_ref().unwrap_or(&0));
    let helper = Arc::new(Helper { runner, slots, free_slots, lacks });
    readiness.announce();

    let mut spawner_gone = std::pin::pin!(helper.runner.spawner.closed());
    loop {
        tokio::select! {
            () = &mut terminated => return Ok(()),
            _ = &mut spawner_gone => bail!("the spawner died"),
            store = listener.accept() => {
                let helper = Arc::clone(&helper);
                tokio::spawn(async move {
                    // The store hangs up on a run or a status that it no longer needs.
                    if let Err(error) = helper.answer(&store).await
                        && !error.downcast_ref().is_some_and(shippy_wire::Error::is_hangup)
                    {
                        log::info!("dropped a connection from the store: {error:#}");
                    }
                });
            }
        }
    }
}

impl Helper {
    async fn answer(&self, store: &Channel) -> anyhow::Result<()> {
        while let Some((request, documents)) = store.recv().await? {
            match request {
                Request::Status {} => store.send(&self.status(), &[]).await?,
                Request::Run {} => return self.answer_run(store, &documents).await,
            }
        }
        Ok(())
    }

    fn status(&self) -> Reply {
        match &self.slots {
            Ok(slots) => Reply::Status { slots: *slots, lacks: self.lacks.clone() },
            Err(reason) => Reply::Status { slots: 0, lacks: vec![reason.clone()] },
        }
    }

    async fn answer_run(&self, store: &Channel, documents: &[OwnedFd]) -> anyhow::Result<()> {
        if let Err(reason) = &self.slots {
            return Ok(store.send(&Reply::Unavailable { reason: reason.clone() }, &[]).await?);
        }
        // Held until the outputs are sent, because they take memory until then.
        let _slot = tokio::select! {
            slot = self.free_slots.acquire() => slot?,
            _ = store.closed() => return Ok(()),
        };
        match self.run(store, documents).await {
            Ok(outputs) => send_outputs(store, &outputs).await,
            Err(failure) => Ok(store.send(&Reply::from(failure), &[]).await?),
        }
    }

    async fn run(&self, store: &Channel, documents: &[OwnedFd]) -> Result<Outputs, Failure> {
        let job = documents.first().context("the request came without a job")?;
        let job: Job = document::read(job, MAX_DOCUMENT_BYTES)
            .map_err(|error| Failure::of_recipe(format!("the job is not well formed: {error}")))?;
        self.runner.run(&job.into(), store.closed()).await
    }
}

async fn send_outputs(store: &Channel, outputs: &Outputs) -> anyhow::Result<()> {
    store.send(&Reply::Finished {}, &[outputs.record.as_fd()]).await?;
    // Descriptors that the store has not yet received count against the helper's limit. The smallest
    // buffer holds only a few messages.
    rustix::net::sockopt::set_socket_send_buffer_size(store, 0)?;
    for files in outputs.files.chunks(FILES_PER_MESSAGE) {
        let files = files.iter().map(|it| outputs.file(it)).collect::<Result<Vec<_>, _>>()?;
        store.send(&Reply::Files {}, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>()).await?;
    }
    Ok(())
}
