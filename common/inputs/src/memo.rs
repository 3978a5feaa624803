//! Files' digests, remembered for as long as the kernel says that the file is unchanged.

use std::fs::{File, Metadata};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};
use std::{io, path::Path};

use rustix::fs::OFlags;
use shippy_unit::{Blob, Digest};

use crate::Table;

/// A second change within this long of the first may leave a file's times as they were.
const TICK: Duration = Duration::from_millis(20);
/// The same, on a file system that keeps whole seconds.
const COARSE_TICK: Duration = Duration::from_secs(2);

const LARGE: u64 = 1 << 20;

pub struct Memo(Table);

/// Size and mtime can be kept through a change. Inode and ctime cannot.
fn stamp(file: &Metadata) -> Digest {
    let times =
        [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()].map(|time| time as u64);
    let words = [[file.dev(), file.ino(), file.size(), 0], times];
    Digest::of_bytes(words.map(|four| four.map(u64::to_le_bytes)).as_flattened().as_flattened())
}

fn is_settled(file: &Metadata) -> bool {
    let changed = SystemTime::UNIX_EPOCH
        + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
    changed.elapsed().is_ok_and(|age| age > if file.ctime_nsec() == 0 { COARSE_TICK } else { TICK })
}

/// Opens a file for reading. If it has become a pipe meanwhile, that does not block.
pub(crate) fn open_regular(path: &Path) -> io::Result<(File, Metadata)> {
    let file =
        File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() {
        Ok((file, metadata))
    } else {
        Err(io::Error::other("not a regular file"))
    }
}

pub(crate) fn is_executable(file: &Metadata) -> bool {
    file.mode() & 0o100 != 0
}

impl Memo {
    pub fn over(file: File) -> Self {
        Self(Table::over(file))
    }

    /// The regular file at `path`, which `metadata` was just read from.
    pub fn blob(&self, path: &Path, metadata: &Metadata) -> io::Result<Blob> {
        let executable = is_executable(metadata);
        if let Some(digest) = self.0.get(stamp(metadata)) {
            return Ok(Blob { digest, executable });
        }
        // Threads that need the same large file hash it once.
        static TURNS: [Mutex<()>; 64] = [const { Mutex::new(()) }; 64];
        let turn =
            (metadata.len() > LARGE).then(|| TURNS[metadata.ino() as usize % TURNS.len()].lock());
        if let Some(digest) = turn.as_ref().and_then(|_| self.0.get(stamp(metadata))) {
            return Ok(Blob { digest, executable });
        }
        let (file, before) = open_regular(path)?;
        let settled = is_settled(&before);
        let digest = blake3::Hasher::new().update_reader(&file)?.finalize().into();
        if settled && stamp(&file.metadata()?) == stamp(&before) {
            self.0.set(stamp(&before), digest);
        }
        Ok(Blob { digest, executable })
    }

    /// Records the digest of a file that the caller has itself just written or linked.
    pub fn vouch(&self, file: &Metadata, digest: Digest) {
        if file.ctime_nsec() != 0 {
            self.0.set(stamp(file), digest);
        }
    }
}
