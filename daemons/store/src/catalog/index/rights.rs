//! Which blobs exist, and each principal's lasting rights to them. A blob lasts as long as a right
//! or a public result holds it.

use std::ops::Bound;

use anyhow::{Context, Result};
use redb::{ReadableTable, ReadableTableMetadata};
use shippy_ipc::principal::{Caller, PrincipalId, ShareId};
use shippy_ipc::store::Refusal;
use shippy_unit::BlobId;

use super::eviction::Item;
use super::overflow::{self, Location};
use super::payers::{self, Payer};
use super::shares::{Cost, payer};
use super::{BLOBS, Change, FORGOTTEN, RIGHTS, ROW_BYTES, View};
use crate::blobs::ReceivedBlob;

const BYTES: &str = "blob bytes";

/// The blobs among `wanted` that a principal may neither read nor use. `fetched` says whether a
/// blob is in a result that it lately fetched. Nothing here depends on what others hold.
pub fn missing(
    view: &impl View,
    principal: PrincipalId,
    wanted: &[BlobId],
    fetched: impl Fn(BlobId) -> bool,
) -> Result<Vec<BlobId>> {
    let (rights, blobs) = (view.table(RIGHTS)?, view.table(BLOBS)?);
    let mut missing = Vec::new();
    for &digest in wanted {
        let has_right = fetched(digest) && blobs.get(&digest.0)?.is_some()
            || rights.get((principal.0, &digest.0))?.is_some();
        if !has_right || overflow::location(view, digest)? == Location::Lost {
            missing.push(digest);
        }
    }
    Ok(missing)
}

/// How many blobs there are, and their size together.
pub fn totals(view: &impl View) -> Result<(u64, u64)> {
    Ok((view.table(BLOBS)?.len()?, view.number(BYTES)?))
}

/// A blob's size, or `None` if there is no such blob.
pub fn size(view: &impl View, digest: BlobId) -> Result<Option<u64>> {
    Ok(view.table(BLOBS)?.get(&digest.0)?.map(|blob| blob.value().0))
}

/// The next thousand blobs, in the order of their digests.
pub fn blobs_after(view: &impl View, after: Option<BlobId>) -> Result<Vec<BlobId>> {
    let start = after.as_ref().map_or(Bound::Unbounded, |after| Bound::Excluded(&after.0));
    let blobs = view.table(BLOBS)?;
    let rows = blobs.range((start, Bound::Unbounded))?.take(1000);
    rows.map(|row| Ok(BlobId(*row?.0.value()))).collect()
}

/// Every right to a blob that is `wanted`.
pub fn rights_to(view: &impl View, wanted: impl Fn(BlobId) -> bool) -> Result<Vec<Item>> {
    let mut found = Vec::new();
    for row in view.table(RIGHTS)?.iter()? {
        let (name, _) = row?;
        let (principal, digest) = (PrincipalId(name.value().0), BlobId(*name.value().1));
        found.extend(wanted(digest).then_some(Item::Right(principal, digest)));
    }
    Ok(found)
}

/// Whether a principal was removed. A request can be let in just before that, and reach the
/// index just after.
pub(super) fn is_forgotten(view: &impl View, principal: PrincipalId) -> Result<bool> {
    Ok(view.table(FORGOTTEN)?.get(principal.0)?.is_some())
}

pub(super) fn payer_of(view: &impl View, of: PrincipalId, to: BlobId) -> Result<Option<ShareId>> {
    Ok(view.table(RIGHTS)?.get((of.0, &to.0))?.and_then(|right| right.value().0).map(ShareId))
}

fn cost_of_right(payer: Option<ShareId>, size: u64) -> Cost {
    Cost { payer, rows: ROW_BYTES, blobs: size }
}

impl Change {
    pub fn upload(
        &mut self,
        sender: &Caller,
        received: ReceivedBlob,
    ) -> Result<Result<(), Refusal>> {
        if let Some(refusal) = self.admit(sender, ROW_BYTES + received.size())? {
            return Ok(Err(refusal));
        }
        let digest = self.install(received)?;
        self.give_right(sender, digest, 0).map(Ok)
    }

    /// Adds a blob without a holder. The caller must give it one in the same change.
    pub(super) fn install(&mut self, received: ReceivedBlob) -> Result<BlobId> {
        let (digest, size) = received.install().context("cannot store a blob")?;
        self.needs_folder_sync = true;
        let mut blobs = self.transaction.open_table(BLOBS)?;
        if blobs.get(&digest.0)?.is_none() {
            blobs.insert(&digest.0, (size, 0))?;
            self.add(BYTES, size.try_into()?)?;
        }
        drop(blobs);
        self.note_on_disk(digest, size).map(|()| digest)
    }

