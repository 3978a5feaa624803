//! A file system in memory.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use shippy_inputs::{FileStatus, FileView};
use shippy_unit::{Blob, BlobId, EntryKind};

#[derive(Default)]
pub struct MemoryFiles(BTreeMap<PathBuf, Node>);

#[derive(Clone)]
pub enum Node {
    Folder,
    File(&'static str),
    Program,
    Link(&'static str),
}

impl MemoryFiles {
    /// Also makes the directories above `path`.
    pub fn add(&mut self, path: impl AsRef<Path>, node: Node) {
        let path = path.as_ref();
        self.0.extend(path.ancestors().skip(1).map(|folder| (folder.into(), Node::Folder)));
        self.0.insert(path.into(), node);
    }

    /// Follows every symlink but one in the last position.
    fn node(&self, path: &Path) -> io::Result<&Node> {
        let Some((folder, name)) = path.parent().zip(path.file_name()) else {
            return Ok(&Node::Folder);
        };
        let folder = self.canonicalize(folder)?;
        match self.0[&folder] {
            Node::Folder => self.0.get(&folder.join(name)).ok_or(ErrorKind::NotFound.into()),
            _ => Err(ErrorKind::NotADirectory.into()),
        }
    }
}

impl FileView for MemoryFiles {
    fn lstat(&self, path: &Path) -> io::Result<FileStatus> {
        let (kind, mode) = match self.node(path)? {
            Node::Folder => (EntryKind::Folder, 0o755),
            Node::File(_) => (EntryKind::File, 0o644),
            Node::Program => (EntryKind::File, 0o755),
            Node::Link(_) => (EntryKind::Link, 0o777),
        };
        let (bytes, time) = (self.read_start(path, u64::MAX).len() as u64, (1, 1));
        Ok(FileStatus {
            kind,
            mode,
            bytes,
            device: 1,
            inode: 1,
            links: 1,
            modified: time,
            changed: time,
        })
    }

    fn stat(&self, path: &Path) -> io::Result<FileStatus> {
        self.lstat(&self.canonicalize(path)?)
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        match self.node(path)? {
            Node::Link(target) => Ok(target.into()),
            _ => Err(ErrorKind::InvalidInput.into()),
        }
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        path.components().try_fold(PathBuf::new(), |mut real, part| {
            if part == Component::ParentDir {
                real.pop();
                return Ok(real);
            }
            match self.0.get(&real.join(part)).ok_or(ErrorKind::NotFound)? {
                Node::Link(target) => self.canonicalize(&real.join(target)),
                _ => Ok(real.join(part)),
            }
        })
    }

    fn entries(&self, folder: &Path) -> io::Result<Vec<(OsString, EntryKind)>> {
        let folder = self.canonicalize(folder)?;
        let paths = self.0.keys().filter(|path| path.parent() == Some(&folder));
        paths.map(|path| Ok((path.file_name().unwrap().into(), self.lstat(path)?.kind))).collect()
    }

    fn content(&self, path: &Path, status: &FileStatus) -> io::Result<Blob> {
        let digest = BlobId::of_bytes(&self.read_start(path, u64::MAX));
        Ok(Blob { digest, executable: status.is_executable() })
    }

    fn read_start(&self, path: &Path, limit: u64) -> Vec<u8> {
        match self.node(path) {
            Ok(Node::File(text)) => text.bytes().take(limit as usize).collect(),
            _ => Vec::new(),
        }
    }
}
