//! What one run made and printed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Blob, Digest, Invalid, ModeRule, Offer, OutputArea, Readings, RelativePath};
use crate::{Rooted, invalid};

/// The outcome of one successful run. Paths start from the recipe's output directory.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UnitResult {
    pub files: BTreeMap<RelativePath, Blob>,
    /// Every directory that a script made, so that empty ones come back too.
    pub folders: BTreeSet<RelativePath>,
    /// For the outputs whose modes do not simply follow the umask.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub modes: Vec<ModeRule>,
    /// A compilation's dep-info. It contains paths, so it is stored as rooted text instead of a blob.
    pub dep_info: Option<Rooted>,
    /// The makefiles and the cache of a script's CMake build tree, which name paths too.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rooted_files: BTreeMap<RelativePath, Rooted>,
    pub stdout: Rooted,
    pub stderr: Rooted,
    /// For a portable macro or script: a digest of the system files that linked it, which its key omits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub linked_with: Option<Digest>,
    /// How long the run took. It is ignored when results are compared.
    #[serde(default)]
    pub milliseconds: u32,
}

impl UnitResult {
    /// The most that a run may print on one stream and still be stored.
    pub const MAX_TEXT_BYTES: usize = 4 << 20;
    /// The most files and directories that one result holds.
    pub const MAX_FILES: usize = 20_000;

    /// How many files and directories restoring this makes.
    pub fn entries(&self) -> usize {
        self.files.len() + self.folders.len() + self.rooted_files.len()
    }

    /// The files that are missing from one of the two results, or whose blobs differ.
    pub fn differing_files<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = &'a RelativePath> {
        let only_others = other.files.keys().filter(|path| !self.files.contains_key(path));
        let paths = self.files.keys().chain(only_others);
        paths.filter(|path| self.files.get(path) != other.files.get(path))
    }

    /// Describes the differences other than files and modes, for display.
    pub fn differing_parts(&self, other: &Self) -> impl Iterator<Item = &'static str> {
        let parts = [
            (self.folders != other.folders, "its folders"),
            (self.dep_info != other.dep_info, "its dep-info"),
            (self.stdout != other.stdout, "its standard output"),
            (self.stderr != other.stderr, "its standard error"),
        ];
        parts.into_iter().filter_map(|(differs, part)| differs.then_some(part))
    }

    pub fn agrees_with(&self, other: &Self) -> bool {
        self.files == other.files
            && self.modes == other.modes
            && self.rooted_files == other.rooted_files
            && self.differing_parts(other).next().is_none()
    }

    /// Why this result must stay on its machine, if it must.
    pub fn private_reason(&self) -> Option<String> {
        let output =
            self.modes.iter().filter(|rule| rule.private).find_map(|it| it.outputs.first());
        output.map(|path| match path.as_str() {
            "" => "only its owner may read its output folder".into(),
            name => format!("only its owner may read its output {name:?}"),
        })
    }

    /// Checks that restoring this result writes only inside the unit's output area.
    pub fn fits(&self, area: &OutputArea) -> Result<(), Invalid> {
        if self.entries() > Self::MAX_FILES {
            return invalid!("a result holds more than {} files", Self::MAX_FILES);
        }
        let compiles = area.stem.is_some();
        if compiles != self.dep_info.is_some() || compiles && self.entries() > self.files.len() {
            return invalid!("the result is not of its recipe's kind");
        }
        let dep_info = area.dep_info();
        let in_listed_folder = |path: &RelativePath| {
            path.parent().is_some_and(|up| up.is_empty() || self.folders.contains(&up))
        };
        let mut named = BTreeSet::new();
        let mut paths = self.files.keys().chain(&self.folders).chain(self.rooted_files.keys());
        let stray = paths.find(|path| {
            !area.allows(path)
                || !in_listed_folder(path)
                || Some(path.as_str()) == dep_info.as_deref()
                || !named.insert(*path)
        });
        let mut sources = self.modes.iter().flat_map(|rule| &rule.sources);
        if sources.clone().count() > Offer::MAX_INPUTS || sources.any(|it| !it.root.is_supplied()) {
            return invalid!("its modes are copied from too many files, or from outside the build");
        }
        let mut with_rule = BTreeSet::new();
        let stray_mode = self.modes.iter().flat_map(|rule| &rule.outputs).find(|path| {
            let is_output = self.files.contains_key(path)
                || self.folders.contains(path)
                || path.is_empty() && !compiles && !area.is_temporary;
            !is_output || !with_rule.insert(*path)
        });
        match stray.or(stray_mode) {
            Some(path) => invalid!("{:?} is not one of this unit's outputs", path.as_str()),
            None => Ok(()),
        }
    }
}

/// One successful run, with everything that it was observed to read.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub readings: Readings,
    pub result: UnitResult,
}

impl Record {
    /// Why this unit must stay on its machine, if it must.
    pub fn private_reason(&self) -> Option<String> {
        self.readings.private_reason().or_else(|| self.result.private_reason())
    }
}
