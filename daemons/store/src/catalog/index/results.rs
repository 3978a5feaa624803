//! Results under their keys, and the one way that a result becomes public.

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::Result;
use redb::{ReadableTable, ReadableTableMetadata};
use serde::{Deserialize, Serialize};
use shippy_daemon::logging::RateLimited;
use shippy_ipc::principal::{Caller, PrincipalId, ShareId};
use shippy_ipc::records::{Producer, ResultSummary};
use shippy_ipc::store::{Cause, Refusal};
use shippy_unit::{BlobId, Digest, ImageId, Key, RecipeId, UnitResult};

use super::entry::Entry;
use super::eviction::Item;
use super::listings::Listing;
use super::payers::Payer;
use super::shares::{Cost, payer};
use super::tombstones::Lineage;
use super::{CLAIMS, Change, PROVENANCE, PUBLIC, ROW_BYTES, View, overflow, rights, workers};
use crate::audit::VerifiedRun;
use crate::blobs::ReceivedBlob;
use crate::catalog::SystemImage;

static UPLOADS: RateLimited = RateLimited::new();

/// A result, with why it may be public. It is made only from a verified run or for a trusted
/// principal, and a claim converts to neither.
pub struct Warrant {
    entry: Entry,
    /// Who uploaded the result or asked for the run.
    caller: Caller,
    run: Option<VerifiedRun<ReceivedBlob>>,
}

impl Warrant {
    pub fn for_run(run: VerifiedRun<ReceivedBlob>, asked_by: Caller) -> Result<Self> {
        let entry = Entry::new(run.recipe(), &run.record().readings, &run.record().result)?;
        Ok(Self { entry, caller: asked_by, run: Some(run) })
    }

    pub fn for_upload(TrustedPrincipal(caller): TrustedPrincipal, entry: Entry) -> Self {
        Self { entry, caller, run: None }
    }

    pub fn key(&self) -> Key {
        self.entry.key
    }
}

/// A caller whose results are published as sent.
pub struct TrustedPrincipal(Caller);

impl TrustedPrincipal {
    pub fn new(caller: &Caller) -> Option<Self> {
        caller.trusted.then(|| Self(caller.clone()))
    }
}

/// Where a public result came from, and what it costs.
#[derive(Serialize, Deserialize)]
pub(super) struct Provenance {
    pub summary: ResultSummary,
    /// The files of other units that it read.
    pub built_on: BTreeSet<BlobId>,
    recipe: RecipeId,
    cost: Cost,
}

pub(super) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

impl Change {
    /// The first result under a key stays, for as long as it is served.
    pub fn publish(
        &mut self,
        warrant: Warrant,
        images: &SystemImage,
    ) -> Result<Result<(), Refusal>> {
        let Warrant { entry, caller, run } = warrant;
        for worker in run.iter().flat_map(VerifiedRun::workers) {
            if !workers::is_in_good_standing(self, worker)? {
                let why = "its worker has been suspended or revoked";
                return Ok(Err(Cause::Forbidden.because(why)));
            }
        }
        let ((maker, seconded_by), made_with, received_blobs) = match run {
            Some(run) => (run.makers(), Some(run.image()), run.into_files()),
            None => ((Producer::Principal { name: caller.name.clone() }, None), None, Vec::new()),
        };
        let key = entry.key;
        if fetch_public(self, key, images)?.is_none() {
            let blobs = received_blobs.iter().map(|received| ROW_BYTES + received.size()).sum();
            let cost = Cost { payer: payer(&caller), rows: entry.row_bytes(), blobs };
            if let Some(refusal) = self.admit(&caller, cost.total())? {
                return Ok(Err(refusal));
            }
            self.charge(cost)?;
            received_blobs.into_iter().try_for_each(|received| self.install(received).map(drop))?;
            entry.files.iter().try_for_each(|&digest| self.hold(digest).map(drop))?;
            // An older result under this key goes only now: it may be the last holder of those blobs.
            self.retire(key)?;
            self.put(PUBLIC, &key.0.0, entry.stored(made_with.as_ref()))?;
            let sizes = entry.files.iter().map(|it| Ok(rights::size(self, *it)?.unwrap_or(0)));
            let summary = ResultSummary {
                unit: entry.unit.clone(),
                maker,
                seconded_by,
                asked_by: made_with.map(|_| caller.name.clone()),
                time: now(),
                package: Some(entry.package.clone()),
                version: Some(entry.version.clone()),
                bytes: Some(sizes.sum::<Result<_>>()?),
                token: caller.token.clone(),
                job: caller.job.clone(),
            };
            if made_with.is_none() {
                let (name, token) = (&caller.name, caller.token.as_deref().unwrap_or_default());
                UPLOADS.log(format_args!(
                    "{name} published {} {} with the token {token}",
                    entry.unit, entry.version
                ));
            }
            let (built_on, recipe) = (entry.built_on.clone(), entry.recipe);
            let provenance = serde_json::to_vec(&Provenance { summary, built_on, recipe, cost })?;
            self.put(PROVENANCE, &key.0.0, &provenance)?;
            self.set_payer(Item::Public(key), Payer::of(cost.payer))?;
        } else if caller.trusted {
            self.take_off_share(key)?;
        }
        self.track(Item::Public(key))?;
        let listing = if made_with.is_some() { Listing::Verified } else { Listing::Uploaded };
        self.list(listing(caller.id), &entry).map(Ok)
    }

