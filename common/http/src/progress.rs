//! The stall detector, which tells a slow box from one that has stopped.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use tokio::time::timeout_at;

use crate::socket::AckCounter;

/// The least transfer that counts as progress, so that a trickle cannot hold a build up.
const MIN_PROGRESS_BYTES: u64 = 16 << 10;
/// How often the kernel is asked how much of an upload has been acknowledged.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
#[error("it made no progress for {0:?}")]
pub struct Stalled(Duration);

/// When the box last made progress. All requests share one, so that none seems stalled while others
/// take the bandwidth.
#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    last_progress: Option<Instant>,
    /// Bytes transferred since `last_progress`.
    bytes: u64,
    sockets: Vec<AckCounter>,
    pause_limit: Weak<Duration>,
}

impl Progress {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn track(&self, socket: Option<AckCounter>) {
        let sockets = &mut self.state().sockets;
        sockets.retain(AckCounter::is_open);
        sockets.extend(socket);
    }

    /// While the result is kept, no request waits longer than `limit` for a server that asks it to.
    #[must_use]
    pub fn limit_pauses(&self, limit: Duration) -> Arc<Duration> {
        let mut state = self.state();
        let limit = state.pause_limit.upgrade().unwrap_or_else(|| limit.into());
        state.pause_limit = Arc::downgrade(&limit);
        limit
    }

    pub(crate) fn pause_limit(&self, timeout: Duration) -> Duration {
        self.state().pause_limit.upgrade().map_or(timeout, |limit| timeout.min(*limit))
    }

    /// Counts transferred bytes.
    pub fn add(&self, bytes: u64) {
        let mut state = self.state();
        state.bytes = state.bytes.saturating_add(bytes);
        if state.bytes >= MIN_PROGRESS_BYTES {
            (state.last_progress, state.bytes) = (Some(Instant::now()), 0);
        }
    }

    /// Counts an event that is progress whatever its size, such as the end of a response.
    pub(crate) fn advance(&self) {
        self.add(MIN_PROGRESS_BYTES);
    }

    /// Awaits `future`, and fails once there has been no progress for `timeout`. Time before `start`
    /// does not count.
    pub async fn watch<T>(
        &self,
        start: Instant,
        timeout: Duration,
        future: impl Future<Output = T>,
    ) -> Result<T, Stalled> {
        let mut future = std::pin::pin!(future);
        loop {
            let next_poll = Instant::now() + POLL_INTERVAL;
            if let Ok(value) = timeout_at(next_poll.into(), &mut future).await {
                return Ok(value);
            }
            self.state().sockets.retain(AckCounter::is_open);
            let acknowledged = self.state().sockets.iter_mut().map(AckCounter::take).sum();
            self.add(acknowledged);
            if self.state().last_progress.map_or(start, |it| it.max(start)).elapsed() >= timeout {
                return Err(Stalled(timeout));
            }
        }
    }
}
