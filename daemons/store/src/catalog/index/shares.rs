//! How much of the store is used, and how much by each untrusted principal.
//!
//! A principal pays for a blob whether or not another holds it too, so no refusal shows that one does.

use std::collections::HashSet;
use std::ops::Bound;

use anyhow::Result;
use bytesize::ByteSize;
use redb::ReadableTable;
use shippy_daemon::config::Limits;
use shippy_ipc::principal::{Caller, ShareId};
use shippy_ipc::records::{Page, ShareSummary};
use shippy_ipc::status::Shares;
use shippy_ipc::store::{Cause, Refusal};

use super::eviction::EVICTIONS;
use super::{Change, NUMBERS, SHARES, View, overflow, page, payers, rights};

/// The counter of the bytes of everything but the blobs' content.
pub(super) const ROWS: &str = "row bytes";
/// The counter of what all shares have used.
const OF_SHARES: &str = "share bytes";
/// The shares together can always have the store's size divided by this. They cannot push trusted
/// principals out, and so would be left with nothing once those had filled the store.
const MINIMUM_DIVISOR: u64 = 10;

/// The share that pays for what a caller stores. A trusted one has none.
pub fn payer(caller: &Caller) -> Option<ShareId> {
    (!caller.trusted).then_some(caller.share)
}

/// The bytes of blobs and rows that are on the box's own disk.
pub fn total_bytes(view: &impl View) -> Result<u64> {
    Ok(rights::totals(view)?.1 - view.number(overflow::OFF_DISK_BYTES)? + view.number(ROWS)?)
}

/// At most what trusted principals keep on the disk and in `more_bytes`, since shares count a blob for each
/// of its holders.
pub(super) fn trusted_bytes(view: &impl View, more_bytes: u64) -> Result<u64> {
    Ok((total_bytes(view)? + more_bytes).saturating_sub(view.number(OF_SHARES)?))
}

/// Whether the store is too full, and the shares have more than their minimum of it.
pub(super) fn must_shrink(view: &impl View, limits: &Limits) -> Result<bool> {
    let room = limits.store_bytes.as_u64();
    Ok(total_bytes(view)? > room && view.number(OF_SHARES)? > room / MINIMUM_DIVISOR)
}

/// A share's used bytes, and the limit that an administrator set.
fn usage(view: &impl View, share: ShareId) -> Result<(u64, Option<u64>)> {
    Ok(view.table(SHARES)?.get(share.0)?.map_or((0, None), |row| (row.value().1, row.value().2)))
}

/// The most that a share may be able to store, if it drops its finished work.
pub fn room(view: &impl View, limits: &Limits, share: ShareId) -> Result<u64> {
    let (used, limit) = usage(view, share)?;
    let can_drop = payers::oldest_of(view, share)?.is_some();
    Ok(limit.unwrap_or(limits.share_bytes.as_u64()).saturating_sub(if can_drop { 0 } else { used }))
}

fn is_full(view: &impl View, limits: &Limits, caller: &Caller) -> Result<Refusal> {
    let limit = usage(view, caller.share)?.1.map_or(limits.share_bytes, ByteSize);
    Ok(Cause::NoRoom.because(format!("the share of {} is full: it is {limit}", caller.holder())))
}

/// Why a caller certainly cannot store this much more, if it cannot.
pub fn refusal(
    view: &impl View,
    limits: &Limits,
    caller: &Caller,
    bytes: u64,
) -> Result<Option<Refusal>> {
    if let Some(share) = payer(caller)
        && bytes > room(view, limits, share)?
    {
        return is_full(view, limits, caller).map(Some);
    }
    let too_large =
        || Cause::NoRoom.because(format!("the whole store is only {}", limits.store_bytes));
    Ok((bytes > limits.store_bytes.as_u64()).then(too_large))
}

pub fn list(view: &impl View, limits: &Limits, after: &str) -> Result<Page<ShareSummary>> {
    let start = after.parse::<u64>().map_or(Bound::Unbounded, Bound::Excluded);
    page(view.table(SHARES)?.range((start, Bound::Unbounded))?.map(|row| {
        let (share, row) = row?;
        Ok((share.value().to_string(), summary(row.value(), limits)))
    }))
}

