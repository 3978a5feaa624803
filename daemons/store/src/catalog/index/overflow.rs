//! Which blobs are in object storage, and which of those are on the disk as well.
//!
//! Public results are sent before the disk is full, oldest first. When one's turn comes to be evicted, it
//! only gives up its place on the disk, and is *cold* until it is used again.

use std::ops::Bound;

use anyhow::Result;
use redb::ReadableTable;
use shippy_daemon::config::Limits;
use shippy_unit::{BlobId, Key};

use super::eviction::Item;
use super::{BY_AGE, COLD, Change, LAST_USED, LOCATIONS, MAX_HASH, OBJECTS_TO_DELETE};
use super::{Timestamp, View, results, rights, shares};
use crate::blobs::{self, ReceivedBlob};

/// The counters of the bytes that object storage holds, and of those that are remote or lost.
pub const SENT_BYTES: &str = "overflown bytes";
pub const OFF_DISK_BYTES: &str = "away bytes";

const MAX_BATCH_SIZE: usize = 64;
const MAX_ROWS_READ: usize = 5000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Location {
    Disk = 0,
    /// On the disk, and in object storage.
    Both = 1,
    /// Only in object storage.
    Remote = 2,
    /// The blob's file was damaged, or object storage did not give it back. It can be uploaded again.
    Lost = 3,
}
use Location::{Both, Disk, Lost, Remote};

pub fn location(view: &impl View, blob: BlobId) -> Result<Location> {
    let number = view.table(LOCATIONS)?.get(&blob.0)?.map(|it| it.value());
    Ok([Both, Remote, Lost].into_iter().find(|it| Some(*it as u8) == number).unwrap_or(Disk))
}

pub fn is_on_disk(view: &impl View, blob: BlobId) -> Result<bool> {
    Ok(rights::size(view, blob)?.is_some() && matches!(location(view, blob)?, Disk | Both))
}

pub fn is_any_lost(view: &impl View, blobs: &[BlobId]) -> Result<bool> {
    if view.number(OFF_DISK_BYTES)? == 0 {
        return Ok(false);
    }
    blobs.iter().try_fold(false, |found, blob| Ok(found || location(view, *blob)? == Lost))
}

/// The next blobs to send, and the `after` for the next call. Only public results' files are sent.
pub fn to_send(
    view: &impl View,
    limits: &Limits,
    mut after: Timestamp,
) -> Result<(Vec<BlobId>, Timestamp)> {
    let mut blobs = Vec::new();
    if shares::total_bytes(view)? <= limits.store_bytes.as_u64() / 2
        || view.number(SENT_BYTES)? > limits.overflow_bytes.as_u64()
    {
        return Ok((blobs, after));
    }
    let (order, start) = (view.table(BY_AGE)?, (after, (u8::MAX, u64::MAX, MAX_HASH)));
    for row in order.range((Bound::Excluded(start), Bound::Unbounded))?.take(MAX_ROWS_READ) {
        let (row, _) = row?;
        after = row.value().0;
        let Item::Public(key) = Item::named(row.value().1) else { continue };
        for blob in results::files_of(view, key)? {
            blobs.extend((location(view, blob)? == Disk).then_some(blob));
        }
        if blobs.len() >= MAX_BATCH_SIZE {
            break;
        }
    }
    blobs.sort();
    blobs.dedup();
    Ok((blobs, after))
}

pub fn objects_to_delete(view: &impl View) -> Result<Vec<BlobId>> {
    let table = view.table(OBJECTS_TO_DELETE)?;
    table.iter()?.take(MAX_BATCH_SIZE).map(|row| Ok(BlobId(*row?.0.value()))).collect()
}

/// Whether object storage has all of a result's files.
pub(super) fn is_sent(view: &impl View, key: Key) -> Result<bool> {
    let mut is_sent = view.number(SENT_BYTES)? > 0;
    for blob in results::files_of(view, key)? {
        is_sent &= matches!(location(view, blob)?, Both | Remote);
    }
    Ok(is_sent)
}

impl Change {
    /// An object is marked for deletion while it is sent, so that a crash leaves no orphan.
    pub fn set_object_to_delete(&self, blob: BlobId, to_delete: bool) -> Result<()> {
        match to_delete {
            true => self.put(OBJECTS_TO_DELETE, &blob.0, ()),
            false => self.delete(OBJECTS_TO_DELETE, &blob.0),
        }
    }

