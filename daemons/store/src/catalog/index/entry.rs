//! A result in the form that the index keeps, whether it is public or a claim.

use std::collections::BTreeSet;

use anyhow::Result;
use shippy_unit::{BlobId, ImageId, Key, ManifestId, Read, Readings, Recipe, RecipeId};
use shippy_unit::{Root, UnitKind, UnitResult, Value};

use super::ROW_BYTES;

/// Names and reasons quote what a client or its code wrote, so they are cut to these lengths.
pub const MAX_NAME_BYTES: usize = 200;
pub const MAX_REASON_BYTES: usize = 2000;

/// Making an entry hashes and serializes, so callers do it before they occupy the index's one writer.
pub struct Entry {
    pub(super) recipe: RecipeId,
    pub(super) key: Key,
    pub(super) unit: String,
    pub(super) package: String,
    pub(super) version: String,
    pub(super) manifest: ManifestId,
    pub(super) manifest_json: Vec<u8>,
    pub(super) result_json: Vec<u8>,
    pub(super) files: BTreeSet<BlobId>,
    /// The files of other units that it read.
    pub(super) built_on: BTreeSet<BlobId>,
}

impl Entry {
    /// The key is computed here, and never taken from anyone.
    pub fn new(recipe: &Recipe, readings: &Readings, result: &UnitResult) -> Result<Self> {
        let (digest, manifest) = (recipe.digest(), readings.manifest());
        let read = readings.0.iter().filter_map(|reading| match reading {
            (Read::Path(place), Value::File(blob)) => Some((place, blob)),
            _ => None,
        });
        let built = read.chain(&recipe.inputs).filter(|(place, _)| place.root == Root::Target);
        Ok(Self {
            recipe: digest,
            key: Key::new(digest, readings),
            unit: unit_name(recipe),
            package: printable(recipe.package()),
            version: printable(recipe.variables.get("CARGO_PKG_VERSION").map_or("", AsRef::as_ref)),
            manifest: manifest.digest(),
            manifest_json: serde_json::to_vec(&manifest)?,
            result_json: serde_json::to_vec(result)?,
            files: result.files.values().map(|blob| blob.digest).collect(),
            built_on: built.map(|(_, blob)| blob.digest).collect(),
        })
    }

    pub fn key(&self) -> Key {
        self.key
    }

    /// The room that the entry takes in the index, at most.
    pub(super) fn row_bytes(&self) -> u64 {
        let digests = 3 * self.files.len() + self.built_on.len();
        4 * ROW_BYTES + (self.manifest_json.len() + self.result_json.len() + 70 * digests) as u64
    }

    pub(super) fn stored<'a>(
        &'a self,
        image: Option<&'a ImageId>,
    ) -> (Option<&'a [u8; 32]>, Vec<&'a [u8; 32]>, &'a [u8]) {
        let files = self.files.iter().map(|digest| &digest.0).collect();
        (image.map(|image| &image.0), files, &self.result_json)
    }
}

/// A unit's name for people, such as `serde (build script)`.
pub fn unit_name(recipe: &Recipe) -> String {
    let part = match recipe.kind() {
        UnitKind::Compile => recipe.outputs().stem.as_ref().map_or("", |stem| stem.as_str()),
        UnitKind::Script => "build script",
        UnitKind::Test => "test run",
        UnitKind::Doc => "documentation",
        UnitKind::Site => "documentation site",
    };
    format!("{} ({part})", printable(recipe.package()))
}

fn printable(name: &str) -> String {
    truncate(name, MAX_NAME_BYTES).replace(shippy_wire::ijson::is_noncharacter, "\u{fffd}")
}

pub fn truncate(text: &str, max_bytes: usize) -> String {
    text[..text.floor_char_boundary(max_bytes)].into()
}
