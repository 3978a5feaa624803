//! Claims in the index: their results, those that the box has yet to run again, and the verdicts.

use anyhow::Result;
use redb::ReadableTable;
use serde::{Deserialize, Serialize};
use shippy_ipc::principal::{Caller, PrincipalId, ShareId};
use shippy_ipc::records::{ClaimSummary, Page, Verdict};
use shippy_ipc::status::ClaimCounts;
use shippy_ipc::store::Refusal;
use shippy_unit::{BlobId, Digest, Key, Offer, RecipeId};

use super::entry::{Entry, MAX_REASON_BYTES};
use super::eviction::Item;
use super::listings::Listing;
use super::payers::Payer;
use super::results::now;
use super::shares::{Cost, payer};
use super::substitutes::{Artifact, Substitute};
use super::{CLAIM_RECORDS, CLAIMS, Change, FORGOTTEN, MAX_HASH, PENDING};
use super::{View, cursor, overflow, page, resume};

/// Names a pending claim. Ordered by age.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimId {
    pub sequence: u64,
    pub principal: PrincipalId,
}

/// A claim that the box has yet to run again.
#[derive(Serialize, Deserialize)]
pub struct PendingClaim {
    pub sender: Caller,
    pub offer: Offer,
}

/// All about a claim but its result.
#[derive(Serialize, Deserialize)]
struct ClaimRecord {
    summary: ClaimSummary,
    recipe: RecipeId,
    /// The claim pins its sender's rights to these against eviction.
    outputs: Vec<BlobId>,
    cost: Cost,
    until_settled: Option<PendingState>,
    /// The claim's files, if a public result substitutes for them.
    replaced: Vec<Artifact>,
}

#[derive(Serialize, Deserialize)]
struct PendingState {
    sequence: u64,
    /// A pending claim pins its sender's rights to these as well.
    inputs: Vec<BlobId>,
    cost: Cost,
}

