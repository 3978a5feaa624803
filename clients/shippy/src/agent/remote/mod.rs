//! The box, as a build uses it. Its first fault is a warning, after which the build goes on without it.

mod batches;
mod reading;
mod traffic;
mod withdrawals;
mod writing;

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use shippy_http::{Connection, StatusCode, is_of_another_version, status_of};
use shippy_unit::Digest;
use tokio::sync::{OnceCell, Semaphore, watch};

pub use batches::Pace;
pub use traffic::Traffic;

use super::report::Report;
use crate::protocol::Fault;
use crate::store::{Bookmark, Store};

/// How long the box may make no progress while the build waits for it.
pub const PATIENCE: Duration = Duration::from_millis(2500);
/// The same for an upload that holds nothing up.
const WRITE_PATIENCE: Duration = Duration::from_secs(30);
const BLOBS_AT_ONCE: usize = 8;

pub struct Remote {
    connection: Connection,
    store: Rc<Store>,
    report: Rc<Report>,
    /// No blob that is larger could be kept.
    most_blob_bytes: u64,
    down: watch::Sender<bool>,
    /// Set when the box serves this caller and takes nothing from it.
    refuses_writes: Cell<bool>,
    /// The box has asked not to be sent a run before then.
    busy_until: Cell<Instant>,
    /// How far this build has followed the box's withdrawals.
    bookmark: OnceCell<Bookmark>,
    uploading: Semaphore,
    /// The recipes for which it has just had nothing. A miss asks again, to explain itself.
    unknown: RefCell<HashSet<Digest>>,
    pub traffic: Traffic,
}

/// A failure on this machine, which says nothing about the box.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Local(anyhow::Error);

fn local(error: impl Into<anyhow::Error>) -> anyhow::Error {
    Local(error.into()).into()
}

impl Remote {
    pub fn new(
        connection: Connection,
        store: Rc<Store>,
        max_bytes: u64,
        report: Rc<Report>,
    ) -> Self {
        Self {
            connection,
            store,
            report,
            most_blob_bytes: max_bytes,
            down: watch::Sender::new(false),
            refuses_writes: Cell::new(false),
            busy_until: Cell::new(Instant::now()),
            bookmark: OnceCell::new(),
            uploading: Semaphore::new(BLOBS_AT_ONCE),
            unknown: RefCell::default(),
            traffic: Traffic::default(),
        }
    }

    pub fn takes_nothing(&self) -> bool {
        *self.down.borrow() || self.refuses_writes.get()
    }

    /// Requests that are under way stop too when another finds the box at fault.
    async fn while_up<T>(&self, requests: impl Future<Output = Result<T>>) -> Result<T> {
        let mut down = self.down.subscribe();
        tokio::select! {
            biased;
            _ = down.wait_for(|down| *down) => bail!("the box cannot be used"),
            outcome = requests => outcome,
        }
    }

    fn give_up(&self, error: &anyhow::Error) {
        if !self.down.send_replace(true) {
            let hint = match status_of(error) {
                Some(StatusCode::UNAUTHORIZED) => " (check SHIPPY_TOKEN)",
                _ if is_of_another_version(error) => " (it may be of another version)",
                _ => "",
            };
            let (url, cause) = (self.connection.url(), error.root_cause());
            let text = format!(
                "cannot use the box at {url}: {cause}{hint}; building without it (see shippy doctor)"
            );
            self.report.warn(Fault::Box, text);
        }
    }
}
