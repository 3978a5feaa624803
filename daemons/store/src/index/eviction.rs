//! What goes when the store is full: whatever was used longest ago.
//!
//! Results, claims, plans and rights are evicted, never blobs. A blob goes with the last of them that holds
//! it, so none is left without its files. A pending claim, and the rights that a claim rests on, are
//! out of the order altogether.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use redb::ReadableTable;
use shippy_daemon::config::Limits;
use shippy_messages::principal::PrincipalId;
use shippy_unit::{Digest, Key};

use super::{BY_AGE, COLD, Change, LAST_USED, Stamp, View, overflow, shares};
use crate::lock;

pub const EVICTIONS: &str = "evictions";
/// Further uses are not counted until these have been written.
const MOST_WAITING_USES: usize = 100_000;
/// What nobody has used goes this many at a time, so that no change waits long behind it.
const MOST_EXPIRED_AT_ONCE: usize = 500;

/// Something that keeps room in the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Holding {
    Right(PrincipalId, Digest),
    Claim(PrincipalId, Key),
    Public(Key),
    Plan(PrincipalId, Digest),
    /// The place on the disk of a blob that came back from object storage.
    Copy(Digest),
}

impl Holding {
    pub(super) fn name(&self) -> (u8, u64, &[u8; 32]) {
        match self {
            Self::Right(principal, digest) => (0, principal.0, &digest.0),
            Self::Claim(principal, key) => (1, principal.0, &key.0.0),
            Self::Public(key) => (2, 0, &key.0.0),
            Self::Plan(author, name) => (3, author.0, &name.0),
            Self::Copy(digest) => (4, 0, &digest.0),
        }
    }

    pub(super) fn named((kind, principal, hash): (u8, u64, &[u8; 32])) -> Self {
        match kind {
            0 => Self::Right(PrincipalId(principal), Digest(*hash)),
            1 => Self::Claim(PrincipalId(principal), Key(Digest(*hash))),
            2 => Self::Public(Key(Digest(*hash))),
            3 => Self::Plan(PrincipalId(principal), Digest(*hash)),
            _ => Self::Copy(Digest(*hash)),
        }
    }
}

pub(super) fn now() -> Stamp {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as Stamp)
}

/// Uses that are not written yet, so that a hit writes nothing. A crash loses only their order.
pub struct Uses(Mutex<Waiting>);

struct Waiting {
    last: Stamp,
    uses: HashMap<Holding, Stamp>,
}

impl Waiting {
    /// Later than every other, even if the clock has been set back.
    fn stamp(&mut self) -> Stamp {
        self.last = now().max(self.last + 1);
        self.last
    }
}

impl Uses {
    pub(super) fn after(view: &impl View) -> Result<Self> {
        let last = view.table(BY_AGE)?.last()?.map_or(0, |(newest, _)| newest.value().0);
        Ok(Self(Mutex::new(Waiting { last, uses: HashMap::new() })))
    }

    pub(super) fn note(&self, holding: Holding) {
        let mut waiting = lock(&self.0);
        if waiting.uses.len() < MOST_WAITING_USES {
            let stamp = waiting.stamp();
            waiting.uses.insert(holding, stamp);
        }
    }

