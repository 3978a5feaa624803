//! Finding what the umask allows, and changing it for a second run.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::{io, path::Path};

use shippy_inputs::own_umask;
use shippy_unit::Mode;

/// The permission bits that a new file in this directory can have. This creates a file to find out, because a
/// default ACL overrides the umask and some file systems impose their own modes.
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

/// Changes the umask of this process, and so of the runs that it starts, until it is dropped.
pub struct UmaskGuard(rustix::fs::Mode);

impl UmaskGuard {
    /// Inverts the first run's umask for group and others, so that each bit is permitted in one of the two
    /// runs, which shows whether the program requested it.
    pub(super) fn set(allowed: Mode) -> Self {
        Self(rustix::process::umask((allowed.bits() & 0o077).into()))
    }
}

impl Drop for UmaskGuard {
    fn drop(&mut self) {
        rustix::process::umask(self.0);
    }
}
