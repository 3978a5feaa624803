//! Locks, and limits on concurrent work.

use std::sync::{Mutex, MutexGuard, PoisonError};

use shippy_daemon::Quotas;
use shippy_ipc::principal::ShareId;
pub use shippy_stage::blocking;
use tokio::sync::Semaphore;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs blocking work off the main thread: a few pieces at once, and only one for any share.
pub struct FairLimiter {
    per_share: Quotas<ShareId>,
    all: Semaphore,
}

impl FairLimiter {
    pub fn new(max_concurrent: usize) -> Self {
        Self { per_share: Quotas::new(1), all: Semaphore::new(max_concurrent) }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        share: ShareId,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let _permits = (self.per_share.take(share, 1).await, self.all.acquire().await);
        blocking(work).await
    }
}
