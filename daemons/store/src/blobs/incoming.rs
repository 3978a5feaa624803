//! Writing a new blob, from its first byte to its place in the folder.

use std::io;

use shippy_blobs::{BlobWriter, TempFile, TempPath};
use shippy_unit::BlobId;

use super::{ensure_room, path, remove_copy, seal, temp_file};

/// A new file that no other process has had open, hashed as it is written.
pub struct IncomingBlob(BlobWriter);

impl IncomingBlob {
    pub fn new() -> io::Result<Self> {
        temp_file().map(BlobWriter::new).map(Self)
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        ensure_room(bytes.len() as u64).and_then(|()| self.0.append(bytes))
    }

    pub fn size(&self) -> u64 {
        self.0.size()
    }

    /// Syncs the content to the disk, or gives `None` if it has another digest.
    pub fn finish(self, digest: BlobId) -> io::Result<Option<ReceivedBlob>> {
        let size = self.size();
        let Some(TempFile { file, path }) = self.0.finish(digest) else { return Ok(None) };
        seal(&file, false).map(|()| Some(ReceivedBlob { digest, size, path }))
    }
}

/// Content that is on the disk under a temporary name, and has its digest. Dropping it removes the file.
pub struct ReceivedBlob {
    digest: BlobId,
    size: u64,
    path: TempPath,
}

impl ReceivedBlob {
    /// The empty blob, if `digest` is its digest.
    pub fn if_empty(digest: BlobId) -> io::Result<Option<Self>> {
        if digest == BlobId::of_bytes(&[]) { IncomingBlob::new()?.finish(digest) } else { Ok(None) }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Gives the file its name, and returns its digest and size. Earlier copies go, so neither
    /// the work nor the age of a run's input shows whether someone else held the blob.
    pub fn install(mut self) -> io::Result<(BlobId, u64)> {
        self.path.persist(&path(self.digest, false))?;
        remove_copy(self.digest, true)?;
        Ok((self.digest, self.size))
    }
}
