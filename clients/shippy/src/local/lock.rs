//! Lets two builds that need the same unit run it once. The kernel holds the locks, so none outlives
//! its holder.
//!
//! A holder may be stopped, frozen or hung, and in a PID namespace where a waiter cannot see it. So a
//! holder shows that it is at work, by a heartbeat: it makes its lock one byte longer. A waiter that
//! sees no beat runs the unit itself.

use std::fs::File;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, flock};
use shippy_unit::{Digest, RecipeId};

use super::{Store, open_shared};
use crate::logging::OrLog;
use crate::process::{is_blocked, time_of_descendants};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// A waiter gives up after this long without a beat.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);
/// A holder stops beating while its unit has used less than [`MIN_CPU_TIME`] in this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
const MIN_CPU_TIME: Duration = Duration::from_millis(200);
/// A waiter gives up after this long in any case, since a unit can also hang in a busy loop.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// A lock that is held until it is dropped. It is one byte of one file, so nothing is left to clean up.
pub struct Lock {
    _file: File,
}

/// The lock on a recipe that is being run, with its heartbeat. Held until it is dropped.
pub struct RunLock {
    stop: mpsc::Sender<()>,
    /// The thread owns the locked file.
    heartbeat: Option<JoinHandle<()>>,
}

impl RunLock {
    fn hold(file: File, mut range: flock) -> Option<Self> {
        let (stop, stopped) = mpsc::channel();
        let beat = move || {
            let (mut worked, mut when) = (Duration::ZERO, Instant::now());
            while stopped.recv_timeout(HEARTBEAT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                // A unit that waits for its output to be read may wait for ever, so it gives the lock up.
                if is_blocked(std::io::stderr()) || is_blocked(std::io::stdout()) {
                    return;
                }
                let now = time_of_descendants();
                if now.abs_diff(worked) >= MIN_CPU_TIME {
                    (worked, when) = (now, Instant::now());
                }
                if when.elapsed() < IDLE_TIMEOUT {
                    range.l_len += 1;
                    fcntl(&file, FcntlArg::F_OFD_SETLK(&range)).or_log("cannot renew a lock");
                }
            }
        };
        let heartbeat =
            thread::Builder::new().spawn(beat).or_log("cannot start a lock's heartbeat")?;
        Some(Self { stop, heartbeat: Some(heartbeat) })
    }
}

impl Drop for RunLock {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.heartbeat.take().map(JoinHandle::join);
    }
}

pub(super) fn byte_at(start: i64, kind: libc::c_int) -> flock {
    flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: start, l_len: 1, l_pid: 0 }
}

impl Store {
    fn lock_file(&self, name: Digest) -> Option<(File, flock)> {
        let start = i64::from_le_bytes(*name.0.first_chunk()?) & (i64::MAX >> 1);
        let file = open_shared(&self.folder.join("locks")).or_log("cannot open the locks")?;
        Some((file, byte_at(start, libc::F_WRLCK)))
    }

    /// Tells a lock that cannot be opened from one that is held.
    pub(super) fn check_locks(&self) -> std::io::Result<()> {
        open_shared(&self.folder.join("locks")).map(drop)
    }

    /// `None` if the lock is held. It also keeps out this process's other threads.
    pub fn try_lock(&self, name: Digest) -> Option<Lock> {
        let (file, byte) = self.lock_file(name)?;
        fcntl(&file, FcntlArg::F_OFD_SETLK(&byte)).ok().map(|_| Lock { _file: file })
    }

    /// Like [`Self::try_lock`], for work that must go on where the file system has no locks. There,
    /// everyone gets it.
    pub fn lock_unless_held(&self, name: Digest) -> Option<Lock> {
        let (file, byte) = self.lock_file(name)?;
        match fcntl(&file, FcntlArg::F_OFD_SETLK(&byte)) {
            Err(nix::Error::EAGAIN | nix::Error::EACCES) => None,
            _ => Some(Lock { _file: file }),
        }
    }

    fn awaited(recipe: RecipeId) -> Digest {
        Digest::of_value("awaited", &recipe)
    }

    /// Whether another build has waited for this recipe since its lock was last taken.
    pub fn is_awaited(&self, recipe: RecipeId) -> bool {
        self.marks().is_ok_and(|marks| marks.has(Self::awaited(recipe)))
    }

    /// Waits for whoever is at work on this recipe. `None` means going ahead without the lock.
    pub fn lock(&self, recipe: RecipeId) -> Option<RunLock> {
        let (file, byte) = self.lock_file(Digest(recipe.0))?;
        let start = Instant::now();
        let (mut length, mut last_beat) = (0, start);
        let (marks, awaited) =
            (self.marks().or_log("cannot open the marks")?, Self::awaited(recipe));
        loop {
            match fcntl(&file, FcntlArg::F_OFD_SETLK(&byte)) {
                Ok(_) => {
                    marks.has(awaited).then(|| marks.clear(awaited));
                    return RunLock::hold(file, byte);
                }
                Err(nix::Error::EAGAIN | nix::Error::EACCES) => marks.set(&[awaited], recipe),
                Err(error) => return Err(error).or_log("cannot lock a recipe"),
            }
            let mut held = byte;
            fcntl(&file, FcntlArg::F_OFD_GETLK(&mut held)).or_log("cannot inspect a lock")?;
            if held.l_len != length {
                (length, last_beat) = (held.l_len, Instant::now());
            }
            if last_beat.elapsed() > HEARTBEAT_TIMEOUT || start.elapsed() > WAIT_TIMEOUT {
                log::debug!("no longer waiting for the build that runs recipe {recipe}");
                return None;
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
}
