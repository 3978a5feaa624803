//! What a look-up finds: for a recipe, manifests and the hints of the keys that they led to.
//!
//! Each principal has a listing of its own for each recipe, and an equal part of every answer, so
//! it can push out nothing but its own older entries.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::io::Write;

use anyhow::{Context, Result};
use redb::ReadableTable;
use shippy_messages::principal::PrincipalId;
use shippy_unit::Digest;

use super::results::Entry;
use super::{Change, GREATEST, LEAST, LISTINGS, MANIFESTS, Principal, View};

const MOST_MANIFESTS_IN_A_LISTING: usize = 16;
const MOST_HINTS_OF_A_MANIFEST: usize = 64;
/// An answer draws on at most this many listings, and has at most this many manifests.
const MOST_IN_AN_ANSWER: usize = 128;
const MOST_MANIFEST_BYTES_IN_AN_ANSWER: usize = 16 << 20;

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

impl Change {
    /// Puts an entry first in a listing.
    pub(super) fn list(&self, listing: Listing, entry: &Entry) -> Result<()> {
        let name = match listing {
            Listing::Claims(owner) => (owner.0, &entry.recipe.0, owner.0),
            Listing::Uploaded(by) | Listing::Verified(by) => (EVERYONE, &entry.recipe.0, by.0),
        };
        let mut listings = self.transaction.open_table(LISTINGS)?;
        let mut manifests = self.transaction.open_table(MANIFESTS)?;
        let hint = entry.key.hint();
        let mut lines = vec![(entry.manifest.0, vec![hint.0])];
        if let Some(old) = listings.get(name)? {
            for (manifest, hints) in old.value().2 {
                let hints = hints.into_iter().copied();
                if *manifest == entry.manifest.0 {
                    let others = hints.filter(|other| *other != hint.0);
                    lines[0].1.extend(others.take(MOST_HINTS_OF_A_MANIFEST - 1));
                } else if lines.len() < MOST_MANIFESTS_IN_A_LISTING {
                    lines.push((*manifest, hints.collect()));
                } else {
                    manifests.remove((name, manifest))?;
                }
            }
        }
        manifests.insert((name, &entry.manifest.0), entry.manifest_json.as_slice())?;
        let lines = lines.iter().map(|(manifest, hints)| (manifest, hints.iter().collect()));
        let trusted = matches!(listing, Listing::Uploaded(_));
        listings.insert(name, (trusted, self.next_sequence()?, lines.collect::<Vec<_>>()))?;
        Ok(())
    }

    pub(super) fn unlist_claims(&self, owner: PrincipalId) -> Result<()> {
        let (first, last) = ((owner.0, LEAST, owner.0), (owner.0, GREATEST, owner.0));
        self.transaction.open_table(LISTINGS)?.retain_in(first..=last, |_, _| false)?;
        let mut manifests = self.transaction.open_table(MANIFESTS)?;
        Ok(manifests.retain_in((first, LEAST)..=(last, GREATEST), |_, _| false)?)
    }
}

/// The answer to a look-up, as the JSON of `Candidates`: the caller's claims, then what trusted
/// principals published, then the box's own results, each newest first.
pub fn candidates(view: &impl View, caller: PrincipalId, recipe: Digest) -> Result<Vec<u8>> {
    let (listings, manifests) = (view.table(LISTINGS)?, view.table(MANIFESTS)?);
    let mut rows = Vec::new();
    for audience in [caller.0, EVERYONE] {
        let all = (audience, &recipe.0, Principal::MIN)..=(audience, &recipe.0, Principal::MAX);
        rows.extend(listings.range(all)?.collect::<Result<Vec<_>, _>>()?);
    }
    let mut rows: Vec<_> = rows.iter().map(|(name, row)| (name.value(), row.value())).collect();
    rows.sort_by_key(|&((audience, ..), (trusted, changed, _))| {
        (audience == EVERYONE, !trusted, Reverse(changed))
    });
    rows.truncate(MOST_IN_AN_ANSWER);

    let parts = rows.len().max(1);
    let mut found = Vec::new();
    let mut positions = HashMap::new();
    for (name, (_, _, lines)) in rows {
        let mut room = MOST_IN_AN_ANSWER / parts;
        let mut bytes = MOST_MANIFEST_BYTES_IN_AN_ANSWER / parts;
        for (manifest, hints) in lines {
            if !positions.contains_key(manifest) {
                let json = manifests.get((name, manifest))?.context("a listed manifest is gone")?;
                if room == 0 || json.value().len() > bytes {
                    continue;
                }
                (room, bytes) = (room - 1, bytes - json.value().len());
                positions.insert(manifest, found.len());
                found.push((json, Vec::new()));
            }
            found[positions[manifest]].1.extend(hints.into_iter().map(|hint| Digest(*hint)));
        }
    }

    // Manifests are copied as they are stored: parsing them would be most of a look-up's work.
    let mut answer = br#"{"candidates":["#.to_vec();
    for (position, (manifest, mut hints)) in found.into_iter().enumerate() {
        let mut seen = HashSet::new();
        hints.retain(|hint| seen.insert(*hint));
        write!(answer, r#"{}{{"manifest":"#, if position == 0 { "" } else { "," })?;
        answer.extend(manifest.value());
        answer.extend(br#","hints":"#);
        serde_json::to_writer(&mut answer, &hints)?;
        answer.push(b'}');
    }
    answer.extend(b"]}");
    Ok(answer)
}
