//! The real file system, with each file's digest remembered for as long as the file is unchanged.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use shippy_system::{image, open_regular};
use shippy_unit::{Blob, BlobId, Digest, EntryKind, ImageId};

use crate::files::kind_of;
use crate::{FileStatus, FileView, Table};

/// The resolution of file timestamps. Two changes within this interval may get the same ctime.
const TIME_RESOLUTION: Duration = Duration::from_millis(20);
/// The resolution on a file system that stores whole seconds.
const COARSE_TIME_RESOLUTION: Duration = Duration::from_secs(2);
/// Files larger than this are hashed under a lock, so that concurrent threads hash each only once.
const LARGE_BYTES: u64 = 1 << 20;

pub struct Memo(Table);

/// Identifies one version of a file. A writer can preserve size and mtime, but not inode and ctime.
fn fingerprint(file: &FileStatus) -> Digest {
    let times = [file.modified.0, file.modified.1, file.changed.0, file.changed.1];
    let words = [[file.device, file.inode, file.bytes, 0], times.map(i64::cast_unsigned)];
    Digest::of_bytes(words.map(|four| four.map(u64::to_le_bytes)).as_flattened().as_flattened())
}

/// Whether the last change is old enough that another change would get a different ctime.
fn is_settled(file: &FileStatus) -> bool {
    let (seconds, nanoseconds) = file.changed;
    let changed = SystemTime::UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32);
    changed.elapsed().is_ok_and(|age| {
        age > if nanoseconds == 0 { COARSE_TIME_RESOLUTION } else { TIME_RESOLUTION }
    })
}

impl Memo {
    pub fn over(file: File) -> Self {
        Self(Table::over(file))
    }

    /// The blob of the regular file at `path`. `metadata` must have just been read from it.
    pub fn blob(&self, path: &Path, metadata: &Metadata) -> io::Result<Blob> {
        self.content(path, &metadata.into())
    }

    /// Records the digest of a file that the caller has itself just written or linked.
    pub fn remember(&self, file: &Metadata, digest: BlobId) {
        self.set_digest(&file.into(), digest);
    }
}

impl FileView for Memo {
    fn lstat(&self, path: &Path) -> io::Result<FileStatus> {
        Ok((&path.symlink_metadata()?).into())
    }

    fn stat(&self, path: &Path) -> io::Result<FileStatus> {
        Ok((&path.metadata()?).into())
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        path.read_link()
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        path.canonicalize()
    }

    fn entries(&self, folder: &Path) -> io::Result<Vec<(OsString, EntryKind)>> {
        let entries = folder.read_dir()?;
        entries.map(|it| it.and_then(|it| Ok((it.file_name(), kind_of(it.file_type()?))))).collect()
    }

    fn content(&self, path: &Path, status: &FileStatus) -> io::Result<Blob> {
        static LOCKS: [Mutex<()>; 64] = [const { Mutex::new(()) }; 64];
        let executable = status.is_executable();
        let known =
            || self.0.get(fingerprint(status)).map(|it| Blob { digest: BlobId(it.0), executable });
        if let Some(blob) = known() {
            return Ok(blob);
        }
        let lock =
            (status.bytes > LARGE_BYTES).then(|| LOCKS[status.inode as usize % LOCKS.len()].lock());
        if let Some(blob) = lock.as_ref().and_then(|_| known()) {
            return Ok(blob);
        }
        let (file, before) = open_regular(path)?;
        let before = FileStatus::from(&before);
        let settled = is_settled(&before);
        let digest: BlobId = blake3::Hasher::new().update_reader(&file)?.finalize().into();
        if settled && fingerprint(&(&file.metadata()?).into()) == fingerprint(&before) {
            self.0.set(fingerprint(&before), Digest(digest.0));
        }
        Ok(Blob { digest, executable })
    }

    fn read_start(&self, path: &Path, limit: u64) -> Vec<u8> {
        let mut bytes = Vec::new();
        let _ = open_regular(path).and_then(|(file, _)| file.take(limit).read_to_end(&mut bytes));
        bytes
    }

    fn set_digest(&self, status: &FileStatus, digest: BlobId) {
        if status.changed.1 != 0 {
            self.0.set(fingerprint(status), Digest(digest.0));
        }
    }
}

/// The identity of this machine's system image.
pub fn system_image(memo: &Memo) -> ImageId {
    image::identify(|path| memo.content(path, &memo.stat(path).ok()?).ok())
}
