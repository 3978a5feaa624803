//! Gathering the box's status. Its counts would show whether someone else holds a blob, so it is not
//! for every principal.

use anyhow::Result;
use shippy_daemon::layout;
use shippy_messages::status::{ClaimCounts, Status, Stranded};

use crate::index::{View, claims, eviction, results, rights, shares};
use crate::{Store, blocking, lock, overflow};

const MOST_STRANDED: usize = 20;

pub async fn now(store: &Store) -> Result<Status> {
    let ability = store.fleet.look_at_sandbox(&store.config).await;
    let toolchains = blocking(|| shippy_toolchain::list(layout::TOOLCHAINS.as_ref())).await?;
    let (snapshot, limits) = (store.index.read()?, store.config.limits.clone());
    let shares = blocking(move || shares::overview(&snapshot, &limits)).await?;
    let (stranded, census) = (stranded(store), store.fleet.census());
    let (queue, snapshot) = (store.queue.borrow(), store.index.read()?);
    let (blobs, bytes) = rights::totals(&snapshot)?;
    let (pending, running) = (queue.waiting() as u64, queue.running() as u64);
    Ok(Status {
        blobs,
        bytes,
        used_bytes: shares::total_bytes(&snapshot)?,
        limit_bytes: store.config.limits.store_bytes.as_u64(),
        public_results: results::count_public(&snapshot)?,
        evictions: snapshot.number(eviction::EVICTIONS)?,
        image: store.image.current().to_string(),
        claims: ClaimCounts { pending, running, ..claims::count_verdicts(&snapshot)? },
        toolchains,
        sandbox_runs: ability.slots > 0,
        sandbox_lacks: ability.lacks,
        workers: census.workers as u64,
        suspended_workers: census.suspended as u64,
        slots: census.slots as u64,
        stranded_runs: stranded.iter().map(|it| it.runs).sum(),
        stranded: stranded.into_iter().take(MOST_STRANDED).collect(),
        activity: *lock(&store.activity),
        shares,
        overflow: overflow::status(store, &snapshot)?,
    })
}

fn stranded(store: &Store) -> Vec<Stranded> {
    let ready =
        Vec::from_iter(store.queue.borrow().ready().map(|(class, runs)| (class.clone(), runs)));
    let stranded = ready.into_iter().filter_map(|(class, runs)| {
        let why = store.fleet.why_stranded(&class)?.into();
        Some(Stranded { holder: class.holder.to_string(), runs: runs as u64, why })
    });
    stranded.collect()
}
