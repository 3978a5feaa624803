//! Signs that a run was short of something. A script may take that for an answer, as when a feature
//! probe fails, and still succeed.

use std::path::Path;

use rustix::process::{Resource, getrlimit};

use shippy_inputs::Reason;

/// With less free than this, a write may have failed inside the C library, where nothing sees it.
const LEAST_BYTES: u64 = 1 << 20;
const LEAST_FILES: u64 = 16;

/// Below these limits an ordinary compiler can fail, and nothing shows why.
const LEAST: [(Resource, u64, &str); 6] = [
    (Resource::As, 4 << 30, "address space"),
    (Resource::Data, 2 << 30, "memory"),
    (Resource::Stack, 2 << 20, "the stack"),
    (Resource::Fsize, 64 << 20, "a file's size"),
    (Resource::Nofile, 256, "descriptors"),
    (Resource::Nproc, 256, "processes"),
];

/// For the file system that has this path, or would have it.
pub fn check_disk(path: &Path) -> Result<(), Reason> {
    let Some(disk) = path.ancestors().find_map(|it| rustix::fs::statvfs(it).ok()) else {
        return Ok(());
    };
    // A file system without a fixed size counts none at all.
    let is_full = disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < LEAST_BYTES
        || disk.f_files > 0 && disk.f_ffree < LEAST_FILES;
    if is_full { Err(Reason(format!("the disk that holds {path:?} was full"))) } else { Ok(()) }
}

/// For this process's limits, which a run inherits. The sandbox watches its own.
pub fn check_limits() -> Result<(), Reason> {
    let is_low = |resource, least| getrlimit(resource).current.is_some_and(|limit| limit < least);
    match LEAST.iter().find(|(resource, least, _)| is_low(*resource, *least)) {
        Some((.., on)) => Err(Reason(format!("it ran under a low limit on {on}"))),
        None => Ok(()),
    }
}
