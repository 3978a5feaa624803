//! A blob on its way to a caller: as it is stored, or decompressed.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use shippy_blobs::{CHUNK_BYTES, Form};
use shippy_daemon::Quotas;
use shippy_ipc::principal::ShareId;
use shippy_unit::BlobId;

use crate::coding::off_thread;
use crate::files::FileChunks;

/// The memory for decompressing that one share's downloads may take together. Further ones wait.
static MEMORY: LazyLock<Quotas<Option<ShareId>>> = LazyLock::new(|| Quotas::new(64 << 20));
/// A download takes its buffers, and a window that is no larger than the blob.
const BUFFER_BYTES: u64 = 1 << 20;
const WINDOW_BYTES: u64 = 2 << 20;

pub struct StoredBlob {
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
        Ok(Self { form: Form::of_file(digest, &file)?, file })
    }

    /// The stored bytes, without the frame of a part that the caller has.
    pub fn as_stored(self, is_held: impl Fn(&BlobId) -> bool) -> Download {
        let (file, end) = (Arc::new(self.file), self.form.length());
        let part = self.form.part().filter(|part| self.form.is_whole() && is_held(&part.digest));
        let gap = part.map_or(end..end, |part| part.frame.clone());
        let [before, after] =
            [0..gap.start, gap.end..end].map(|range| FileChunks::within(file.clone(), range));
        let length = before.length() + after.length();
        Download { length, chunks: before.stream().chain(after.stream()).boxed() }
    }

    pub fn raw(self, share: Option<ShareId>) -> Download {
        if !self.form.is_packed() {
            return self.as_stored(|_| false);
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
