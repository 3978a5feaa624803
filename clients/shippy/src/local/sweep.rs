//! Keeps the local store within its bound, by evicting the results that were used longest ago.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use shippy_unit::{Digest, UnitResult};

use super::{
    ANSWERS, BLOBS, BUILDS, EDITS, Entry, RECIPES, RESULTS, SNAPSHOTS, Store, TEMPORARY, age,
    open_shared, read_record,
};
use crate::logging::OrLog;

/// The store's size is at most the length of this file, in blocks. Appending adds to it without a lock.
const USAGE: &str = "usage";
const BLOCK: u64 = 16 << 10;
/// A file that no result names may belong to one that is being written, until it is this old.
const IN_FLIGHT: Duration = Duration::from_secs(600);

fn blocks(bytes: u64) -> u64 {
    bytes.div_ceil(BLOCK)
}

/// What a file takes on a usual file system.
fn disk_usage(file: &Metadata) -> u64 {
    file.len().next_multiple_of(4096)
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Usage {
    pub results: u64,
    pub bytes: u64,
}

/// What a sweep removes, and what it leaves.
#[derive(Default)]
struct Sweep {
    /// Results come before their files.
    files: Vec<PathBuf>,
    removed: Usage,
    kept: Usage,
}

/// Whether a file may belong to a result that is still being written. Answers and snapshots never do.
fn is_in_flight(path: &Path, file: &Metadata) -> bool {
    let changed = SystemTime::UNIX_EPOCH + Duration::from_secs(file.ctime().max(0) as u64);
    changed.elapsed().is_ok_and(|age| age < IN_FLIGHT)
        && !path.parent().is_some_and(|it| it.ends_with(ANSWERS) || it.ends_with(SNAPSHOTS))
}

impl Store {
    pub(super) fn add_usage(&self, bytes: u64) {
        let usage = File::options().append(true).create(true).open(self.folder.join(USAGE));
        usage
            .and_then(|mut file| file.write_all(&vec![0; blocks(bytes) as usize]))
            .or_log("cannot count the store's size");
    }

    fn used_blocks(&self) -> u64 {
        self.folder.join(USAGE).metadata().map_or(0, |usage| usage.len())
    }

    pub(super) fn files(&self, kind: &str) -> impl Iterator<Item = (PathBuf, Metadata)> {
        let entries = self.folder.join(kind).read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
    }

    /// The files that are kept only while a result needs them.
    fn parts(&self) -> HashMap<PathBuf, Metadata> {
        let kinds = [ANSWERS, SNAPSHOTS, BLOBS, RECIPES, TEMPORARY];
        kinds.into_iter().flat_map(|kind| self.files(kind)).collect()
    }

    /// The files that are evicted by age like results, and need no others.
    fn histories(&self) -> impl Iterator<Item = (PathBuf, Metadata)> {
        self.files(BUILDS).chain(self.files(EDITS))
    }

    pub fn size(&self) -> Usage {
        let results = Vec::from_iter(self.files(RESULTS).map(|(_, file)| disk_usage(&file)));
        let others =
            self.parts().into_iter().chain(self.histories()).map(|(_, file)| disk_usage(&file));
        Usage { results: results.len() as u64, bytes: others.chain(results).sum() }
    }

    /// Sweeps if the store is past `max_bytes` and nobody else is sweeping.
    pub fn evict_down_to(&self, max_bytes: u64) -> io::Result<()> {
        if self.used_blocks() <= max_bytes / BLOCK {
            return Ok(());
        }
        // With a tenth to spare, a full store is not swept again for every unit.
        self.sweep(max_bytes / 10 * 9, None, false).map(drop)
    }

    /// Returns what goes and what stays, or `None` if another sweep is under way.
    pub fn sweep(
        &self,
        max_bytes: u64,
        max_age: Option<Duration>,
        is_dry: bool,
    ) -> io::Result<Option<[Usage; 2]>> {
        self.check_locks()?;
        let Some(_lock) = self.lock_unless_held(Digest::of_bytes(b"sweep")) else {
            return Ok(None);
        };
        let (before, Sweep { files, removed, kept }) =
            (self.used_blocks(), self.plan_sweep(max_bytes, max_age));
        if !is_dry {
            // A file that cannot be removed is no reason to leave the others.
            let removals = files.iter().filter_map(|path| fs::remove_file(path).err());
            let failure = removals
                .filter(|error| error.kind() != ErrorKind::NotFound)
                .reduce(|first, _| first);
            let added = self.used_blocks().saturating_sub(before);
            open_shared(&self.folder.join(USAGE))?.set_len(blocks(kept.bytes) + added)?;
            failure.map_or(Ok(()), Err)?;
        }
        Ok(Some([removed, kept]))
    }

    /// The files that a result needs. `None` if it has gone, or was damaged.
    fn parts_of(&self, result: &Path) -> Option<Vec<PathBuf>> {
        let entry: Entry<UnitResult> = read_record(result).or_log("cannot read a result")??;
        let blobs = entry.result.files.values().map(|blob| self.blob_path(*blob));
        let snapshot = self.folder.join(SNAPSHOTS).join(result.file_name()?);
        Some(blobs.chain([self.path(RECIPES, entry.recipe), snapshot]).collect())
    }

    fn plan_sweep(&self, max_bytes: u64, max_age: Option<Duration>) -> Sweep {
        let parts = self.parts();
        let results = self.files(RESULTS).map(|it| (it, true));
        let mut holders = Vec::from_iter(results.chain(self.histories().map(|it| (it, false))));
        holders.sort_by_key(|((_, file), _)| Reverse(file.modified().ok()));
        let (mut kept, mut evicted) = (HashSet::new(), HashSet::new());
        let (mut sweep, mut is_full) = (Sweep::default(), false);
        for ((path, file), is_result) in holders {
            let own = if is_result { self.parts_of(&path) } else { Some(Vec::new()) };
            let Some(own) = own else { continue };
            let own = HashSet::<_>::from_iter(own.into_iter().filter(|it| !kept.contains(it)));
            let size = disk_usage(&file)
                + own.iter().filter_map(|it| parts.get(it).map(disk_usage)).sum::<u64>();
            // One result that could never fit is no reason to evict all that are older.
            is_full |= size <= max_bytes && sweep.kept.bytes + size > max_bytes;
            if is_full || size > max_bytes || max_age.is_some_and(|max| age(&file) > Some(max)) {
                sweep.removed.results += u64::from(is_result);
                sweep.removed.bytes += disk_usage(&file);
                sweep.files.push(path);
                evicted.extend(own);
            } else {
                sweep.kept.results += u64::from(is_result);
                sweep.kept.bytes += size;
                kept.extend(own);
            }
        }
        for (path, file) in parts.into_iter().filter(|(path, _)| !kept.contains(path)) {
            if is_in_flight(&path, &file) && !evicted.contains(&path) {
                sweep.kept.bytes += disk_usage(&file);
            } else {
                sweep.removed.bytes += disk_usage(&file);
                sweep.files.push(path);
            }
        }
        sweep
    }
}