    /// A trusted principal has published or used the result, so it no longer goes with a share's work.
    pub(super) fn take_off_share(&self, key: Key) -> Result<()> {
        let provenance: Option<Provenance> = self.json(PROVENANCE, &key.0.0)?;
        let Some(mut provenance) = provenance.filter(|it| it.cost.payer.is_some()) else {
            return Ok(());
        };
        self.refund(provenance.cost)?;
        provenance.cost.payer = None;
        self.charge(provenance.cost)?;
        self.put(PROVENANCE, &key.0.0, &serde_json::to_vec(&provenance)?)?;
        self.set_payer(Item::Public(key), None)
    }

    /// Lists a key that is already public once more, since newer ones may have pushed it out.
    pub fn relist(&mut self, claimed_by: &Caller, entry: &Entry) -> Result<()> {
        if self.table(PUBLIC)?.get(&entry.key.0.0)?.is_some() {
            self.track(Item::Public(entry.key))?;
            self.list(Listing::Verified(claimed_by.id), entry)?;
            if claimed_by.trusted {
                self.take_off_share(entry.key)?;
            }
        }
        Ok(())
    }

    /// Drops a public result, and leaves a tombstone for later withdrawals.
    pub(super) fn retire(&mut self, key: Key) -> Result<()> {
        lineage(self, key)?.into_iter().try_for_each(|it| self.add_tombstone(it))?;
        self.unpublish(key)
    }

    pub(super) fn unpublish(&mut self, key: Key) -> Result<()> {
        let Some(Provenance { recipe, cost, .. }) = self.json(PROVENANCE, &key.0.0)? else {
            return Ok(());
        };
        for digest in files_of(self, key)? {
            self.release(digest)?;
        }
        self.delete(PUBLIC, &key.0.0)?;
        self.delete(PROVENANCE, &key.0.0)?;
        self.refund(cost)?;
        self.unlist(None, recipe, key)
    }
}

pub(super) fn payer_of(view: &impl View, key: Key) -> Result<Option<ShareId>> {
    Ok(view.json(PROVENANCE, &key.0.0)?.and_then(|it: Provenance| it.cost.payer))
}

pub(super) fn lineage(view: &impl View, key: Key) -> Result<Option<Lineage>> {
    let Some(Provenance { summary, built_on, .. }) = view.json(PROVENANCE, &key.0.0)? else {
        return Ok(None);
    };
    Ok(Some(Lineage::new(key, summary, &built_on, &files_of(view, key)?)))
}

pub(super) fn files_of(view: &impl View, key: Key) -> Result<Vec<BlobId>> {
    Ok(view.table(PUBLIC)?.get(&key.0.0)?.map(|row| digests(row.value().1)).unwrap_or_default())
}

fn digests(hashes: Vec<&[u8; 32]>) -> Vec<BlobId> {
    hashes.into_iter().map(|hash| BlobId(*hash)).collect()
}

/// A result as JSON, and the digests of its files.
pub struct Fetched {
    pub item: Item,
    pub json: Vec<u8>,
    pub files: Vec<BlobId>,
}

/// The caller's own claim under this key, or else the public result.
pub fn fetch(
    view: &impl View,
    caller: PrincipalId,
    key: Key,
    images: &SystemImage,
) -> Result<Option<Fetched>> {
    let claim = view.table(CLAIMS)?.get((caller.0, &key.0.0))?.map(|claim| {
        let (_, files, json) = claim.value();
        Fetched { item: Item::Claim(caller, key), json: json.into(), files: digests(files) }
    });
    if_whole(view, claim)?.map_or_else(|| fetch_public(view, key, images), |claim| Ok(Some(claim)))
}

/// A result that has lost a file is not served until someone uploads that file again.
fn if_whole(view: &impl View, found: Option<Fetched>) -> Result<Option<Fetched>> {
    let files = found.as_ref().map_or(&[][..], |found| &found.files);
    Ok(if overflow::is_any_lost(view, files)? { None } else { found })
}

/// What was made with system files that no runner has now is not served.
pub fn fetch_public(view: &impl View, key: Key, images: &SystemImage) -> Result<Option<Fetched>> {
    let found =
        view.table(PUBLIC)?.get(&key.0.0)?.and_then(|result| {
            let (made_with, files, json) = result.value();
            made_with.is_none_or(|made_with| images.is_served(ImageId(*made_with))).then(|| {
                Fetched { item: Item::Public(key), json: json.into(), files: digests(files) }
            })
        });
    if_whole(view, found)
}

pub fn public(view: &impl View, key: Key, images: &SystemImage) -> Result<Option<UnitResult>> {
    let found = fetch_public(view, key, images)?;
    Ok(found.map(|found| serde_json::from_slice(&found.json)).transpose()?)
}

pub fn count_public(view: &impl View) -> Result<u64> {
    Ok(view.table(PUBLIC)?.len()?)
}

/// Every claim, public result and right that holds a blob which is `wanted`. Claims come before the
/// rights that they pin, so the items can be removed in this order.
pub fn holders_of(view: &impl View, wanted: impl Fn(BlobId) -> bool) -> Result<Vec<Item>> {
    let mut found = super::claims::depending_on(view, &wanted)?;
    for row in view.table(PUBLIC)?.iter()? {
        let (key, result) = row?;
        if digests(result.value().1).into_iter().any(&wanted) {
            found.push(Item::Public(Key(Digest(*key.value()))));
        }
    }
    found.extend(rights::rights_to(view, wanted)?);
    Ok(found)
}
