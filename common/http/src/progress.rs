//! Telling a slow box from one that has stalled.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::time::timeout_at;

use crate::socket::Meter;

/// A trickle is no progress: this much is, and so is the end of an answer.
const ENOUGH_BYTES: u64 = 16 << 10;
/// How often the kernel is asked what the other end has taken.
const GLANCE: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
#[error("it made no progress for {0:?}")]
pub struct Stalled(Duration);

/// All requests share it, so that one does not seem stalled while others take the bandwidth.
#[derive(Clone)]
pub struct Progress(Arc<Mutex<State>>);

struct State {
    last: Instant,
    /// What has moved since.
    bytes: u64,
    meters: Vec<Meter>,
}

impl State {
    fn add(&mut self, bytes: u64) {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes >= ENOUGH_BYTES {
            (self.last, self.bytes) = (Instant::now(), 0);
        }
    }
}

impl Progress {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Mutex::new(State { last: Instant::now(), bytes: 0, meters: Vec::new() })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn follow(&self, meter: Meter) {
        let mut state = self.state();
        state.meters.retain(Meter::is_open);
        state.meters.push(meter);
    }

    pub fn add(&self, bytes: u64) {
        self.state().add(bytes);
    }

    pub(crate) fn step(&self) {
        self.add(ENOUGH_BYTES);
    }

    fn glance(&self) -> Instant {
        let mut state = self.state();
        let taken = state.meters.iter_mut().map(Meter::newly_taken).sum();
        state.add(taken);
        state.last
    }

    /// Fails once there has been no progress for `patience`, counted from `start` at the earliest.
    pub async fn watch<T>(
        &self,
        start: Instant,
        patience: Duration,
        wanted: impl Future<Output = T>,
    ) -> Result<T, Stalled> {
        let mut wanted = std::pin::pin!(wanted);
        loop {
            if let Ok(value) = timeout_at((Instant::now() + GLANCE).into(), &mut wanted).await {
                return Ok(value);
            }
            if start.max(self.glance()).elapsed() >= patience {
                return Err(Stalled(patience));
            }
        }
    }
}
