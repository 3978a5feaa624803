//! Which blobs are in object storage, and which of those are on the disk as well.
//!
//! Public results are sent ahead of need, oldest first. When one's turn comes to be evicted, it only
//! gives up its place on the disk, and waits among the *cold* results until it is used again.

use std::ops::Bound;

use anyhow::Result;
use redb::ReadableTable;
use shippy_daemon::config::Limits;
use shippy_unit::{Digest, Key};

use super::eviction::Holding;
use super::{
    BY_AGE, COLD, Change, GREATEST, LAST_USED, OVERFLOWN, Stamp, UNWANTED, View, results, rights,
    shares,
};
use crate::blobs::{self, Arrival};

/// The size of the blobs that object storage has been sent, and of those that the disk lacks.
pub const SENT_BYTES: &str = "overflown bytes";
pub const AWAY_BYTES: &str = "away bytes";

const MOST_AT_ONCE: usize = 64;
const MOST_ROWS_READ: usize = 5000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Whereabouts {
    Disk = 0,
    Both = 1,
    Away = 2,
    /// Its file was damaged, or object storage did not give it back. It can be uploaded again.
    Lost = 3,
}
use Whereabouts::{Away, Both, Disk, Lost};

pub fn whereabouts(view: &impl View, blob: Digest) -> Result<Whereabouts> {
    let number = view.table(OVERFLOWN)?.get(&blob.0)?.map(|it| it.value());
    Ok([Both, Away, Lost].into_iter().find(|it| Some(*it as u8) == number).unwrap_or(Disk))
}

pub fn is_on_disk(view: &impl View, blob: Digest) -> Result<bool> {
    Ok(rights::size(view, blob)?.is_some() && matches!(whereabouts(view, blob)?, Disk | Both))
}

pub fn is_any_lost(view: &impl View, blobs: &[Digest]) -> Result<bool> {
    if view.number(AWAY_BYTES)? == 0 {
        return Ok(false);
    }
    blobs.iter().try_fold(false, |found, blob| Ok(found || whereabouts(view, *blob)? == Lost))
}

/// The next blobs to send, and how far the order of use has then been gone through. They are files of
/// public results, and nothing else.
pub fn to_send(
    view: &impl View,
    limits: &Limits,
    mut after: Stamp,
) -> Result<(Vec<Digest>, Stamp)> {
    let mut blobs = Vec::new();
    if shares::total_bytes(view)? <= limits.store_bytes.as_u64() / 2
        || view.number(SENT_BYTES)? > limits.overflow_bytes.as_u64()
    {
        return Ok((blobs, after));
    }
    let (order, start) = (view.table(BY_AGE)?, (after, (u8::MAX, u64::MAX, GREATEST)));
    for row in order.range((Bound::Excluded(start), Bound::Unbounded))?.take(MOST_ROWS_READ) {
        let (row, _) = row?;
        after = row.value().0;
        let Holding::Public(key) = Holding::named(row.value().1) else { continue };
        for blob in results::files_of(view, key)? {
            blobs.extend((whereabouts(view, blob)? == Disk).then_some(blob));
        }
        if blobs.len() >= MOST_AT_ONCE {
            break;
        }
    }
    blobs.sort();
    blobs.dedup();
    Ok((blobs, after))
}

pub fn unwanted(view: &impl View) -> Result<Vec<Digest>> {
    view.table(UNWANTED)?
        .iter()?
        .take(MOST_AT_ONCE)
        .map(|row| Ok(Digest(*row?.0.value())))
        .collect()
}

impl Change {
    /// A blob is marked before it is sent, so that a crash leaves no object that nobody knows of.
    pub fn set_unwanted(&self, blob: Digest, unwanted: bool) -> Result<()> {
        let mut table = self.transaction.open_table(UNWANTED)?;
        if unwanted {
            table.insert(&blob.0, ())?
        } else {
            table.remove(&blob.0)?
        };
        Ok(())
    }

