//! The box, as a build uses it. Its first fault is a warning, after which the build goes on without it.
//!
//! [`Remote`] is the agent's HTTP client, and a unit reaches it through a [`Link`].

mod batches;
mod downloads;
mod link;
pub mod progress;
pub mod protocol;
mod rate;
mod reading;
mod refill;
mod related;
mod sending;
mod traffic;
pub mod uploads;
mod withdrawals;
mod writing;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde::{Serialize, de::DeserializeOwned};
use shippy_http::{Connection, StatusCode, is_version_mismatch, obstacle_of, status_of};
use shippy_unit::{BlobId, Key};
use tokio::sync::{OnceCell, Semaphore, watch};

pub use downloads::Backpressure;
pub use link::Link;
pub use rate::RateMeter;
use related::Related;
use traffic::Traffic;

use crate::local::{Store, WithdrawalCursor};
use crate::report::{Fault, Report};

/// How long the box may make no progress while the build waits for it.
pub const STALL_TIMEOUT: Duration = Duration::from_millis(2500);
/// How long an upload may make no progress while nothing waits for it.
const WRITE_STALL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_PARALLEL_BLOBS: usize = 8;
/// Each takes a processor, and 4 MiB.
const MAX_COMPRESSORS: usize = 2;

pub struct Remote {
    connection: Connection,
    pub store: Rc<Store>,
    report: Rc<Report>,
    /// The local store's bound, past which a blob could not be kept.
    max_blob_bytes: u64,
    /// How much more decompressing may write than has come over the wire. It starts at that bound.
    expansion_left: Cell<u64>,
    down: watch::Sender<bool>,
    /// Set when the box serves this caller and takes nothing from it.
    refuses_writes: Cell<bool>,
    /// The box has asked not to be sent a run before then.
    busy_until: Cell<Instant>,
    /// How far this build has followed the box's withdrawals.
    cursor: OnceCell<WithdrawalCursor>,
    platform: std::cell::OnceCell<shippy_unit::Platform>,
    uploading: Semaphore,
    compressing: Semaphore,
    /// The results that this build has fetched, and whose blobs it may therefore download.
    fetched: RefCell<HashSet<Key>>,
    /// What the box has said that each blob takes to download.
    transfer_bytes: RefCell<HashMap<BlobId, u64>>,
    related: RefCell<Related>,
    /// Whether the link is slow enough for deltas to save time, once that has been measured.
    wants_deltas: Cell<Option<bool>>,
    /// Held by the one bundle at a time that may have deltas, which take memory.
    with_deltas: Semaphore,
    pub traffic: Traffic,
}

/// A failure on this machine, which says nothing about the box.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct LocalError(anyhow::Error);

fn local(error: impl Into<anyhow::Error>) -> anyhow::Error {
    LocalError(error.into()).into()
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
            max_blob_bytes: max_bytes,
            expansion_left: Cell::new(max_bytes),
            down: watch::Sender::new(false),
            refuses_writes: Cell::new(false),
            busy_until: Cell::new(Instant::now()),
            cursor: OnceCell::new(),
            platform: std::cell::OnceCell::new(),
            uploading: Semaphore::new(MAX_PARALLEL_BLOBS),
            compressing: Semaphore::new(MAX_COMPRESSORS),
            fetched: RefCell::default(),
            transfer_bytes: RefCell::default(),
            related: RefCell::default(),
            wants_deltas: Cell::new(None),
            with_deltas: Semaphore::new(1),
            traffic: Traffic::default(),
        }
    }

    pub fn is_down(&self) -> bool {
        *self.down.borrow()
    }

    pub fn is_unwritable(&self) -> bool {
        self.is_down() || self.refuses_writes.get()
    }

    /// Posts a request that the build waits for, and parses the answer.
    async fn ask<T: DeserializeOwned>(&self, route: &str, request: &impl Serialize) -> Result<T> {
        self.connection.post(route, request, STALL_TIMEOUT).await?.json().await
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

    /// A proxy has refused an upload, and may well let reads and other uploads through.
    fn warn_of_refused_upload(&self, error: &anyhow::Error) {
        let text =
            format!("cannot upload to the box at {}: {}", self.connection, error.root_cause());
        self.report.warn(Fault::Box, text);
    }

    /// Warns, and stops using the box for the rest of the build.
    fn disable(&self, error: &anyhow::Error) {
        if !self.down.send_replace(true) {
            let hint = match status_of(error) {
                _ if obstacle_of(error).is_some() => "",
                Some(StatusCode::UNAUTHORIZED) => " (check SHIPPY_TOKEN)",
                _ if is_version_mismatch(error) => " (it may be of another version)",
                _ => "",
            };
            let (url, cause) = (&self.connection, error.root_cause());
            let text = format!(
                "cannot use the box at {url}: {cause}{hint}; building without it (see shippy doctor)"
            );
            self.report.warn(Fault::Box, text);
        }
    }
}
