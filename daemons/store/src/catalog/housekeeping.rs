//! Work that no request starts: evicting, and noticing that the system's files have changed.

use std::sync::Arc;
use std::time::Duration;

use super::Catalog;
use crate::blobs;
use crate::sync::blocking;

const INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(catalog: Arc<Catalog>) {
    loop {
        if let Err(error) = tidy(&catalog).await {
            log::warn!("cannot tidy the store: {error:#}");
        }
        tokio::time::sleep(INTERVAL).await;
        catalog.image.refresh().await;
    }
}

async fn tidy(catalog: &Catalog) -> anyhow::Result<()> {
    if catalog.index.needs_housekeeping(&catalog.limits)? && blobs::has_room_to_evict() {
        // Every commit records uses and evicts.
        catalog.index.write(|_| Ok(())).await?;
    }
    blocking(shippy_blobs::release_free_pages).await;
    Ok(blocking(blobs::copies::drop_idle).await?)
}
