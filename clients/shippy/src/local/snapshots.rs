//! Snapshots of the inputs of earlier runs, with which a miss is compared to explain it.

use std::io;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use shippy_inputs::Table;
use shippy_unit::{Digest, Readings, RecipeId, ToolchainId};

use super::{SNAPSHOTS, Store, open_shared, read_record};
use crate::logging::OrLog;

/// A recipe with what it read, in a form for comparing. It holds variables by digest alone.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub recipe: RecipeId,
    pub toolchain: ToolchainId,
    pub version: String,
    /// The flags that a user can choose, with possible secrets hidden.
    pub flags: Vec<String>,
    /// The digest of those flags in order, with nothing hidden.
    pub flags_digest: Digest,
    /// The digest of what the package's script told cargo.
    pub instructions: Digest,
    /// The recipe's inputs and variables.
    pub given: Readings,
    pub read: Readings,
}

/// Maps each of the names by which a unit is recognised to its latest snapshot.
pub struct SnapshotIndex(Table);

impl SnapshotIndex {
    pub fn last(&self, name: Digest) -> Option<Digest> {
        self.0.get(name)
    }

    pub fn set_last(&self, names: &[Digest], snapshot: Digest) {
        let new = names.iter().filter(|name| self.last(**name) != Some(snapshot));
        new.for_each(|name| self.0.set(*name, snapshot));
    }

    /// The last build that had a unit with this snapshot.
    pub fn build_of(&self, snapshot: Digest) -> Option<Digest> {
        self.0.get(Digest::of_value("build of", &snapshot))
    }

    pub fn set_build_of(&self, snapshot: Digest, build: Digest) {
        self.0.set(Digest::of_value("build of", &snapshot), build);
    }
}

impl Store {
    pub fn snapshot_index(&self) -> io::Result<SnapshotIndex> {
        open_shared(&self.folder.join("lineage")).map(Table::over).map(SnapshotIndex)
    }

    /// A snapshot that is named by a result's hint is evicted with that result.
    pub fn put_snapshot(&self, name: Digest, snapshot: &Snapshot) -> Result<()> {
        self.write_record(&self.path(SNAPSHOTS, name), snapshot)
    }

    pub fn has_snapshot(&self, name: Digest) -> bool {
        self.path(SNAPSHOTS, name).exists()
    }

    pub fn snapshot(&self, name: Digest) -> Option<Snapshot> {
        read_record(&self.path(SNAPSHOTS, name)).or_log("cannot read a snapshot")?
    }
}
