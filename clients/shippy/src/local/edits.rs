//! What is remembered of each unit whose last compilation in a target directory was an edit.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use shippy_record::Edit;
use shippy_unit::{Digest, Hint, RecipeId};

use super::{EDITS, Store, read_record, remove_if_present};
use crate::logging::OrLog;

/// A file's inode, size and mtime.
pub type Stamp = (u64, u64, Option<SystemTime>);

#[derive(Serialize, Deserialize)]
pub struct EditRecord {
    pub recipe: RecipeId,
    /// The keys that the box had for the recipe.
    pub hints: Vec<Hint>,
    /// The file that makes cargo call shippy for the unit again, and its mtime.
    pub trigger: PathBuf,
    pub trigger_time: Option<SystemTime>,
    /// Whether observing the unit slows it down noticeably.
    pub is_costly_to_observe: bool,
    /// Present until the outputs are stored, with the stamp of each.
    pub unstored: Option<(Edit, Vec<Stamp>)>,
}

/// The start of the names of a workspace's records. Those of git's checkouts are never listed.
fn prefix(workspace: Option<&Path>) -> String {
    let digest = |it: &Path| Digest::of_bytes(it.as_os_str().as_encoded_bytes()).to_string();
    workspace.map_or("git-".into(), |it| format!("{:.16}-", digest(it)))
}

impl Store {
    /// `workspace` is `None` in a checkout of git's.
    pub fn edit_path(&self, workspace: Option<&Path>, dep_info: &Path) -> PathBuf {
        let unit = Digest::of_bytes(dep_info.as_os_str().as_encoded_bytes());
        self.path(EDITS, format_args!("{}{unit}", prefix(workspace)))
    }

    pub fn edits_in(&self, workspace: &Path) -> Vec<PathBuf> {
        let (entries, prefix) = (self.folder.join(EDITS).read_dir(), prefix(Some(workspace)));
        let entries = entries.into_iter().flatten().flatten();
        entries
            .filter(|it| it.file_name().to_string_lossy().starts_with(&prefix))
            .map(|it| it.path())
            .collect()
    }

    pub fn edit(&self, path: &Path) -> Option<EditRecord> {
        read_record(path).or_log("cannot read the record of an edit")?
    }

    pub fn put_edit(&self, path: &Path, record: &EditRecord) {
        self.write_record(path, record).or_log("cannot record an edit");
    }

    pub fn remove_edit(&self, path: &Path) -> Result<()> {
        remove_if_present(path)
    }
}
