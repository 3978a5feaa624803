//! Which blobs exist, and each principal's lasting rights to them. A blob lasts as long as a right
//! or a public result holds it.

use std::ops::Bound;

use anyhow::{Context, Result};
use redb::{ReadableTable, ReadableTableMetadata};
use shippy_messages::principal::{Caller, PrincipalId, ShareId};
use shippy_messages::store::Refusal;
use shippy_unit::Digest;

use super::eviction::Holding;
use super::overflow::{self, Whereabouts};
use super::shares::{Cost, payer};
use super::{BLOBS, Change, FORGOTTEN, GREATEST, LEAST, RIGHTS, ROW_BYTES, View};
use crate::blobs::Arrival;

const BYTES: &str = "blob bytes";

/// The blobs among `wanted` that a principal may neither read nor use. `fetched` says whether a
/// blob is in a result that it lately fetched. Nothing here depends on what others hold.
pub fn lacking(
    view: &impl View,
    principal: PrincipalId,
    wanted: &[Digest],
    fetched: impl Fn(Digest) -> bool,
) -> Result<Vec<Digest>> {
    let (rights, blobs) = (view.table(RIGHTS)?, view.table(BLOBS)?);
    let mut lacking = Vec::new();
    for &digest in wanted {
        let has_right = fetched(digest) && blobs.get(&digest.0)?.is_some()
            || rights.get((principal.0, &digest.0))?.is_some();
        if !has_right || overflow::whereabouts(view, digest)? == Whereabouts::Lost {
            lacking.push(digest);
        }
    }
    Ok(lacking)
}

/// How many blobs there are, and their size together.
pub fn totals(view: &impl View) -> Result<(u64, u64)> {
    Ok((view.table(BLOBS)?.len()?, view.number(BYTES)?))
}

/// `None` if there is no such blob.
pub fn size(view: &impl View, digest: Digest) -> Result<Option<u64>> {
    Ok(view.table(BLOBS)?.get(&digest.0)?.map(|blob| blob.value().0))
}

/// The next few blobs, in order.
pub fn blobs_after(view: &impl View, after: Option<Digest>) -> Result<Vec<Digest>> {
    let start = after.as_ref().map_or(Bound::Unbounded, |after| Bound::Excluded(&after.0));
    let blobs = view.table(BLOBS)?;
    let rows = blobs.range((start, Bound::Unbounded))?.take(1000);
    rows.map(|row| Ok(Digest(*row?.0.value()))).collect()
}

/// Every right to a blob that is `wanted`.
pub fn rights_to(view: &impl View, wanted: impl Fn(Digest) -> bool) -> Result<Vec<Holding>> {
    let mut found = Vec::new();
    for row in view.table(RIGHTS)?.iter()? {
        let (name, _) = row?;
        let (principal, digest) = (PrincipalId(name.value().0), Digest(*name.value().1));
        found.extend(wanted(digest).then_some(Holding::Right(principal, digest)));
    }
    Ok(found)
}

/// A request can be let in just before its principal is removed, and reach the index just after.
pub(super) fn is_forgotten(view: &impl View, principal: PrincipalId) -> Result<bool> {
    Ok(view.table(FORGOTTEN)?.get(principal.0)?.is_some())
}

fn cost_of_a_right(payer: Option<ShareId>, size: u64) -> Cost {
    Cost { payer, rows: ROW_BYTES, blobs: size }
}

impl Change {
    pub fn upload(&mut self, sender: &Caller, arrival: Arrival) -> Result<Result<(), Refusal>> {
        if let Some(refusal) = self.admit(sender, ROW_BYTES + arrival.size())? {
            return Ok(Err(refusal));
        }
        let digest = self.install(arrival)?;
        self.give_right(sender, digest, 0).map(Ok)
    }

    /// The caller gives the blob a holder in the same change.
    pub(super) fn install(&mut self, arrival: Arrival) -> Result<Digest> {
        let (digest, size) = arrival.install().context("cannot store a blob")?;
        self.named_a_file = true;
        let mut blobs = self.transaction.open_table(BLOBS)?;
        if blobs.get(&digest.0)?.is_none() {
            blobs.insert(&digest.0, (size, 0))?;
            self.add(BYTES, size.try_into()?)?;
        }
        drop(blobs);
        self.note_on_disk(digest, size).map(|()| digest)
    }

