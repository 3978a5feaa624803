//! Finding public results by their maker, withdrawing them, and telling clients which those were.

use std::collections::HashSet;
use std::ops::Bound;

use anyhow::Result;
use redb::ReadableTable;
use shippy_messages::http::Withdrawals;
use shippy_messages::records::{Page, ResultSummary, Selection, Withdrawn};
use shippy_unit::{Digest, Key};

use super::eviction::{Holding, now};
use super::results::{Provenance, files_of};
use super::{Change, PROVENANCE, View, WITHDRAWN, cursor, page, resume};

/// A random number, by which a client notices that another store has taken this one's place.
pub(super) const STORE_ID: &str = "store id";
const MOST_IN_AN_ANSWER: usize = 10_000;

pub fn list(view: &impl View, selection: &Selection, after: &str) -> Result<Page<ResultSummary>> {
    let (table, (_, start)) = (view.table(PROVENANCE)?, resume(after));
    let rows = table.range(&start.0..)?.map(|row| {
        let (key, provenance) = row?;
        let Provenance { summary, .. } = serde_json::from_slice(provenance.value())?;
        anyhow::Ok((cursor(0, key.value()), summary))
    });
    page(rows.filter(|row| row.as_ref().map_or(true, |(_, summary)| selection.picks(summary))))
}

pub fn since(view: &impl View, after: u64) -> Result<Withdrawals> {
    let table = view.table(WITHDRAWN)?;
    let mut rows = table.range((Bound::Excluded(after), Bound::Unbounded))?;
    let (mut withdrawn, mut next) = (Vec::new(), after);
    for row in rows.by_ref().take(MOST_IN_AN_ANSWER) {
        let (sequence, hint) = row?;
        withdrawn.push(Digest(*hint.value()));
        next = sequence.value();
    }
    let store = Digest::of_value("store", &view.number(STORE_ID)?);
    Ok(Withdrawals { store, withdrawn, next, more: rows.next().is_some() })
}

impl Change {
    /// Also withdraws what was built on those results, however indirectly.
    pub fn withdraw(&mut self, selection: &Selection) -> Result<Withdrawn> {
        let (results, mut files) = self.withdraw_all(|result| selection.picks(&result.summary))?;
        let mut dependents = 0;
        while !files.is_empty() {
            let is_built_on_one = |it: &Provenance| it.built_on.iter().any(|it| files.contains(it));
            let (count, theirs) = self.withdraw_all(is_built_on_one)?;
            (dependents, files) = (dependents + count, theirs);
        }
        Ok(Withdrawn { results, dependents })
    }

    /// Returns how many there were, and their files.
    fn withdraw_all(
        &mut self,
        is_picked: impl Fn(&Provenance) -> bool,
    ) -> Result<(u64, HashSet<Digest>)> {
        let mut keys = Vec::new();
        for row in self.table(PROVENANCE)?.iter()? {
            let (key, provenance) = row?;
            if is_picked(&serde_json::from_slice(provenance.value())?) {
                keys.push(Key(Digest(*key.value())));
            }
        }
        let mut files = HashSet::new();
        for &key in &keys {
            files.extend(files_of(self, key)?);
            self.remove(Holding::Public(key))?;
            // By the clock, so that a store restored from a backup goes on past what clients have read.
            let mut withdrawn = self.transaction.open_table(WITHDRAWN)?;
            let last = withdrawn.last()?.map_or(0, |(last, _)| last.value());
            withdrawn.insert(now().max(last + 1), &key.hint().0)?;
        }
        // Many units make an empty file, and reading one is being built on none of them.
        files.remove(&Digest::of_bytes(&[]));
        Ok((keys.len() as u64, files))
    }
}
