//! The file system as a unit would find it if no hit had left a file out.
//!
//! The agent answers from its registry, so a look-up downloads nothing. A wrapper has no registry, and has
//! the agent restore each file that it touches.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use nix::libc::{S_IFDIR, S_IFREG};
use shippy_inputs::{FileStatus, FileView};
use shippy_unit::{Blob, BlobId, EntryKind};

use super::resolved;
use crate::{cache::Context, process, remote::protocol::Demand};

/// No file has this device number.
const DEFERRED_DEVICE: u64 = u64::MAX;

impl Context<'_> {
    fn provide(&self, path: &Path, demand: fn(PathBuf) -> Demand) {
        if self.session.deferral.is_some()
            && let Some(real) = resolved(path)
        {
            self.insist_on(demand(real));
        }
    }

    /// A run that went on without the file could leave wrong outputs, for the next attempt to build on.
    fn insist_on(&self, demand: Demand) {
        let is_wrapper = self.deferred.is_none();
        if !self.link.demand(demand) && is_wrapper {
            self.is_abandoned.store(true, Ordering::Relaxed);
            process::kill_descendants();
        }
    }

    fn provide_if_missing(&self, path: &Path) {
        if self.session.deferral.is_some() && !path.exists() {
            self.provide(path, Demand::Path);
        }
    }

    fn status(
        &self,
        path: &Path,
        read: impl Fn() -> io::Result<FileStatus>,
    ) -> io::Result<FileStatus> {
        let found = read();
        if self.session.deferral.is_none()
            || found.as_ref().err().map(io::Error::kind) != Some(ErrorKind::NotFound)
        {
            return found;
        }
        let known = match self.deferred.map(|it| it.holder(path)) {
            // The file may have been restored since the first look.
            Some(None) => return read(),
            Some(Some((placement, inner))) => placement.kind_and_mode(&inner),
            None => None,
        };
        let Some((kind, mode)) = known else {
            self.provide(path, Demand::Path);
            return read();
        };
        let mode = mode.bits() | if kind == EntryKind::Folder { S_IFDIR } else { S_IFREG };
        let (bytes, inode, modified, changed) = Default::default();
        Ok(FileStatus {
            kind,
            mode,
            bytes,
            device: DEFERRED_DEVICE,
            inode,
            links: 1,
            modified,
            changed,
        })
    }
}

impl FileView for Context<'_> {
    fn lstat(&self, path: &Path) -> io::Result<FileStatus> {
        self.status(path, || self.store.memo.lstat(path))
    }

    fn stat(&self, path: &Path) -> io::Result<FileStatus> {
        self.status(path, || self.store.memo.stat(path))
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        self.store.memo.read_link(path)
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        self.provide_if_missing(path);
        self.store.memo.canonicalize(path)
    }

    fn entries(&self, folder: &Path) -> io::Result<Vec<(OsString, EntryKind)>> {
        self.provide(folder, Demand::Listing);
        self.store.memo.entries(folder)
    }

    fn content(&self, path: &Path, status: &FileStatus) -> io::Result<Blob> {
        let memo = &self.store.memo;
        if status.device != DEFERRED_DEVICE {
            return memo.content(path, status);
        }
        let holder = self.deferred.and_then(|it| it.holder(path));
        match holder.and_then(|(placement, inner)| placement.result.files.get(&inner).copied()) {
            Some(blob) => Ok(Blob { executable: status.is_executable(), ..blob }),
            None => memo.content(path, &memo.stat(path)?),
        }
    }

    fn read_start(&self, path: &Path, limit: u64) -> Vec<u8> {
        self.provide_if_missing(path);
        self.store.memo.read_start(path, limit)
    }

    fn set_digest(&self, status: &FileStatus, digest: BlobId) {
        self.store.memo.set_digest(status, digest);
    }

    fn before_unseen_access(&self) {
        if self.session.deferral.is_some() {
            self.insist_on(Demand::Everything);
        }
    }

    fn before_access(&self, path: &Path, is_listing: bool) {
        match is_listing {
            true => self.provide(path, Demand::Listing),
            false => self.provide_if_missing(path),
        }
    }
}