pub fn pending(view: &impl View, claim: ClaimId) -> Result<Option<PendingClaim>> {
    view.json(PENDING, (claim.principal.0, claim.sequence))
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

/// How all claims that were ever settled came out.
pub fn count_verdicts(view: &impl View) -> Result<ClaimCounts> {
    let count = |verdict: Verdict| view.number(verdict.name());
    Ok(ClaimCounts {
        matched: count(Verdict::Matched)?,
        differed: count(Verdict::Differed(String::new()))?,
        failed: count(Verdict::Failed(String::new()))?,
        ..ClaimCounts::default()
    })
}

/// One principal's claims, or everyone's.
pub fn list(view: &impl View, of: Option<PrincipalId>, after: &str) -> Result<Page<ClaimSummary>> {
    let (table, (first, start)) = (view.table(CLAIM_RECORDS)?, resume(after));
    let (first, last) = of.map_or((first, u64::MAX), |only| (only.0, only.0));
    page(table.range((first, &start.0)..=(last, MAX_HASH))?.map(|row| {
        let (name, record) = row?;
        let ClaimRecord { summary, .. } = serde_json::from_slice(record.value())?;
        Ok((cursor(name.value().0, name.value().1), summary))
    }))
}

pub(super) fn payer_of(view: &impl View, of: PrincipalId, key: Key) -> Result<Option<ShareId>> {
    Ok(view.json(CLAIM_RECORDS, (of.0, &key.0.0))?.and_then(|it: ClaimRecord| it.cost.payer))
}

/// The claims that need a blob which is `wanted`.
pub(super) fn depending_on(view: &impl View, wanted: impl Fn(BlobId) -> bool) -> Result<Vec<Item>> {
    let mut found = Vec::new();
    for row in view.table(CLAIM_RECORDS)?.iter()? {
        let (name, record) = row?;
        let ClaimRecord { outputs, until_settled, .. } = serde_json::from_slice(record.value())?;
        let inputs = until_settled.into_iter().flat_map(|pending| pending.inputs);
        if outputs.into_iter().chain(inputs).any(&wanted) {
            found.push(Item::Claim(PrincipalId(name.value().0), Key(Digest(*name.value().1))));
        }
    }
    Ok(found)
}

impl Change {
    /// Keeps a claim in place of any earlier one of its sender's under that key, and pins the
    /// sender's rights to its blobs. `pending` is the JSON of its [`PendingClaim`]. Gives `None` if
    /// this very claim is pending already.
    pub fn claim(
        &mut self,
        sender: &Caller,
        entry: &Entry,
        inputs: Vec<BlobId>,
        pending: &[u8],
    ) -> Result<Result<Option<ClaimId>, Refusal>> {
        let (principal, key) = (sender.id, entry.key);
        let claims = self.table(CLAIMS)?;
        let earlier = claims.get((principal.0, &key.0.0))?;
        let is_same = earlier.is_some_and(|earlier| earlier.value().2 == entry.result_json);
        drop(claims);
        if is_same && self.record(principal, key)?.is_some_and(|it| it.until_settled.is_some()) {
            return self.list(Listing::Claims(principal), entry).map(|()| Ok(None));
        }
        let outputs = Vec::from_iter(entry.files.iter().copied());
        let blobs = [outputs.as_slice(), &inputs].concat();
        let rows = |rows| Cost { payer: payer(sender), rows, blobs: 0 };
        // The verdict and substitutes are paid for now, since they cannot be refused when they come.
        let cost = rows(entry.row_bytes() + (MAX_REASON_BYTES + entry.result_json.len()) as u64);
        let pending_cost = rows((pending.len() + 70 * inputs.len()) as u64);
        let total = cost.total() + pending_cost.total() + self.cost_of_rights(principal, &blobs)?;
        // Making room must drop neither the rights that the claim needs, nor a result that holds its blobs.
        let pinned = self.pin_rights(principal, &blobs)?;
        blobs.iter().try_for_each(|&digest| self.hold(digest).map(drop))?;
        let refusal = self.admit(sender, total)?;
        if refusal.is_none() {
            self.charge(cost)?;
            self.charge(pending_cost)?;
            blobs.iter().try_for_each(|&digest| self.give_right(sender, digest, 1))?;
        }
        self.unpin_rights(principal, &pinned)?;
        blobs.iter().try_for_each(|&digest| self.release(digest).map(drop))?;
        if let Some(refusal) = refusal {
            return Ok(Err(refusal));
        }

        let item = Item::Claim(principal, key);
        self.remove(item)?;
        self.track_for(item, Payer::of(cost.payer))?;
        self.set_evictable(item, false)?;
        self.list(Listing::Claims(principal), entry)?;
        let sequence = self.next_sequence()?;
        self.put(CLAIMS, (principal.0, &key.0.0), entry.stored(None))?;
        self.put(PENDING, (principal.0, sequence), pending)?;
        let summary = ClaimSummary {
            principal: sender.name.clone(),
            unit: entry.unit.clone(),
            time: now(),
            verdict: Verdict::Pending,
        };
        let until_settled = Some(PendingState { sequence, inputs, cost: pending_cost });
        let (recipe, replaced) = (entry.recipe, Vec::new());
        let record = ClaimRecord { summary, recipe, outputs, cost, until_settled, replaced };
        self.put_record(principal, key, &record)?;
        Ok(Ok(Some(ClaimId { sequence, principal })))
    }

    fn record(&self, principal: PrincipalId, key: Key) -> Result<Option<ClaimRecord>> {
        self.json(CLAIM_RECORDS, (principal.0, &key.0.0))
    }

    fn put_record(&self, principal: PrincipalId, key: Key, record: &ClaimRecord) -> Result<()> {
        self.put(CLAIM_RECORDS, (principal.0, &key.0.0), &serde_json::to_vec(record)?)
    }

    /// Records a claim's verdict, and the substitute for its files if there is one. False if the claim
    /// has been replaced or dropped meanwhile, or is dropped now because the box lost an input.
    pub fn settle(
        &mut self,
        claim: ClaimId,
        key: Key,
        verdict: Verdict,
        claimed: Vec<Artifact>,
        substitute: Option<&Substitute>,
    ) -> Result<bool> {
        let principal = claim.principal;
        let Some(mut record) = self.record(principal, key)? else { return Ok(false) };
        let Some(pending) = record.until_settled.take_if(|it| it.sequence == claim.sequence) else {
            return Ok(false);
        };
        // The box is at fault. Without the claim, its sender's next build offers it again.
        if matches!(verdict, Verdict::Failed(_)) && overflow::is_any_lost(self, &pending.inputs)? {
            return self.remove(Item::Claim(principal, key)).map(|()| false);
        }
        self.end_pending(principal, &pending)?;
        self.set_evictable(Item::Claim(principal, key), true)?;
        self.set_substitute(principal, &claimed, substitute)?;
        self.add(verdict.name(), 1)?;
        record.summary.verdict = verdict;
        record.replaced = if substitute.is_some() { claimed } else { Vec::new() };
        self.put_record(principal, key, &record).map(|()| true)
    }

    /// Shows a pending claim as failed for a reason that may pass. It keeps its inputs, so that it can
    /// run later, and until then it can be evicted like a settled one.
    pub fn park(&self, claim: ClaimId, key: Key, verdict: Verdict) -> Result<()> {
        let is_this = |it: &ClaimRecord| {
            it.until_settled.as_ref().is_some_and(|it| it.sequence == claim.sequence)
        };
        let Some(mut record) = self.record(claim.principal, key)?.filter(is_this) else {
            return Ok(());
        };
        if record.summary.verdict == Verdict::Pending {
            self.add(verdict.name(), 1)?;
        }
        record.summary.verdict = verdict;
        self.set_evictable(Item::Claim(claim.principal, key), true)?;
        self.put_record(claim.principal, key, &record)
    }

    fn end_pending(&self, principal: PrincipalId, pending: &PendingState) -> Result<()> {
        self.delete(PENDING, (principal.0, pending.sequence))?;
        self.unpin_rights(principal, &pending.inputs)?;
        self.refund(pending.cost)
    }

    pub(super) fn drop_claim(&self, principal: PrincipalId, key: Key) -> Result<()> {
        let Some(record) = self.record(principal, key)? else { return Ok(()) };
        self.delete(CLAIM_RECORDS, (principal.0, &key.0.0))?;
        self.delete(CLAIMS, (principal.0, &key.0.0))?;
        record.until_settled.iter().try_for_each(|it| self.end_pending(principal, it))?;
        self.set_substitute(principal, &record.replaced, None)?;
        self.unpin_rights(principal, &record.outputs)?;
        self.refund(record.cost)?;
        self.unlist(Some(principal), record.recipe, key)
    }

    /// Drops all that is a principal's own. Public results stay, and so does their cost to its share.
    pub fn forget(&mut self, principal: PrincipalId) -> Result<()> {
        for key in self.hashes_of(CLAIMS, principal)? {
            self.remove(Item::Claim(principal, Key(Digest(key))))?;
        }
        self.drop_rights(principal)?;
        self.drop_plans(principal)?;
        self.delete(super::WORKERS, principal.0)?;
        self.put(FORGOTTEN, principal.0, ())
    }
}
