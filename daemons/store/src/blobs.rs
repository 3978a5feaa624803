//! The files that hold blobs. Which exist, and who may read them, is for the index to say.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use shippy_daemon::layout;
use shippy_unit::{Blob, Digest};
use tempfile::{NamedTempFile, TempPath};

/// How much of a blob is in memory at a time.
pub const PIECE: usize = 256 << 10;

/// Runs see these files, and must learn nothing from when they were stored.
const MODIFIED: Duration = Duration::from_secs(1_000_000_000);

fn folder() -> PathBuf {
    Path::new(layout::STORE).join("blobs")
}

fn incoming_folder() -> PathBuf {
    Path::new(layout::STORE).join("incoming")
}

fn path(digest: Digest, executable: bool) -> PathBuf {
    folder().join(format!("{digest}{}", if executable { ".x" } else { "" }))
}

/// Makes the folders, and drops what a crash left half written.
pub fn prepare() -> anyhow::Result<()> {
    fs::create_dir_all(folder()).context("cannot make the folder for blobs")?;
    fs::create_dir_all(incoming_folder()).context("cannot make the folder for uploads")?;
    for entry in fs::read_dir(incoming_folder())? {
        fs::remove_file(entry?.path()).context("cannot remove an unfinished upload")?;
    }
    Ok(File::open(layout::STORE)?.sync_all()?)
}

pub fn open(digest: Digest) -> io::Result<File> {
    File::open(path(digest, false))
}

/// A file with the blob's content and mode. Hard links share their mode, so an executable blob has
/// a second copy, made when it is first wanted.
pub fn with_mode(blob: Blob) -> io::Result<PathBuf> {
    let wanted = path(blob.digest, blob.executable);
    if blob.executable && !wanted.exists() {
        let mut copy = NamedTempFile::new_in(incoming_folder())?;
        io::copy(&mut open(blob.digest)?, copy.as_file_mut())?;
        seal(copy, 0o555)?.persist(&wanted)?;
    }
    Ok(wanted)
}

pub fn remove(digest: Digest) -> io::Result<()> {
    [true, false].into_iter().try_for_each(|executable| {
        match fs::remove_file(path(digest, executable)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    })
}

/// Makes the names given by [`Arrival::install`] durable.
pub fn sync_names() -> io::Result<()> {
    File::open(folder())?.sync_all()
}

fn seal(file: NamedTempFile, mode: u32) -> io::Result<TempPath> {
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.as_file().set_modified(SystemTime::UNIX_EPOCH + MODIFIED)?;
    file.as_file().sync_all()?;
    Ok(file.into_temp_path())
}

/// A new file that no other process has had open, hashed as it is written.
pub struct Incoming {
    file: NamedTempFile,
    hasher: blake3::Hasher,
}

impl Incoming {
    pub fn new() -> io::Result<Self> {
        Ok(Self { file: NamedTempFile::new_in(incoming_folder())?, hasher: blake3::Hasher::new() })
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.file.write_all(bytes)
    }

    pub fn size(&self) -> u64 {
        self.hasher.count()
    }

    /// Puts the content on disk, or gives `None` if it has another digest.
    pub fn finish(self, digest: Digest) -> io::Result<Option<Arrival>> {
        if digest != self.hasher.finalize().into() {
            return Ok(None);
        }
        Ok(Some(Arrival { digest, size: self.size(), file: seal(self.file, 0o444)? }))
    }
}

/// Content that is on disk and has its digest. Dropping it removes the file.
pub struct Arrival {
    digest: Digest,
    size: u64,
    file: TempPath,
}

impl Arrival {
    /// Gives the file its name, and returns its digest and size. An earlier copy is replaced, so
    /// the work is the same whether or not someone else held the blob.
    pub fn install(self) -> io::Result<(Digest, u64)> {
        self.file.persist(path(self.digest, false))?;
        Ok((self.digest, self.size))
    }
}
