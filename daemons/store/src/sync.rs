//! Locks, and limits on concurrent work.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shippy_daemon::Quotas;
use shippy_ipc::principal::ShareId;
pub use shippy_stage::blocking;
use tokio::sync::Semaphore;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs blocking work off the main thread: a few pieces at once, and fewer for any share.
pub struct FairLimiter {
    per_share: Quotas<ShareId>,
    all: Arc<Semaphore>,
}

impl FairLimiter {
    /// Each share has one piece at a time.
    pub fn new(max_concurrent: usize) -> Self {
        Self::with_each(1, max_concurrent)
    }

    pub fn with_each(per_share: u32, max_concurrent: usize) -> Self {
        Self { per_share: Quotas::new(per_share), all: Semaphore::new(max_concurrent).into() }
    }

    /// If this is dropped, work that still waits is never done. Work that has begun keeps its place.
    pub async fn run<T: Send + 'static>(
        &self,
        share: ShareId,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let permits = (self.per_share.take(share, 1).await, self.all.clone().acquire_owned().await);
        blocking(move || (work(), permits).0).await
    }
}
