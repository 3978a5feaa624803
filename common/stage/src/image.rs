//! The identity of the system files that this machine's runs use.

use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::fs::MemfdFlags;
use shippy_inputs::{Memo, system_image};
use shippy_unit::ImageId;

const MAX_AGE: Duration = Duration::from_secs(1);

pub struct Image {
    memo: Arc<Memo>,
    last: Mutex<Option<(Instant, ImageId)>>,
}

impl Image {
    pub fn new() -> std::io::Result<Self> {
        let table = rustix::fs::memfd_create(c"shippy-memo", MemfdFlags::CLOEXEC)?;
        Ok(Self { memo: Arc::new(Memo::over(File::from(table))), last: Mutex::default() })
    }

    pub async fn compute(&self) -> ImageId {
        let (memo, began) = (self.memo.clone(), Instant::now());
        let image = crate::blocking(move || system_image(&memo)).await;
        *self.last() = Some((began, image));
        image
    }

    /// The identity as of a second ago at most. Computing it lists the system's library folders.
    pub async fn recent(&self) -> ImageId {
        let last = self.last().filter(|(seen, _)| seen.elapsed() < MAX_AGE);
        match last {
            Some((_, image)) => image,
            None => self.compute().await,
        }
    }

    fn last(&self) -> MutexGuard<'_, Option<(Instant, ImageId)>> {
        self.last.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
