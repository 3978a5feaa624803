//! Which blobs exist, and each principal's lasting rights to them. A blob lasts as long as a right
//! or a public result holds it.

use anyhow::{Context, Result};
use redb::{ReadableTable, ReadableTableMetadata};
use shippy_messages::principal::PrincipalId;
use shippy_unit::Digest;

use super::{BLOBS, Change, FORGOTTEN, GREATEST, LEAST, RIGHTS, View};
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
        if !has_right {
            lacking.push(digest);
        }
    }
    Ok(lacking)
}

/// How many blobs there are, and their size together.
pub fn totals(view: &impl View) -> Result<(u64, u64)> {
    Ok((view.table(BLOBS)?.len()?, view.number(BYTES)?))
}

/// A request can be let in just before its principal is removed, and reach the index just after.
pub fn is_forgotten(view: &impl View, principal: PrincipalId) -> Result<bool> {
    Ok(view.table(FORGOTTEN)?.get(principal.0)?.is_some())
}

impl Change {
    pub fn upload(&mut self, principal: PrincipalId, arrival: Arrival) -> Result<()> {
        let digest = self.install(arrival)?;
        self.give_rights(principal, &[digest])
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
        Ok(digest)
    }

    pub(super) fn give_rights(&self, principal: PrincipalId, digests: &[Digest]) -> Result<()> {
        let mut rights = self.transaction.open_table(RIGHTS)?;
        for &digest in digests {
            let right = (principal.0, &digest.0);
            if rights.get(right)?.is_none() {
                rights.insert(right, ())?;
                self.hold(digest)?;
            }
        }
        Ok(())
    }

    pub(super) fn drop_rights(&mut self, principal: PrincipalId) -> Result<()> {
        let mut rights = self.transaction.open_table(RIGHTS)?;
        let mut blobs = self.transaction.open_table(BLOBS)?;
        let all = (principal.0, LEAST)..=(principal.0, GREATEST);
        for right in rights.extract_if(all, |_, ()| true)? {
            let digest = Digest(*right?.0.value().1);
            let removed = blobs.remove(&digest.0)?.map(|blob| blob.value());
            match removed.context("a right names no blob")? {
                (size, ..=1) => {
                    self.add(BYTES, -i64::try_from(size)?)?;
                    self.unheld.push(digest);
                }
                (size, holders) => drop(blobs.insert(&digest.0, (size, holders - 1))?),
            }
        }
        Ok(())
    }

    pub(super) fn hold(&self, digest: Digest) -> Result<()> {
        let mut blobs = self.transaction.open_table(BLOBS)?;
        let (size, holders) = blobs.get(&digest.0)?.context("a blob to hold is gone")?.value();
        blobs.insert(&digest.0, (size, holders + 1))?;
        Ok(())
    }
}
