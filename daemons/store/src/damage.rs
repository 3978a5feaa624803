//! Finding damaged blobs as they are used. One that is found is dropped, and is asked for again in the
//! next offer that names it. Until then no result that holds it is served.
//!
//! A run's inputs are always hashed. A download is hashed by its client, so the store hashes it only
//! if the file shows a change, or once a client has complained.

use std::sync::Arc;

use anyhow::{Result, bail};
use shippy_messages::principal::Caller;
use shippy_unit::Digest;

use crate::index::{View, overflow, rights};
use crate::{Store, blobs, blocking, lock};

/// Whether the disk should have this blob, and its file is missing or has another size or time.
pub fn is_suspect(view: &impl View, blob: Digest) -> Result<bool> {
    let Some(size) = rights::size(view, blob)? else { return Ok(false) };
    Ok(!blobs::looks_untouched(blob, size) && overflow::is_on_disk(view, blob)?)
}

/// Hashes blobs for a caller, in its turn, and drops those that are damaged.
pub async fn examine(store: &Arc<Store>, caller: &Caller, suspects: Vec<Digest>) -> Result<()> {
    if suspects.is_empty() {
        return Ok(());
    }
    let failed = store.examiners.take(caller.share, || blobs::failing(suspects));
    discard(store, failed.await?).await
}

/// Fails if a run's input is damaged, which it then drops.
pub async fn check_inputs(store: &Arc<Store>, inputs: Vec<Digest>) -> Result<()> {
    let failed = blocking(|| blobs::failing(inputs)).await?;
    let Some(&first) = failed.first() else { return Ok(()) };
    discard(store, failed).await?;
    bail!("the box's copy of its input {first} is damaged or gone")
}

/// Drops those of `failed` that are still damaged.
async fn discard(store: &Arc<Store>, mut failed: Vec<Digest>) -> Result<()> {
    if failed.is_empty() {
        return Ok(());
    }
    let dropped = store.index.write(move |change| {
        failed.retain(|blob| change.is_damaged(*blob));
        failed.iter().try_for_each(|blob| change.discard(*blob)).map(|()| failed)
    });
    let dropped = dropped.await?;
    for blob in &dropped {
        log::warn!("the blob {blob} was damaged, and is dropped; `shippyctl check` looks for more");
    }
    lock(&store.activity).damaged_blobs += dropped.len() as u64;
    Ok(())
}
