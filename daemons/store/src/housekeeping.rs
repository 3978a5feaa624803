//! What the store does unasked: noticing that the system's files have changed, and tidying.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use shippy_unit::Digest;

use crate::{Store, blobs, blocking, lock};

const PAUSE: Duration = Duration::from_secs(1);

/// The identity of the system files that runs must use.
pub struct Image {
    /// `None` if the configuration names the image.
    own: Option<shippy_stage::Image>,
    current: Mutex<Digest>,
}

impl Image {
    pub async fn new(configured: Option<Digest>) -> anyhow::Result<Self> {
        if let Some(image) = configured {
            return Ok(Self { own: None, current: Mutex::new(image) });
        }
        let own = shippy_stage::Image::new()?;
        Ok(Self { current: Mutex::new(own.look().await), own: Some(own) })
    }

    /// As of a second ago at most.
    pub fn current(&self) -> Digest {
        *lock(&self.current)
    }

    pub async fn look_again(&self) -> Digest {
        let Some(own) = &self.own else { return self.current() };
        let now = own.look().await;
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