    /// The share that pays for a right, and how many claims rest on it.
    fn right(&self, of: PrincipalId, digest: Digest) -> Result<Option<(Option<u64>, u64)>> {
        Ok(self.table(RIGHTS)?.get((of.0, &digest.0))?.map(|right| right.value()))
    }

    /// What lasting rights to these blobs would add to a principal's share.
    pub(super) fn cost_of_rights(&self, principal: PrincipalId, digests: &[Digest]) -> Result<u64> {
        digests.iter().try_fold(0, |sum, &digest| match self.right(principal, digest)? {
            Some(_) => Ok(sum),
            None => Ok(sum + ROW_BYTES + size(self, digest)?.unwrap_or(0)),
        })
    }

    /// Gives or renews a right, on which `claims` more claims now rest.
    pub(super) fn give_right(&mut self, to: &Caller, digest: Digest, claims: u64) -> Result<()> {
        let (share, resting) = match self.right(to.id, digest)? {
            Some(right) => right,
            None => {
                self.charge(cost_of_a_right(payer(to), self.hold(digest)?))?;
                (payer(to).map(|share| share.0), 0)
            }
        };
        self.track(Holding::Right(to.id, digest))?;
        self.set_right(to.id, digest, share, resting + claims)
    }

    /// One claim fewer rests on each of these rights.
    pub(super) fn loosen_rights(&self, principal: PrincipalId, digests: &[Digest]) -> Result<()> {
        for &digest in digests {
            if let Some((share, resting)) = self.right(principal, digest)? {
                self.set_right(principal, digest, share, resting.saturating_sub(1))?;
            }
        }
        Ok(())
    }

    fn set_right(
        &self,
        of: PrincipalId,
        to: Digest,
        share: Option<u64>,
        resting: u64,
    ) -> Result<()> {
        self.transaction.open_table(RIGHTS)?.insert((of.0, &to.0), (share, resting))?;
        self.set_evictable(Holding::Right(of, to), resting == 0)
    }

    pub(super) fn drop_right(&mut self, principal: PrincipalId, digest: Digest) -> Result<()> {
        let Some((share, _)) = self.right(principal, digest)? else { return Ok(()) };
        self.transaction.open_table(RIGHTS)?.remove((principal.0, &digest.0))?;
        let size = self.release(digest)?;
        self.refund(cost_of_a_right(share.map(ShareId), size))
    }

    pub(super) fn drop_rights(&mut self, principal: PrincipalId) -> Result<()> {
        let all = (principal.0, LEAST)..=(principal.0, GREATEST);
        let digests: Result<Vec<_>> =
            self.table(RIGHTS)?.range(all)?.map(|row| Ok(Digest(*row?.0.value().1))).collect();
        digests?.into_iter().try_for_each(|digest| self.remove(Holding::Right(principal, digest)))
    }

    /// Returns the blob's size, as does the next.
    pub(super) fn hold(&self, digest: Digest) -> Result<u64> {
        let mut blobs = self.transaction.open_table(BLOBS)?;
        let (size, holders) = blobs.get(&digest.0)?.context("a blob to hold is gone")?.value();
        blobs.insert(&digest.0, (size, holders + 1))?;
        Ok(size)
    }

    pub(super) fn release(&mut self, digest: Digest) -> Result<u64> {
        let mut blobs = self.transaction.open_table(BLOBS)?;
        let (size, holders) = blobs.remove(&digest.0)?.context("a held blob is gone")?.value();
        if holders > 1 {
            blobs.insert(&digest.0, (size, holders - 1))?;
        } else {
            self.add(BYTES, -i64::try_from(size)?)?;
            self.relocate(digest, size, Whereabouts::Disk)?;
            self.untrack(Holding::Copy(digest))?;
            self.unheld.push(digest);
        }
        Ok(size)
    }

    /// Has these files removed after the commit, unless the index knows them by then.
    pub fn remove_strays(&mut self, digests: Vec<Digest>) {
        self.unheld.extend(digests);
    }
}
