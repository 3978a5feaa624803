//! Removes a run's files, even from directories that it made read-only.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::{io, path::Path};

/// Empties a directory and gives its owner full access to it. Symlinks inside are not followed.
pub fn empty_folder(folder: &Path) -> io::Result<()> {
    let mode = folder.metadata()?.permissions().mode();
    if mode & 0o700 != 0o700 {
        fs::set_permissions(folder, Permissions::from_mode(mode | 0o700))?;
    }
    folder.read_dir()?.try_for_each(|entry| remove_tree(&entry?.path()))
}

pub fn remove_tree(path: &Path) -> io::Result<()> {
    if !path.symlink_metadata()?.is_dir() {
        return fs::remove_file(path);
    }
    fs::remove_dir_all(path).or_else(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => empty_folder(path).and_then(|()| fs::remove_dir(path)),
        _ => Err(error),
    })
}
