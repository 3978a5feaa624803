//! Tells apart toolchains that have one compiler and other components, and so give other bytes.

use std::collections::{BTreeMap, HashMap};
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use shippy_unit::{Blob, BlobId, Digest, ToolchainId};

use crate::SYSROOT_FOLDERS;

/// A folder's inode and ctime. A toolchain changes only by being replaced.
type Stamp = (u64, i64, i64);
/// A toolchain's files, by their paths in it.
pub type Contents = BTreeMap<String, Blob>;

/// Caches what is known of each toolchain.
#[derive(Default)]
pub struct Inventory {
    components: Mutex<HashMap<Stamp, Digest>>,
    contents: Mutex<HashMap<ToolchainId, (Stamp, Arc<Contents>)>>,
}

impl Inventory {
    /// The first call for a toolchain hashes all of it.
    pub fn contents(&self, toolchains: &Path, id: ToolchainId) -> io::Result<Arc<Contents>> {
        let mut known = self.contents.lock().unwrap_or_else(PoisonError::into_inner);
        let folder = toolchains.join(id.to_string());
        let now = stamp(&folder.metadata()?);
        if let Some((_, contents)) = known.get(&id).filter(|(then, _)| *then == now) {
            return Ok(contents.clone());
        }
        let hashed = files_in(&folder)?.into_iter().map(|(name, found)| {
            let hash =
                blake3::Hasher::new().update_reader(File::open(folder.join(&name))?)?.finalize();
            Ok((name, Blob { digest: BlobId(hash.into()), executable: found.mode() & 0o100 != 0 }))
        });
        let contents = Arc::new(hashed.collect::<io::Result<Contents>>()?);
        known.insert(id, (now, contents.clone()));
        Ok(contents)
    }

    /// Each toolchain's id, with a digest of its files' names and sizes.
    pub fn scan(&self, toolchains: &Path) -> BTreeMap<ToolchainId, Digest> {
        let mut known = self.components.lock().unwrap_or_else(PoisonError::into_inner);
        let entries = toolchains.read_dir().into_iter().flatten().flatten();
        let described = entries.filter_map(|entry| {
            let (id, folder) = (entry.file_name().to_str()?.parse().ok()?, entry.metadata().ok()?);
            let stamp = stamp(&folder);
            let digest = known.get(&stamp).copied().or_else(|| components(&entry.path()).ok())?;
            known.insert(stamp, digest);
            Some((id, digest))
        });
        described.collect()
    }
}

fn stamp(folder: &Metadata) -> Stamp {
    (folder.ino(), folder.ctime(), folder.ctime_nsec())
}

fn components(toolchain: &Path) -> io::Result<Digest> {
    let mut sizes = files_in(toolchain)?;
    // rustup keeps its own records directly in `lib/rustlib`.
    sizes.retain(|name, _| Path::new(name).parent() != Some(Path::new("lib/rustlib")));
    Ok(Digest::of_value(
        "components 1",
        &BTreeMap::from_iter(sizes.iter().map(|(name, it)| (name, it.len()))),
    ))
}

fn files_in(toolchain: &Path) -> io::Result<BTreeMap<String, Metadata>> {
    let mut files = BTreeMap::new();
    let mut folders = Vec::from_iter(SYSROOT_FOLDERS.map(PathBuf::from));
    folders.retain(|part| toolchain.join(part).exists());
    while let Some(folder) = folders.pop() {
        for entry in toolchain.join(&folder).read_dir()? {
            let (name, found) =
                entry.and_then(|it| Ok((folder.join(it.file_name()), it.metadata()?)))?;
            if found.is_dir() {
                folders.push(name);
            } else {
                files.insert(name.to_string_lossy().into_owned(), found);
            }
        }
    }
    Ok(files)
}
