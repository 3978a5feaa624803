//! Gathering the box's status. Its counts would show whether someone else holds a blob, so it is not
//! for every principal.

use std::sync::atomic::Ordering;

use anyhow::Result;
use shippy_daemon::layout;
use shippy_ipc::status::{Activity, ClaimCounts, Status};
use shippy_ipc::store_admin::Toolchain;

use super::Api;
use crate::catalog::index::{View, claims, eviction, results, rights, shares};
use crate::catalog::overflow;
use crate::sync::{blocking, lock};

const MAX_STRANDED_LISTED: usize = 20;

pub async fn now(api: &Api) -> Result<Status> {
    let capacity = api.runners.probe_sandbox().await;
    let toolchains = toolchains().await?;
    let (snapshot, limits) = (api.catalog.index.read()?, api.config.limits.clone());
    let shares = blocking(move || shares::overview(&snapshot, &limits)).await?;
    let (stranded, stats, platforms) =
        (api.runners.stranded(), api.runners.stats(), api.runners.platforms());
    let (queue, snapshot) = (api.queue.borrow(), api.catalog.index.read()?);
    let (blobs, bytes) = rights::totals(&snapshot)?;
    let (pending, running) = (queue.waiting() as u64, queue.running() as u64);
    Ok(Status {
        blobs,
        bytes,
        used_bytes: shares::total_bytes(&snapshot)?,
        limit_bytes: api.config.limits.store_bytes.as_u64(),
        public_results: results::count_public(&snapshot)?,
        evictions: snapshot.number(eviction::EVICTIONS)?,
        image: api.catalog.image.current().to_string(),
        claims: ClaimCounts { pending, running, ..claims::count_verdicts(&snapshot)? },
        toolchains,
        sandbox_runs: capacity.slots > 0,
        sandbox_lacks: capacity.lacks,
        workers: stats.connected_workers as u64,
        suspended_workers: stats.suspended_workers as u64,
        slots: stats.slots as u64,
        stranded_runs: stranded.iter().map(|it| it.runs).sum(),
        stranded: stranded.into_iter().take(MAX_STRANDED_LISTED).collect(),
        platforms,
        activity: Activity {
            box_runs: stats.box_runs,
            worker_runs: stats.worker_runs,
            audits: api.verifier.audit_counts(),
            damaged_blobs: api.catalog.damaged_blobs.load(Ordering::Relaxed),
            ..*lock(&api.activity)
        },
        shares,
        overflow: overflow::status(&api.catalog, &snapshot)?,
    })
}

pub async fn toolchains() -> Result<Vec<Toolchain>> {
    blocking(|| shippy_toolchain::list(layout::TOOLCHAINS.as_ref())).await
}