    pub(super) fn are_waiting(&self) -> bool {
        !lock(&self.0).uses.is_empty()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Why {
    Unused,
    DiskIsFull,
    /// There is no room for it in object storage, or in the index.
    Coldest,
}

/// What should go now, if anything.
pub(super) fn next(view: &impl View, limits: &Limits) -> Result<Option<(Holding, Why)>> {
    let room = limits.store_bytes.as_u64();
    let is_full = shares::total_bytes(view)? > room;
    let is_old = |stamp: Stamp| {
        Duration::from_micros(now().saturating_sub(stamp)).as_secs()
            >= limits.unused_seconds.get().into()
    };
    if let Some((coldest, _)) = view.table(COLD)?.first()? {
        let (stamp, key) = coldest.value();
        let is_crowded = view.number(overflow::SENT_BYTES)? > limits.overflow_bytes.as_u64()
            || is_full && view.number(shares::ROWS)? > room / 2;
        if is_crowded || is_old(stamp) {
            return Ok(Some((
                Holding::Public(Key(Digest(*key))),
                if is_crowded { Why::Coldest } else { Why::Unused },
            )));
        }
    }
    let order = view.table(BY_AGE)?;
    let Some((oldest, _)) = order.first()? else { return Ok(None) };
    let (stamp, name) = oldest.value();
    Ok((is_full || is_old(stamp))
        .then(|| (Holding::named(name), if is_full { Why::DiskIsFull } else { Why::Unused })))
}

impl Change {
    /// Counts a use of something that is stored, or has just been.
    pub(super) fn track(&mut self, holding: Holding) -> Result<()> {
        let stamp = lock(&self.uses.0).stamp();
        self.fresh.insert(holding);
        self.restamp(holding, stamp)
    }

    /// One that is out of the order stays out.
    fn restamp(&self, holding: Holding, stamp: Stamp) -> Result<()> {
        let mut order = self.transaction.open_table(BY_AGE)?;
        let mut stamps = self.transaction.open_table(LAST_USED)?;
        let before = stamps.insert(holding.name(), stamp)?.map(|before| before.value());
        let was_evictable = match before {
            Some(before) => {
                order.remove((before, holding.name()))?.is_some() || self.thaw(holding, before)?
            }
            None => true,
        };
        if was_evictable {
            order.insert((stamp, holding.name()), ())?;
        }
        Ok(())
    }

    pub(super) fn set_evictable(&self, holding: Holding, evictable: bool) -> Result<()> {
        if let Some(stamp) = self.table(LAST_USED)?.get(holding.name())? {
            let mut order = self.transaction.open_table(BY_AGE)?;
            match evictable {
                true => order.insert((stamp.value(), holding.name()), ())?,
                false => order.remove((stamp.value(), holding.name()))?,
            };
        }
        Ok(())
    }

    pub(super) fn untrack(&self, holding: Holding) -> Result<()> {
        self.set_evictable(holding, false)?;
        let stamp =
            self.transaction.open_table(LAST_USED)?.remove(holding.name())?.map(|it| it.value());
        stamp.into_iter().try_for_each(|stamp| self.thaw(holding, stamp).map(drop))
    }

    pub(super) fn record_uses(&mut self) -> Result<()> {
        let uses = std::mem::take(&mut lock(&self.uses.0).uses);
        for (holding, stamp) in uses {
            let known = self.table(LAST_USED)?.get(holding.name())?.map(|known| known.value());
            if known.is_some_and(|known| known < stamp) {
                self.restamp(holding, stamp)?;
            }
        }
        Ok(())
    }

    pub(super) fn evict(&mut self) -> Result<()> {
        for count in 0.. {
            let Some((holding, why)) = next(self, &self.limits)? else { break };
            if self.fresh.contains(&holding) || why == Why::Unused && count >= MOST_EXPIRED_AT_ONCE
            {
                break;
            }
            match holding {
                Holding::Public(key) if why == Why::DiskIsFull && self.cool(key)? => {}
                Holding::Copy(_) => self.remove(holding)?,
                _ => self.remove(holding).and_then(|()| self.add(EVICTIONS, 1).map(drop))?,
            }
        }
        Ok(())
    }

    /// Does nothing if it is gone already.
    pub fn remove(&mut self, holding: Holding) -> Result<()> {
        self.untrack(holding)?;
        match holding {
            Holding::Right(principal, digest) => self.drop_right(principal, digest),
            Holding::Claim(principal, key) => self.drop_claim(principal, key),
            Holding::Public(key) => self.retire(key),
            Holding::Plan(author, name) => self.drop_plan(author, name),
            Holding::Copy(digest) => self.put_away(digest),
        }
    }
}
