//! What the store does unasked: noticing that the system's files have changed, and tidying.

use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::fs::MemfdFlags;
use shippy_run::{Memo, system_image};
use shippy_unit::Digest;

use crate::{Store, blobs, blocking, lock};

const PAUSE: Duration = Duration::from_secs(1);

/// The identity of the system files that runs use.
pub struct Image {
    memo: Arc<Memo>,
    current: Mutex<Digest>,
}

impl Image {
    pub fn new() -> anyhow::Result<Self> {
        let table = rustix::fs::memfd_create(c"shippy-memo", MemfdFlags::CLOEXEC)?;
        let memo = Arc::new(Memo::over(File::from(table)));
        Ok(Self { current: Mutex::new(system_image(&memo)), memo })
    }

    /// As of a second ago at most.
    pub fn current(&self) -> Digest {
        *lock(&self.current)
    }

    pub async fn look_again(&self) -> Digest {
        let memo = self.memo.clone();
        let now = blocking(move || system_image(&memo)).await;
        if std::mem::replace(&mut *lock(&self.current), now) != now {
            log::warn!("the system's files have changed: what the box made before is not served");
        }
        now
    }
}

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
    if store.index.needs_tidying(&store.config.limits)? && blobs::ensure_room(0).is_ok() {
        store.index.write(|_| Ok(())).await?;
    }
    Ok(blocking(blobs::drop_idle_executables).await?)
}
