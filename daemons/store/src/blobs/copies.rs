//! Short-lived copies of blobs, decompressed and with the mode that a run needs.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use shippy_daemon::layout;
use shippy_stage::{StoredFile, modified};
use shippy_unit::{Blob, BlobId};

use super::{IncomingBlob, if_readable, open_with_form, remove_if_present};

const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

/// Hard links share their mode, so each mode has its own copies.
pub(super) fn folder(executable: bool) -> PathBuf {
    Path::new(layout::STORE).join(if executable { "executables" } else { "unpacked" })
}

fn paths(digest: BlobId) -> [PathBuf; 2] {
    [false, true].map(|executable| folder(executable).join(digest.to_string()))
}

/// A file with the blob's content and mode. A copy is made if need be.
pub fn with_mode(Blob { digest, executable }: Blob) -> io::Result<StoredFile> {
    let wanted = folder(executable).join(digest.to_string());
    // Setting its time renews its ctime, so that it stays until the caller has used it.
    if let Ok(file) =
        File::open(&wanted).and_then(|copy| copy.set_modified(modified()).map(|()| copy))
    {
        return Ok(StoredFile { file, path: wanted });
    }
    let (file, form) = open_with_form(digest)?;
    if !executable && !form.is_packed() {
        return Ok(StoredFile { file, path: super::path(digest) });
    }
    let copy = IncomingBlob::read(form.content_of(file)?, |_| io::Result::Ok(()))?.checked(digest);
    let mut copy = copy.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "it is damaged"))?;
    // It is not synced, since a copy is hashed before each later run.
    shippy_blobs::seal(&copy.file, executable, modified())?;
    copy.file.rewind()?;
    copy.path.persist(&wanted)?;
    Ok(StoredFile { file: copy.file, path: wanted })
}

/// Removes the copies that no stage has used lately. Linking one renews its ctime.
pub fn drop_idle() -> io::Result<()> {
    for entry in fs::read_dir(folder(false))?.chain(fs::read_dir(folder(true))?) {
        let entry = entry?;
        let Ok(file) = entry.metadata() else { continue };
        let used = SystemTime::UNIX_EPOCH + Duration::from_secs(file.ctime().unsigned_abs());
        if file.nlink() == 1 && used.elapsed().is_ok_and(|idle| idle > IDLE_TIMEOUT) {
            remove_if_present(&entry.path())?;
        }
    }
    Ok(())
}

/// Removes a blob's copies that have other content. The next run that needs one makes it again.
pub(super) fn drop_damaged(digest: BlobId) -> io::Result<()> {
    for path in paths(digest) {
        if path.try_exists()? && if_readable(shippy_blobs::hash_file(&path))? != Some(digest) {
            remove_if_present(&path)?;
        }
    }
    Ok(())
}

pub(super) fn remove(digest: BlobId) -> io::Result<()> {
    paths(digest).iter().try_for_each(|path| remove_if_present(path))
}
