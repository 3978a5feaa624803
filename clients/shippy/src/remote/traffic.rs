//! What is on its way to and from the box, and how long a build waits for it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::pending;
use std::time::{Duration, Instant};

use shippy_api::about::{ARRIVING, UploadProgress};
use shippy_unit::BlobId;
use tokio::time::sleep;

use super::{MAX_PARALLEL_BLOBS, Remote, STALL_TIMEOUT};
use crate::logging::OrLog;

const PROGRESS_POLL_INTERVAL: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Traffic {
    /// The bytes of bundles, as they came over the wire.
    pub received: Cell<u64>,
    /// Bytes a second, as last measured.
    pub rate: Cell<Option<f64>>,
    /// The downloads that units wait for, besides the plan's.
    pub(super) downloads: Count,
    pub files_pending: Count,
    /// The wrappers that wait for the box.
    pub waiters: Count,
    /// The wrappers that wait for uploads or runs, and the agent itself once cargo has ended.
    pub(super) upload_waiters: Count,
    /// The size of each blob that may still have to be sent, and once it is compressed, its length.
    pub(super) pending_uploads: RefCell<HashMap<BlobId, u64>>,
    /// How many bytes of the pending uploads the box has confirmed.
    arrived: Cell<u64>,
    /// How much more work on uploads the box can report as progress. It unpacks and packs each byte once.
    processing_left: Cell<u64>,
}

#[derive(Default)]
pub struct Count(Cell<usize>);

/// A part of a count, until it is dropped.
pub struct CountGuard<'a>(&'a Count, usize);

impl Count {
    pub fn get(&self) -> usize {
        self.0.get()
    }

    pub fn is_empty(&self) -> bool {
        self.get() == 0
    }

    pub fn add(&self, amount: usize) -> CountGuard<'_> {
        self.0.update(|count| count + amount);
        CountGuard(self, amount)
    }
}

impl CountGuard<'_> {
    pub fn decrement(&mut self) {
        self.1 -= 1;
        self.0.0.update(|count| count - 1);
    }
}

impl Drop for CountGuard<'_> {
    fn drop(&mut self) {
        self.0.0.update(|count| count - self.1);
    }
}

impl Traffic {
    pub fn bytes_to_send(&self) -> u64 {
        self.pending_uploads.borrow().values().sum::<u64>().saturating_sub(self.arrived.get())
    }

    pub fn is_waiting_for_uploads(&self) -> bool {
        !self.upload_waiters.is_empty() && self.bytes_to_send() > 0
    }

    /// A blob of `size` bytes is about to be sent as `length` bytes.
    pub(super) fn begin_upload(&self, blob: BlobId, length: u64, size: u64) {
        self.pending_uploads.borrow_mut().insert(blob, length);
        self.processing_left.update(|left| left + 2 * size);
    }

    pub(super) fn sent(&self, blob: &BlobId) {
        let size = self.pending_uploads.borrow_mut().remove(blob).unwrap_or_default();
        self.arrived.update(|arrived| arrived.saturating_sub(size));
    }
}

impl Remote {
    /// Runs `writes` under the short stall timeout, since the build now waits for them. They end soon
    /// after the box has been disabled.
    pub async fn while_build_waits<T>(&self, writes: impl Future<Output = T>) -> T {
        let _waiter = self.traffic.upload_waiters.add(1);
        let _limit = self.connection.progress().limit_pauses(STALL_TIMEOUT);
        let watch = async {
            let progress = self.connection.progress();
            let Err(stalled) =
                progress.watch(Instant::now(), STALL_TIMEOUT, self.follow_uploads()).await;
            self.disable(&stalled.into());
            pending().await
        };
        tokio::select! {
            biased;
            outcome = writes => outcome,
            never = watch => never,
        }
    }

    /// A tunnel or a proxy takes megabytes at once, and passes them on slowly. Only the box sees that.
    async fn follow_uploads(&self) -> std::convert::Infallible {
        let mut last_processed = 0;
        loop {
            sleep(PROGRESS_POLL_INTERVAL).await;
            if self.uploading.available_permits() < MAX_PARALLEL_BLOBS
                && let Some(UploadProgress { bytes, processed }) = self
                    .connection
                    .poll_json(ARRIVING, STALL_TIMEOUT)
                    .await
                    .or_log("cannot ask what has arrived")
            {
                // A box that claims more than was sent must not pass for one that makes progress.
                let bytes = bytes.min(self.traffic.pending_uploads.borrow().values().sum());
                let before = self.traffic.arrived.replace(bytes.max(self.traffic.arrived.get()));
                self.connection.progress().add(bytes.saturating_sub(before));
                let more =
                    processed.saturating_sub(std::mem::replace(&mut last_processed, processed));
                let more = more.min(self.traffic.processing_left.get());
                self.traffic.processing_left.update(|left| left - more);
                self.connection.progress().add(more);
            }
        }
    }
}
