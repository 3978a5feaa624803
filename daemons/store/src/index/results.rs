//! Results under their keys, and the one way that a result becomes public.

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::Result;
use redb::{ReadableTable, ReadableTableMetadata};
use serde::{Deserialize, Serialize};
use shippy_messages::principal::PrincipalId;
use shippy_messages::records::{Maker, ResultSummary};
use shippy_messages::store::{Cause, Refusal};
use shippy_unit::{Digest, Key, Read, Readings, Recipe, Root, UnitResult, Value};

use super::departed::Lineage;
use super::eviction::Holding;
use super::listings::Listing;
use super::shares::{Cost, payer};
use super::{CLAIMS, Change, PROVENANCE, PUBLIC, ROW_BYTES, View, overflow, rights, workers};
use crate::callers::TrustedPrincipal;
use crate::verify::{Upheld, describe};

/// A result as the index keeps it. Making one is the costly part, and is done before the writer is
/// asked.
pub struct Entry {
    pub(super) recipe: Digest,
    pub(super) key: Key,
    pub(super) unit: String,
    pub(super) manifest: Digest,
    pub(super) manifest_json: Vec<u8>,
    pub(super) result_json: Vec<u8>,
    pub files: BTreeSet<Digest>,
    built_on: BTreeSet<Digest>,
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
            unit: describe(recipe),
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

    /// Whether two runs read the same and made the same.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let result = |entry: &Self| serde_json::from_slice::<UnitResult>(&entry.result_json).ok();
        let results = result(self).zip(result(other));
        self.key == other.key && results.is_some_and(|(one, other)| one.agrees_with(&other))
    }

    /// The room that it takes in the index, at most.
    pub(super) fn row_bytes(&self) -> u64 {
        let digests = 3 * self.files.len() + self.built_on.len();
        4 * ROW_BYTES + (self.manifest_json.len() + self.result_json.len() + 70 * digests) as u64
    }

    pub(super) fn stored<'a>(
        &'a self,
        image: Option<&'a Digest>,
    ) -> (Option<&'a [u8; 32]>, Vec<&'a [u8; 32]>, &'a [u8]) {
        let files = self.files.iter().map(|digest| &digest.0).collect();
        (image.map(|image| &image.0), files, &self.result_json)
    }
}

/// A result, with why it may be public. A claim converts to neither.
pub enum Warrant {
    Run(Upheld),
    Uploader(TrustedPrincipal, Entry),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Provenance {
    pub summary: ResultSummary,
    /// The files of other units that it read.
    pub built_on: BTreeSet<Digest>,
    recipe: Digest,
    cost: Cost,
}

pub(super) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

impl Change {
    /// The first result under a key stays, for as long as it is served. `image` is the box's now.
    pub fn publish(&mut self, warrant: Warrant, image: Digest) -> Result<Result<(), Refusal>> {
        let (entry, arrivals, caller, (maker, seconded_by), made_with) = match warrant {
            Warrant::Run(run) => {
                for worker in run.workers() {
                    if !workers::is_believed(self, worker)? {
                        return Ok(Err(
                            Cause::Forbidden.because("its worker has been suspended or revoked")
                        ));
                    }
                }
                let makers = run.makers();
                let (entry, arrivals, asked_by, image) = run.into_parts();
                (entry, arrivals, asked_by, makers, Some(image))
            }
            Warrant::Uploader(principal, entry) => {
                let caller = principal.into_caller();
                let maker = Maker::Principal { name: caller.name.clone() };
                (entry, Vec::new(), caller, (maker, None), None)
            }
        };
        let key = entry.key;
        if !is_served(self, key, image)? {
            let blobs = arrivals.iter().map(|arrival| ROW_BYTES + arrival.size()).sum();
            let cost = Cost { payer: payer(&caller), rows: entry.row_bytes(), blobs };
            if let Some(refusal) = self.admit(&caller, cost.total())? {
                return Ok(Err(refusal));
            }
            self.charge(cost)?;
            arrivals.into_iter().try_for_each(|arrival| self.install(arrival).map(drop))?;
            entry.files.iter().try_for_each(|&digest| self.hold(digest).map(drop))?;
            // Only now, since one that another image made may be all that holds those blobs.
            self.retire(key)?;
            self.transaction
                .open_table(PUBLIC)?
                .insert(&key.0.0, entry.stored(made_with.as_ref()))?;
            let asked_by = made_with.map(|_| caller.name);
            let summary = ResultSummary {
                unit: entry.unit.clone(),
                maker,
                seconded_by,
                asked_by,
                time: now(),
            };
            let (built_on, recipe) = (entry.built_on.clone(), entry.recipe);
            let provenance = serde_json::to_vec(&Provenance { summary, built_on, recipe, cost })?;
            self.transaction.open_table(PROVENANCE)?.insert(&key.0.0, provenance.as_slice())?;
        }
        self.track(Holding::Public(key))?;
        let listing = if made_with.is_some() { Listing::Verified } else { Listing::Uploaded };
        self.list(listing(caller.id), &entry).map(Ok)
    }

