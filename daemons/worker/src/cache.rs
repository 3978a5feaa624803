//! The inputs of recent runs. It starts empty, so no crash can leave it wrong.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use shippy_daemon::layout;
use shippy_http::Answer;
use shippy_stage::blocking;
use shippy_unit::{Blob, Digest};

/// What a file takes beyond its content.
const OVERHEAD: u64 = 4 << 10;

pub struct Cache {
    most_bytes: u64,
    entries: RefCell<HashMap<Blob, Entry>>,
    /// Counts events.
    clock: Cell<u64>,
}

#[derive(Default)]
struct Entry {
    /// `None` until its file is there.
    bytes: Option<u64>,
    holders: usize,
    used: u64,
}

/// Keeps blobs from being evicted until it is dropped. A stage's links then keep their content.
pub struct Held<'a> {
    cache: &'a Cache,
    blobs: BTreeSet<Blob>,
}

/// One file for each mode, since links share theirs.
pub fn path(blob: Blob) -> PathBuf {
    Path::new(layout::WORKER).join(format!(
        "{}{}",
        blob.digest,
        if blob.executable { ".x" } else { "" }
    ))
}

/// The name of a file that is removed when this is dropped.
struct Unfinished(PathBuf);

impl Drop for Unfinished {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Cache {
    pub fn new(most_bytes: u64) -> Result<Self> {
        let clear =
            || fs::read_dir(layout::WORKER)?.try_for_each(|old| fs::remove_file(old?.path()));
        clear().with_context(|| format!("cannot empty the folder {}", layout::WORKER))?;
        Ok(Self { most_bytes, entries: RefCell::default(), clock: Cell::new(0) })
    }

    fn tick(&self) -> u64 {
        self.clock.replace(self.clock.get() + 1)
    }

    pub fn hold(&self, blobs: BTreeSet<Blob>) -> Held<'_> {
        for blob in &blobs {
            let mut entries = self.entries.borrow_mut();
            let entry = entries.entry(*blob).or_default();
            (entry.holders, entry.used) = (entry.holders + 1, self.tick());
        }
        Held { cache: self, blobs }
    }

    /// The blob is held.
    pub async fn receive(&self, blob: Blob, mut answer: Answer<'_>) -> Result<()> {
        let length = answer.length().context("the box sent a blob without its length")?;
        let name = Unfinished(Path::new(layout::WORKER).join(self.tick().to_string()));
        let (mut file, mut hasher) = (File::create_new(&name.0)?, blake3::Hasher::new());
        answer
            .exactly(length, |bytes| {
                Ok(file.write_all(bytes).map(|()| _ = hasher.update(bytes))?)
            })
            .await?;
        ensure!(
            Digest::from(hasher.finalize()) == blob.digest,
            "the box sent other bytes than {}",
            blob.digest
        );
        file.set_permissions(Permissions::from_mode(if blob.executable { 0o555 } else { 0o444 }))?;
        file.set_modified(shippy_stage::modified())?;
        drop(file);
        // Another slot may have fetched it meanwhile, and be linking to that file.
        if let Some(entry) =
            self.entries.borrow_mut().get_mut(&blob).filter(|it| it.bytes.is_none())
        {
            fs::rename(&name.0, path(blob))?;
            entry.bytes = Some(length + OVERHEAD);
        }
        Ok(())
    }

    fn evict(&self) {
        let mut entries = self.entries.borrow_mut();
        entries.retain(|_, entry| entry.bytes.is_some() || entry.holders > 0);
        let mut bytes: u64 = entries.values().filter_map(|entry| entry.bytes).sum();
        if bytes <= self.most_bytes {
            return;
        }
        let idle = entries.iter().filter(|(_, entry)| entry.holders == 0);
        for (_, blob) in BTreeSet::from_iter(idle.map(|(blob, entry)| (entry.used, *blob))) {
            // With a tenth to spare, a full cache is not sorted again for every run.
            if bytes > self.most_bytes / 10 * 9 && fs::remove_file(path(blob)).is_ok() {
                bytes -= entries.remove(&blob).and_then(|entry| entry.bytes).unwrap_or(0);
            }
        }
    }
}

/// Whether a blob's file is there with its content.
fn is_intact(blob: Blob) -> bool {
    let hash = |file| Ok(blake3::Hasher::new().update_reader(file)?.finalize());
    File::open(path(blob)).and_then(hash).is_ok_and(|hash| blob.digest == hash.into())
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