    pub(super) fn relocate(&self, blob: Digest, size: u64, to: Whereabouts) -> Result<()> {
        let from = whereabouts(self, blob)?;
        if from == to {
            return Ok(());
        }
        let change = |among: [Whereabouts; 2]| {
            (i64::from(among.contains(&to)) - i64::from(among.contains(&from))) * size as i64
        };
        self.add(SENT_BYTES, change([Both, Away]))?;
        self.add(AWAY_BYTES, change([Away, Lost]))?;
        let mut table = self.transaction.open_table(OVERFLOWN)?;
        if to == Disk {
            table.remove(&blob.0)?
        } else {
            table.insert(&blob.0, to as u8)?
        };
        match (from, to) {
            (Disk | Lost, Disk | Lost) => Ok(()),
            _ => self.set_unwanted(blob, matches!(to, Disk | Lost)),
        }
    }

    /// Does nothing unless the blob is there, and is `from` there.
    fn shift(&self, blob: Digest, from: Whereabouts, to: Whereabouts) -> Result<bool> {
        let size = rights::size(self, blob)?
            .filter(|_| whereabouts(self, blob).is_ok_and(|it| it == from));
        size.map(|size| self.relocate(blob, size, to)).transpose().map(|done| done.is_some())
    }

    pub fn note_sent(&self, blob: Digest) -> Result<()> {
        self.shift(blob, Disk, Both).map(drop)
    }

    pub fn note_lost(&self, blob: Digest) -> Result<()> {
        self.shift(blob, Away, Lost).map(drop)
    }

    /// No file changes during a change, so one that was evicted or uploaded again is not mistaken.
    pub fn is_damaged(&self, blob: Digest) -> bool {
        is_on_disk(self, blob).unwrap_or(false) && matches!(blobs::is_intact(blob), Ok(false))
    }

    /// Drops a damaged blob's file. The blob is lost, unless object storage has it.
    pub fn discard(&mut self, blob: Digest) -> Result<()> {
        // The empty blob is made anew, so that no blob is lost while no bytes are.
        if let Some(empty) = Arrival::if_empty(blob)? {
            return self.install(empty).map(drop);
        }
        if self.shift(blob, Disk, Lost)? {
            self.unheld.push(blob);
        }
        self.put_away(blob)
    }

    /// Its file has just been given its name.
    pub(super) fn note_on_disk(&mut self, blob: Digest, size: u64) -> Result<()> {
        match whereabouts(self, blob)? {
            Away => self.relocate(blob, size, Both).and_then(|()| self.track(Holding::Copy(blob))),
            Lost => self.relocate(blob, size, Disk),
            Disk | Both => Ok(()),
        }
    }

    pub fn bring_back(&mut self, blob: Digest, arrival: Arrival) -> Result<()> {
        match whereabouts(self, blob)? {
            Away => self.install(arrival).map(drop),
            Disk | Both | Lost => Ok(()),
        }
    }

    pub(super) fn put_away(&mut self, blob: Digest) -> Result<()> {
        // The empty blob stays, so that no blob is away while no bytes are.
        if rights::size(self, blob)? > Some(0) && self.shift(blob, Both, Away)? {
            self.unheld.push(blob);
        }
        self.untrack(Holding::Copy(blob))
    }

    /// False, with nothing changed, unless object storage has all the result's files.
    pub(super) fn cool(&mut self, key: Key) -> Result<bool> {
        let (files, holding) = (results::files_of(self, key)?, Holding::Public(key));
        let mut is_sent = self.number(SENT_BYTES)? > 0;
        for blob in &files {
            is_sent &= matches!(whereabouts(self, *blob)?, Both | Away);
        }
        let stamp = self.table(LAST_USED)?.get(holding.name())?.map(|stamp| stamp.value());
        let Some(stamp) = stamp.filter(|_| is_sent) else { return Ok(false) };
        self.set_evictable(holding, false)?;
        self.transaction.open_table(COLD)?.insert((stamp, &key.0.0), ())?;
        files.into_iter().try_for_each(|blob| self.put_away(blob)).map(|()| true)
    }

    /// Takes a holding that was last used then out of the cold results. False if it was not among them.
    pub(super) fn thaw(&self, holding: Holding, stamp: Stamp) -> Result<bool> {
        let Holding::Public(key) = holding else { return Ok(false) };
        Ok(self.transaction.open_table(COLD)?.remove((stamp, &key.0.0))?.is_some())
    }
}
