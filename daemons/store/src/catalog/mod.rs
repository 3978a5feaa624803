//! What the store holds, and who may read it: the index, the blobs that it names, and their copies in
//! object storage. A result becomes public only with a [`Warrant`](index::results::Warrant).
//!
//! This layer knows nothing of queues, slots or requests.

pub mod check;
pub mod damage;
mod grants;
pub mod housekeeping;
mod image;
pub mod index;
pub mod overflow;
pub mod packing;
pub mod uploads;

use std::fs::File;
use std::io::ErrorKind;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use shippy_api::http::Session;
use shippy_daemon::config::Limits;
use shippy_daemon::{Config, Quotas};
use shippy_ipc::principal::{PrincipalId, ShareId};
use shippy_unit::{BlobId, Key};

use crate::blobs;
use crate::sync::{FairLimiter, lock};
use grants::Grants;
pub use image::SystemImage;
use index::eviction::Item;
use index::{Index, Snapshot, View, results, rights, sessions};
use overflow::Overflow;
use uploads::Uploads;

const MAX_CONCURRENT_FILE_CHECKS: usize = 4;
/// Enough to keep a solid-state disk busy.
const MAX_READERS: usize = 32;
const MAX_READERS_PER_SHARE: u32 = 16;
/// Each takes up to 9 MiB.
const MAX_COMPRESSORS: usize = 16;
const MAX_COMPRESSORS_PER_SHARE: u32 = 4;
/// Each holds up to five descriptors. A client sends 8 at once, and many clients can have one share.
const MAX_UPLOADS_PER_SHARE: u32 = 256;
/// A client gives the box up after 2.5 seconds. A blob that takes longer to come back from object
/// storage is a miss, and is on the disk for the next request.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Catalog {
    pub index: Index,
    pub limits: Limits,
    pub image: SystemImage,
    pub session: Session,
    pub uploads: Uploads,
    /// Limits the number of unfinished uploads, by the share of their sender.
    upload_places: Quotas<ShareId>,
    /// Limits the reading of blobs' files on callers' behalf.
    pub file_checks: FairLimiter,
    /// Limits the threads that read an index which is larger than its cache.
    readers: FairLimiter,
    /// Limits the decompressing and packing of uploads.
    compressors: FairLimiter,
    /// How many blobs were found damaged in use since the store started.
    pub damaged_blobs: AtomicU64,
    grants: Mutex<Grants>,
    /// Whether the configuration names object storage.
    has_overflow: bool,
    overflow: Overflow,
}

impl Catalog {
    pub async fn new(index: Index, config: &Config) -> Result<Self> {
        Ok(Self {
            index,
            limits: config.limits.clone(),
            image: SystemImage::new(config.exec.image).await?,
            session: sessions::new(),
            uploads: Uploads::default(),
            upload_places: Quotas::new(MAX_UPLOADS_PER_SHARE),
            file_checks: FairLimiter::new(MAX_CONCURRENT_FILE_CHECKS),
            readers: FairLimiter::with_each(MAX_READERS_PER_SHARE, MAX_READERS),
            compressors: FairLimiter::with_each(MAX_COMPRESSORS_PER_SHARE, MAX_COMPRESSORS),
            damaged_blobs: 0.into(),
            grants: Mutex::default(),
            has_overflow: config.overflow.is_some(),
            overflow: Overflow::new(),
        })
    }

    /// Reads a few rows for a caller. Where that may wait for the disk, it holds up no other request.
    pub async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        share: ShareId,
        read: impl FnOnce(&Arc<Self>, &Snapshot) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let catalog = self.clone();
        let read = move || read(&catalog, &catalog.index.read()?);
        if self.index.exceeds_cache() { self.readers.run(share, read).await } else { read() }
    }

    /// The blobs among `wanted` that this principal has no right to.
    pub fn missing(
        &self,
        view: &impl View,
        principal: PrincipalId,
        wanted: &[BlobId],
    ) -> Result<Vec<BlobId>> {
        rights::missing(view, principal, wanted, |blob| lock(&self.grants).has(principal, blob))
    }

    /// The result under `key`. The caller gains the right to its files.
    pub fn fetch(
        self: &Arc<Self>,
        view: &impl View,
        caller: PrincipalId,
        key: Key,
    ) -> Result<Option<results::Fetched>> {
        let Some(found) = results::fetch(view, caller, key, &self.image)? else {
            return Ok(None);
        };
        self.index.touch(found.item);
        lock(&self.grants).add(caller, &found.files);
        let public = (found.item == Item::Public(key)).then_some(key);
        overflow::restore(self, view, &found.files, public)?;
        Ok(Some(found))
    }

    /// Marks a principal's right to a blob as used, and the blob's copy on the disk too.
    pub fn touch_blob(&self, principal: PrincipalId, blob: BlobId) {
        self.index.touch(Item::Right(principal, blob));
        if self.has_overflow {
            self.index.touch(Item::LocalCopy(blob));
        }
    }

    /// A blob's file, from object storage if need be. It checks no right.
    pub async fn open_blob(self: &Arc<Self>, blob: BlobId) -> Result<Option<File>> {
        if let Ok(file) = blobs::open(blob) {
            return Ok(Some(file));
        }
        let restoring = overflow::restore(self, &self.index.read()?, &[blob], None)?;
        if let Some(restoring) = restoring {
            let _ = tokio::time::timeout(RESTORE_TIMEOUT, restoring).await;
        }
        match blobs::open(blob) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => file.map(Some).with_context(|| format!("cannot open the blob {blob}")),
        }
    }

    /// Drops all that is a removed principal's own.
    pub async fn forget(&self, principal: PrincipalId) -> Result<()> {
        self.index.write(move |change| change.forget(principal)).await?;
        lock(&self.grants).forget(principal);
        Ok(())
    }

    /// Finishes the changes under way. A clean stop is recorded if the disk has room for that.
    pub fn close(&self) {
        self.index.close(blobs::has_room_to_evict().then_some(self.session));
    }
}
