//! Second runs that were too costly to make at once, and the folders in which any second run is made.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use shippy_record::SecondRun;
use shippy_unit::{Digest, Key, Recipe, RecipeId, Record, Root};
use tempfile::TempDir;

use super::{Store, age, read_record, remove_if_present};
use crate::logging::OrLog;

const POSTPONED: &str = "postponed";
const SCRATCH: &str = "second-runs";
/// A folder that is this old was left by a process that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(6 * 3600);
/// After this long, a postponed unit's inputs have most likely changed.
const STALE_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

/// A first run, with all that it takes to make the second.
#[derive(Serialize, Deserialize)]
pub struct Postponed {
    pub recipe: Recipe,
    pub record: Record,
    pub second_run: SecondRun,
    pub rustc: PathBuf,
    pub unkeyed_arguments: Vec<String>,
    /// Only the variables that a second run is given.
    pub variables: BTreeMap<String, String>,
    pub roots: Vec<(Root, PathBuf)>,
}

/// Each method's key is the one that the result will have after its second run.
impl Store {
    fn postponed_mark(key: Key) -> Digest {
        Digest::of_value("put off", &key)
    }

    fn failed_mark(key: Key) -> Digest {
        Digest::of_value("in vain", &key)
    }

    /// Remembers that the unit has run and is not confirmed. With `postponed`, idle time may confirm it.
    pub fn postpone(&self, recipe: RecipeId, key: Key, postponed: Option<Postponed>) -> Result<()> {
        self.marks()?.set(&[Self::postponed_mark(key)], recipe);
        postponed.map_or(Ok(()), |it| self.write_record(&self.path(POSTPONED, key.hint()), &it))
    }

    pub fn is_postponed(&self, key: Key) -> bool {
        self.marks().is_ok_and(|marks| marks.has(Self::postponed_mark(key)))
    }

    /// Records that the second run was made. After a failure, a costly one is not tried again.
    pub fn finish_second_run(&self, recipe: RecipeId, key: Key, has_failed: bool) {
        remove_if_present(&self.path(POSTPONED, key.hint()))
            .or_log("cannot drop a postponed second run");
        if has_failed && let Some(marks) = self.marks().or_log("cannot open the marks") {
            marks.set(&[Self::failed_mark(key)], recipe);
        }
    }

    pub fn has_failed_second_run(&self, key: Key) -> bool {
        self.marks().is_ok_and(|marks| marks.has(Self::failed_mark(key)))
    }

    /// The newest postponed run, which is the likeliest to have its inputs still.
    pub fn next_postponed(&self) -> Option<PathBuf> {
        self.files(POSTPONED).max_by_key(|(_, file)| file.modified().ok()).map(|(path, _)| path)
    }

    /// Removes a postponed run from the store, so that it is tried once. `None` if it is damaged or
    /// stale.
    pub fn take_postponed(&self, path: &Path) -> Result<Option<Postponed>> {
        let is_stale = path.metadata().is_ok_and(|file| age(&file) > Some(STALE_AFTER));
        let postponed = read_record(path).or_log("cannot read a postponed second run").flatten();
        remove_if_present(path).map(|()| postponed.filter(|_| !is_stale))
    }

    /// An empty folder, which goes when it is dropped.
    pub fn scratch_folder(&self) -> Result<TempDir> {
        for (path, _) in self.files(SCRATCH).filter(|(_, file)| age(file) > Some(ABANDONED_AFTER)) {
            shippy_record::remove_tree(&path).or_log("cannot remove an abandoned scratch folder");
        }
        let folder = self.folder.join(SCRATCH);
        fs::create_dir_all(&folder)
            .and_then(|()| tempfile::Builder::new().prefix("").tempdir_in(folder.canonicalize()?))
            .with_context(|| format!("cannot write in {}", folder.display()))
    }
}
