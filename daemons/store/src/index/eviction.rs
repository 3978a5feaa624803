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

use super::{BY_AGE, Change, LAST_USED, Stamp, View, shares};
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
}

impl Holding {
    fn name(&self) -> (u8, u64, &[u8; 32]) {
        match self {
            Self::Right(principal, digest) => (0, principal.0, &digest.0),
            Self::Claim(principal, key) => (1, principal.0, &key.0.0),
            Self::Public(key) => (2, 0, &key.0.0),
            Self::Plan(author, name) => (3, author.0, &name.0),
        }
    }

    fn named((kind, principal, hash): (u8, u64, &[u8; 32])) -> Self {
        match kind {
            0 => Self::Right(PrincipalId(principal), Digest(*hash)),
            1 => Self::Claim(PrincipalId(principal), Key(Digest(*hash))),
            2 => Self::Public(Key(Digest(*hash))),
            _ => Self::Plan(PrincipalId(principal), Digest(*hash)),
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

/// What should go now, if anything, and whether that is for lack of room.
pub(super) fn next(view: &impl View, limits: &Limits) -> Result<Option<(Holding, bool)>> {
    let order = view.table(BY_AGE)?;
    let Some((oldest, _)) = order.first()? else { return Ok(None) };
    let (stamp, name) = oldest.value();
    let is_full = shares::total_bytes(view)? > limits.store_bytes.as_u64();
    let unused = Duration::from_micros(now().saturating_sub(stamp));
    let is_old = unused.as_secs() >= limits.unused_seconds.get().into();
    Ok((is_full || is_old).then(|| (Holding::named(name), is_full)))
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
            Some(before) => order.remove((before, holding.name()))?.is_some(),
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
        self.transaction.open_table(LAST_USED)?.remove(holding.name())?;
        Ok(())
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
            let Some((holding, is_full)) = next(self, &self.limits)? else { break };
            if self.fresh.contains(&holding) || !is_full && count >= MOST_EXPIRED_AT_ONCE {
                break;
            }
            self.remove(holding)?;
            self.add(EVICTIONS, 1)?;
        }
        Ok(())
    }

    /// Does nothing if it is gone already.
    pub fn remove(&mut self, holding: Holding) -> Result<()> {
        self.untrack(holding)?;
        match holding {
            Holding::Right(principal, digest) => self.drop_right(principal, digest),
            Holding::Claim(principal, key) => self.drop_claim(principal, key),
            Holding::Public(key) => self.unpublish(key),
            Holding::Plan(author, name) => self.drop_plan(author, name),
        }
    }
}
