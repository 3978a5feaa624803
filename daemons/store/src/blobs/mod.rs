//! The files that hold blobs. Which exist, and who may read them, is for the index to say.

mod incoming;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use shippy_blobs::TempFile;
use shippy_daemon::layout;
use shippy_stage::modified;
use shippy_unit::{Blob, BlobId};

pub use incoming::{IncomingBlob, ReceivedBlob};

/// How much of a blob is in memory at a time.
pub const CHUNK_BYTES: usize = 256 << 10;

const EXECUTABLE_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_RESERVED_BYTES: u64 = 256 << 20;

fn folder() -> PathBuf {
    Path::new(layout::STORE).join("blobs")
}

fn incoming_folder() -> PathBuf {
    Path::new(layout::STORE).join("incoming")
}

/// Hard links share their mode, so a blob that a run must execute has a second copy here.
fn executables_folder() -> PathBuf {
    Path::new(layout::STORE).join("executables")
}

fn path(digest: BlobId, executable: bool) -> PathBuf {
    if executable { executables_folder() } else { folder() }.join(digest.to_string())
}

/// Makes the folders, and drops what a crash left half written.
pub fn prepare() -> anyhow::Result<()> {
    for folder in [folder(), incoming_folder(), executables_folder()] {
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    for entry in fs::read_dir(incoming_folder())? {
        fs::remove_file(entry?.path()).context("cannot remove an unfinished upload")?;
    }
    Ok(File::open(layout::STORE)?.sync_all()?)
}

/// Removes the executable copies that no stage has used lately. Linking one renews its ctime.
pub fn drop_idle_executables() -> io::Result<()> {
    for entry in fs::read_dir(executables_folder())? {
        let (file, path) = entry.and_then(|entry| Ok((entry.metadata()?, entry.path())))?;
        let used = SystemTime::UNIX_EPOCH + Duration::from_secs(file.ctime().unsigned_abs());
        if file.nlink() == 1 && used.elapsed().is_ok_and(|idle| idle > EXECUTABLE_IDLE_TIMEOUT) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// The digest of every file that has a blob's name.
pub fn all() -> io::Result<impl Iterator<Item = BlobId>> {
    Ok(fs::read_dir(folder())?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()))
}

/// Whether a blob's file is there with its content. An executable copy with other content is removed,
/// and the next run that needs one makes it again. An error says nothing about the file.
pub fn is_intact(digest: BlobId) -> io::Result<bool> {
    let matches = |executable| match shippy_blobs::hash_file(&path(digest, executable)) {
        Err(error) if is_shortage(&error) => Err(error),
        hash => Ok(hash.is_ok_and(|hash| hash == digest)),
    };
    if path(digest, true).try_exists()? && !matches(true)? {
        remove_copy(digest, true)?;
    }
    matches(false)
}

/// The blobs that are not [intact](is_intact).
pub fn damaged(blobs: impl IntoIterator<Item = BlobId>) -> anyhow::Result<Vec<BlobId>> {
    let mut damaged = Vec::new();
    for blob in blobs {
        match is_intact(blob).with_context(|| format!("cannot check the blob {blob}"))? {
            true => restore_time(blob),
            false => damaged.push(blob),
        }
    }
    Ok(damaged)
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

/// Whether a blob's file is there with the size and time that it was given. Any write changes the time.
pub fn looks_untouched(digest: BlobId, size: u64) -> bool {
    let file = path(digest, false).metadata();
    file.is_ok_and(|it| it.len() == size && it.modified().is_ok_and(|time| time == modified()))
}

/// Gives an intact blob's file its fixed time again, which restoring a backup can change.
fn restore_time(digest: BlobId) {
    // A failure costs only hashing the blob again.
    let _ = open(digest).and_then(|file| match file.metadata()?.modified()? == modified() {
        true => Ok(()),
        false => file.set_modified(modified()),
    });
}

/// The disk's free bytes, and how many of those are kept for the index to record removals.
fn free_and_reserved() -> io::Result<(u64, u64)> {
    let disk = rustix::fs::statvfs(layout::STORE)?;
    Ok((disk.f_bavail * disk.f_frsize, MAX_RESERVED_BYTES.min(disk.f_blocks * disk.f_frsize / 8)))
}

/// Fails as a full disk would, unless `bytes` more still leave the reserve.
pub fn ensure_room(bytes: u64) -> io::Result<()> {
    let (free, reserve) = free_and_reserved()?;
    if free >= reserve + bytes { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
}

/// Whether the index has room to record evictions, which may use most of the reserve.
pub fn has_room_to_evict() -> bool {
    free_and_reserved().is_ok_and(|(free, reserve)| free >= reserve / 8)
}

pub fn open(digest: BlobId) -> io::Result<File> {
    File::open(path(digest, false))
}

/// The path of a file with the blob's content and mode. An executable copy is made if there is none.
pub fn with_mode(blob: Blob) -> io::Result<PathBuf> {
    let wanted = path(blob.digest, blob.executable);
    if blob.executable && !wanted.exists() {
        let mut copy = temp_file()?;
        io::copy(&mut open(blob.digest)?, &mut copy.file)?;
        seal(&copy.file, true).and_then(|()| copy.path.persist(&wanted))?;
    }
    Ok(wanted)
}

pub fn remove(digest: BlobId) -> io::Result<()> {
    remove_copy(digest, true).and_then(|()| remove_copy(digest, false))
}

fn remove_copy(digest: BlobId, executable: bool) -> io::Result<()> {
    match fs::remove_file(path(digest, executable)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Makes the names given by [`ReceivedBlob::install`] durable.
pub fn sync_names() -> io::Result<()> {
    File::open(folder())?.sync_all()
}

fn temp_file() -> io::Result<TempFile> {
    TempFile::create_in(&incoming_folder(), 0o644)
}

fn seal(file: &File, executable: bool) -> io::Result<()> {
    shippy_blobs::seal(file, executable, modified()).and_then(|()| file.sync_all())
}
