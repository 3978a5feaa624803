//! Evictable items in order of use, by who pays for them. A full share drops only its own items, and a
//! full store drops untrusted principals' before any that a trusted one pays for.

use std::time::Duration;

use anyhow::Result;
use redb::ReadableTable;
use shippy_ipc::principal::ShareId;

use super::eviction::{Item, now};
use super::{BY_AGE, BY_CLASS, BY_SHARE, COLD, Change, LAST_USED, MAX_HASH, MIN_HASH, PAYERS};
use super::{Timestamp, View, claims, plans, results, rights};

/// How long a share keeps an upload that no claim has used, however full the share is.
const BARE_UPLOAD_LIFETIME: Duration = Duration::from_secs(3600);
/// Set once every item of an index has its rows here.
pub(super) const IS_FILLED: &str = "has payers";

#[derive(Clone, Copy)]
pub(super) struct Payer {
    pub share: ShareId,
    /// Whether the item is a right that no claim has pinned yet.
    pub is_bare: bool,
}

impl Payer {
    pub fn of(share: Option<ShareId>) -> Option<Self> {
        share.map(|share| Self { share, is_bare: false })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Class {
    Trusted = 0,
    Untrusted = 1,
    /// An untrusted principal's result whose files are only in object storage.
    UntrustedCold = 2,
}

pub(super) fn payer_of(view: &impl View, item: Item) -> Result<Option<Payer>> {
    let row = view.table(PAYERS)?.get(item.name())?.map(|row| row.value());
    Ok(row.map(|(share, is_bare)| Payer { share: ShareId(share), is_bare }))
}

pub fn is_paid_by_a_share(view: &impl View, item: Item) -> Result<bool> {
    Ok(payer_of(view, item)?.is_some())
}

pub(super) fn oldest_in(view: &impl View, class: Class) -> Result<Option<Item>> {
    let class = class as u8;
    let all = (class, 0, (0, 0, MIN_HASH))..(class + 1, 0, (0, 0, MIN_HASH));
    let table = view.table(BY_CLASS)?;
    Ok(table.range(all)?.next().transpose()?.map(|(row, _)| Item::named(row.value().2)))
}

/// The least recently used item that a share may drop.
pub(super) fn oldest_of(view: &impl View, share: ShareId) -> Result<Option<Item>> {
    // Stamps run ahead of the clock when many are made at once.
    let due = now() + 1_000_000;
    let all = (share.0, 0, (0, 0, MIN_HASH))..=(share.0, due, (u8::MAX, u64::MAX, MAX_HASH));
    let table = view.table(BY_SHARE)?;
    Ok(table.range(all)?.next().transpose()?.map(|(row, _)| Item::named(row.value().2)))
}

impl Change {
    /// Adds or removes the rows of an item that was last used at `stamp`.
    pub(super) fn order_by_payer(
        &self,
        item: Item,
        stamp: Timestamp,
        is_cold: bool,
        is_present: bool,
    ) -> Result<()> {
        let (payer, name) = (payer_of(self, item)?, item.name());
        let class = match (payer, is_cold) {
            (None, true) => return Ok(()),
            (None, false) => Class::Trusted,
            (Some(_), false) => Class::Untrusted,
            (Some(_), true) => Class::UntrustedCold,
        };
        let in_share = payer.map(|Payer { share, is_bare }| {
            let delay = if is_bare { BARE_UPLOAD_LIFETIME.as_micros() as Timestamp } else { 0 };
            (share.0, stamp + delay, name)
        });
        if is_present {
            self.put(BY_CLASS, (class as u8, stamp, name), ())?;
            in_share.map_or(Ok(()), |row| self.put(BY_SHARE, row, ()))
        } else {
            self.delete(BY_CLASS, (class as u8, stamp, name))?;
            in_share.map_or(Ok(()), |row| self.delete(BY_SHARE, row))
        }
    }

    pub(super) fn set_payer(&self, item: Item, payer: Option<Payer>) -> Result<()> {
        let mut position = None;
        if let Some(stamp) = self.table(LAST_USED)?.get(item.name())?.map(|it| it.value()) {
            let is_cold = match item {
                Item::Public(key) => self.table(COLD)?.get((stamp, &key.0.0))?.is_some(),
                _ => false,
            };
            let is_ordered = is_cold || self.table(BY_AGE)?.get((stamp, item.name()))?.is_some();
            position = is_ordered.then_some((stamp, is_cold));
        }
        let reorder = |is_present| {
            position
                .map_or(Ok(()), |(at, is_cold)| self.order_by_payer(item, at, is_cold, is_present))
        };
        reorder(false)?;
        match payer {
            Some(Payer { share, is_bare }) => self.put(PAYERS, item.name(), (share.0, is_bare))?,
            None => self.delete(PAYERS, item.name())?,
        }
        reorder(true)
    }

    /// Makes the rows for an index of a release that had none. It cannot tell which rights are bare.
    pub(super) fn fill_payers(&self) -> Result<()> {
        if self.number(IS_FILLED)? > 0 {
            return Ok(());
        }
        let names = self.table(LAST_USED)?;
        let items: Result<Vec<_>> =
            names.iter()?.map(|row| Ok(Item::named(row?.0.value()))).collect();
        drop(names);
        for item in items? {
            let share = match item {
                Item::Right(of, blob) => rights::payer_of(self, of, blob)?,
                Item::Claim(of, key) => claims::payer_of(self, of, key)?,
                Item::Public(key) => results::payer_of(self, key)?,
                Item::Plan(author, name) => plans::payer_of(self, author, name)?,
                Item::LocalCopy(_) => None,
            };
            self.set_payer(item, Payer::of(share))?;
        }
        self.recount_shares()?;
        self.add(IS_FILLED, 1).map(drop)
    }
}
