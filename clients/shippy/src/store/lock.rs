//! Lets two builds that need the same unit run it once. The kernel holds the locks, so none can stick.

use std::{fs::File, thread, time::Duration};

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, flock};
use shippy_unit::Digest;

use super::{Store, open_shared};
use crate::process::stat_field;

const PAUSE: Duration = Duration::from_millis(10);

/// Held until it is dropped. It is one byte of one file, so nothing is left to clean up.
pub struct Lock {
    _file: File,
}

/// Whether the process has been suspended, as by Ctrl-Z.
fn is_stopped(process: libc::pid_t) -> bool {
    stat_field(process, 0).is_some_and(|state| state == "T")
}

pub(super) fn byte_at(start: i64, kind: libc::c_int) -> flock {
    flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: start, l_len: 1, l_pid: 0 }
}

impl Store {
    fn lock_file(&self, name: Digest) -> Option<(File, flock)> {
        let start = i64::from_le_bytes(*name.0.first_chunk()?) & (i64::MAX >> 1);
        Some((open_shared(&self.folder.join("locks")).ok()?, byte_at(start, libc::F_WRLCK)))
    }

    /// It also keeps out this process's other threads.
    pub fn try_lock(&self, name: Digest) -> Option<Lock> {
        let (file, byte) = self.lock_file(name)?;
        fcntl(&file, FcntlArg::F_OFD_SETLK(&byte)).ok().map(|_| Lock { _file: file })
    }

    /// Waits for whoever is running this recipe. `None` means going ahead without the lock. Any
    /// other lock that this process closes releases it.
    pub fn lock(&self, recipe: Digest) -> Option<Lock> {
        let (file, byte) = self.lock_file(recipe)?;
        loop {
            match fcntl(&file, FcntlArg::F_SETLK(&byte)) {
                Ok(_) => return Some(Lock { _file: file }),
                Err(nix::Error::EAGAIN | nix::Error::EACCES) => {}
                Err(_) => return None,
            }
            let mut holder = byte;
            if fcntl(&file, FcntlArg::F_GETLK(&mut holder)).is_err() || is_stopped(holder.l_pid) {
                return None;
            }
            thread::sleep(PAUSE);
        }
    }
}
