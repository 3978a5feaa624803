//! What goes when the store is full: whatever untrusted principals pay for and was used longest ago.
//! Trusted principals' items go only when those alone are more than the store holds.
//!
//! Results, claims, plans and rights are evicted, never blobs. A blob goes with the last of them that holds
//! it, so none is left without its files. A pending claim, and the rights that a claim pins, are
//! never evicted.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use redb::ReadableTable;
use shippy_daemon::config::Limits;
use shippy_ipc::principal::PrincipalId;
use shippy_unit::{BlobId, Digest, Key, PlanId};

use super::payers::{self, Class, Payer};
use super::{BY_AGE, COLD, Change, LAST_USED, Timestamp, View, overflow, shares};
use crate::sync::lock;

pub const EVICTIONS: &str = "evictions";
/// Past this many uses that await the next commit, further ones are ignored.
const MAX_UNWRITTEN_USES: usize = 100_000;
/// Expired items are evicted this many at a time, so that no change waits long behind them.
const MAX_EXPIRED_AT_ONCE: usize = 500;

/// Something that takes room in the store, and can be evicted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Item {
    Right(PrincipalId, BlobId),
    Claim(PrincipalId, Key),
    Public(Key),
    Plan(PrincipalId, PlanId),
    /// The copy on the disk of a blob that came back from object storage.
    LocalCopy(BlobId),
}

impl Item {
    pub(super) fn name(&self) -> (u8, u64, &[u8; 32]) {
        match self {
            Self::Right(principal, digest) => (0, principal.0, &digest.0),
            Self::Claim(principal, key) => (1, principal.0, &key.0.0),
            Self::Public(key) => (2, 0, &key.0.0),
            Self::Plan(author, name) => (3, author.0, &name.0),
            Self::LocalCopy(digest) => (4, 0, &digest.0),
        }
    }

    pub(super) fn named((kind, principal, hash): (u8, u64, &[u8; 32])) -> Self {
        match kind {
            0 => Self::Right(PrincipalId(principal), BlobId(*hash)),
            1 => Self::Claim(PrincipalId(principal), Key(Digest(*hash))),
            2 => Self::Public(Key(Digest(*hash))),
            3 => Self::Plan(PrincipalId(principal), PlanId(*hash)),
            _ => Self::LocalCopy(BlobId(*hash)),
        }
    }
}

pub(super) fn now() -> Timestamp {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as Timestamp)
}

/// Uses that are not written yet, so that a hit writes nothing. A crash loses only their order.
pub struct Uses(Mutex<UseLog>);

struct UseLog {
    last: Timestamp,
    uses: HashMap<Item, Timestamp>,
    /// The results in shares that trusted principals have fetched.
    adopted: HashSet<Key>,
}

impl UseLog {
    /// A timestamp later than all before it, even if the clock has been set back.
    fn stamp(&mut self) -> Timestamp {
        self.last = now().max(self.last + 1);
        self.last
    }
}

impl Uses {
    pub(super) fn after(view: &impl View) -> Result<Self> {
        let last = view.table(BY_AGE)?.last()?.map_or(0, |(newest, _)| newest.value().0);
        Ok(Self(Mutex::new(UseLog { last, uses: HashMap::new(), adopted: HashSet::new() })))
    }

    pub(super) fn note(&self, item: Item) {
        let mut waiting = lock(&self.0);
        if waiting.uses.len() < MAX_UNWRITTEN_USES {
            let stamp = waiting.stamp();
            waiting.uses.insert(item, stamp);
        }
    }

    pub(super) fn note_adoption(&self, key: Key) {
        let mut waiting = lock(&self.0);
        if waiting.adopted.len() < MAX_UNWRITTEN_USES {
            waiting.adopted.insert(key);
        }
    }

