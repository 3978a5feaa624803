//! The file system interface used to evaluate and classify reads. [`crate::Memo`] implements it for the real
//! file system, and the tests implement it in memory.

use std::ffi::OsString;
use std::fs::{FileType, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use shippy_unit::{Blob, BlobId, EntryKind, Mode};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FileStatus {
    pub kind: EntryKind,
    /// `st_mode`, including the file type.
    pub mode: u32,
    pub bytes: u64,
    pub device: u64,
    pub inode: u64,
    pub links: u64,
    /// The mtime, in seconds and nanoseconds.
    pub modified: (i64, i64),
    /// The ctime.
    pub changed: (i64, i64),
}

impl FileStatus {
    pub fn is_file(&self) -> bool {
        self.kind == EntryKind::File
    }

    pub fn is_executable(&self) -> bool {
        self.mode & 0o100 != 0
    }

    pub fn is_read_only(&self) -> bool {
        Mode::of(self.mode).is_read_only()
    }
}

impl From<&Metadata> for FileStatus {
    fn from(file: &Metadata) -> Self {
        Self {
            kind: kind_of(file.file_type()),
            mode: file.mode(),
            bytes: file.len(),
            device: file.dev(),
            inode: file.ino(),
            links: file.nlink(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }
}

pub(crate) fn kind_of(kind: FileType) -> EntryKind {
    match kind {
        _ if kind.is_file() => EntryKind::File,
        _ if kind.is_dir() => EntryKind::Folder,
        _ if kind.is_symlink() => EntryKind::Link,
        _ => EntryKind::Other,
    }
}

pub trait FileView: Sync {
    /// Does not follow a symlink in the last position.
    fn lstat(&self, path: &Path) -> io::Result<FileStatus>;
    fn stat(&self, path: &Path) -> io::Result<FileStatus>;
    fn read_link(&self, path: &Path) -> io::Result<PathBuf>;
    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf>;
    fn entries(&self, folder: &Path) -> io::Result<Vec<(OsString, EntryKind)>>;
    /// The regular file at `path`, whose `status` has just been read.
    fn content(&self, path: &Path, status: &FileStatus) -> io::Result<Blob>;
    /// At most `limit` bytes from the start of a regular file. Empty if it cannot be read.
    fn read_start(&self, path: &Path, limit: u64) -> Vec<u8>;
    /// Caches a digest that the caller has just computed, to avoid hashing the file again.
    fn set_digest(&self, _status: &FileStatus, _digest: BlobId) {}
    /// Called while a run waits to use a path, so that a file which is only promised can be made.
    fn before_access(&self, _path: &Path, _is_listing: bool) {}
    /// Called while a run waits to do something after which its reads may go unseen.
    fn before_unseen_access(&self) {}

    /// The part of a file that is searched for the names of variables.
    fn searched_text(&self, path: &Path) -> Vec<u8> {
        self.read_start(path, 16 << 20)
    }

    /// The canonical form of `path`, or `path` itself if it cannot be resolved.
    fn real_path(&self, path: PathBuf) -> PathBuf {
        self.canonicalize(&path).unwrap_or(path)
    }

    /// Like `exists`, but also true for a dangling symlink.
    fn has_entry(&self, path: &Path) -> bool {
        self.lstat(path).is_ok()
    }

    fn exists(&self, path: &Path) -> bool {
        self.stat(path).is_ok()
    }

    fn is_file(&self, path: &Path) -> bool {
        self.stat(path).is_ok_and(|it| it.is_file())
    }

    fn is_dir(&self, path: &Path) -> bool {
        self.stat(path).is_ok_and(|it| it.kind == EntryKind::Folder)
    }

    fn is_writable(&self, path: &Path) -> bool {
        rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok()
    }

    fn is_program(&self, path: &Path) -> bool {
        self.stat(path).is_ok_and(|it| it.is_file() && it.is_executable())
    }
}
