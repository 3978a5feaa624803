//! Detects that a run may have lacked a resource. A script can mistake the resulting error for an answer, as
//! when a feature probe fails, and still succeed.

use std::path::Path;

use rustix::process::{Resource, getrlimit};
use shippy_inputs::Uncacheable;

/// With less free space, a write may have failed inside libc, where the observer cannot see it.
const MIN_FREE_BYTES: u64 = 1 << 20;
const MIN_FREE_INODES: u64 = 16;

/// Below these limits an ordinary compiler can fail, and nothing shows why.
const MIN_LIMITS: [(Resource, u64, &str); 6] = [
    (Resource::As, 4 << 30, "address space"),
    (Resource::Data, 2 << 30, "memory"),
    (Resource::Stack, 2 << 20, "the stack"),
    (Resource::Fsize, 64 << 20, "a file's size"),
    (Resource::Nofile, 256, "descriptors"),
    (Resource::Nproc, 256, "processes"),
];

/// Fails if the file system of `path`, or of its nearest existing ancestor, is nearly full.
pub fn check_disk(path: &Path) -> Result<(), Uncacheable> {
    let Some(disk) = path.ancestors().find_map(|it| rustix::fs::statvfs(it).ok()) else {
        return Ok(());
    };
    // A file system without a fixed size reports totals of zero.
    let is_full = disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_BYTES
        || disk.f_files > 0 && disk.f_ffree < MIN_FREE_INODES;
    if is_full {
        Err(Uncacheable(format!("the disk that holds {path:?} was full")))
    } else {
        Ok(())
    }
}

/// Fails if this process has a low rlimit, which a run inherits. The sandbox checks its own limits.
pub fn check_limits() -> Result<(), Uncacheable> {
    let is_low = |resource, min| getrlimit(resource).current.is_some_and(|limit| limit < min);
    match MIN_LIMITS.iter().find(|(resource, min, _)| is_low(*resource, *min)) {
        Some((.., on)) => Err(Uncacheable(format!("it ran under a low limit on {on}"))),
        None => Ok(()),
    }
}
