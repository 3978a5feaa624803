//! Keeps the local store within its bound, by evicting the results that were used longest ago.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use shippy_unit::{Digest, UnitResult};

use super::{ANSWERS, BLOBS, Entry, RECIPES, RESULTS, Store, TEMPORARY, open_shared, read_record};

/// The store's size is the length of this file, in blocks. Appending adds to it without a lock.
const USAGE: &str = "usage";
const BLOCK: u64 = 16 << 10;
/// A file that no result names may belong to one that is being written, until it is this old.
const IN_FLIGHT: Duration = Duration::from_secs(600);

fn blocks(bytes: u64) -> u64 {
    bytes.div_ceil(BLOCK)
}

fn is_in_flight(file: &Metadata) -> bool {
    let changed = SystemTime::UNIX_EPOCH + Duration::from_secs(file.ctime().max(0) as u64);
    changed.elapsed().is_ok_and(|age| age < IN_FLIGHT)
}

impl Store {
    pub(super) fn count(&self, bytes: u64) {
        let usage = File::options().append(true).create(true).open(self.folder.join(USAGE));
        let _ = usage.and_then(|mut file| file.write_all(&vec![0; blocks(bytes) as usize]));
    }

    fn counted(&self) -> u64 {
        self.folder.join(USAGE).metadata().map_or(0, |usage| usage.len())
    }

    pub(super) fn files(&self, kind: &str) -> impl Iterator<Item = (PathBuf, Metadata)> {
        let entries = self.folder.join(kind).read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
    }

    /// Sweeps if the store is past `max_bytes` and nobody else is sweeping.
    pub fn keep_within(&self, max_bytes: u64) -> io::Result<()> {
        let before = self.counted();
        if before <= max_bytes / BLOCK {
            return Ok(());
        }
        let Some(_lock) = self.try_lock(Digest::of_bytes(b"sweep")) else { return Ok(()) };
        // With a tenth to spare, a full store is not swept again for every unit.
        let left = self.sweep(max_bytes / BLOCK * 9 / 10);
        open_shared(&self.folder.join(USAGE))?.set_len(left + self.counted().saturating_sub(before))
    }

    /// Returns how many blocks are left in use.
    fn sweep(&self, most: u64) -> u64 {
        let parts: HashMap<_, _> = [ANSWERS, BLOBS, RECIPES, TEMPORARY]
            .into_iter()
            .flat_map(|kind| self.files(kind))
            .collect();
        let mut results: Vec<_> = self.files(RESULTS).collect();
        results.sort_by_key(|(_, file)| Reverse((file.mtime(), file.mtime_nsec())));
        let (mut kept, mut evicted, mut used, mut is_full) =
            (HashSet::new(), HashSet::new(), 0, false);
        for (path, file) in results {
            let Ok(Some(entry)) = read_record::<Entry<UnitResult>>(&path) else { continue };
            let blobs = entry.result.files.values().map(|blob| self.blob_path(*blob));
            let own: HashSet<_> = blobs
                .chain([self.path(RECIPES, entry.recipe)])
                .filter(|it| !kept.contains(it))
                .collect();
            let size = blocks(file.len())
                + own.iter().filter_map(|it| Some(blocks(parts.get(it)?.len()))).sum::<u64>();
            // One result that could never fit is no reason to evict all that are older.
            is_full |= size <= most && used + size > most;
            if is_full || size > most {
                let _ = fs::remove_file(path);
                evicted.extend(own);
            } else {
                used += size;
                kept.extend(own);
            }
        }
        for (path, file) in parts.iter().filter(|(path, _)| !kept.contains(*path)) {
            if is_in_flight(file) && !evicted.contains(path) || fs::remove_file(path).is_err() {
                used += blocks(file.len());
            }
        }
        used
    }
}
