//! The local store, which all of one user's builds use at once.
//!
//! Every file appears whole, by rename, and is checked when it is read. So no write needs a lock or a
//! sync, and whatever a crash or a full disk leaves is at worst a miss.

mod blobs;
mod edits;
mod folder;
mod journal;
mod lock;
mod marks;
mod prime_jobs;
mod second_runs;
mod snapshots;
mod sweep;

use std::fmt::Display;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, utimensat};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use shippy_api::http::Session;
use shippy_inputs::Memo;
use shippy_unit::{Digest, Hint, Key, Manifest, RecipeId, Record, UnitResult};

use crate::logging::OrLog;
pub use blobs::OutputModes;
pub use edits::{EditRecord, Stamp};
pub use folder::Folder;
pub use journal::Totals;
pub use lock::{Lock, RunLock};
pub use marks::Marks;
pub use prime_jobs::{JobFile, PrimeJob};
pub use second_runs::Postponed;
pub use snapshots::{Snapshot, SnapshotIndex};
pub use sweep::Usage;

/// The format's version is the name of the folder that holds everything.
const FORMAT: &str = "v1";
const ANSWERS: &str = "answers";
const SNAPSHOTS: &str = "bases";
const BLOBS: &str = "blobs";
const BUILDS: &str = "builds";
const EDITS: &str = "edits";
const RECIPES: &str = "recipes";
const RESULTS: &str = "results";
const CURSORS: &str = "bookmarks";
const TEMPORARY: &str = "tmp";
/// A recipe keeps this many manifests, newest first.
const MAX_MANIFESTS: usize = 16;
const NOW: Timespec = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
/// Sets both of a file's times to the present.
const TOUCH: Timestamps = Timestamps { last_access: NOW, last_modification: NOW };

pub struct Store {
    folder: PathBuf,
    pub memo: Memo,
}

#[derive(Serialize, Deserialize)]
struct Entry<R> {
    recipe: RecipeId,
    origin: Origin,
    result: R,
}

/// Only what ran here is ever offered to a box, or declared to one.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Here,
    Box,
}

/// How far a box's list of withdrawn results has been read.
#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WithdrawalCursor {
    pub store: Option<Digest>,
    pub after: u64,
    pub session: Option<Session>,
    /// Whether the box has lost track of results that may be here, so that no withdrawal can name them.
    #[serde(default)]
    pub has_gap: bool,
}

/// The kernel stamps the file, since cargo compares it with times from the kernel's coarse clock.
pub fn touch(file: &File) -> io::Result<()> {
    Ok(rustix::fs::futimens(file, &TOUCH)?)
}

fn open_shared(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

/// `None` if the file's time is unknown, or in the future.
fn age(file: &fs::Metadata) -> Option<Duration> {
    file.modified().ok()?.elapsed().ok()
}

/// Runs `attempt`, and again after making the folder if that was missing.
fn in_folder<T>(folder: &Path, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    match attempt() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            fs::create_dir_all(folder).and_then(|()| attempt())
        }
        done => done,
    }
}

impl Store {
    pub fn open(root: &Path) -> Result<Self> {
        let folder = root.join(FORMAT);
        let memo = open_shared(&folder.join("digests")).or_else(|_| {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            open_shared(&folder.join("digests"))
        });
        let memo =
            memo.with_context(|| format!("cannot open the local store in {}", root.display()))?;
        Ok(Self { folder, memo: Memo::over(memo) })
    }

    /// The same store, for another thread.
    pub fn reopen(&self) -> Result<Self> {
        Self::open(self.folder.parent().unwrap_or(&self.folder))
    }

    /// A build that defers files stores results without their blobs.
    pub fn has_result(&self, key: Key, with_blobs: bool) -> bool {
        let entry = read_record::<Entry<UnitResult>>(&self.path(RESULTS, key.hint()));
        entry.or_log("cannot read a result").flatten().is_some_and(|Entry { result, .. }| {
            !with_blobs || result.files.values().all(|blob| self.blob_path(*blob).exists())
        })
    }

    fn path(&self, kind: &str, name: impl Display) -> PathBuf {
        self.folder.join(format!("{kind}/{name}"))
    }

    pub fn manifests(&self, recipe: RecipeId) -> Result<Vec<(Manifest, Origin)>> {
        Ok(read_record(&self.path(RECIPES, recipe))?.unwrap_or_default())
    }

