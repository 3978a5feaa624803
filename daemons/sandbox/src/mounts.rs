//! Mounting by descriptor, so that no path is resolved twice and no link is followed by surprise.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags};
use rustix::path::Arg;

use crate::kernel;

pub const WRITABLE: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
pub const READ_ONLY: MountAttrFlags = WRITABLE.union(MountAttrFlags::MOUNT_ATTR_RDONLY);
/// A device can still be written through this. Its mode and times cannot be changed.
pub const DEVICE: MountAttrFlags = READ_ONLY.difference(MountAttrFlags::MOUNT_ATTR_NODEV);

/// A mount that is not attached anywhere yet.
pub struct Mount(OwnedFd);

impl Mount {
    /// A new file system of this kind.
    pub fn new(kind: &str, options: &[(&str, &str)], flags: MountAttrFlags) -> io::Result<Self> {
        let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        for (name, value) in options {
            rustix::mount::fsconfig_set_string(&context, *name, *value)?;
        }
        rustix::mount::fsconfig_create(&context)?;
        Ok(Self(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?))
    }

    /// A view of what is at `path`, with all that is mounted below. If `path` ends in a link, the
    /// view is of the link itself. The empty path is `folder`.
    pub fn of(folder: impl AsFd, path: impl Arg, flags: MountAttrFlags) -> io::Result<Self> {
        let how = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_EMPTY_PATH
            | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        let view = rustix::mount::open_tree(folder, path, how)?;
        kernel::restrict_mounts(&view, flags)?;
        Ok(Self(view))
    }

    /// Attaches it over what is at `path`, following no link there, and returns its top.
    pub fn cover(self, folder: impl AsFd, path: impl Arg) -> io::Result<OwnedFd> {
        let how = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        rustix::mount::move_mount(&self.0, "", folder, path, how)?;
        Ok(self.0)
    }

    /// Attaches it at `path`, where nothing is yet, and returns its top.
    pub fn add(self, folder: impl AsFd, path: impl Arg + Copy) -> io::Result<OwnedFd> {
        use rustix::fs::FileType;
        match FileType::from_raw_mode(rustix::fs::fstat(&self.0)?.st_mode) {
            FileType::Directory => make_folder(&folder, path)?,
            // A listing shows the kind of what is under the mount.
            FileType::Symlink => rustix::fs::symlinkat(".", &folder, path)?,
            _ => rustix::fs::mknodat(&folder, path, FileType::RegularFile, Mode::empty(), 0)?,
        }
        self.cover(folder, path)
    }
}

pub fn make_folder(parent: impl AsFd, path: impl Arg) -> io::Result<()> {
    Ok(rustix::fs::mkdirat(parent, path, Mode::from_raw_mode(0o755))?)
}

/// Opens a folder below `top`, and fails if any part of `path` is a link.
pub fn open_folder(top: impl AsFd, path: impl AsRef<Path>) -> rustix::io::Result<OwnedFd> {
    open_below(top, path.as_ref(), OFlags::DIRECTORY)
}

/// `path` is relative and does not climb. It is walked by hand, since systemd's `RestrictSUIDSGID`
/// takes `openat2` away.
pub fn open_below(top: impl AsFd, path: &Path, last: OFlags) -> rustix::io::Result<OwnedFd> {
    let open = |from: BorrowedFd, name: &OsStr, flags| {
        rustix::fs::openat(from, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
    };
    let (mut names, mut folder) = (path.iter(), None::<OwnedFd>);
    let name = names.next_back().unwrap_or(".".as_ref());
    for step in names {
        let from = folder.as_ref().map_or(top.as_fd(), AsFd::as_fd);
        folder = Some(open(from, step, OFlags::PATH | OFlags::DIRECTORY)?);
    }
    open(folder.as_ref().map_or(top.as_fd(), AsFd::as_fd), name, OFlags::RDONLY | last)
}
