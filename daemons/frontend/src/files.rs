//! Streaming a file that the store has passed, in chunks.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, Stream};
use rustix::io::{ReadWriteFlags, preadv2};

const CHUNK_BYTES: u64 = 256 << 10;
const MAX_POOLED_BUFFERS: usize = 16;

pub struct FileChunks {
    file: Arc<File>,
    unsent: Range<u64>,
}

impl FileChunks {
    pub fn of(file: OwnedFd) -> io::Result<Self> {
        let file = File::from(file);
        Ok(Self { unsent: 0..file.metadata()?.len(), file: Arc::new(file) })
    }

    pub fn within(file: Arc<File>, range: Range<u64>) -> Self {
        Self { file, unsent: range }
    }

    pub fn length(&self) -> u64 {
        self.unsent.end - self.unsent.start
    }

    pub fn stream(self) -> impl Stream<Item = io::Result<Bytes>> {
        stream::try_unfold(self, async |mut chunks| Ok(chunks.next().await?.map(|it| (it, chunks))))
    }

    /// Reads from the page cache on this thread, and on another only if that would wait for the disk.
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let (mut length, at) = (CHUNK_BYTES.min(self.length()) as usize, self.unsent.start);
        if length == 0 {
            return Ok(None);
        }
        let mut chunk = Buffer::with_min_length(length);
        let buffers = &mut [IoSliceMut::new(&mut chunk.0[..length])];
        match preadv2(&self.file, buffers, at, ReadWriteFlags::NOWAIT) {
            Ok(read @ 1..) => length = read,
            _ => {
                let file = self.file.clone();
                let read = move || file.read_exact_at(&mut chunk.0[..length], at).map(|()| chunk);
                chunk = tokio::task::spawn_blocking(read).await??;
            }
        }
        self.unsent.start += length as u64;
        Ok(Some(Bytes::from_owner(chunk).slice(..length)))
    }
}

/// A pooled read buffer. A new one would have to be zeroed, which costs as much as filling it.
struct Buffer(Vec<u8>);

thread_local!(static POOL: RefCell<Vec<Vec<u8>>> = RefCell::default());

impl Buffer {
    fn with_min_length(length: usize) -> Self {
        let mut bytes = POOL.with_borrow_mut(Vec::pop).unwrap_or_default();
        bytes.reserve_exact(length.saturating_sub(bytes.len()));
        bytes.resize(length.max(bytes.len()), 0);
        Self(bytes)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let bytes = std::mem::take(&mut self.0);
        let _ = POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            let has_room = pool.len() < MAX_POOLED_BUFFERS;
            pool.extend(has_room.then_some(bytes));
        });
    }
}
