//! Finding damaged blobs as they are used. One that is found is dropped, and is asked for again in the
//! next offer that names it. Until then no result that holds it is served.
//!
//! A run's inputs are always hashed. A download is hashed by its client, so the store hashes it only
//! if the file shows a change, or once a client has complained.

use std::sync::atomic::Ordering;

use anyhow::{Result, bail};
use shippy_ipc::principal::Caller;
use shippy_unit::BlobId;

use super::Catalog;
use super::index::{View, overflow, rights};
use crate::blobs;
use crate::sync::blocking;

/// Whether the disk should have this blob, and its file is missing or has another size or time.
pub fn is_suspect(view: &impl View, blob: BlobId) -> Result<bool> {
    let Some(size) = rights::size(view, blob)? else { return Ok(false) };
    Ok(!blobs::looks_untouched(blob, size) && overflow::is_on_disk(view, blob)?)
}

/// Hashes blobs on a caller's behalf, and drops those that are damaged.
pub async fn examine(catalog: &Catalog, caller: &Caller, suspects: Vec<BlobId>) -> Result<()> {
    if suspects.is_empty() {
        return Ok(());
    }
    let failed =
        catalog.file_checks.run(caller.share, || blobs::damaged(suspects, blobs::is_intact));
    discard(catalog, failed.await?).await
}

/// Hashes one blob on a caller's behalf, and drops it unless it is intact.
pub async fn is_intact(catalog: &Catalog, caller: &Caller, blob: BlobId) -> Result<bool> {
    let failed = catalog
        .file_checks
        .run(caller.share, move || blobs::damaged([blob], blobs::is_intact))
        .await?;
    let is_intact = failed.is_empty();
    discard(catalog, failed).await.map(|()| is_intact)
}

/// Fails if a run's input is damaged, which it then drops.
pub async fn check_inputs(catalog: &Catalog, inputs: Vec<BlobId>) -> Result<()> {
    let failed = blocking(|| blobs::damaged(inputs, blobs::is_unchanged)).await?;
    let Some(&first) = failed.first() else { return Ok(()) };
    discard(catalog, failed).await?;
    bail!("the box's copy of its input {first} is damaged or gone")
}

/// Drops the blobs in `failed` that are still damaged once the writer looks at them.
async fn discard(catalog: &Catalog, mut failed: Vec<BlobId>) -> Result<()> {
    if failed.is_empty() {
        return Ok(());
    }
    let dropped = catalog.index.write(move |change| {
        failed.retain(|blob| change.is_damaged(*blob));
        failed.iter().try_for_each(|blob| change.discard(*blob)).map(|()| failed)
    });
    let dropped = dropped.await?;
    for blob in &dropped {
        log::warn!("the blob {blob} was damaged, and is dropped; `shippyctl check` looks for more");
    }
    catalog.damaged_blobs.fetch_add(dropped.len() as u64, Ordering::Relaxed);
    Ok(())
}
