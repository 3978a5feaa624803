//! The worker's cache of the inputs of recent runs. It starts empty, so no crash can leave it wrong.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use shippy_blobs::{BlobWriter, Form, TempFile};
use shippy_daemon::layout;
use shippy_http::Answer;
use shippy_stage::blocking;
use shippy_unit::Blob;

/// What a file takes beyond its content.
const FILE_OVERHEAD_BYTES: u64 = 4 << 10;

pub struct Cache {
    max_bytes: u64,
    max_blob_bytes: u64,
    entries: RefCell<HashMap<Blob, Entry>>,
    /// A logical clock, which orders the entries by their last use.
    clock: Cell<u64>,
}

#[derive(Default)]
struct Entry {
    /// `None` until the blob's file is there.
    bytes: Option<u64>,
    holders: usize,
    last_used: u64,
}

/// Keeps blobs from being evicted until it is dropped. A stage's links then keep their content.
pub struct Held<'a> {
    cache: &'a Cache,
    blobs: BTreeSet<Blob>,
}

pub fn path(blob: Blob) -> PathBuf {
    Path::new(layout::WORKER).join(shippy_blobs::file_name(blob))
}

impl Cache {
    /// It takes no blob that is larger than both `max_bytes` and `blob_bytes`.
    pub fn new(max_bytes: u64, blob_bytes: u64) -> Result<Self> {
        let clear =
            || fs::read_dir(layout::WORKER)?.try_for_each(|old| fs::remove_file(old?.path()));
        clear().with_context(|| format!("cannot empty the folder {}", layout::WORKER))?;
        let max_blob_bytes = max_bytes.max(blob_bytes);
        Ok(Self { max_bytes, max_blob_bytes, entries: RefCell::default(), clock: Cell::new(0) })
    }

    fn tick(&self) -> u64 {
        self.clock.replace(self.clock.get() + 1)
    }

    pub fn hold(&self, blobs: BTreeSet<Blob>) -> Held<'_> {
        for blob in &blobs {
            let mut entries = self.entries.borrow_mut();
            let entry = entries.entry(*blob).or_default();
            (entry.holders, entry.last_used) = (entry.holders + 1, self.tick());
        }
        Held { cache: self, blobs }
    }

    /// Stores a download. The caller must [hold](Self::hold) the blob.
    pub async fn receive(&self, blob: Blob, answer: &mut Answer<'_>) -> Result<()> {
        let length = answer.length().context("the box sent a blob without its length")?;
        let head = answer.take(length.min(Form::HEAD_BYTES)).await?;
        let (rest, form) = (length - head.len() as u64, Form::new(blob.digest, head, length));
        let (size, limit) = (form.size(), self.max_blob_bytes);
        ensure!(size <= limit, "the box sent a blob of {size} bytes, which is over {limit}");
        let writer = BlobWriter::new(TempFile::create_in(layout::WORKER.as_ref(), 0o644)?);
        let receive = move |rest| writer.receive(form.content(rest, None)?, blob.digest);
        let received = answer.read_on_thread(rest, drop, receive).await??;
        let wrong = || format!("the box sent other bytes than {}", blob.digest);
        let TempFile { file, path: mut temp } = received.with_context(wrong)?;
        shippy_blobs::seal(&file, blob.executable, shippy_stage::modified())?;
        drop(file);
        // Another slot may have fetched it meanwhile, and be linking to that file.
        if let Some(entry) =
            self.entries.borrow_mut().get_mut(&blob).filter(|it| it.bytes.is_none())
        {
            temp.persist(&path(blob))?;
            entry.bytes = Some(size + FILE_OVERHEAD_BYTES);
        }
        Ok(())
    }

    fn evict(&self) {
        let mut entries = self.entries.borrow_mut();
        entries.retain(|_, entry| entry.bytes.is_some() || entry.holders > 0);
        let mut bytes: u64 = entries.values().filter_map(|entry| entry.bytes).sum();
        if bytes <= self.max_bytes {
            return;
        }
        let idle = entries.iter().filter(|(_, entry)| entry.holders == 0);
        for (_, blob) in BTreeSet::from_iter(idle.map(|(blob, entry)| (entry.last_used, *blob))) {
            // With a tenth to spare, a full cache is not sorted again for every run.
            if bytes > self.max_bytes / 10 * 9 && fs::remove_file(path(blob)).is_ok() {
                bytes -= entries.remove(&blob).and_then(|entry| entry.bytes).unwrap_or(0);
            }
        }
    }
}

/// Whether a blob's file is there with its content.
fn is_intact(blob: Blob) -> bool {
    shippy_blobs::hash_file(&path(blob)).is_ok_and(|hash| hash == blob.digest)
}

impl Held<'_> {
    /// Makes each blob whose file has been damaged count as lacking, so that it is fetched again.
    pub async fn drop_damaged(&self) {
        let mut cached = self.blobs.clone();
        self.lacking().iter().for_each(|blob| _ = cached.remove(blob));
        let damaged = blocking(|| Vec::from_iter(cached.into_iter().filter(|it| !is_intact(*it))));
        for blob in damaged.await {
            log::warn!("the cached input {} was damaged, and is fetched again", blob.digest);
            self.cache.entries.borrow_mut().entry(blob).and_modify(|entry| entry.bytes = None);
            let _ = fs::remove_file(path(blob));
        }
    }

    pub fn lacking(&self) -> Vec<Blob> {
        let entries = self.cache.entries.borrow();
        self.blobs.iter().copied().filter(|blob| entries[blob].bytes.is_none()).collect()
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        for blob in &self.blobs {
            self.cache.entries.borrow_mut().entry(*blob).and_modify(|entry| entry.holders -= 1);
        }
        self.cache.evict();
    }
}