/// Totals, and the fullest shares. It reads every share, so call it off the main thread.
pub fn overview(view: &impl View, limits: &Limits) -> Result<Shares> {
    let table = view.table(SHARES)?;
    let all = table.iter()?.map(|row| Ok(summary(row?.1.value(), limits)));
    let mut all = all.collect::<Result<Vec<_>>>()?;
    all.sort_by(|one, other| other.fullness().total_cmp(&one.fullness()));
    // A removed principal's share outlasts it, and another principal may have its name by now.
    let mut named = HashSet::new();
    let fullest = all.iter().filter(|it| named.insert(&it.holder)).take(Shares::MAX_LISTED);
    Ok(Shares {
        count: all.len() as u64,
        used_bytes: all.iter().map(|it| it.used_bytes).sum(),
        nearly_full: all.partition_point(|it| it.fullness() >= 0.9) as u64,
        fullest: fullest.cloned().collect(),
    })
}

fn summary((holder, used_bytes, limit): (&str, u64, Option<u64>), limits: &Limits) -> ShareSummary {
    let limit_bytes = limit.unwrap_or(limits.share_bytes.as_u64());
    ShareSummary { holder: holder.into(), used_bytes, limit_bytes }
}

impl Change {
    /// Lets a caller go on to store this much, or refuses. Its share drops its oldest finished work for
    /// the room, apart from what this change uses.
    pub(super) fn admit(&mut self, caller: &Caller, bytes: u64) -> Result<Option<Refusal>> {
        if rights::is_forgotten(self, caller.id)? {
            return Ok(Some(Cause::BadToken.because("the token's principal has been removed")));
        }
        let refusal = refusal(self, &self.limits, caller, bytes)?;
        let Some(share) = payer(caller).filter(|_| refusal.is_none()) else { return Ok(refusal) };
        // Eviction ran just before this batch, so a store that is still too full has nothing to evict.
        if self.in_use.is_empty() && must_shrink(self, &self.limits)? {
            return Ok(Some(Cause::NoRoom.because("the store is full of pending claims")));
        }
        let limit = usage(self, share)?.1;
        while usage(self, share)?.0.saturating_add(bytes)
            > limit.unwrap_or(self.limits.share_bytes.as_u64())
        {
            let Some(oldest) =
                payers::oldest_of(self, share)?.filter(|it| !self.in_use.contains(it))
            else {
                return is_full(self, &self.limits, caller).map(Some);
            };
            self.remove(oldest)?;
            self.add(EVICTIONS, 1)?;
        }
        self.open_share(share, caller.holder(), limit).map(|()| None)
    }

    pub(super) fn recount_shares(&self) -> Result<()> {
        let shares = self.table(SHARES)?;
        let used: Result<u64> = shares.iter()?.map(|row| Ok(row?.1.value().1)).sum();
        self.put(NUMBERS, OF_SHARES, used?)
    }

    pub fn set_share(&self, share: ShareId, holder: &str, limit: Option<u64>) -> Result<()> {
        self.open_share(share, holder, limit)?;
        // Charging nothing drops the row of a share that has no use and no limit.
        self.charge(Cost { payer: Some(share), rows: 0, blobs: 0 })
    }

    fn open_share(&self, share: ShareId, holder: &str, limit: Option<u64>) -> Result<()> {
        let (used, _) = usage(self, share)?;
        self.put(SHARES, share.0, (holder, used, limit))
    }

    pub(super) fn charge(&self, cost: Cost) -> Result<()> {
        self.account(cost, 1)
    }

    pub(super) fn refund(&self, cost: Cost) -> Result<()> {
        self.account(cost, -1)
    }

    fn account(&self, cost: Cost, sign: i64) -> Result<()> {
        self.add(ROWS, sign * i64::try_from(cost.rows)?)?;
        let Some(share) = cost.payer else { return Ok(()) };
        self.add(OF_SHARES, sign * i64::try_from(cost.total())?)?;
        let mut shares = self.transaction.open_table(SHARES)?;
        let row = shares.remove(share.0)?;
        let row = row.map(|row| (row.value().0.to_owned(), row.value().1, row.value().2));
        let (holder, used, limit) = row.unwrap_or_default();
        let used = used.saturating_add_signed(sign * i64::try_from(cost.total())?);
        if used > 0 || limit.is_some() {
            shares.insert(share.0, (holder.as_str(), used, limit))?;
        }
        Ok(())
    }
}

/// What one thing in the store costs, in bytes.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(super) struct Cost {
    pub payer: Option<ShareId>,
    pub rows: u64,
    /// The store counts each blob once. A share counts it each time.
    pub blobs: u64,
}

impl Cost {
    pub fn total(self) -> u64 {
        self.rows + self.blobs
    }
}
