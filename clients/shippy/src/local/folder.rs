//! Writing inside a target directory, through no link.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, fchmod, futimens, linkat, mkdirat, openat, readlinkat, renameat,
    statat, symlinkat, unlinkat,
};
use rustix::io::Errno;
use shippy_unit::{OutputMode, RelativePath};

use super::TOUCH;
use crate::logging::OrLog;

/// An open folder. A file written here appears whole, since compilers look at their neighbours.
pub struct Folder(OwnedFd);

const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

impl Folder {
    /// The path `root` is the user's own, so links in it are followed.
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
        self.make_for(path, OutputMode::usual(true))
    }

    /// Like [`Self::make`], for a folder that is to be filled and then given `mode`.
    pub fn make_for(&self, path: &RelativePath, mode: OutputMode) -> io::Result<()> {
        let parent = self.open(&path.parent().unwrap_or_default())?;
        match mkdirat(parent.0, path.name(), Mode::from(mode.requested.bits() | 0o700)) {
            Err(Errno::EXIST) => Ok(()),
            made => Ok(made?),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    /// This folder was made under the umask, so its present mode shows what that allows.
    pub fn set_mode(&self, mode: OutputMode) -> io::Result<()> {
        let present = self.path().metadata()?.mode();
        let wanted = mode.within(shippy_unit::Mode::of(present));
        let inherited = present & Mode::SGID.bits();
        fs::set_permissions(self.path(), Permissions::from_mode(wanted.bits() | inherited))
    }

    pub fn empty(&self) -> io::Result<()> {
        shippy_record::empty_folder(&self.path())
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

    fn create(&self, name: &str, mode: OutputMode) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(openat(&self.0, name, flags, Mode::from(mode.requested.bits()))?);
        if mode.forced.bits() != 0 {
            let allowed = shippy_unit::Mode::of(file.metadata()?.mode());
            fchmod(&file, mode.within(allowed).bits().into())?;
        }
        Ok(file)
    }

    pub fn write(
        &self,
        name: &str,
        executable: bool,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<Metadata> {
        self.write_as(name, OutputMode::usual(executable), fill)
    }

    fn write_as(
        &self,
        name: &str,
        mode: OutputMode,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<Metadata> {
        let written = self.replace(name, |temporary| {
            let mut file = self.create(temporary, mode)?;
            fill(&mut file).map(|()| file)
        });
        written?.metadata()
    }

    /// Links to a file that has no other link, and gives it the mode and the time of a new one. Fails if
    /// the file has another link, or another owner or group than a new one would.
    pub fn link_alone(&self, file: &Path, name: &str, mode: OutputMode) -> io::Result<Metadata> {
        let ensure = |holds: bool| holds.then_some(()).ok_or(Errno::MLINK);
        ensure(file.symlink_metadata()?.nlink() == 1)?;
        let linked = self.replace(name, |temporary| {
            let new = self.create(temporary, mode)?.metadata()?;
            unlinkat(&self.0, temporary, AtFlags::empty())?;
            linkat(CWD, file, &self.0, temporary, AtFlags::empty())?;
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let linked = File::from(openat(&self.0, temporary, flags, Mode::empty())?);
            let found = linked.metadata()?;
            // Another build may have linked to it since the first look.
            ensure(found.nlink() == 2 && (found.uid(), found.gid()) == (new.uid(), new.gid()))?;
            linked.set_permissions(new.permissions())?;
            futimens(&linked, &TOUCH)?;
            Ok(linked)
        });
        linked?.metadata()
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
            } else if kind.is_file()
                && linkat(CWD, &path, &copy.0, &*name, AtFlags::empty()).is_err()
            {
                copy.copy(&path, &name, OutputMode::usual(false))?;
            }
        }
        Ok(())
    }

    /// Copies a file, by cloning it where the file system can.
    pub fn copy(&self, file: &Path, name: &str, mode: OutputMode) -> io::Result<Metadata> {
        self.write_as(name, mode, |copy| io::copy(&mut File::open(file)?, copy).map(drop))
    }

    /// Removes a file, if there is one.
    pub fn remove(&self, name: &str) -> io::Result<()> {
        match unlinkat(&self.0, name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            removed => Ok(removed?),
        }
    }

    /// Removes `name` only if it is a symbolic link.
    pub fn remove_link(&self, name: &str) {
        if readlinkat(&self.0, name, Vec::new()).is_ok() {
            unlinkat(&self.0, name, AtFlags::empty())
                .or_log(format_args!("cannot remove the link {name}"));
        }
    }

    pub fn symlink(&self, target: &str, name: &str) -> io::Result<()> {
        match readlinkat(&self.0, name, Vec::new()) {
            Ok(present) if present.as_bytes() == target.as_bytes() => Ok(()),
            _ => self.replace(name, |temporary| Ok(symlinkat(target, &self.0, temporary)?)),
        }
    }
}
