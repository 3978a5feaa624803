//! Writing inside a target directory, through no link.

use std::fs::{self, File, Metadata};
use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, path::Path};

use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, linkat, mkdirat, openat, readlinkat, renameat, symlinkat, unlinkat,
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

    pub fn symlink(&self, target: &str, name: &str) -> io::Result<()> {
        match readlinkat(&self.0, name, Vec::new()) {
            Ok(present) if present.as_bytes() == target.as_bytes() => Ok(()),
            _ => self.replace(name, |temporary| Ok(symlinkat(target, &self.0, temporary)?)),
        }
    }
}
