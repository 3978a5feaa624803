//! What the index keeps for an untrusted principal: its claims, those still to be run again, how
//! each came out, and its stand-ins.

use anyhow::Result;
use redb::ReadableTable;
use serde::{Deserialize, Serialize};
use shippy_messages::principal::{PrincipalId, ShareId};
use shippy_messages::store_admin::ClaimCounts;
use shippy_unit::{Digest, Offer};

use super::listings::Listing;
use super::results::{Entry, now};
use super::{CLAIMS, Change, FORGOTTEN, GREATEST, LEAST, PENDING, STAND_INS, VERDICTS, View};
use crate::queue::{Artifact, ClaimId};
use crate::verify::{StandIn, Verdict};

/// A claim that the box has yet to run again.
#[derive(Serialize, Deserialize)]
pub struct Pending {
    /// The principal's name, for the log.
    pub sender: String,
    pub share: ShareId,
    pub offer: Offer,
}

#[derive(Serialize, Deserialize)]
struct Settled {
    unit: String,
    /// Seconds since 1970.
    time: u64,
    verdict: Verdict,
}

fn row(claim: ClaimId) -> (u64, u64) {
    (claim.principal.0, claim.sequence)
}

pub fn pending(view: &impl View, claim: ClaimId) -> Result<Option<Pending>> {
    let table = view.table(PENDING)?;
    let stored = table.get(row(claim))?;
    Ok(stored.map(|json| serde_json::from_slice(json.value())).transpose()?)
}

/// Every pending claim, oldest first.
pub fn all_pending(view: &impl View) -> Result<Vec<ClaimId>> {
    let mut claims = Vec::new();
    for stored in view.table(PENDING)?.iter()? {
        let (principal, sequence) = stored?.0.value();
        claims.push(ClaimId { sequence, principal: PrincipalId(principal) });
    }
    claims.sort();
    Ok(claims)
}

pub fn stand_in(view: &impl View, of: PrincipalId, claimed: Artifact) -> Result<Option<StandIn>> {
    let table = view.table(STAND_INS)?;
    let stored = table.get((of.0, claimed.as_bytes()))?;
    Ok(stored.map(|json| serde_json::from_slice(json.value())).transpose()?)
}

/// How the settled claims came out.
pub fn count_verdicts(view: &impl View) -> Result<ClaimCounts> {
    Ok(ClaimCounts {
        matched: view.number(Verdict::MATCHED)?,
        differed: view.number(Verdict::DIFFERED)?,
        failed: view.number(Verdict::FAILED)?,
        ..ClaimCounts::default()
    })
}

impl Change {
    /// Keeps a claim, and makes the sender's rights to its blobs last. `pending` is the JSON of its
    /// [`Pending`]. Gives `None` if the sender has made this very claim before.
    pub fn claim(
        &self,
        principal: PrincipalId,
        entry: &Entry,
        blobs: &[Digest],
        pending: &[u8],
    ) -> Result<Option<ClaimId>> {
        self.give_rights(principal, blobs)?;
        self.list(Listing::Claims(principal), entry)?;
        let mut claims = self.transaction.open_table(CLAIMS)?;
        let earlier = claims.insert((principal.0, &entry.key.0.0), entry.stored())?;
        if earlier.is_some_and(|earlier| earlier.value().1 == entry.result_json) {
            return Ok(None);
        }
        let claim = ClaimId { sequence: self.next_sequence()?, principal };
        self.transaction.open_table(PENDING)?.insert(row(claim), pending)?;
        Ok(Some(claim))
    }

    pub fn is_pending(&self, claim: ClaimId) -> Result<bool> {
        Ok(self.table(PENDING)?.get(row(claim))?.is_some())
    }

    pub fn settle(&self, claim: ClaimId, unit: String, verdict: Verdict) -> Result<()> {
        self.add(verdict.name(), 1)?;
        let settled = serde_json::to_vec(&Settled { unit, time: now(), verdict })?;
        self.transaction.open_table(VERDICTS)?.insert(row(claim), settled.as_slice())?;
        self.transaction.open_table(PENDING)?.remove(row(claim))?;
        Ok(())
    }

    /// Says what takes the place of these claimed files from now on, if anything does.
    pub fn set_stand_in(
        &self,
        of: PrincipalId,
        claimed: &[Artifact],
        stand_in: Option<&StandIn>,
    ) -> Result<()> {
        let json = stand_in.map(serde_json::to_vec).transpose()?;
        let mut table = self.transaction.open_table(STAND_INS)?;
        for artifact in claimed {
            match &json {
                Some(json) => table.insert((of.0, artifact.as_bytes()), json.as_slice())?,
                None => table.remove((of.0, artifact.as_bytes()))?,
            };
        }
        Ok(())
    }

    /// Drops all that is a principal's own. Public results stay, whoever caused them.
    pub fn forget(&mut self, principal: PrincipalId) -> Result<()> {
        self.drop_rights(principal)?;
        self.unlist_claims(principal)?;
        let (id, transaction) = (principal.0, &self.transaction);
        let (by_hash, by_sequence) = ((id, LEAST)..=(id, GREATEST), (id, 0)..=(id, u64::MAX));
        transaction.open_table(CLAIMS)?.retain_in(&by_hash, |_, _| false)?;
        transaction.open_table(STAND_INS)?.retain_in(&by_hash, |_, _| false)?;
        transaction.open_table(PENDING)?.retain_in(&by_sequence, |_, _| false)?;
        for removed in transaction.open_table(VERDICTS)?.extract_if(&by_sequence, |_, _| true)? {
            let settled: Settled = serde_json::from_slice(removed?.1.value())?;
            self.add(settled.verdict.name(), -1)?;
        }
        transaction.open_table(FORGOTTEN)?.insert(id, ())?;
        Ok(())
    }
}
