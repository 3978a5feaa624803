//! Files that are removed unless they are given a lasting name.
//!
//! The `tempfile` crate does not serve here, because it makes every path absolute. A daemon reaches
//! its files from its working directory, and may have no right to reach them from `/`.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

fn random_path(folder: &Path) -> PathBuf {
    folder.join(format!(".tmp{:x}", fastrand::u128(..)))
}

/// A new file with a random name. Keep only `path` to close the file before it is renamed.
pub struct TempFile {
    pub file: File,
    pub path: TempPath,
}

impl TempFile {
    /// The umask applies to `mode`.
    pub fn create_in(folder: &Path, mode: u32) -> io::Result<Self> {
        loop {
            let path = random_path(folder);
            match File::options().read(true).write(true).create_new(true).mode(mode).open(&path) {
                // Two processes can start with the same seed.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                file => return Ok(Self { file: file?, path: TempPath { path, persisted: false } }),
            }
        }
    }
}

/// Removes its file when it is dropped, unless [`Self::persist`] has succeeded.
pub struct TempPath {
    path: PathBuf,
    persisted: bool,
}

impl TempPath {
    /// A new hard link to `file`.
    pub fn link_in(folder: &Path, file: &Path) -> io::Result<Self> {
        let path = random_path(folder);
        fs::hard_link(file, &path).map(|()| Self { path, persisted: false })
    }

    /// Renames the file, replacing any at `to`. After an error it can be called again.
    pub fn persist(&mut self, to: &Path) -> io::Result<()> {
        fs::rename(&self.path, to).inspect(|()| self.persisted = true)
    }
}

impl AsRef<Path> for TempPath {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

impl Drop for TempPath {
    fn drop(&mut self) {
        if !self.persisted {
            // The folder's owner must clear what a crash leaves, and so clears this too.
            let _ = fs::remove_file(&self.path);
        }
    }
}
