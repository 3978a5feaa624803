//! Public results that have left the store without being withdrawn. Clients may still use their
//! copies, so the index keeps a *tombstone* with what a later withdrawal needs to pick them,
//! within a budget.

use std::collections::BTreeSet;

use anyhow::Result;
use redb::ReadableTable;
use shippy_ipc::records::{ResultSummary, Selection};
use shippy_unit::{BlobId, Digest, Key};

use super::{Change, NUMBERS, Sequence, StoredTombstone, TOMBSTONES, View};

/// The counter of the size of all tombstones.
const BYTES: &str = "departed bytes";
/// The latest time of publishing among the tombstones that were dropped for room.
const FORGOTTEN_UNTIL: &str = "departed forgotten until";
/// Tombstones may take a hundredth of `limits.store_bytes` on top of it, and at least a mebibyte.
const BUDGET_DIVISOR: u64 = 100;
const MIN_BUDGET_BYTES: u64 = 1 << 20;
/// What a row costs beyond its summary and its lists.
const FIXED_BYTES: usize = 128;

/// The start of a digest. Two that collide only make a withdrawal reach further.
pub(super) type Fingerprint = u64;

pub(super) fn fingerprint(digest: BlobId) -> Fingerprint {
    u64::from_le_bytes(std::array::from_fn(|at| digest.0[at]))
}

/// What a withdrawal must know of a result, whether it is stored or has left.
pub(super) struct Lineage {
    pub key: Key,
    pub summary: ResultSummary,
    /// The files of other units that it read, and its own.
    pub built_on: Vec<Fingerprint>,
    pub files: Vec<Fingerprint>,
}

impl Lineage {
    pub fn new(
        key: Key,
        summary: ResultSummary,
        built_on: &BTreeSet<BlobId>,
        files: &[BlobId],
    ) -> Self {
        let built_on = built_on.iter().copied().map(fingerprint).collect();
        Self { key, summary, built_on, files: files.iter().copied().map(fingerprint).collect() }
    }

    fn from_row((key, summary, built_on, files): Row<'_>) -> Result<Self> {
        let summary = serde_json::from_slice(summary)?;
        Ok(Self { key: Key(Digest(*key)), summary, built_on, files })
    }
}

type Row<'a> = <StoredTombstone as redb::Value>::SelfType<'a>;

fn size((_, summary, built_on, files): &Row<'_>) -> i64 {
    (FIXED_BYTES + summary.len() + size_of::<Fingerprint>() * (built_on.len() + files.len())) as i64
}

/// Whether a selection could pick a result of which nothing is known any more.
pub(super) fn may_pick_forgotten(view: &impl View, selection: &Selection) -> Result<bool> {
    let until = view.number(FORGOTTEN_UNTIL)?;
    Ok(until > 0 && selection.since.unwrap_or(0) <= until)
}

impl Change {
    pub(super) fn add_tombstone(&self, result: Lineage) -> Result<()> {
        let summary = serde_json::to_vec(&result.summary)?;
        let row = (&result.key.0.0, summary.as_slice(), result.built_on, result.files);
        self.add(BYTES, size(&row))?;
        self.put(TOMBSTONES, self.next_sequence()?, row)?;

        let budget = MIN_BUDGET_BYTES.max(self.limits.store_bytes.as_u64() / BUDGET_DIVISOR);
        while self.number(BYTES)? > budget {
            let oldest = self.table(TOMBSTONES)?.first()?.map(|(sequence, _)| sequence.value());
            let Some(sequence) = oldest else { break };
            let Some(oldest) = self.take_tombstone(sequence)? else { break };
            let until = self.number(FORGOTTEN_UNTIL)?.max(oldest.summary.time);
            self.put(NUMBERS, FORGOTTEN_UNTIL, until)?;
        }
        Ok(())
    }

    /// Removes the rows that are picked, and returns them.
    pub(super) fn take_tombstones(
        &self,
        is_picked: impl Fn(&Lineage) -> bool,
    ) -> Result<Vec<Lineage>> {
        let mut picked = Vec::new();
        for row in self.table(TOMBSTONES)?.iter()? {
            let (sequence, row) = row?;
            picked.extend(is_picked(&Lineage::from_row(row.value())?).then(|| sequence.value()));
        }
        picked.into_iter().filter_map(|it| self.take_tombstone(it).transpose()).collect()
    }

    fn take_tombstone(&self, sequence: Sequence) -> Result<Option<Lineage>> {
        let mut table = self.transaction.open_table(TOMBSTONES)?;
        let Some(row) = table.remove(sequence)? else { return Ok(None) };
        self.add(BYTES, -size(&row.value()))?;
        Lineage::from_row(row.value()).map(Some)
    }
}
