//! The folder of installed toolchains. One appears, changes and disappears in a single rename.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::{AtFlags, CWD, RenameFlags};
use serde::{Deserialize, Serialize};
use shippy_ipc::store_admin::Toolchain;
use shippy_unit::rust_src::COMPONENT as SOURCES;
use shippy_wire::ijson;

use crate::{COMPILER, SYSROOT_FOLDERS, Sysroot};

const DESCRIPTION: &str = "toolchain.json";
const FORMAT: u32 = 1;

/// Begins the name of a folder that is being filled or emptied.
const TEMP_PREFIX: &str = ".unfinished-";

#[derive(Serialize, Deserialize)]
struct Description {
    format: u32,
    version: String,
}

/// Copies `sysroot` into `toolchains`, replacing an earlier copy with the same compiler.
pub fn install(toolchains: &Path, sysroot: &Sysroot) -> anyhow::Result<Toolchain> {
    let mut installation = Installation::begin(toolchains)?;
    for file in sysroot.files() {
        let (name, source) = file?;
        installation.add(name, source)?;
    }
    installation.finish(sysroot.version.clone())
}

/// Installs just these files, by their paths in the sysroot and where they are now, in place of the toolchain `id`.
pub fn install_copy(
    toolchains: &Path,
    id: shippy_unit::ToolchainId,
    version: String,
    files: impl Iterator<Item = (String, PathBuf)>,
) -> anyhow::Result<Toolchain> {
    let mut installation = Installation::begin(toolchains)?;
    for (name, path) in files {
        let file = File::open(path)?;
        file.sync_all()?;
        installation.add(&name, file)?;
    }
    // Otherwise its `rust-src` would be kept.
    if toolchains.join(id.to_string()).exists() {
        remove(toolchains, &id.to_string())?;
    }
    installation.finish(version)
}

/// The toolchains in `toolchains`, by version.
pub fn list(toolchains: &Path) -> anyhow::Result<Vec<Toolchain>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(toolchains).context("cannot list the toolchains")? {
        let Some(id) = entry?.file_name().into_string().ok().filter(|name| is_id(name)) else {
            continue;
        };
        let bytes = fs::read(toolchains.join(&id).join(DESCRIPTION)).unwrap_or_default();
        let version = match ijson::from_slice(&bytes) {
            Ok(Description { format: FORMAT, version }) => version,
            _ => format!("unknown: {DESCRIPTION} is missing or damaged"),
        };
        found.push(Toolchain { id, version });
    }
    found.sort_by(|one, other| (&one.version, &one.id).cmp(&(&other.version, &other.id)));
    Ok(found)
}

/// Whether an installed toolchain has the `rust-src` component.
pub fn has_sources(toolchains: &Path, toolchain: &Toolchain) -> bool {
    toolchains.join(&toolchain.id).join(SOURCES).exists()
}

pub fn remove(toolchains: &Path, id: &str) -> anyhow::Result<()> {
    let folder = toolchains.join(id);
    ensure!(is_id(id) && folder.is_dir(), "there is no toolchain {id:?}");
    let discarded = TempFolder::new(toolchains)?;
    fs::rename(folder, discarded.path()).context("cannot remove the toolchain")?;
    Ok(File::open(toolchains)?.sync_all()?)
}

/// Deletes what a crash left half copied or half removed. Call it while neither is under way.
pub fn remove_leftovers(toolchains: &Path) -> io::Result<()> {
    for entry in fs::read_dir(toolchains)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(TEMP_PREFIX) {
            fs::remove_dir_all(entry.path())?;
        }
    }
    Ok(())
}

fn is_id(name: &str) -> bool {
    blake3::Hash::from_hex(name).is_ok()
}

/// A folder with a hidden name, deleted when dropped. `tempfile` would make its path absolute, and
/// the store may be unable to reach its own files from `/`.
struct TempFolder(PathBuf);

impl TempFolder {
    fn new(toolchains: &Path) -> anyhow::Result<Self> {
        let path = toolchains.join(format!("{TEMP_PREFIX}{:x}", fastrand::u64(..)));
        fs::create_dir(&path).context("cannot make a folder among the toolchains")?;
        Ok(Self(path))
    }

    fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for TempFolder {
    fn drop(&mut self) {
        // Whatever stays is left to `remove_leftovers`.
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// A toolchain being copied. Dropping it leaves nothing behind.
pub(crate) struct Installation<'a> {
    toolchains: &'a Path,
    folder: TempFolder,
    /// Where each source, by device and inode, was put: a file with several names is copied once.
    placed: HashMap<(u64, u64), PathBuf>,
}

impl<'a> Installation<'a> {
    pub(crate) fn begin(toolchains: &'a Path) -> anyhow::Result<Self> {
        Ok(Self { toolchains, folder: TempFolder::new(toolchains)?, placed: HashMap::new() })
    }

    pub(crate) fn add(&mut self, name: &str, source: File) -> anyhow::Result<()> {
        let relative = Path::new(name);
        let descends = relative.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(
            descends && SYSROOT_FOLDERS.iter().any(|part| relative.starts_with(part)),
            "{name:?} is not in a sysroot's bin, lib or libexec"
        );
        let metadata = source.metadata()?;
        ensure!(metadata.is_file(), "{name:?} is not a regular file");
        self.place(relative, source, &metadata).with_context(|| format!("cannot copy {name:?}"))
    }

    fn place(&mut self, relative: &Path, source: File, metadata: &Metadata) -> io::Result<()> {
        let destination = self.folder.path().join(relative);
        fs::create_dir_all(destination.parent().unwrap_or(self.folder.path()))?;
        // Whatever the umask, runs must be able to read it all.
        for folder in relative.ancestors().skip(1) {
            fs::set_permissions(self.folder.path().join(folder), Permissions::from_mode(0o755))?;
        }
        let identity = (metadata.dev(), metadata.ino());
        if let Some(earlier) = self.placed.get(&identity)
            && fs::hard_link(earlier, &destination).is_ok()
        {
            return Ok(());
        }
        if !(is_safe_to_share(metadata) && link(&source, &destination).is_ok()) {
            copy(source, &destination, metadata.mode() & 0o100 != 0)?;
        }
        self.placed.insert(identity, destination);
        Ok(())
    }

    pub(crate) fn finish(self, version: String) -> anyhow::Result<Toolchain> {
        let folder = self.folder.path();
        let compiler = File::open(folder.join(COMPILER)).context("there is no bin/rustc")?;
        let id = blake3::Hasher::new().update_reader(compiler)?.finalize().to_hex().to_string();

        let description = Description { format: FORMAT, version };
        let mut file = File::create_new(folder.join(DESCRIPTION))?;
        file.write_all(&ijson::to_vec(&description)?)?;
        file.set_permissions(Permissions::from_mode(0o444))?;
        file.sync_all()?;

        let destination = self.toolchains.join(&id);
        // A copy with `rust-src` serves both variants, since the sandbox can hide it.
        if destination.join(SOURCES).is_dir() && !folder.join(SOURCES).exists() {
            fs::rename(destination.join(SOURCES), folder.join(SOURCES))?;
        }
        let rename = |flags| rustix::fs::renameat_with(CWD, folder, CWD, &destination, flags);
        // After an exchange `self.folder` holds the earlier copy, and takes it along when dropped.
        let flags = if destination.exists() { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
        rename(flags).context("cannot put the toolchain in place")?;
        File::open(self.toolchains)?.sync_all()?;
        Ok(Toolchain { id, version: description.version })
    }
}

/// Whether a hard link will do: only root or this very account can change the file, and its mode
/// already suits the box.
fn is_safe_to_share(metadata: &Metadata) -> bool {
    [0, rustix::process::geteuid().as_raw()].contains(&metadata.uid())
        && matches!(metadata.mode() & 0o7777, 0o444 | 0o555 | 0o644 | 0o755)
}

/// Through the descriptor, so that the file linked is the one that was judged safe.
fn link(source: &File, destination: &Path) -> rustix::io::Result<()> {
    let source = format!("/proc/self/fd/{}", source.as_raw_fd());
    rustix::fs::linkat(CWD, source, CWD, destination, AtFlags::SYMLINK_FOLLOW)
}

fn copy(mut source: File, destination: &Path, executable: bool) -> io::Result<()> {
    let mut copy = File::create_new(destination)?;
    if rustix::fs::ioctl_ficlone(&copy, &source).is_err() {
        io::copy(&mut source, &mut copy)?;
    }
    copy.set_permissions(Permissions::from_mode(if executable { 0o555 } else { 0o444 }))?;
    copy.sync_all()
}
