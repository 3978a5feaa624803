//! Restoring deferred files when a unit needs them, and ending cargo if they cannot be had.

use std::cell::Cell;
use std::{future::pending, rc::Rc, sync::Arc, time::Duration};

use anyhow::{Result, bail, ensure};
use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_blocking;

use crate::cache::{Deferred, Piece};
use crate::remote::protocol::{Demand, Download, Downloaded, in_download_order};
use crate::{local::Store, remote::Remote};

/// What starting again costs besides the units' own runs.
const RESTART_TIME: Duration = Duration::from_secs(3);

pub struct Demands {
    pub deferred: Arc<Deferred>,
    store: Rc<Store>,
    remote: Option<Rc<Remote>>,
    /// Held while pieces are restored, so that none is restored twice.
    turn: Mutex<()>,
    failure: Cell<Option<anyhow::Error>>,
    has_failed: Notify,
    /// Set once cargo has been killed.
    is_abandoned: tokio::sync::watch::Sender<bool>,
}

impl Demands {
    pub fn new(store: Rc<Store>, remote: Option<Rc<Remote>>) -> Self {
        let (deferred, turn, failure, has_failed, is_abandoned) = Default::default();
        Self { deferred, store, remote, turn, failure, has_failed, is_abandoned }
    }

    /// False if the build is starting again. Cargo has ended by then, so it reports no failed unit.
    pub async fn serve(&self, demand: &Demand) -> bool {
        if self.deferred.select(demand).is_empty() {
            return true;
        }
        let _turn = self.turn.lock().await;
        if *self.is_abandoned.borrow() {
            return false;
        }
        let Err(error) = self.restore(self.deferred.select(demand)).await else { return true };
        self.failure.set(Some(error));
        self.has_failed.notify_one();
        let _ = self.is_abandoned.subscribe().wait_for(|it| *it).await;
        false
    }

    async fn restore(&self, pieces: Vec<Piece>) -> Result<()> {
        if let Some(remote) = &self.remote {
            let mut units = Vec::from_iter(pieces.iter().map(|it| it.unit));
            units.dedup_by_key(|it| it.key);
            let blobs = in_download_order(pieces.iter().flat_map(Piece::blobs));
            let time_limit = self.deferred.time_to_run() + RESTART_TIME;
            match remote.download_in_time(Download { units, blobs, time_limit }).await {
                Downloaded::Complete => {}
                Downloaded::Incomplete => {
                    bail!("a file that the build needs can no longer be had from the box")
                }
                Downloaded::TooSlow => {
                    bail!("the files that the build needs are quicker to make than to download")
                }
            }
        }
        let (deferred, store) = (self.deferred.clone(), self.store.reopen()?);
        let is_placed = spawn_blocking(move || deferred.place(&store, &pieces)).await??;
        ensure!(is_placed, "a file that the build needs has left the local store");
        Ok(())
    }

    /// Waits for a demand that cannot be met, and gives the cause.
    pub async fn failure(&self) -> anyhow::Error {
        self.has_failed.notified().await;
        let Some(error) = self.failure.take() else { return pending().await };
        error
    }

    /// Releases the units that wait. Call it once cargo has ended.
    pub fn abandon(&self) {
        self.is_abandoned.send_replace(true);
    }
}
