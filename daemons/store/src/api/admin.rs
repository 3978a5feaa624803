//! The broker's socket. The broker has already decided that its caller may ask.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use shippy_daemon::layout;
use shippy_ipc::principal::PrincipalId;
use shippy_ipc::store_admin::{Answer, Request, Toolchain};
use shippy_wire::Channel;

use super::{Api, metrics, status};
use crate::catalog::check;
use crate::catalog::index::{claims, shares, withdrawals};
use crate::runners::SANDBOX_PROBE_INTERVAL;
use crate::schedule::queue::Queue;
use crate::sync::blocking;
use crate::verify::resume_claims;

pub async fn serve(api: Arc<Api>, channel: Channel) {
    loop {
        let answer = match channel.recv().await {
            Ok(Some((request, mut attached))) => {
                answer(&api, &channel, request, attached.pop()).await
            }
            Err(error) if error.is_bad_message() => Err(error.into()),
            Ok(None) | Err(_) => return,
        };
        let answer = answer.unwrap_or_else(|error| Answer::Error { msg: format!("{error:#}") });
        if channel.send(&answer, &[]).await.is_err() {
            return;
        }
    }
}

async fn answer(
    api: &Api,
    channel: &Channel,
    request: Request,
    attached: Option<OwnedFd>,
) -> Result<Answer> {
    let index = &api.catalog.index;
    match request {
        Request::Status {} => return Ok(Answer::Status(status::now(api).await?.into())),
        Request::Metrics {} => {
            return Ok(Answer::Metrics { text: metrics::text(status::now(api).await?)? });
        }
        Request::ListToolchains {} => {
            return Ok(Answer::Toolchains { toolchains: status::toolchains().await? });
        }
        Request::ListClaims { principal, after } => {
            return Ok(Answer::Claims(claims::list(&index.read()?, principal, &after)?));
        }
        Request::ListResults { selection, after } => {
            let snapshot = index.read()?;
            let page = blocking(move || withdrawals::list(&snapshot, &selection, &after));
            return Ok(Answer::Results(page.await?));
        }
        Request::Withdraw { selection } => {
            let withdrawn = index.write(move |change| change.withdraw(&selection));
            return Ok(Answer::Withdrawn(withdrawn.await?));
        }
        Request::ListShares { after } => {
            let page = shares::list(&index.read()?, &api.config.limits, &after)?;
            return Ok(Answer::Shares(page));
        }
        Request::SetShare { share, holder, bytes } => {
            index.write(move |change| change.set_share(share, &holder, bytes)).await?;
        }
        Request::Check { repair } => {
            return Ok(Answer::Checked(check::all(&api.catalog, repair).await?));
        }
        Request::DescribeWorkers { workers } => {
            return Ok(Answer::Workers { workers: api.runners.summaries(workers) });
        }
        Request::DescribeReplicas { worker, pool, after, count } => {
            return Ok(Answer::Workers {
                workers: api.runners.replica_summaries(worker, &pool, &after, count),
            });
        }
        Request::SetWorker { worker, drained } => api.runners.set_drained(worker, drained).await?,
        Request::Wait { has_workers } => tokio::select! {
            outcome = wait(api, has_workers) => outcome?,
            _ = channel.closed() => bail!("the broker has hung up"),
        },
        Request::Forget { principal } => forget(api, principal).await?,
        Request::AddToolchain {} => add_toolchain(api, attached.context("no socket came with it")?),
        Request::RemoveToolchain { id } => {
            blocking(move || shippy_toolchain::remove(layout::TOOLCHAINS.as_ref(), &id)).await?;
        }
    }
    Ok(Answer::Success {})
}

/// Returns once the queue is empty, or fails once it is plain that it never will be.
async fn wait(api: &Api, has_workers: bool) -> Result<()> {
    let stuck = async {
        loop {
            let capacity = api.runners.probe_sandbox().await;
            if capacity.slots == 0 && !has_workers {
                return capacity.lacks.join(" ");
            }
            tokio::time::sleep(SANDBOX_PROBE_INTERVAL).await;
        }
    };
    let mut changes = api.queue.subscribe();
    let emptied = async { changes.wait_for(Queue::is_empty).await.map(drop) };
    tokio::select! {
        biased;
        outcome = emptied => Ok(outcome?),
        why = stuck => bail!("claims are pending, and this box cannot run them. {why}"),
    }
}

async fn forget(api: &Api, principal: PrincipalId) -> Result<()> {
    api.catalog.forget(principal).await?;
    api.queue.send_modify(|queue| queue.forget(principal));
    api.runners.forget(principal);
    Ok(())
}

/// Claims are queued before the administrator is answered, so that a `wait` after that sees them.
fn add_toolchain(api: &Api, socket: OwnedFd) {
    let (catalog, queue) = (api.catalog.clone(), api.queue.clone());
    let resume = move |added: &Toolchain| resume_claims(&catalog.index, &queue, added.id.parse()?);
    let folder = layout::TOOLCHAINS.as_ref();
    tokio::task::spawn_blocking(|| match shippy_toolchain::receive(socket, folder, resume) {
        Ok(Toolchain { id, version }) => log::info!("installed the toolchain {id}: {version}"),
        Err(error) => log::warn!("cannot install a toolchain: {error:#}"),
    });
}
