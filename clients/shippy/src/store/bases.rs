//! What earlier runs of a unit rested on, so that a miss can be explained.

use std::io;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use shippy_inputs::Table;
use shippy_unit::{Digest, Readings};

use super::{BASES, Store, open_shared, read_record};

/// A recipe with what it read, in a form for comparing. It holds variables by digest alone.
#[derive(Serialize, Deserialize)]
pub struct Basis {
    pub recipe: Digest,
    pub toolchain: Digest,
    pub version: String,
    /// Those that a user can choose, fit to be shown.
    pub flags: Vec<String>,
    /// Of the same flags, whole and in order.
    pub flags_digest: Digest,
    /// Of what the package's script told cargo.
    pub instructions: Digest,
    /// The recipe's inputs and variables.
    pub given: Readings,
    pub read: Readings,
}

/// Leads from each of a unit's names to the basis that it had last.
pub struct Lineage(Table);

impl Lineage {
    pub fn last(&self, name: Digest) -> Option<Digest> {
        self.0.get(name)
    }

    pub fn point(&self, names: &[Digest], basis: Digest) {
        let new = names.iter().filter(|name| self.last(**name) != Some(basis));
        new.for_each(|name| self.0.set(*name, basis));
    }

    /// The last build that had a unit with this basis.
    pub fn build_of(&self, basis: Digest) -> Option<Digest> {
        self.0.get(Digest::of_value("build of", &basis))
    }

    pub fn set_build_of(&self, basis: Digest, build: Digest) {
        self.0.set(Digest::of_value("build of", &basis), build);
    }
}

impl Store {
    pub fn lineage(&self) -> io::Result<Lineage> {
        open_shared(&self.folder.join("lineage")).map(Table::over).map(Lineage)
    }

    /// One that is named by a result's hint is evicted with that result.
    pub fn keep_basis(&self, name: Digest, basis: &Basis) -> Result<()> {
        self.write_record(&self.path(BASES, name), basis)
    }

    pub fn has_basis(&self, name: Digest) -> bool {
        self.path(BASES, name).exists()
    }

    pub fn basis(&self, name: Digest) -> Option<Basis> {
        read_record(&self.path(BASES, name)).ok().flatten()
    }
}
