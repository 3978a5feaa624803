//! Writing inside a target directory, through no link.

use std::fs::{self, File, Metadata};
use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, path::Path};

use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, linkat, mkdirat, openat, readlinkat, renameat, statat, symlinkat,
    unlinkat,
};
use rustix::io::Errno;
use shippy_unit::RelativePath;

/// The umask takes the rest away, as it does for a compiler.
pub fn mode(executable: bool) -> u32 {
    if executable { 0o777 } else { 0o666 }
}

/// An open folder. A file written here appears whole, since compilers look at their neighbours.
pub struct Folder(OwnedFd);

const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

impl Folder {
    /// The way to `root` is the user's own, and may have links.
    pub fn at(root: &Path) -> io::Result<Self> {
        Ok(Self(openat(CWD, root, FOLDER, Mode::empty())?))
    }

    pub fn open(&self, path: &RelativePath) -> io::Result<Self> {
        let mut names = path.as_str().split('/');
        let step = |from: &Self, name| {
            openat(&from.0, name, FOLDER | OFlags::NOFOLLOW, Mode::empty()).map(Self)
        };
        let first = step(self, names.next().filter(|name| !name.is_empty()).unwrap_or("."))?;
        Ok(names.try_fold(first, |from, name| step(&from, name))?)
    }

    /// Makes a folder whose parent exists, unless it is there already.
    pub fn make(&self, path: &RelativePath) -> io::Result<()> {
        match mkdirat(
            self.open(&path.parent().unwrap_or_default())?.0,
            path.name(),
            Mode::from(0o777),
        ) {
            Err(Errno::EXIST) => Ok(()),
            made => Ok(made?),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    pub fn empty(&self) -> io::Result<()> {
        for entry in fs::read_dir(format!("/proc/self/fd/{}", self.0.as_raw_fd()))? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                fs::remove_dir_all(entry.path())?
            } else {
                fs::remove_file(entry.path())?
            }
        }
        Ok(())
    }

    /// Has `create` make an entry under a name of its own, and then moves that over `name`.
    fn replace<T>(&self, name: &str, create: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
        let temporary = format!(".shippy-{:016x}", fastrand::u64(..));
        let made = create(&temporary)
            .and_then(|made| Ok(renameat(&self.0, &temporary, &self.0, name).map(|()| made)?));
        // A rename between two links to one file leaves both.
        let _ = unlinkat(&self.0, &temporary, AtFlags::empty());
        made
    }

    pub fn write(
        &self,
        name: &str,
        executable: bool,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<Metadata> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let written = self.replace(name, |temporary| {
            let mut file =
                File::from(openat(&self.0, temporary, flags, Mode::from(mode(executable)))?);
            fill(&mut file).map(|()| file)
        });
        written?.metadata()
    }

    pub fn link(&self, file: &Path, name: &str) -> io::Result<Metadata> {
        self.replace(name, |temporary| {
            Ok(linkat(CWD, file, &self.0, temporary, AtFlags::empty())?)
        })?;
        file.symlink_metadata()
    }

    /// Gives this folder a copy of `tree`, which appears whole. Only folders and files are copied.
    pub fn adopt(&self, tree: &Path, name: &str) -> io::Result<()> {
        self.replace(name, |temporary| self.copy_tree(tree, temporary))
    }

    fn copy_tree(&self, tree: &Path, name: &str) -> io::Result<()> {
        let name = name.parse().map_err(io::Error::other)?;
        let copy = self.make(&name).and_then(|()| self.open(&name))?;
        for entry in tree.read_dir()? {
            let entry = entry?;
            let (path, kind, name) = (entry.path(), entry.file_type()?, entry.file_name());
            let name = name.to_string_lossy();
            if kind.is_dir() {
                copy.copy_tree(&path, &name)?;
            } else if kind.is_file() && copy.link(&path, &name).is_err() {
                copy.copy(&path, &name, false)?;
            }
        }
        Ok(())
    }

    /// A clone, where the file system has those.
    pub fn copy(&self, file: &Path, name: &str, executable: bool) -> io::Result<Metadata> {
        self.write(name, executable, |copy| io::copy(&mut File::open(file)?, copy).map(drop))
    }

    /// Leaves anything that is not a link.
    pub fn remove_link(&self, name: &str) {
        if readlinkat(&self.0, name, Vec::new()).is_ok() {
            let _ = unlinkat(&self.0, name, AtFlags::empty());
        }
    }

    pub fn symlink(&self, target: &str, name: &str) -> io::Result<()> {
        match readlinkat(&self.0, name, Vec::new()) {
            Ok(present) if present.as_bytes() == target.as_bytes() => Ok(()),
            _ => self.replace(name, |temporary| Ok(symlinkat(target, &self.0, temporary)?)),
        }
    }
}
