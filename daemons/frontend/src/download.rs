//! A blob on its way to a caller: as it is stored, as a delta, or decompressed.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use shippy_blobs::{CHUNK_BYTES, Form, Loaded, MAX_DELTA_BYTES};
use shippy_daemon::Quotas;
use shippy_ipc::principal::ShareId;
use shippy_unit::BlobId;
use tokio::sync::Semaphore;

use crate::coding::off_thread;
use crate::files::FileChunks;

/// The memory for decompressing that one share's downloads may take together. Further ones wait.
static MEMORY: LazyLock<Quotas<Option<ShareId>>> = LazyLock::new(|| Quotas::new(64 << 20));
/// A download takes its buffers, and a window that is no larger than the blob.
const BUFFER_BYTES: u64 = 1 << 20;
const WINDOW_BYTES: u64 = 2 << 20;
/// Making a delta takes a processor, and up to 30 MiB. While others are being made, a blob goes as it is.
static DELTAS: Semaphore = Semaphore::const_new(2);

pub struct StoredBlob {
    digest: BlobId,
    file: File,
    pub form: Form,
}

pub struct Download {
    pub length: u64,
    pub chunks: BoxStream<'static, io::Result<Bytes>>,
}

impl StoredBlob {
    pub fn new(digest: BlobId, file: OwnedFd) -> io::Result<Self> {
        let file = File::from(file);
        Ok(Self { form: Form::of_file(digest, &file)?, digest, file })
    }

    /// The stored bytes, without the frame of a part that the caller has.
    pub fn into_stored(self, is_held: impl Fn(&BlobId) -> bool) -> Download {
        let (file, end) = (Arc::new(self.file), self.form.length());
        let part = self.form.part().filter(|part| self.form.is_whole() && is_held(&part.digest));
        let gap = part.map_or(end..end, |part| part.frame.clone());
        let [before, after] =
            [0..gap.start, gap.end..end].map(|range| FileChunks::within(file.clone(), range));
        let length = before.length() + after.length();
        Download { length, chunks: before.stream().chain(after.stream()).boxed() }
    }

    /// `None` if a delta would be no shorter, or there is no room to make one now.
    pub async fn delta(&self, base: Self, share: Option<ShareId>) -> Option<Download> {
        let (limit, sizes) = (self.form.length(), [self.form.size(), base.form.size()]);
        (self.form.is_packed() && sizes.iter().all(|size| *size <= MAX_DELTA_BYTES))
            .then_some(())?;
        let (making, holding) = (DELTAS.try_acquire().ok()?, MEMORY.try_take(share, limit as u32)?);
        let blob = Self::new(self.digest, self.file.try_clone().ok()?.into()).ok()?;
        let make = move || {
            let _permit = making;
            blob.load()?.delta(&base.load()?, limit).ok()
        };
        let delta = Bytes::from(off_thread(make).await.ok()??);
        let length = delta.len() as u64;
        // Copies go out, so that the delta is in memory for no longer than its permit lasts.
        let chunks = stream::iter((0..delta.len()).step_by(CHUNK_BYTES)).map(move |at| {
            let _permit = &holding;
            Ok(Bytes::copy_from_slice(&delta[at..delta.len().min(at + CHUNK_BYTES)]))
        });
        Some(Download { length, chunks: chunks.boxed() })
    }

    fn load(self) -> Option<Loaded> {
        Loaded::read(self.digest, self.form.size(), self.form.content_of(self.file).ok()?)
    }

    pub fn raw(self, share: Option<ShareId>) -> Download {
        if !self.form.is_packed() {
            return self.into_stored(|_| false);
        }
        let length = self.form.size();
        let chunks = stream::once(async move {
            let permit = MEMORY.take(share, (BUFFER_BYTES + length.min(WINDOW_BYTES)) as u32).await;
            let state = (self.form.content_of(self.file)?, length, permit);
            io::Result::Ok(stream::try_unfold(state, async |(mut content, left, permit)| {
                if left == 0 {
                    return Ok(None);
                }
                let read = off_thread(move || {
                    let mut chunk = vec![0; left.min(CHUNK_BYTES as u64) as usize];
                    // A damaged blob keeps its length, so that its reader finds a wrong digest and says so.
                    if content.read_exact(&mut chunk).is_err() {
                        content = Box::new(io::repeat(0));
                    }
                    let left = left - chunk.len() as u64;
                    Some((Bytes::from(chunk), (content, left, permit)))
                });
                read.await.map_err(|refusal| io::Error::other(refusal.msg))
            }))
        });
        Download { length, chunks: chunks.try_flatten().boxed() }
    }
}