    /// Reading a result counts as a use, for eviction. A result is filed by its key's hint, which is
    /// how a box names one that it withdraws.
    pub fn result(&self, key: Key) -> Result<Option<(UnitResult, Origin)>> {
        let path = self.path(RESULTS, key.hint());
        let Some(Entry { result, origin, .. }) = read_record(&path)? else { return Ok(None) };
        utimensat(CWD, &path, &TOUCH, AtFlags::empty()).or_log("cannot mark a result as used");
        Ok(Some((result, origin)))
    }

    /// The result's blobs must be in the store already.
    pub fn insert(
        &self,
        recipe: RecipeId,
        key: Key,
        record: &Record,
        origin: Origin,
    ) -> Result<()> {
        self.insert_parts(recipe, key, record.readings.manifest(), &record.result, origin)
    }

    pub fn insert_parts(
        &self,
        recipe: RecipeId,
        key: Key,
        manifest: Manifest,
        result: &UnitResult,
        origin: Origin,
    ) -> Result<()> {
        let entry = Entry { recipe, origin, result };
        self.write_record(&self.path(RESULTS, key.hint()), &entry)?;
        let mut manifests = self.manifests(recipe).unwrap_or_default();
        let new = (manifest, origin);
        if manifests.first() != Some(&new) {
            manifests.retain(|(known, _)| *known != new.0);
            manifests.insert(0, new);
            manifests.truncate(MAX_MANIFESTS);
            self.write_record(&self.path(RECIPES, recipe), &manifests)?;
        }
        Ok(())
    }

    /// Removes these results. Their blobs go with the next sweep.
    pub fn withdraw(&self, hints: &[Hint]) -> Result<()> {
        hints.iter().try_for_each(|hint| remove_if_present(&self.path(RESULTS, *hint)))
    }

    pub fn withdraw_all(&self) -> Result<()> {
        self.files(RESULTS).try_for_each(|(path, _)| remove_if_present(&path))
    }

    /// A remembered answer, such as what a compiler printed for cargo's `-vV`.
    pub fn answer(&self, query: Digest) -> Option<String> {
        read_record(&self.path(ANSWERS, query)).or_log("cannot read a compiler's answer")?
    }

    pub fn put_answer(&self, query: Digest, answer: &str) {
        self.write_record(&self.path(ANSWERS, query), &answer)
            .or_log("cannot keep a compiler's answer");
    }

    /// A cursor that is lost starts again at the beginning of the box's list.
    pub fn withdrawal_cursor(&self, url: &str) -> WithdrawalCursor {
        let path = self.path(CURSORS, Digest::of_bytes(url.as_bytes()));
        read_record(&path).or_log("cannot read a withdrawal cursor").flatten().unwrap_or_default()
    }

    pub fn set_withdrawal_cursor(&self, url: &str, cursor: &WithdrawalCursor) -> Result<()> {
        self.write_record(&self.path(CURSORS, Digest::of_bytes(url.as_bytes())), cursor)
    }

    /// A record is the digest of its name and its JSON, on a line, and then that JSON.
    fn write_record(&self, path: &Path, value: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(value)?;
        let mut temp = self.temporary(false)?;
        let record = [format!("{}\n", checksum(path, &json)).as_bytes(), &json].concat();
        temp.file
            .write_all(&record)
            .and_then(|()| self.put(temp, path).map(drop))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}

fn checksum(path: &Path, json: &[u8]) -> Digest {
    let name = path.file_name().and_then(|name| name.to_str());
    Digest::of_value("record", &(name, Digest::of_bytes(json)))
}

/// A damaged record is removed, and is an error this once.
fn read_record<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let json = bytes
        .split_at_checked(65)
        .filter(|(line, json)| line.trim_ascii() == checksum(path, json).to_string().as_bytes());
    match json.and_then(|(_, json)| serde_json::from_slice(json).ok()) {
        Some(value) => Ok(Some(value)),
        None => discard_damaged(path),
    }
}

fn discard_damaged<T>(path: &Path) -> Result<T> {
    fs::remove_file(path).or_log(format_args!("cannot remove {}", path.display()));
    bail!("{} in the local store was damaged, and has been removed", path.display())
}
