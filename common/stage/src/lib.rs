//! Having this machine's sandbox helper carry out a run, as the store and a worker both do.

#![forbid(unsafe_code)]

mod folder;
pub mod helper;
mod image;

pub use folder::{Stage, StoredFile, clear, modified};
pub use image::Image;

/// Why a run gave no result.
pub enum RunError {
    /// Trying again would not help.
    Failed(String),
    /// This machine is at fault, so another attempt may succeed.
    Unavailable(anyhow::Error),
}

impl From<anyhow::Error> for RunError {
    fn from(error: anyhow::Error) -> Self {
        Self::Unavailable(error)
    }
}

impl From<shippy_unit::Invalid> for RunError {
    fn from(why: shippy_unit::Invalid) -> Self {
        Self::Failed(why.0)
    }
}

/// Does work that waits for the disk, or is long, where it holds up no other task.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is stopping, and is about to drop this task.
        Err(Err(_)) => std::future::pending().await,
    }
}
