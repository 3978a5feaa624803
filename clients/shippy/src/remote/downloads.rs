//! Downloading blobs in bundles, compressed and without what the local store holds already.

use std::fs::File;
use std::io::Read;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use shippy_api::http::{self, Bundle};
use shippy_blobs::{BlobWriter, Form, Loaded};
use shippy_http::Answer;
use shippy_unit::Blob;
use tokio::sync::SemaphorePermit;

use super::{Remote, STALL_TIMEOUT, local};

/// Above this many bytes a second, the box takes longer to make a delta than to send the whole blob.
const MAX_RATE_FOR_DELTAS: f64 = 25e6;
/// A shorter download says too little about the link.
const MIN_MEASURED_BYTES: u64 = 512 << 10;

/// A smaller blob is stored in less time than it takes to wake another thread.
const MAX_INLINE_BYTES: u64 = 64 << 10;

/// Decides how fast a bundle is read. Its lengths are those of the content.
pub trait Backpressure {
    fn has_room(&self, length: u64) -> bool;
    /// Waits until `length` more bytes fit. False means to stop downloading.
    async fn wait_for_room(&self, length: u64) -> bool;
    /// Called after each blob in turn, with its size, or 0 if it was missing.
    fn blob_done(&mut self, length: u64);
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
    /// Downloads blobs in order, passing over those that are missing or bad. After a break it asks for
    /// those that are left. `None` if it did not get to the end.
    pub async fn download_many(
        &self,
        mut left: &[Blob],
        backpressure: &mut impl Backpressure,
    ) -> Option<()> {
        let downloaded = self.read(async {
            let (mut pending, mut is_retry) = (self.traffic.files_pending.add(left.len()), false);
            let mut broken = None;
            'bundles: while !left.is_empty() {
                let was_retry = std::mem::take(&mut is_retry);
                let (asked, _permit) = self.next_bundle(left, was_retry);
                let mut answer = self
                    .connection
                    .post_after(broken.take(), http::BUNDLE, &asked, STALL_TIMEOUT)
                    .await?;
                let (began, received) = (Instant::now(), self.traffic.received.get());
                for &blob in &left[..asked.blobs.len()] {
                    match self.entry(&mut answer, blob, asked.packed, backpressure).await {
                        Ok(Entry::Done(size)) => backpressure.blob_done(size),
                        Ok(Entry::Stop) => return Ok(None),
                        Ok(Entry::Unusable) => {
                            is_retry = true;
                            break;
                        }
                        Err(error) => {
                            (broken, is_retry) =
                                (Some(answer.after_break(error).await?), was_retry);
                            continue 'bundles;
                        }
                    }
                    answer.reset_repeats();
                    left = &left[1..];
                    pending.decrement();
                    // The wrappers that wait for this blob are served on this thread.
                    tokio::task::yield_now().await;
                }
                if !is_retry {
                    answer.end().await?;
                }
                let received = self.traffic.received.get() - received;
                if received >= MIN_MEASURED_BYTES && asked.bases.is_empty() {
                    let rate = received as f64 / began.elapsed().as_secs_f64();
                    self.wants_deltas.set(Some(rate < MAX_RATE_FOR_DELTAS));
                }
            }
            Ok(Some(()))
        });
        downloaded.await?
    }

    /// A request for the first of these blobs, and its permit if it asks for deltas.
    fn next_bundle(&self, blobs: &[Blob], is_retry: bool) -> (Bundle, Option<SemaphorePermit<'_>>) {
        // A blob that was unusable is asked for alone, and raw.
        let mut blobs = &blobs[..blobs.len().min(if is_retry { 1 } else { Bundle::MAX_BLOBS })];
        if is_retry || self.expansion_left.get() == 0 {
            let blobs = blobs.iter().map(|blob| blob.digest).collect();
            return (Bundle { blobs, ..Bundle::default() }, None);
        }
        let mut related = self.related.borrow_mut();
        // What comes before the second program measures the link, if enough programs follow.
        let programs =
            Vec::from_iter((0..blobs.len()).filter(|&at| related.is_program(&blobs[at])));
        if let (None, [_, second, _, ..]) = (self.wants_deltas.get(), &programs[..]) {
            blobs = &blobs[..*second];
            // If that turns out too short to tell, it is not tried again.
            self.wants_deltas.set(Some(false));
        }
        let permit = self.with_deltas.try_acquire().ok();
        let deltas = permit.is_some() && self.wants_deltas.get() == Some(true);
        let bundle = related.bundle(blobs, deltas, |blob| self.store.holds_intact(blob));
        let permit = permit.filter(|_| !bundle.bases.is_empty());
        (bundle, permit)
    }

    async fn entry(
        &self,
        answer: &mut Answer<'_>,
        blob: Blob,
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
        let other = self.open_related(blob, &form);
        if form.needs().is_some() && other.is_none() || !self.allow_expansion(size - length) {
            return Ok(Entry::Unusable);
        }
        let is_small = size <= MAX_INLINE_BYTES && form.base().is_none();
        let writer = BlobWriter::new(self.store.temporary(blob.executable).map_err(local)?);
        let receive = move |rest: &mut (dyn Read + Send)| match (form.base(), other) {
            (Some(digest), Some(base)) => {
                match Loaded::read(digest, base.metadata()?.len(), base) {
                    Some(base) => writer.receive(form.delta_content(rest, &base)?, blob.digest),
                    None => Ok(None),
                }
            }
            (_, part) => writer.receive(form.content(rest, part)?, blob.digest),
        };
        let received = if is_small {
            receive(&mut &self.take(answer, rest).await?[..])
        } else {
            let count = |bytes| self.traffic.received.update(|received| received + bytes);
            answer.read_on_thread(rest, count, |mut rest| receive(&mut rest)).await?
        };
        match received.map_err(local)? {
            Some(file) => self.store.put_blob(file, blob).map_err(local)?,
            None => {
                self.report_mismatch(blob).await;
                answer.resume();
            }
        }
        Ok(Entry::Done(size))
    }

    /// The stored blob that `form` needs, if it is one that a request can have named.
    fn open_related(&self, blob: Blob, form: &Form) -> Option<File> {
        let related = self.related.borrow();
        let other = related.metadata_of(blob).or(related.base_of(blob));
        let other =
            other.filter(|it| form.needs() == Some(it.digest) && self.store.holds_intact(*it));
        File::open(self.store.blob_path(other?)).ok()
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
