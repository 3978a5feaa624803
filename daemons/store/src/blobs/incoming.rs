//! Writing a new blob, from its first byte to its place in the folder.

use std::fs::File;
use std::io::{self, Read};

use shippy_blobs::{BlobWriter, Form, TempFile, TempPath};
use shippy_unit::BlobId;

use super::{CHUNK_BYTES, copies, ensure_room, incoming_folder, path, temp_file};

/// A new file that no other process has had open, hashed as it is written.
pub struct IncomingBlob(BlobWriter);

impl IncomingBlob {
    pub fn new() -> io::Result<Self> {
        temp_file().map(BlobWriter::new).map(Self)
    }

    /// All of `content`. `progress` is told the size of each chunk before it is written, and can refuse it.
    pub fn read<E: From<io::Error>>(
        mut content: impl Read,
        mut progress: impl FnMut(u64) -> Result<(), E>,
    ) -> Result<Self, E> {
        let (mut blob, mut chunk) = (Self::new()?, vec![0; CHUNK_BYTES]);
        while let length @ 1.. = content.read(&mut chunk)? {
            progress(length as u64)?;
            blob.append(&chunk[..length])?;
        }
        Ok(blob)
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        ensure_room(bytes.len() as u64).and_then(|()| self.0.append(bytes))
    }

    pub fn size(&self) -> u64 {
        self.0.size()
    }

    /// The file, or `None` if its content has another digest.
    pub fn checked(self, digest: BlobId) -> Option<TempFile> {
        self.0.finish(digest)
    }

    /// The bytes as they came, which are no blob's content.
    pub fn into_file(self) -> io::Result<File> {
        self.0.into_unchecked()
    }

    /// Compresses the content, or gives `None` if it has another digest. `progress` is told of each chunk.
    ///
    /// The store does all its compressing itself, in one way. So a blob's file depends on nothing but its
    /// content: a sender can neither spoil it for others nor tell from it that another has sent the blob.
    pub fn pack(self, digest: BlobId, progress: impl Fn(u64)) -> io::Result<Option<PackedBlob>> {
        let size = self.size();
        let Some(raw) = self.checked(digest) else { return Ok(None) };
        let (packed, progress) =
            (temp_file()?, |bytes| ensure_room(bytes).map(|()| progress(bytes)));
        let is_shorter = shippy_blobs::pack(&raw.file, digest, &packed.file, progress)?;
        Ok(Some(PackedBlob { digest, size, temp: if is_shorter { packed } else { raw } }))
    }

    /// Packs and syncs the content, or gives `None` if it has another digest.
    pub fn finish(self, digest: BlobId) -> io::Result<Option<ReceivedBlob>> {
        self.pack(digest, drop)?.map(PackedBlob::sync).transpose()
    }
}

/// A blob in the form in which it is kept, and not yet safe from a crash.
pub struct PackedBlob {
    digest: BlobId,
    size: u64,
    temp: TempFile,
}

impl PackedBlob {
    pub fn sync(self) -> io::Result<ReceivedBlob> {
        let Self { digest, size, temp: TempFile { file, path } } = self;
        shippy_blobs::seal(&file, false, shippy_stage::modified())?;
        file.sync_all().map(|()| ReceivedBlob { digest, size, path, is_link: false })
    }
}

/// Content that is on the disk under a temporary name, and has its digest. Dropping it removes the file.
pub struct ReceivedBlob {
    digest: BlobId,
    size: u64,
    path: TempPath,
    /// Whether it is a link to a file that the store had already.
    is_link: bool,
}

impl ReceivedBlob {
    /// The empty blob, if `digest` is its digest.
    pub fn if_empty(digest: BlobId) -> io::Result<Option<Self>> {
        if digest == BlobId::of_bytes(&[]) { IncomingBlob::new()?.finish(digest) } else { Ok(None) }
    }

    /// The blob that the store has already, if its file is on the disk and unchanged.
    pub fn from_store(digest: BlobId) -> Option<Self> {
        let path = TempPath::link_in(&incoming_folder(), &path(digest)).ok()?;
        let file = File::open(&path).ok()?;
        let form = Form::of_file(digest, &file).ok()?;
        form.is_unchanged(digest, &file).ok()?.then(|| Self {
            digest,
            size: form.size(),
            path,
            is_link: true,
        })
    }

    /// Of the content, however short its file is.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Gives the file its name, and returns its digest and size. Earlier copies go, so neither
    /// the work nor the age of a run's input shows whether someone else held the blob.
    pub fn install(mut self) -> io::Result<(BlobId, u64)> {
        // The linked file may have been damaged since, and a sound one have taken its place.
        if !(self.is_link && path(self.digest).try_exists()?) {
            self.path.persist(&path(self.digest))?;
        }
        copies::remove(self.digest)?;
        Ok((self.digest, self.size))
    }
}
