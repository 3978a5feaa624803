//! Results under their keys, and the one way that a result becomes public.

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::Result;
use redb::{ReadableTable, ReadableTableMetadata};
use serde::Serialize;
use shippy_messages::principal::PrincipalId;
use shippy_unit::{Digest, Key, Readings, Recipe, UnitResult};

use super::listings::Listing;
use super::{CLAIMS, Change, PROVENANCE, PUBLIC, View};
use crate::callers::TrustedPrincipal;
use crate::verify::FinishedRun;

/// A result as the index keeps it. Making one is the costly part, and is done before the writer is
/// asked.
pub struct Entry {
    pub(super) recipe: Digest,
    pub(super) key: Key,
    pub(super) manifest: Digest,
    pub(super) manifest_json: Vec<u8>,
    pub(super) result_json: Vec<u8>,
    files: BTreeSet<Digest>,
}

impl Entry {
    /// The key is computed here, and never taken from anyone.
    pub fn new(recipe: &Recipe, readings: &Readings, result: &UnitResult) -> Result<Self> {
        let (recipe, manifest) = (recipe.digest(), readings.manifest());
        Ok(Self {
            recipe,
            key: Key::new(recipe, readings),
            manifest: manifest.digest(),
            manifest_json: serde_json::to_vec(&manifest)?,
            result_json: serde_json::to_vec(result)?,
            files: result.files.values().map(|blob| blob.digest).collect(),
        })
    }

    pub fn key(&self) -> Key {
        self.key
    }

    pub(super) fn stored(&self) -> (Vec<&[u8; 32]>, &[u8]) {
        (self.files.iter().map(|digest| &digest.0).collect(), &self.result_json)
    }
}

/// A result, with why it may be public. A claim converts to neither.
pub enum Warrant {
    Sandbox(FinishedRun),
    Uploader(TrustedPrincipal, Entry),
}

#[derive(Serialize)]
struct Provenance {
    maker: Maker,
    /// Seconds since 1970.
    time: u64,
    recipe: Digest,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Maker {
    Sandbox { claimed_by: PrincipalId },
    Uploader { id: PrincipalId, name: String },
}

pub(super) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

impl Change {
    /// The first result under a key stays.
    pub fn publish(&mut self, warrant: Warrant) -> Result<()> {
        let (entry, files, listing, maker) = match warrant {
            Warrant::Sandbox(run) => {
                let (entry, files, claimed_by) = run.into_parts();
                (entry, files, Listing::Verified(claimed_by), Maker::Sandbox { claimed_by })
            }
            Warrant::Uploader(principal, entry) => {
                let (id, name) = principal.into_parts();
                (entry, Vec::new(), Listing::Uploaded(id), Maker::Uploader { id, name })
            }
        };
        let key = &entry.key.0.0;
        if self.table(PUBLIC)?.get(key)?.is_none() {
            files.into_iter().try_for_each(|file| self.install(file).map(drop))?;
            entry.files.iter().try_for_each(|&digest| self.hold(digest))?;
            self.transaction.open_table(PUBLIC)?.insert(key, entry.stored())?;
            let provenance = Provenance { maker, time: now(), recipe: entry.recipe };
            let provenance = serde_json::to_vec(&provenance)?;
            self.transaction.open_table(PROVENANCE)?.insert(key, provenance.as_slice())?;
        }
        self.list(listing, &entry)
    }

    /// Lists a key that is already public once more, since newer ones may have pushed it out.
    pub fn list_again(&self, claimed_by: PrincipalId, entry: &Entry) -> Result<()> {
        if self.table(PUBLIC)?.get(&entry.key.0.0)?.is_some() {
            self.list(Listing::Verified(claimed_by), entry)?;
        }
        Ok(())
    }
}

/// A result as JSON, and the digests of its files.
pub struct Fetched {
    pub json: Vec<u8>,
    pub files: Vec<Digest>,
}

/// The caller's own claim under this key, or else the public result.
pub fn fetch(view: &impl View, caller: PrincipalId, key: Key) -> Result<Option<Fetched>> {
    let copy = |(files, json): (Vec<&[u8; 32]>, &[u8])| Fetched {
        json: json.to_vec(),
        files: files.into_iter().map(|digest| Digest(*digest)).collect(),
    };
    if let Some(claim) = view.table(CLAIMS)?.get((caller.0, &key.0.0))? {
        return Ok(Some(copy(claim.value())));
    }
    Ok(view.table(PUBLIC)?.get(&key.0.0)?.map(|result| copy(result.value())))
}

pub fn public(view: &impl View, key: Key) -> Result<Option<UnitResult>> {
    let table = view.table(PUBLIC)?;
    let stored = table.get(&key.0.0)?;
    Ok(stored.map(|result| serde_json::from_slice(result.value().1)).transpose()?)
}

pub fn count_public(view: &impl View) -> Result<u64> {
    Ok(view.table(PUBLIC)?.len()?)
}
