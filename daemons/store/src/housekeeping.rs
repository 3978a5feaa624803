//! What the store does unasked: noticing that the system's files have changed, and tidying.

use std::sync::Arc;
use std::time::Duration;

use crate::{Store, blobs, blocking};

const PAUSE: Duration = Duration::from_secs(1);

pub async fn run(store: Arc<Store>) {
    loop {
        if let Err(error) = tidy(&store).await {
            log::warn!("cannot tidy the store: {error:#}");
        }
        tokio::time::sleep(PAUSE).await;
        store.image.look_again().await;
    }
}

async fn tidy(store: &Store) -> anyhow::Result<()> {
    if store.index.needs_tidying(&store.config.limits)? && blobs::has_room_to_evict() {
        store.index.write(|_| Ok(())).await?;
    }
    Ok(blocking(blobs::drop_idle_executables).await?)
}