    /// Lists a key that is already public once more, since newer ones may have pushed it out.
    pub fn list_again(&mut self, claimed_by: PrincipalId, entry: &Entry) -> Result<()> {
        if self.table(PUBLIC)?.get(&entry.key.0.0)?.is_some() {
            self.track(Holding::Public(entry.key))?;
            self.list(Listing::Verified(claimed_by), entry)?;
        }
        Ok(())
    }

    /// Drops a public result, and remembers it for later withdrawals.
    pub(super) fn retire(&mut self, key: Key) -> Result<()> {
        lineage(self, key)?.into_iter().try_for_each(|it| self.note_departure(it))?;
        self.unpublish(key)
    }

    pub(super) fn unpublish(&mut self, key: Key) -> Result<()> {
        let Some(Provenance { recipe, cost, .. }) = provenance(self, key)? else { return Ok(()) };
        for digest in files_of(self, key)? {
            self.release(digest)?;
        }
        self.transaction.open_table(PUBLIC)?.remove(&key.0.0)?;
        self.transaction.open_table(PROVENANCE)?.remove(&key.0.0)?;
        self.refund(cost)?;
        self.unlist(None, recipe, key)
    }
}

fn provenance(view: &impl View, key: Key) -> Result<Option<Provenance>> {
    let table = view.table(PROVENANCE)?;
    Ok(table.get(&key.0.0)?.map(|json| serde_json::from_slice(json.value())).transpose()?)
}

pub(super) fn lineage(view: &impl View, key: Key) -> Result<Option<Lineage>> {
    let Some(Provenance { summary, built_on, .. }) = provenance(view, key)? else {
        return Ok(None);
    };
    Ok(Some(Lineage::new(key, summary, &built_on, &files_of(view, key)?)))
}

pub(super) fn files_of(view: &impl View, key: Key) -> Result<Vec<Digest>> {
    Ok(view.table(PUBLIC)?.get(&key.0.0)?.map(|row| digests(row.value().1)).unwrap_or_default())
}

fn digests(hashes: Vec<&[u8; 32]>) -> Vec<Digest> {
    hashes.into_iter().map(|hash| Digest(*hash)).collect()
}

/// A result as JSON, and the digests of its files.
pub struct Fetched {
    pub holding: Holding,
    pub json: Vec<u8>,
    pub files: Vec<Digest>,
}

/// The caller's own claim under this key, or else the public result.
pub fn fetch(
    view: &impl View,
    caller: PrincipalId,
    key: Key,
    image: Digest,
) -> Result<Option<Fetched>> {
    let claim = view.table(CLAIMS)?.get((caller.0, &key.0.0))?.map(|claim| {
        let (_, files, json) = claim.value();
        Fetched { holding: Holding::Claim(caller, key), json: json.into(), files: digests(files) }
    });
    if_whole(view, claim)?.map_or_else(|| fetch_public(view, key, image), |claim| Ok(Some(claim)))
}

/// A result that has lost a file is not served until someone uploads that file again.
fn if_whole(view: &impl View, found: Option<Fetched>) -> Result<Option<Fetched>> {
    let files = found.as_ref().map_or(&[][..], |found| &found.files);
    Ok(if overflow::is_any_lost(view, files)? { None } else { found })
}

/// What the box made with other system files than it has now is not served.
pub fn fetch_public(view: &impl View, key: Key, image: Digest) -> Result<Option<Fetched>> {
    let found = view.table(PUBLIC)?.get(&key.0.0)?.and_then(|result| {
        let (made_with, files, json) = result.value();
        made_with.is_none_or(|made_with| *made_with == image.0).then(|| Fetched {
            holding: Holding::Public(key),
            json: json.into(),
            files: digests(files),
        })
    });
    if_whole(view, found)
}

fn is_served(view: &impl View, key: Key, image: Digest) -> Result<bool> {
    Ok(fetch_public(view, key, image)?.is_some())
}

pub fn public(view: &impl View, key: Key, image: Digest) -> Result<Option<UnitResult>> {
    let found = fetch_public(view, key, image)?;
    Ok(found.map(|found| serde_json::from_slice(&found.json)).transpose()?)
}

pub fn count_public(view: &impl View) -> Result<u64> {
    Ok(view.table(PUBLIC)?.len()?)
}

/// Every public result, claim and right that holds a blob which is `wanted`, in the order that they
/// can be removed.
pub fn holders_of(view: &impl View, wanted: impl Fn(Digest) -> bool) -> Result<Vec<Holding>> {
    let mut found = super::claims::resting_on(view, &wanted)?;
    for row in view.table(PUBLIC)?.iter()? {
        let (key, result) = row?;
        if digests(result.value().1).into_iter().any(&wanted) {
            found.push(Holding::Public(Key(Digest(*key.value()))));
        }
    }
    found.extend(rights::rights_to(view, wanted)?);
    Ok(found)
}
