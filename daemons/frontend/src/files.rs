//! Sending a file that the store has passed, a piece at a time.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, Stream};
use rustix::io::{ReadWriteFlags, preadv2};

const PIECE_BYTES: u64 = 128 << 10;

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
        let (mut piece, at) =
            (vec![0; PIECE_BYTES.min(self.length - self.sent) as usize], self.sent);
        if piece.is_empty() {
            return Ok(None);
        }
        match preadv2(&self.file, &mut [IoSliceMut::new(&mut piece)], at, ReadWriteFlags::NOWAIT) {
            Ok(length @ 1..) => piece.truncate(length),
            _ => {
                let file = self.file.clone();
                let read = move || file.read_exact_at(&mut piece, at).map(|()| piece);
                piece = tokio::task::spawn_blocking(read).await??;
            }
        }
        self.sent += piece.len() as u64;
        Ok(Some(piece.into()))
    }
}
