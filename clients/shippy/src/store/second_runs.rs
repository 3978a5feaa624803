//! Second runs that were too costly to make at once, and the folders in which any second run is made.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use shippy_record::SecondRun;
use shippy_unit::{Digest, Key, Recipe, Record, Root};
use tempfile::TempDir;

use super::{Store, read_record};

const POSTPONED: &str = "postponed";
const SCRATCH: &str = "second-runs";
/// A folder that is this old was left by a process that was killed.
const ABANDONED: Duration = Duration::from_secs(6 * 3600);
/// By then the unit's inputs have most likely changed.
const STALE: Duration = Duration::from_secs(7 * 24 * 3600);

/// A first run, with all that it takes to make the second.
#[derive(Serialize, Deserialize)]
pub struct Postponed {
    pub recipe: Recipe,
    pub record: Record,
    pub second_run: SecondRun,
    pub rustc: PathBuf,
    pub unkeyed_arguments: Vec<String>,
    /// Only those that a second run is given.
    pub variables: BTreeMap<String, String>,
    pub roots: Vec<(Root, PathBuf)>,
}

/// Each method's key is the one that the result will have after its second run.
impl Store {
    fn put_off_mark(key: Key) -> Digest {
        Digest::of_value("put off", &key)
    }

    /// Remembers that the unit has run and is not confirmed. With `postponed`, idle time may confirm it.
    pub fn put_off(&self, key: Key, postponed: Option<Postponed>) -> Result<()> {
        self.marks()?.set(&[Self::put_off_mark(key)], key.hint());
        postponed.map_or(Ok(()), |it| self.write_record(&self.path(POSTPONED, key.hint()), &it))
    }

    pub fn has_put_off(&self, key: Key) -> bool {
        self.marks().is_ok_and(|marks| marks.has(Self::put_off_mark(key)))
    }

    /// The second run has been made. If it was in vain, a costly one is not made again.
    pub fn settle_second_run(&self, key: Key, was_in_vain: bool) {
        let _ = fs::remove_file(self.path(POSTPONED, key.hint()));
        if let Some(Ok(marks)) = was_in_vain.then(|| self.marks()) {
            marks.set(&[Digest::of_value("in vain", &key)], key.hint());
        }
    }

    pub fn was_in_vain(&self, key: Key) -> bool {
        self.marks().is_ok_and(|marks| marks.has(Digest::of_value("in vain", &key)))
    }

    /// The newest, which is the likeliest to have its inputs still.
    pub fn next_postponed(&self) -> Option<PathBuf> {
        self.files(POSTPONED).max_by_key(|(_, file)| file.modified().ok()).map(|(path, _)| path)
    }

    /// Removes it from the store, so that it is tried once. `None` if it is damaged or stale.
    pub fn take_postponed(&self, path: &std::path::Path) -> Result<Option<Postponed>> {
        let is_stale = path
            .metadata()
            .and_then(|it| it.modified())
            .is_ok_and(|it| it.elapsed().is_ok_and(|age| age > STALE));
        let postponed = read_record(path).ok().flatten().filter(|_| !is_stale);
        match fs::remove_file(path) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(postponed),
        }
    }

    /// An empty folder, which goes when it is dropped.
    pub fn scratch_folder(&self) -> Result<TempDir> {
        let is_abandoned = |file: &fs::Metadata| {
            file.modified().is_ok_and(|it| it.elapsed().is_ok_and(|age| age > ABANDONED))
        };
        let abandoned = self.files(SCRATCH).filter(|(_, file)| is_abandoned(file));
        abandoned.for_each(|(path, _)| drop(shippy_record::remove_tree(&path)));
        let folder = self.folder.join(SCRATCH);
        fs::create_dir_all(&folder)
            .and_then(|()| tempfile::Builder::new().prefix("").tempdir_in(folder.canonicalize()?))
            .with_context(|| format!("cannot write in {}", folder.display()))
    }
}
