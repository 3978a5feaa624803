//! What a look-up finds: for a recipe, manifests and the hints of the keys that they led to.
//!
//! Each principal has a listing of its own for each recipe, and an equal part of every answer, so
//! it can push out nothing but its own older entries.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use redb::ReadableTable;
use serde_json::value::RawValue;
use shippy_api::http::{Candidate, UnitKey};
use shippy_ipc::principal::PrincipalId;
use shippy_unit::{Hint, Key, Manifest, RecipeId};

use super::entry::Entry;
use super::{Change, LISTINGS, MANIFEST_USES, MANIFESTS, Principal, View};

const MAX_MANIFESTS_PER_LISTING: usize = 16;
const MAX_HINTS_PER_MANIFEST: usize = 64;
/// An answer draws on at most this many listings, and has at most this many manifests.
const MAX_CANDIDATES: usize = 128;
const MAX_CANDIDATE_BYTES: usize = 16 << 20;

/// The audience of public results. No principal's id is this large.
const EVERYONE: Principal = Principal::MAX;

#[derive(Clone, Copy)]
pub(super) enum Listing {
    /// A principal's claims, shown to it alone.
    Claims(PrincipalId),
    /// What a trusted principal published.
    Uploaded(PrincipalId),
    /// What the box published after this principal's claims.
    Verified(PrincipalId),
}

/// Manifests, each with its hints.
type Lines = Vec<([u8; 32], Vec<[u8; 32]>)>;

fn owned(lines: Vec<(&[u8; 32], Vec<&[u8; 32]>)>) -> Lines {
    lines.into_iter().map(|(name, hints)| (*name, hints.into_iter().copied().collect())).collect()
}

fn borrowed(lines: &Lines) -> Vec<(&[u8; 32], Vec<&[u8; 32]>)> {
    lines.iter().map(|(manifest, hints)| (manifest, hints.iter().collect())).collect()
}

impl Change {
    /// Puts an entry first in a listing.
    pub(super) fn list(&self, listing: Listing, entry: &Entry) -> Result<()> {
        let name = match listing {
            Listing::Claims(owner) => (owner.0, &entry.recipe.0, owner.0),
            Listing::Uploaded(by) | Listing::Verified(by) => (EVERYONE, &entry.recipe.0, by.0),
        };
        let mut listings = self.transaction.open_table(LISTINGS)?;
        let mut lines = listings.get(name)?.map(|old| owned(old.value().2)).unwrap_or_default();
        let (manifest, hint) = (entry.manifest.0, entry.key.hint().0);
        let mut hints = match lines.iter().position(|line| line.0 == manifest) {
            Some(position) => lines.remove(position).1,
            None => self.use_manifest(entry).map(|()| Vec::new())?,
        };
        hints.retain(|other| *other != hint);
        hints.insert(0, hint);
        hints.truncate(MAX_HINTS_PER_MANIFEST);
        lines.insert(0, (manifest, hints));
        for (oldest, _) in lines.split_off(lines.len().min(MAX_MANIFESTS_PER_LISTING)) {
            self.release_manifest(&oldest)?;
        }
        let trusted = matches!(listing, Listing::Uploaded(_));
        listings.insert(name, (trusted, self.next_sequence()?, borrowed(&lines)))?;
        Ok(())
    }

    /// Takes a key out of one principal's listing of claims, or with `None` out of all public ones.
    pub(super) fn unlist(
        &self,
        owner: Option<PrincipalId>,
        recipe: RecipeId,
        key: Key,
    ) -> Result<()> {
        let (audience, hint) = (owner.map_or(EVERYONE, |owner| owner.0), key.hint().0);
        let mut listings = self.transaction.open_table(LISTINGS)?;
        let mut changed = Vec::new();
        for row in listings.range(all_listings(audience, &recipe))? {
            let (name, row) = row?;
            let (trusted, sequence, lines) = row.value();
            if lines.iter().any(|(_, hints)| hints.contains(&&hint)) {
                changed.push((name.value().2, trusted, sequence, owned(lines)));
            }
        }
        for (by, trusted, sequence, mut lines) in changed {
            lines.iter_mut().for_each(|(_, hints)| hints.retain(|other| *other != hint));
            for (manifest, _) in lines.extract_if(.., |(_, hints)| hints.is_empty()) {
                self.release_manifest(&manifest)?;
            }
            let name = (audience, &recipe.0, by);
            match lines.is_empty() {
                true => listings.remove(name)?,
                false => listings.insert(name, (trusted, sequence, borrowed(&lines)))?,
            };
        }
        Ok(())
    }

