//! The files that hold blobs. Which exist, and who may read them, is for the index to say.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use shippy_daemon::layout;
use shippy_stage::modified;
use shippy_unit::{Blob, Digest};

/// How much of a blob is in memory at a time.
pub const PIECE: usize = 256 << 10;

const KEEP_EXECUTABLES: Duration = Duration::from_secs(60);
const MOST_RESERVED_BYTES: u64 = 256 << 20;

fn folder() -> PathBuf {
    Path::new(layout::STORE).join("blobs")
}

fn incoming_folder() -> PathBuf {
    Path::new(layout::STORE).join("incoming")
}

/// Hard links share their mode, so a blob that a run must execute has a second copy here.
fn executables_folder() -> PathBuf {
    Path::new(layout::STORE).join("executables")
}

fn path(digest: Digest, executable: bool) -> PathBuf {
    if executable { executables_folder() } else { folder() }.join(digest.to_string())
}

/// Makes the folders, and drops what a crash left half written.
pub fn prepare() -> anyhow::Result<()> {
    for folder in [folder(), incoming_folder(), executables_folder()] {
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    for entry in fs::read_dir(incoming_folder())? {
        fs::remove_file(entry?.path()).context("cannot remove an unfinished upload")?;
    }
    Ok(File::open(layout::STORE)?.sync_all()?)
}

/// Removes the executable copies that no stage has used lately. Linking one renews its ctime.
pub fn drop_idle_executables() -> io::Result<()> {
    for entry in fs::read_dir(executables_folder())? {
        let (file, path) = entry.and_then(|entry| Ok((entry.metadata()?, entry.path())))?;
        let used = SystemTime::UNIX_EPOCH + Duration::from_secs(file.ctime().unsigned_abs());
        if file.nlink() == 1 && used.elapsed().is_ok_and(|idle| idle > KEEP_EXECUTABLES) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// The digest of every file that has a blob's name.
pub fn all() -> io::Result<impl Iterator<Item = Digest>> {
    Ok(fs::read_dir(folder())?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()))
}

/// Whether a blob's file is there with its content. An executable copy with other content is removed,
/// and the next run that needs one makes it again. An error says nothing about the file.
pub fn is_intact(digest: Digest) -> io::Result<bool> {
    let matches = |executable| {
        let hash = |file| Ok(blake3::Hasher::new().update_reader(file)?.finalize());
        match File::open(path(digest, executable)).and_then(hash) {
            Err(error) if is_shortage(&error) => Err(error),
            hash => Ok(hash.is_ok_and(|hash| digest == hash.into())),
        }
    };
    if path(digest, true).try_exists()? && !matches(true)? {
        remove_copy(digest, true)?;
    }
    matches(false)
}

/// Those that are not [intact](is_intact).
pub fn failing(blobs: impl IntoIterator<Item = Digest>) -> anyhow::Result<Vec<Digest>> {
    let mut failing = Vec::new();
    for blob in blobs {
        match is_intact(blob).with_context(|| format!("cannot check the blob {blob}"))? {
            true => restore_time(blob),
            false => failing.push(blob),
        }
    }
    Ok(failing)
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

/// Whether a blob's file is there with the size and time that it was given. Any write changes the time.
pub fn looks_untouched(digest: Digest, size: u64) -> bool {
    let file = path(digest, false).metadata();
    file.is_ok_and(|it| it.len() == size && it.modified().is_ok_and(|time| time == modified()))
}

/// Copying a backup can change the time of a blob that is intact.
fn restore_time(digest: Digest) {
    // If it fails, the blob is only hashed again.
    let _ = open(digest).and_then(|file| match file.metadata()?.modified()? == modified() {
        true => Ok(()),
        false => file.set_modified(modified()),
    });
}

/// The disk's free bytes, and how many of those are kept for the index to record removals.
fn room() -> io::Result<(u64, u64)> {
    let disk = rustix::fs::statvfs(layout::STORE)?;
    Ok((disk.f_bavail * disk.f_frsize, MOST_RESERVED_BYTES.min(disk.f_blocks * disk.f_frsize / 8)))
}

/// Fails as a full disk would, unless `bytes` more still leave the reserve.
pub fn ensure_room(bytes: u64) -> io::Result<()> {
    let (free, reserve) = room()?;
    if free >= reserve + bytes { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
}

/// Evicting may use most of the reserve.
pub fn has_room_to_evict() -> bool {
    room().is_ok_and(|(free, reserve)| free >= reserve / 8)
}

pub fn open(digest: Digest) -> io::Result<File> {
    File::open(path(digest, false))
}

/// A file with the blob's content and mode.
pub fn with_mode(blob: Blob) -> io::Result<PathBuf> {
    let wanted = path(blob.digest, blob.executable);
    if blob.executable && !wanted.exists() {
        let (mut copy, name) = Unfinished::create()?;
        io::copy(&mut open(blob.digest)?, &mut copy)?;
        seal(&copy, 0o555).and_then(|()| name.rename(&wanted))?;
    }
    Ok(wanted)
}

pub fn remove(digest: Digest) -> io::Result<()> {
    remove_copy(digest, true).and_then(|()| remove_copy(digest, false))
}

fn remove_copy(digest: Digest, executable: bool) -> io::Result<()> {
    match fs::remove_file(path(digest, executable)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Makes the names given by [`Arrival::install`] durable.
pub fn sync_names() -> io::Result<()> {
    File::open(folder())?.sync_all()
}

fn seal(file: &File, mode: u32) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode))?;
    file.set_modified(modified())?;
    file.sync_all()
}

/// The name of a file that is removed when this is dropped. `tempfile` would make the path absolute,
/// and the store may be unable to reach its own files from `/`.
struct Unfinished(PathBuf);

impl Unfinished {
    fn create() -> io::Result<(File, Self)> {
        let path = incoming_folder().join(format!("{:x}", fastrand::u128(..)));
        Ok((File::create_new(&path)?, Self(path)))
    }

    fn rename(self, to: &Path) -> io::Result<()> {
        fs::rename(&self.0, to)
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        // Whatever stays is left to `prepare`.
        let _ = fs::remove_file(&self.0);
    }
}

/// A new file that no other process has had open, hashed as it is written.
pub struct Incoming {
    file: File,
    name: Unfinished,
    hasher: blake3::Hasher,
}

impl Incoming {
    pub fn new() -> io::Result<Self> {
        Unfinished::create().map(|(file, name)| Self { file, name, hasher: blake3::Hasher::new() })
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        ensure_room(bytes.len() as u64)?;
        self.hasher.update(bytes);
        self.file.write_all(bytes)
    }

    pub fn size(&self) -> u64 {
        self.hasher.count()
    }

    /// Puts the content on disk, or gives `None` if it has another digest.
    pub fn finish(self, digest: Digest) -> io::Result<Option<Arrival>> {
        if digest != self.hasher.finalize().into() {
            return Ok(None);
        }
        seal(&self.file, 0o444)?;
        Ok(Some(Arrival { digest, size: self.size(), name: self.name }))
    }
}

/// Content that is on disk and has its digest. Dropping it removes the file.
pub struct Arrival {
    digest: Digest,
    size: u64,
    name: Unfinished,
}

impl Arrival {
    /// `None` unless this is the digest of no bytes.
    pub fn if_empty(digest: Digest) -> io::Result<Option<Self>> {
        if digest == Digest::of_bytes(&[]) { Incoming::new()?.finish(digest) } else { Ok(None) }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Gives the file its name, and returns its digest and size. Earlier copies go, so neither
    /// the work nor the age of a run's input shows whether someone else held the blob.
    pub fn install(self) -> io::Result<(Digest, u64)> {
        self.name.rename(&path(self.digest, false))?;
        remove_copy(self.digest, true)?;
        Ok((self.digest, self.size))
    }
}
