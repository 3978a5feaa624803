//! What is on its way to and from the box, and how long a build waits for it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::pending;
use std::time::{Duration, Instant};

use shippy_messages::about::{ARRIVING, Arriving};
use shippy_unit::Digest;
use tokio::time::sleep;

use super::{BLOBS_AT_ONCE, PATIENCE, Remote};

const BETWEEN_QUESTIONS: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Traffic {
    pub received: Cell<u64>,
    pub files_coming: Count,
    /// The wrappers that wait for the box.
    pub waiters: Count,
    /// Those that wait for uploads or runs, and the agent once cargo has ended.
    pub(super) held: Count,
    /// The size of each blob that may still have to be sent.
    pub(super) going: RefCell<HashMap<Digest, u64>>,
    /// How much of those the box has said that it has.
    arrived: Cell<u64>,
}

#[derive(Default)]
pub struct Count(Cell<usize>);

/// A part of a count, until it is dropped.
pub struct Counted<'a>(&'a Count, usize);

impl Count {
    pub fn get(&self) -> usize {
        self.0.get()
    }

    pub fn is_empty(&self) -> bool {
        self.get() == 0
    }

    pub fn add(&self, amount: usize) -> Counted<'_> {
        self.0.update(|count| count + amount);
        Counted(self, amount)
    }
}

impl Counted<'_> {
    pub fn one_less(&mut self) {
        self.1 -= 1;
        self.0.0.update(|count| count - 1);
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.0.update(|count| count - self.1);
    }
}

impl Traffic {
    pub fn bytes_to_send(&self) -> u64 {
        self.going.borrow().values().sum::<u64>().saturating_sub(self.arrived.get())
    }

    pub fn is_held_by_uploads(&self) -> bool {
        !self.held.is_empty() && self.bytes_to_send() > 0
    }

    pub(super) fn sent(&self, blob: &Digest) {
        let size = self.going.borrow_mut().remove(blob).unwrap_or_default();
        self.arrived.update(|arrived| arrived.saturating_sub(size));
    }
}

impl Remote {
    /// Writes have a long patience, which costs nothing while cargo works. While the build waits for
    /// them, they have the short one. `writes` ends soon after the box has been given up.
    pub async fn holding_the_build<T>(&self, writes: impl Future<Output = T>) -> T {
        let _held = self.traffic.held.add(1);
        let watch = async {
            let progress = self.connection.progress();
            let Err(stalled) =
                progress.watch(Instant::now(), PATIENCE, self.follow_uploads()).await;
            self.give_up(&stalled.into());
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
        loop {
            sleep(BETWEEN_QUESTIONS).await;
            if self.uploading.available_permits() < BLOBS_AT_ONCE
                && let Ok(Arriving { bytes }) = self.connection.ask_aside(ARRIVING, PATIENCE).await
            {
                // It cannot have taken more than there is.
                let bytes = bytes.min(self.traffic.going.borrow().values().sum());
                let before = self.traffic.arrived.replace(bytes.max(self.traffic.arrived.get()));
                self.connection.progress().add(bytes.saturating_sub(before));
            }
        }
    }
}