    pub(super) fn relocate(&self, blob: BlobId, size: u64, to: Location) -> Result<()> {
        let from = location(self, blob)?;
        if from == to {
            return Ok(());
        }
        let change = |among: [Location; 2]| {
            (i64::from(among.contains(&to)) - i64::from(among.contains(&from))) * size as i64
        };
        self.add(SENT_BYTES, change([Both, Remote]))?;
        self.add(OFF_DISK_BYTES, change([Remote, Lost]))?;
        match to {
            Disk => self.delete(LOCATIONS, &blob.0)?,
            _ => self.put(LOCATIONS, &blob.0, to as u8)?,
        }
        match (from, to) {
            (Disk | Lost, Disk | Lost) => Ok(()),
            _ => self.set_object_to_delete(blob, matches!(to, Disk | Lost)),
        }
    }

    /// False, with nothing changed, unless the blob exists and its location is `from`.
    fn relocate_if_at(&self, blob: BlobId, from: Location, to: Location) -> Result<bool> {
        let size =
            rights::size(self, blob)?.filter(|_| location(self, blob).is_ok_and(|it| it == from));
        size.map(|size| self.relocate(blob, size, to)).transpose().map(|done| done.is_some())
    }

    pub fn mark_sent(&self, blob: BlobId) -> Result<()> {
        self.relocate_if_at(blob, Disk, Both).map(drop)
    }

    pub fn mark_lost(&self, blob: BlobId) -> Result<()> {
        self.relocate_if_at(blob, Remote, Lost).map(drop)
    }

    /// Hashes a blob's file. Files are placed and removed only by the writer, so here a blob that has
    /// just been evicted or uploaded again cannot be mistaken for a damaged one.
    pub fn is_damaged(&self, blob: BlobId) -> bool {
        is_on_disk(self, blob).unwrap_or(false) && matches!(blobs::is_intact(blob), Ok(false))
    }

    /// Drops a damaged blob's file. The blob is lost, unless object storage has it.
    pub fn discard(&mut self, blob: BlobId) -> Result<()> {
        // The empty blob is made anew, so that `OFF_DISK_BYTES` is zero only if no blob is lost.
        if let Some(empty) = ReceivedBlob::if_empty(blob)? {
            return self.install(empty).map(drop);
        }
        if self.relocate_if_at(blob, Disk, Lost)? {
            self.files_to_remove.push(blob);
        }
        self.drop_local_copy(blob)
    }

    /// Updates the location of a blob whose file has just been installed.
    pub(super) fn note_on_disk(&mut self, blob: BlobId, size: u64) -> Result<()> {
        match location(self, blob)? {
            Remote => {
                self.relocate(blob, size, Both).and_then(|()| self.track(Item::LocalCopy(blob)))
            }
            Lost => self.relocate(blob, size, Disk),
            Disk | Both => Ok(()),
        }
    }

    pub fn restore(&mut self, blob: BlobId, received: ReceivedBlob) -> Result<()> {
        match location(self, blob)? {
            Remote => self.install(received).map(drop),
            Disk | Both | Lost => Ok(()),
        }
    }

    /// Gives a blob that is still on the disk another file.
    pub fn replace_file(&mut self, blob: BlobId, received: ReceivedBlob) -> Result<()> {
        if is_on_disk(self, blob)? { self.install(received).map(drop) } else { Ok(()) }
    }

    pub(super) fn drop_local_copy(&mut self, blob: BlobId) -> Result<()> {
        // The empty blob stays, so that `OFF_DISK_BYTES` is zero only if no blob is remote.
        if rights::size(self, blob)? > Some(0) && self.relocate_if_at(blob, Both, Remote)? {
            self.files_to_remove.push(blob);
        }
        self.untrack(Item::LocalCopy(blob))
    }

    /// Frees a result's room on the disk. False, with nothing changed, unless object storage has all
    /// its files.
    pub(super) fn make_cold(&mut self, key: Key) -> Result<bool> {
        let (files, item) = (results::files_of(self, key)?, Item::Public(key));
        let is_sent = is_sent(self, key)?;
        let stamp = self.table(LAST_USED)?.get(item.name())?.map(|stamp| stamp.value());
        let Some(stamp) = stamp.filter(|_| is_sent) else { return Ok(false) };
        self.set_evictable(item, false)?;
        self.put(COLD, (stamp, &key.0.0), ())?;
        self.order_by_payer(item, stamp, true, true)?;
        files.into_iter().try_for_each(|blob| self.drop_local_copy(blob)).map(|()| true)
    }

    /// False if the item was not among the cold results. `stamp` is its last use.
    pub(super) fn remove_from_cold(&self, item: Item, stamp: Timestamp) -> Result<bool> {
        let Item::Public(key) = item else { return Ok(false) };
        let was_cold = self.transaction.open_table(COLD)?.remove((stamp, &key.0.0))?.is_some();
        if was_cold {
            self.order_by_payer(item, stamp, true, false)?;
        }
        Ok(was_cold)
    }
}