    pub(super) fn are_waiting(&self) -> bool {
        !lock(&self.0).uses.is_empty()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum EvictionReason {
    Unused,
    DiskIsFull,
    /// There is no room for a cold result in object storage, or in the index.
    OverflowIsFull,
}

/// The item to evict now, if any.
pub(super) fn next(view: &impl View, limits: &Limits) -> Result<Option<(Item, EvictionReason)>> {
    let room = limits.store_bytes.as_u64();
    let is_full = shares::total_bytes(view)? > room;
    let max_age = Duration::from(limits.unused_seconds);
    let is_old = |stamp: Timestamp| Duration::from_micros(now().saturating_sub(stamp)) >= max_age;
    if let Some((coldest, _)) = view.table(COLD)?.first()? {
        let (stamp, key) = coldest.value();
        let is_overflow_full = view.number(overflow::SENT_BYTES)? > limits.overflow_bytes.as_u64()
            || is_full && view.number(shares::ROWS)? > room / 2;
        let item = Item::Public(Key(Digest(*key)));
        if is_overflow_full {
            let trusted = shares::trusted_bytes(view, view.number(overflow::OFF_DISK_BYTES)?)?;
            let untrusted = payers::oldest_in(view, Class::UntrustedCold)?
                .or(payers::oldest_in(view, Class::Untrusted)?);
            let item =
                untrusted.filter(|_| trusted <= limits.overflow_bytes.as_u64()).unwrap_or(item);
            return Ok(Some((item, EvictionReason::OverflowIsFull)));
        } else if is_old(stamp) {
            return Ok(Some((item, EvictionReason::Unused)));
        }
    }
    let order = view.table(BY_AGE)?;
    let Some((oldest, _)) = order.first()? else { return Ok(None) };
    let (stamp, name) = oldest.value();
    let (oldest, untrusted) = (Item::named(name), payers::oldest_in(view, Class::Untrusted)?);
    let for_room = if view.number(overflow::SENT_BYTES)? > 0 {
        // A result that object storage has only leaves the disk, so nobody loses it.
        let would_be_lost = matches!(oldest, Item::Public(key) if !overflow::is_sent(view, key)?);
        Some(untrusted.filter(|_| would_be_lost).unwrap_or(oldest)).filter(|_| is_full)
    } else if shares::trusted_bytes(view, 0)? > room {
        payers::oldest_in(view, Class::Trusted)?
    } else if shares::must_shrink(view, limits)? {
        // Pending claims cannot go, and must not cost a trusted principal what it has published.
        let unpublished =
            payers::oldest_in(view, Class::Trusted)?.filter(|it| !matches!(it, Item::Public(_)));
        untrusted.or(unpublished)
    } else {
        None
    };
    Ok(match for_room {
        Some(item) => Some((item, EvictionReason::DiskIsFull)),
        None => is_old(stamp).then_some((oldest, EvictionReason::Unused)),
    })
}

impl Change {
    /// Marks an item as just used, which also keeps this change from evicting it.
    pub(super) fn track(&mut self, item: Item) -> Result<()> {
        let stamp = lock(&self.uses.0).stamp();
        self.in_use.insert(item);
        self.restamp(item, stamp)
    }

    /// Like [`Self::track`], for an item that is new or has a new payer.
    pub(super) fn track_for(&mut self, item: Item, payer: Option<Payer>) -> Result<()> {
        self.set_payer(item, payer)?;
        self.track(item)
    }

    /// Sets an item's time of last use. One that was not evictable stays so.
    fn restamp(&self, item: Item, stamp: Timestamp) -> Result<()> {
        let mut stamps = self.transaction.open_table(LAST_USED)?;
        let before = stamps.insert(item.name(), stamp)?.map(|before| before.value());
        let was_evictable = match before {
            Some(before) => self.unorder(item, before)? || self.remove_from_cold(item, before)?,
            None => true,
        };
        if was_evictable { self.order(item, stamp) } else { Ok(()) }
    }

    fn order(&self, item: Item, stamp: Timestamp) -> Result<()> {
        self.put(BY_AGE, (stamp, item.name()), ())?;
        self.order_by_payer(item, stamp, false, true)
    }

    /// False if the item was not evictable from the disk.
    fn unorder(&self, item: Item, stamp: Timestamp) -> Result<bool> {
        let was_there =
            self.transaction.open_table(BY_AGE)?.remove((stamp, item.name()))?.is_some();
        if was_there {
            self.order_by_payer(item, stamp, false, false)?;
        }
        Ok(was_there)
    }

    pub(super) fn set_evictable(&self, item: Item, evictable: bool) -> Result<()> {
        match self.table(LAST_USED)?.get(item.name())? {
            Some(stamp) if evictable => self.order(item, stamp.value()),
            Some(stamp) => self.unorder(item, stamp.value()).map(drop),
            None => Ok(()),
        }
    }

    pub(super) fn untrack(&self, item: Item) -> Result<()> {
        self.set_evictable(item, false)?;
        let stamp =
            self.transaction.open_table(LAST_USED)?.remove(item.name())?.map(|it| it.value());
        stamp.into_iter().try_for_each(|stamp| self.remove_from_cold(item, stamp).map(drop))?;
        self.set_payer(item, None)
    }

    pub(super) fn record_uses(&mut self) -> Result<()> {
        let adopted = std::mem::take(&mut lock(&self.uses.0).adopted);
        adopted.into_iter().try_for_each(|key| self.take_off_share(key))?;
        let uses = std::mem::take(&mut lock(&self.uses.0).uses);
        for (item, stamp) in uses {
            let known = self.table(LAST_USED)?.get(item.name())?.map(|known| known.value());
            if known.is_some_and(|known| known < stamp) {
                self.restamp(item, stamp)?;
            }
        }
        Ok(())
    }

    pub(super) fn evict(&mut self) -> Result<()> {
        static LOG: shippy_daemon::logging::RateLimited =
            shippy_daemon::logging::RateLimited::new();
        let (mut unused, mut for_room) = (0, 0);
        for count in 0.. {
            let Some((item, why)) = next(self, &self.limits)? else { break };
            if self.in_use.contains(&item)
                || why == EvictionReason::Unused && count >= MAX_EXPIRED_AT_ONCE
            {
                break;
            }
            match item {
                Item::Public(key)
                    if why == EvictionReason::DiskIsFull && self.make_cold(key)? => {}
                Item::LocalCopy(_) => self.remove(item)?,
                _ => {
                    self.remove(item).and_then(|()| self.add(EVICTIONS, 1))?;
                    *(if why == EvictionReason::Unused { &mut unused } else { &mut for_room }) += 1;
                }
            }
        }
        if unused + for_room > 0 {
            LOG.log(format_args!(
                "items evicted: {for_room} for room, {unused} for being long unused"
            ));
        }
        Ok(())
    }

    /// Removes an item, unless it is gone already.
    pub fn remove(&mut self, item: Item) -> Result<()> {
        self.untrack(item)?;
        match item {
            Item::Right(principal, digest) => self.drop_right(principal, digest),
            Item::Claim(principal, key) => self.drop_claim(principal, key),
            Item::Public(key) => self.retire(key),
            Item::Plan(author, name) => self.drop_plan(author, name),
            Item::LocalCopy(digest) => self.drop_local_copy(digest),
        }
    }
}
