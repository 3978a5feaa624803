//! Finding what the umask allows, and changing it for a second run.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::{io, path::Path};

use shippy_inputs::own_umask;
use shippy_unit::Mode;

/// The bits that a new file in this folder can have. A default ACL takes the umask's place, and some file
/// systems have modes of their own, so this makes a file to find out.
pub(super) fn allowed_in(folder: &Path) -> io::Result<Mode> {
    let path = folder.join(format!(".shippy-{:016x}", fastrand::u64(..)));
    match File::options().write(true).create_new(true).mode(0o777).open(&path) {
        Ok(file) => {
            let found = file.metadata();
            // NFS keeps a removed file under another name for as long as it is open.
            drop(file);
            fs::remove_file(path).and(found).map(|file| Mode::of(file.mode()))
        }
        Err(_) => own_umask().map(Mode::complement),
    }
}

/// Gives this process, and so the runs that it starts, another umask until it is dropped.
pub struct OtherUmask(rustix::fs::Mode);

impl OtherUmask {
    /// Masks each of the group's and others' bits exactly if the first run was `allowed` it, so that one of
    /// the two runs shows whether it was asked for.
    pub(super) fn set(allowed: Mode) -> Self {
        Self(rustix::process::umask((allowed.bits() & 0o077).into()))
    }
}

impl Drop for OtherUmask {
    fn drop(&mut self) {
        rustix::process::umask(self.0);
    }
}