    fn use_manifest(&self, entry: &Entry) -> Result<()> {
        let (name, mut uses) = (&entry.manifest.0, self.transaction.open_table(MANIFEST_USES)?);
        let count = uses.get(name)?.map_or(0, |count| count.value());
        uses.insert(name, count + 1)?;
        if count == 0 {
            self.put(MANIFESTS, name, entry.manifest_json.as_slice())?;
        }
        Ok(())
    }

    fn release_manifest(&self, name: &[u8; 32]) -> Result<()> {
        let mut uses = self.transaction.open_table(MANIFEST_USES)?;
        let count = uses.remove(name)?.map_or(0, |count| count.value());
        match count {
            ..=1 => drop(self.transaction.open_table(MANIFESTS)?.remove(name)?),
            _ => drop(uses.insert(name, count - 1)?),
        }
        Ok(())
    }
}

fn all_listings(
    audience: Principal,
    recipe: &RecipeId,
) -> RangeInclusive<(Principal, &[u8; 32], Principal)> {
    (audience, &recipe.0, Principal::MIN)..=(audience, &recipe.0, Principal::MAX)
}

/// [`Manifest::is_servable`] on stored JSON. A manifest that names the preloads passes unparsed, and
/// only those that the first release stored do not.
fn is_servable(manifest: &[u8]) -> bool {
    str::from_utf8(manifest).is_ok_and(|json| json.contains(r#""preloads:""#))
        || serde_json::from_slice(manifest).is_ok_and(|it: Manifest| it.is_servable())
}

/// The JSON of the manifest that led to a key, if the caller's look-up could show it.
pub fn manifest_of(
    view: &impl View,
    caller: PrincipalId,
    UnitKey { recipe, key }: UnitKey,
) -> Result<Option<Vec<u8>>> {
    let (listings, hint) = (view.table(LISTINGS)?, key.hint().0);
    for audience in [EVERYONE, caller.0] {
        for row in listings.range(all_listings(audience, &recipe))? {
            let (_, row) = row?;
            if let Some((name, _)) = row.value().2.iter().find(|(_, hints)| hints.contains(&&hint))
            {
                let json = view.table(MANIFESTS)?.get(*name)?.map(|json| json.value().to_vec());
                return Ok(json.filter(|json| is_servable(json)));
            }
        }
    }
    Ok(None)
}

/// The answer to a look-up: the caller's claims, then what trusted principals published, then the
/// box's own results, each newest first. Manifests are left as stored, since decoding them would be
/// most of a look-up's work.
pub fn candidates(
    view: &impl View,
    caller: PrincipalId,
    recipe: RecipeId,
) -> Result<Vec<Candidate<Box<RawValue>>>> {
    let (listings, manifests) = (view.table(LISTINGS)?, view.table(MANIFESTS)?);
    let mut rows = Vec::new();
    for audience in [caller.0, EVERYONE] {
        let listed = listings.range(all_listings(audience, &recipe))?;
        rows.extend(listed.collect::<Result<Vec<_>, _>>()?);
    }
    let mut rows: Vec<_> = rows.iter().map(|(name, row)| (name.value(), row.value())).collect();
    rows.sort_by_key(|&((audience, ..), (trusted, changed, _))| {
        (audience == EVERYONE, !trusted, Reverse(changed))
    });
    rows.truncate(MAX_CANDIDATES);

    let parts = rows.len().max(1);
    let mut found = Vec::new();
    let mut positions = HashMap::new();
    for (_, (_, _, lines)) in rows {
        let mut room = MAX_CANDIDATES / parts;
        let mut bytes = MAX_CANDIDATE_BYTES / parts;
        for (manifest, hints) in lines {
            if !positions.contains_key(manifest) {
                let json = manifests.get(manifest)?.context("a listed manifest is gone")?;
                if room == 0 || json.value().len() > bytes || !is_servable(json.value()) {
                    continue;
                }
                (room, bytes) = (room - 1, bytes - json.value().len());
                positions.insert(manifest, found.len());
                let manifest = serde_json::from_slice(json.value())?;
                found.push(Candidate { manifest, hints: Vec::new() });
            }
            found[positions[manifest]].hints.extend(hints.into_iter().map(|hint| Hint(*hint)));
        }
    }
    for Candidate { hints, .. } in &mut found {
        let mut seen = HashSet::new();
        hints.retain(|hint| seen.insert(*hint));
    }
    Ok(found)
}
