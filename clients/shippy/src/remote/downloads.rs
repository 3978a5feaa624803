//! Downloading blobs in bundles, compressed and without what the local store holds already.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;

use anyhow::{Result, anyhow, ensure};
use shippy_api::http::{self, Bundle};
use shippy_blobs::{BlobWriter, Form};
use shippy_http::Answer;
use shippy_unit::{Blob, UnitResult};

use super::{Remote, STALL_TIMEOUT, local};

/// Decides how fast a bundle is read. Its lengths are those of the content.
pub trait Backpressure {
    fn has_room(&self, length: u64) -> bool;
    /// Waits until `length` more bytes fit. False means to stop downloading.
    async fn wait_for_room(&self, length: u64) -> bool;
    /// Called after each blob in turn, with its size, or 0 if it was missing.
    fn blob_done(&mut self, length: u64);
}

/// A blob to download.
#[derive(Debug, Clone, Copy)]
pub struct Download {
    pub blob: Blob,
    /// The `.rmeta` that it contains, if it is an `.rlib`.
    metadata: Option<Blob>,
}

impl Download {
    /// A result's files, each `.rlib` after its `.rmeta`.
    pub fn all_of(result: &UnitResult) -> Vec<Self> {
        let mut all = Vec::from_iter(result.files.iter().map(|(name, &blob)| {
            let stem = name.as_str().strip_suffix(".rlib");
            let metadata =
                stem.and_then(|stem| result.files.get(&format!("{stem}.rmeta").parse().ok()?));
            Self { blob, metadata: metadata.copied() }
        }));
        all.sort_by_key(|download| download.metadata.is_some());
        all
    }
}

/// What became of one blob of a bundle.
enum Entry {
    /// It is stored, or it was missing or bad. The number is for [`Backpressure::blob_done`].
    Done(u64),
    /// It cannot be used in the form in which it came.
    Unusable,
    /// The caller wants no more.
    Stop,
}

impl Remote {
    /// Downloads blobs in order, passing over those that are missing or bad. `None` if it did not get
    /// to the end.
    pub async fn download_many(
        &self,
        mut left: &[Download],
        backpressure: &mut impl Backpressure,
    ) -> Option<()> {
        let downloaded = self.read(async {
            let (mut pending, mut is_retry) = (self.traffic.files_pending.add(left.len()), false);
            while !left.is_empty() {
                // A blob that was unusable is asked for alone, and raw.
                let some = &left[..left.len().min(if is_retry { 1 } else { Bundle::MAX_BLOBS })];
                let asked = self.bundle_of(some, !is_retry && self.expansion_left.get() > 0);
                let mut answer = self.connection.post(http::BUNDLE, &asked, STALL_TIMEOUT).await?;
                is_retry = false;
                for &download in some {
                    match self.entry(&mut answer, download, asked.packed, backpressure).await? {
                        Entry::Done(size) => backpressure.blob_done(size),
                        Entry::Stop => return Ok(None),
                        Entry::Unusable => {
                            is_retry = true;
                            break;
                        }
                    }
                    left = &left[1..];
                    pending.decrement();
                    // The wrappers that wait for this blob are served on this thread.
                    tokio::task::yield_now().await;
                }
                if !is_retry {
                    answer.bytes(0).await?;
                }
            }
            Ok(Some(()))
        });
        downloaded.await?
    }

    fn bundle_of(&self, downloads: &[Download], packed: bool) -> Bundle {
        let (mut earlier, mut held) = (HashSet::new(), BTreeSet::new());
        for &Download { blob, metadata } in downloads {
            let is_held =
                |it: &Blob| packed && (earlier.contains(it) || self.store.holds_intact(*it));
            held.extend(metadata.filter(is_held).map(|it| it.digest));
            earlier.insert(blob);
        }
        Bundle { blobs: downloads.iter().map(|it| it.blob.digest).collect(), packed, held }
    }

    async fn entry(
        &self,
        answer: &mut Answer<'_>,
        Download { blob, metadata }: Download,
        may_be_packed: bool,
        backpressure: &impl Backpressure,
    ) -> Result<Entry> {
        let length =
            self.take(answer, 8).await?.iter().fold(0, |sum, &it| sum << 8 | u64::from(it));
        if length == Bundle::MISSING {
            return Ok(Entry::Done(0));
        }
        if !self.make_room(answer, length, backpressure).await? {
            return Ok(Entry::Stop);
        }
        let head = self.take(answer, length.min(Form::HEAD_BYTES)).await?;
        let (rest, form) = (length - head.len() as u64, Form::new(blob.digest, head, length));
        ensure!(may_be_packed || !form.is_packed(), "it compressed a blob that was asked for raw");
        let size = form.size();
        if !self.make_room(answer, size, backpressure).await? {
            return Ok(Entry::Stop);
        }
        let part = form.omitted().and(metadata).filter(|it| self.store.holds_intact(*it));
        let part = part.and_then(|it| File::open(self.store.blob_path(it)).ok());
        if form.omitted().is_some() && part.is_none() || !self.allow_expansion(size - length) {
            return Ok(Entry::Unusable);
        }
        let writer = BlobWriter::new(self.store.temporary(blob.executable).map_err(local)?);
        let receive = move |rest| writer.receive(form.content(rest, part)?, blob.digest);
        let count = |bytes| self.traffic.received.update(|received| received + bytes);
        match answer.read_on_thread(rest, count, receive).await?.map_err(local)? {
            Some(file) => self.store.put_blob(file, blob).map_err(local)?,
            None => {
                self.report_mismatch(blob).await;
                answer.resume();
            }
        }
        Ok(Entry::Done(size))
    }

    async fn take(&self, answer: &mut Answer<'_>, length: u64) -> Result<Vec<u8>> {
        answer.take(length).await.inspect(|_| self.traffic.received.update(|it| it + length))
    }

    /// False if the caller wants no more.
    async fn make_room(
        &self,
        answer: &mut Answer<'_>,
        size: u64,
        backpressure: &impl Backpressure,
    ) -> Result<bool> {
        if !backpressure.has_room(size) {
            if !backpressure.wait_for_room(size).await {
                return Ok(false);
            }
            answer.resume();
        }
        match size <= self.max_blob_bytes {
            true => Ok(true),
            false => Err(local(anyhow!("a file of {size} bytes exceeds the local store"))),
        }
    }

    /// Takes from what decompressing may still add to the disk. Once that is used up, blobs come raw.
    fn allow_expansion(&self, bytes: u64) -> bool {
        let left = self.expansion_left.get().checked_sub(bytes);
        self.expansion_left.set(left.unwrap_or(0));
        left.is_some()
    }
}