    /// The share that pays for a right, and how many claims pin it.
    fn right(&self, of: PrincipalId, digest: BlobId) -> Result<Option<(Option<u64>, u64)>> {
        Ok(self.table(RIGHTS)?.get((of.0, &digest.0))?.map(|right| right.value()))
    }

    /// What lasting rights to these blobs would add to a principal's share.
    pub(super) fn cost_of_rights(&self, principal: PrincipalId, digests: &[BlobId]) -> Result<u64> {
        digests.iter().try_fold(0, |sum, &digest| match self.right(principal, digest)? {
            Some(_) => Ok(sum),
            None => Ok(sum + ROW_BYTES + size(self, digest)?.unwrap_or(0)),
        })
    }

    /// Gives or renews a right, which `claims` more claims now pin.
    pub(super) fn give_right(&mut self, to: &Caller, digest: BlobId, claims: u64) -> Result<()> {
        let (share, pins) = match self.right(to.id, digest)? {
            Some(right) => right,
            None => {
                self.charge(cost_of_right(payer(to), self.hold(digest)?))?;
                (payer(to).map(|share| share.0), 0)
            }
        };
        let item = Item::Right(to.id, digest);
        let is_bare = claims == 0 && payers::payer_of(self, item)?.is_none_or(|it| it.is_bare);
        self.track_for(item, share.map(|share| Payer { share: ShareId(share), is_bare }))?;
        self.set_right(to.id, digest, share, pins + claims)
    }

    /// Pins those of these rights that the principal has, and returns them.
    pub(super) fn pin_rights(
        &self,
        principal: PrincipalId,
        digests: &[BlobId],
    ) -> Result<Vec<BlobId>> {
        let mut pinned = Vec::new();
        for &digest in digests {
            if let Some((share, pins)) = self.right(principal, digest)? {
                self.set_right(principal, digest, share, pins + 1)?;
                pinned.push(digest);
            }
        }
        Ok(pinned)
    }

    /// Takes one claim's pin from each of these rights.
    pub(super) fn unpin_rights(&self, principal: PrincipalId, digests: &[BlobId]) -> Result<()> {
        for &digest in digests {
            if let Some((share, pins)) = self.right(principal, digest)? {
                self.set_right(principal, digest, share, pins.saturating_sub(1))?;
            }
        }
        Ok(())
    }

    fn set_right(&self, of: PrincipalId, to: BlobId, share: Option<u64>, pins: u64) -> Result<()> {
        self.put(RIGHTS, (of.0, &to.0), (share, pins))?;
        self.set_evictable(Item::Right(of, to), pins == 0)
    }

    pub(super) fn drop_right(&mut self, principal: PrincipalId, digest: BlobId) -> Result<()> {
        let Some((share, _)) = self.right(principal, digest)? else { return Ok(()) };
        self.delete(RIGHTS, (principal.0, &digest.0))?;
        let size = self.release(digest)?;
        self.refund(cost_of_right(share.map(ShareId), size))
    }

    pub(super) fn drop_rights(&mut self, principal: PrincipalId) -> Result<()> {
        let blobs = self.hashes_of(RIGHTS, principal)?;
        blobs.into_iter().try_for_each(|blob| self.remove(Item::Right(principal, BlobId(blob))))
    }

    /// Adds a holder to a blob, and returns the blob's size.
    pub(super) fn hold(&self, digest: BlobId) -> Result<u64> {
        let mut blobs = self.transaction.open_table(BLOBS)?;
        let (size, holders) = blobs.get(&digest.0)?.context("a blob to hold is gone")?.value();
        blobs.insert(&digest.0, (size, holders + 1))?;
        Ok(size)
    }

    /// Takes a holder from a blob, and returns the blob's size. The blob goes with its last holder.
    pub(super) fn release(&mut self, digest: BlobId) -> Result<u64> {
        let mut blobs = self.transaction.open_table(BLOBS)?;
        let (size, holders) = blobs.remove(&digest.0)?.context("a held blob is gone")?.value();
        if holders > 1 {
            blobs.insert(&digest.0, (size, holders - 1))?;
        } else {
            self.add(BYTES, -i64::try_from(size)?)?;
            self.relocate(digest, size, Location::Disk)?;
            self.untrack(Item::LocalCopy(digest))?;
            self.files_to_remove.push(digest);
        }
        Ok(size)
    }

    /// Has these files removed after the commit, unless the index knows them by then.
    pub fn remove_strays(&mut self, digests: Vec<BlobId>) {
        self.files_to_remove.extend(digests);
    }
}
