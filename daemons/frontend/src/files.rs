//! Sending a file that the store has passed, a piece at a time.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, Stream};
use rustix::io::{ReadWriteFlags, preadv2};

const PIECE_BYTES: u64 = 256 << 10;
const MOST_SPARE: usize = 16;

pub struct Pieces {
    file: Arc<File>,
    sent: u64,
    length: u64,
}

impl Pieces {
    pub fn of(file: OwnedFd) -> io::Result<Self> {
        let file = File::from(file);
        Ok(Self { length: file.metadata()?.len(), file: Arc::new(file), sent: 0 })
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn stream(self) -> impl Stream<Item = io::Result<Bytes>> {
        stream::try_unfold(self, async |mut pieces| Ok(pieces.next().await?.map(|it| (it, pieces))))
    }

    /// What the kernel has in memory is read on the spot, and only the rest on another thread.
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let (mut length, at) = (PIECE_BYTES.min(self.length - self.sent) as usize, self.sent);
        if length == 0 {
            return Ok(None);
        }
        let mut piece = Buffer::of_at_least(length);
        let room = &mut [IoSliceMut::new(&mut piece.0[..length])];
        match preadv2(&self.file, room, at, ReadWriteFlags::NOWAIT) {
            Ok(read @ 1..) => length = read,
            _ => {
                let file = self.file.clone();
                let read = move || file.read_exact_at(&mut piece.0[..length], at).map(|()| piece);
                piece = tokio::task::spawn_blocking(read).await??;
            }
        }
        self.sent += length as u64;
        Ok(Some(Bytes::from_owner(piece).slice(..length)))
    }
}

/// A new one would have to be cleared, which costs as much as filling it. So a few are kept.
struct Buffer(Vec<u8>);

thread_local!(static SPARE: RefCell<Vec<Vec<u8>>> = RefCell::default());

impl Buffer {
    fn of_at_least(length: usize) -> Self {
        let mut bytes = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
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
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            let has_room = spare.len() < MOST_SPARE;
            spare.extend(has_room.then_some(bytes));
        });
    }
}
