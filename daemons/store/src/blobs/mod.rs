//! The files that hold blobs, each packed if that makes it shorter. Which exist, and who may read them, is
//! for the index to say.

pub mod copies;
mod incoming;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use shippy_blobs::{Form, TempFile};
use shippy_daemon::layout;
use shippy_stage::modified;
use shippy_unit::BlobId;

pub use incoming::{IncomingBlob, ReceivedBlob};
pub use shippy_blobs::CHUNK_BYTES;

const MAX_RESERVED_BYTES: u64 = 256 << 20;

fn folder() -> PathBuf {
    Path::new(layout::STORE).join("blobs")
}

fn incoming_folder() -> PathBuf {
    Path::new(layout::STORE).join("incoming")
}

fn path(digest: BlobId) -> PathBuf {
    folder().join(digest.to_string())
}

/// Makes the folders, and drops what a crash left half written.
pub fn prepare() -> anyhow::Result<()> {
    for folder in [folder(), incoming_folder(), copies::folder(false), copies::folder(true)] {
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    for entry in fs::read_dir(incoming_folder())? {
        fs::remove_file(entry?.path()).context("cannot remove an unfinished upload")?;
    }
    Ok(File::open(layout::STORE)?.sync_all()?)
}

/// The digest of every file that has a blob's name.
pub fn all() -> io::Result<impl Iterator<Item = BlobId>> {
    Ok(fs::read_dir(folder())?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()))
}

/// Whether a blob's file is there with its content. Copies with other content are removed. An error says
/// nothing about the file.
pub fn is_intact(digest: BlobId) -> io::Result<bool> {
    let content = || open_with_form(digest).and_then(|(file, form)| form.content_of(file));
    Ok(is_unchanged(digest)?
        && if_readable(content().and_then(shippy_blobs::hash))? == Some(digest))
}

/// Like [`is_intact`], but it decompresses nothing. Whoever does that checks the digest.
pub fn is_unchanged(digest: BlobId) -> io::Result<bool> {
    copies::drop_damaged(digest)?;
    let unchanged =
        open_with_form(digest).and_then(|(file, form)| form.is_unchanged(digest, &file));
    Ok(if_readable(unchanged)? == Some(true))
}

/// The blobs that fail a check, which is [`is_intact`] or [`is_unchanged`].
pub fn damaged(
    blobs: impl IntoIterator<Item = BlobId>,
    is_sound: fn(BlobId) -> io::Result<bool>,
) -> anyhow::Result<Vec<BlobId>> {
    let mut damaged = Vec::new();
    for blob in blobs {
        match is_sound(blob).with_context(|| format!("cannot check the blob {blob}"))? {
            true => restore_time(blob),
            false => damaged.push(blob),
        }
    }
    Ok(damaged)
}

/// `None` if a file is at fault, and an error only if this process is short of something.
fn if_readable<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    match read.as_ref().err().and_then(io::Error::raw_os_error) {
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => read.map(Some),
        _ => Ok(read.ok()),
    }
}

/// Whether a blob's file is there with the size and time that it was given. Any write changes the time.
pub fn looks_untouched(digest: BlobId, size: u64) -> bool {
    open_with_form(digest).is_ok_and(|(file, form)| {
        let time = file.metadata().and_then(|it| it.modified());
        form.is_whole() && form.size() == size && time.is_ok_and(|time| time == modified())
    })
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

/// A blob's file, which may be packed.
pub fn open(digest: BlobId) -> io::Result<File> {
    File::open(path(digest))
}

pub fn open_with_form(digest: BlobId) -> io::Result<(File, Form)> {
    let file = open(digest)?;
    Form::of_file(digest, &file).map(|form| (file, form))
}

pub fn remove(digest: BlobId) -> io::Result<()> {
    copies::remove(digest).and_then(|()| remove_if_present(&path(digest)))
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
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
