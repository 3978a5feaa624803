//! The one thread that writes the index. A commit costs a sync, so it takes all the changes that
//! are waiting in one transaction.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use redb::{Database, ReadableDatabase, ReadableTable, WriteTransaction};
use shippy_api::http::Session;
use shippy_daemon::config::Limits;
use shippy_unit::BlobId;
use tokio::sync::oneshot;

use super::eviction::{Item, Uses};
use super::{Index, NUMBERS, Sequence, Snapshot, Table, View, overflow};
use crate::blobs;
use crate::sync::lock;

const MAX_BATCH_SIZE: usize = 256;

/// Makes a change, and returns the callback that answers its submitter after the commit.
type Job = Box<dyn FnOnce(&mut Change) -> Result<Acknowledgement> + Send>;
type Acknowledgement = Box<dyn FnOnce()>;

/// The transaction under way.
pub struct Change {
    pub(super) transaction: WriteTransaction,
    /// Whether a blob's file got its name, which must be durable before the index refers to it.
    pub(super) needs_folder_sync: bool,
    /// Blobs that lost their last holder, or their place on the disk. Their files go after the commit.
    pub(super) files_to_remove: Vec<BlobId>,
    pub(super) limits: Limits,
    pub(super) uses: Arc<Uses>,
    /// What this transaction stored or used, and so must not evict.
    pub(super) in_use: HashSet<Item>,
}

impl Change {
    pub(super) fn put<K: redb::Key + 'static, V: redb::Value + 'static>(
        &self,
        table: Table<K, V>,
        key: K::SelfType<'_>,
        value: V::SelfType<'_>,
    ) -> Result<()> {
        self.transaction.open_table(table)?.insert(key, value)?;
        Ok(())
    }

    pub(super) fn delete<K: redb::Key + 'static, V: redb::Value + 'static>(
        &self,
        table: Table<K, V>,
        key: K::SelfType<'_>,
    ) -> Result<()> {
        self.transaction.open_table(table)?.remove(key)?;
        Ok(())
    }

    pub(super) fn add(&self, number: &str, amount: i64) -> Result<u64> {
        let sum = self.number(number)?.saturating_add_signed(amount);
        self.put(NUMBERS, number, sum)?;
        Ok(sum)
    }

    pub(super) fn next_sequence(&self) -> Result<Sequence> {
        self.add("sequence", 1)
    }
}

impl View for Change {
    fn table<K: redb::Key + 'static, V: redb::Value + 'static>(
        &self,
        table: Table<K, V>,
    ) -> Result<impl ReadableTable<K, V>> {
        Ok(self.transaction.open_table(table)?)
    }
}

pub struct Writer {
    /// `None` stops the thread.
    jobs: mpsc::Sender<Option<Job>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Writer {
    pub fn start(database: Arc<Database>, limits: Limits, uses: Arc<Uses>) -> Result<Self> {
        let (jobs, waiting) = mpsc::channel();
        let thread = std::thread::Builder::new().name("index".into());
        let thread = thread.spawn(move || work(&database, &limits, &uses, &waiting))?;
        Ok(Self { jobs, thread: Mutex::new(Some(thread)) })
    }
}

impl Index {
    /// Makes a change, and returns once it is on disk. Changes that wait together share a commit,
    /// and an error undoes them all: return a refusal as a value, before changing anything.
    pub async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Change) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = oneshot::channel();
        // A job that is dropped, here or with a failed batch, closes `sender`.
        let _ = self.writer.jobs.send(Some(Box::new(|transaction| {
            let value = change(transaction)?;
            Ok(Box::new(|| drop(sender.send(value))))
        })));
        receiver.await.ok().context("the change was not committed")
    }

    /// Finishes the changes under way, and then records that `session` ended cleanly.
    pub fn close(&self, session: Option<Session>) {
        let Writer { jobs, thread } = &self.writer;
        if let Some(session) = session {
            let _ = jobs.send(Some(Box::new(move |change| {
                change.end_session(session)?;
                Ok(Box::new(|| ()))
            })));
        }
        let _ = jobs.send(None);
        if let Some(thread) = lock(thread).take() {
            let _ = thread.join();
        }
    }
}

fn work(
    database: &Database,
    limits: &Limits,
    uses: &Arc<Uses>,
    waiting: &mpsc::Receiver<Option<Job>>,
) {
    let begin = || {
        database.begin_write().map(|transaction| Change {
            transaction,
            needs_folder_sync: false,
            files_to_remove: Vec::new(),
            limits: limits.clone(),
            uses: uses.clone(),
            in_use: HashSet::new(),
        })
    };
    while let Ok(first) = waiting.recv() {
        let batch: Vec<_> =
            [first].into_iter().chain(waiting.try_iter()).take(MAX_BATCH_SIZE).collect();
        let is_last = batch.iter().any(Option::is_none);
        let jobs = batch.into_iter().flatten();
        let committed = begin().map_err(Into::into).and_then(|it| commit(database, it, jobs));
        if let Err(error) = committed {
            log::error!("cannot write the index: {error:#}");
            // After an error of the disk's, redb does nothing more until it is opened again.
            if begin().is_err() {
                log::error!("the store stops, to be started again from its last commit");
                std::process::exit(1);
            }
        }
        if is_last {
            return;
        }
    }
}

fn commit(database: &Database, mut change: Change, batch: impl Iterator<Item = Job>) -> Result<()> {
    change.fill_payers()?;
    change.record_uses()?;
    change.evict()?;
    let acknowledgements = batch.map(|job| job(&mut change)).collect::<Result<Vec<_>>>()?;
    change.evict()?;
    if change.needs_folder_sync {
        blobs::sync_names()?;
    }
    change.transaction.commit()?;
    if let Err(error) = remove_files(database, &change.files_to_remove) {
        log::error!("cannot remove a blob that nobody holds: {error:#}");
    }
    acknowledgements.into_iter().for_each(|acknowledge| acknowledge());
    Ok(())
}

fn remove_files(database: &Database, files_to_remove: &[BlobId]) -> Result<()> {
    for digest in files_to_remove {
        // A later change of the same batch may have stored the blob again.
        if !overflow::is_on_disk(&Snapshot(database.begin_read()?), *digest)? {
            blobs::remove(*digest)?;
        }
    }
    Ok(())
}
