//! Tells apart toolchains that have one compiler and other components, and so give other bytes.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use shippy_unit::{Digest, ToolchainId};

use crate::SYSROOT_FOLDERS;

/// Caches each toolchain's digest of components by its folder's inode and ctime, since a toolchain
/// changes only by being replaced.
#[derive(Default)]
pub struct Inventory(Mutex<HashMap<(u64, i64, i64), Digest>>);

impl Inventory {
    /// Each toolchain's id, with a digest of its files' names and sizes.
    pub fn scan(&self, toolchains: &Path) -> BTreeMap<ToolchainId, Digest> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let entries = toolchains.read_dir().into_iter().flatten().flatten();
        let described = entries.filter_map(|entry| {
            let (id, folder) = (entry.file_name().to_str()?.parse().ok()?, entry.metadata().ok()?);
            let stamp = (folder.ino(), folder.ctime(), folder.ctime_nsec());
            let digest = known.get(&stamp).copied().or_else(|| components(&entry.path()).ok())?;
            known.insert(stamp, digest);
            Some((id, digest))
        });
        described.collect()
    }
}

fn components(toolchain: &Path) -> io::Result<Digest> {
    let mut files = BTreeMap::new();
    let mut folders = Vec::from_iter(SYSROOT_FOLDERS.map(PathBuf::from));
    folders.retain(|part| toolchain.join(part).exists());
    while let Some(folder) = folders.pop() {
        for entry in toolchain.join(&folder).read_dir()? {
            let (name, found) =
                entry.and_then(|it| Ok((folder.join(it.file_name()), it.metadata()?)))?;
            if found.is_dir() {
                folders.push(name);
            // rustup keeps its own records directly in `lib/rustlib`.
            } else if folder != Path::new("lib/rustlib") {
                files.insert(name.to_string_lossy().into_owned(), found.len());
            }
        }
    }
    Ok(Digest::of_value("components 1", &files))
}
