//! Finding public results by their maker, withdrawing them, and telling clients which those were.

use std::collections::HashSet;
use std::ops::Bound;

use anyhow::Result;
use redb::ReadableTable;
use shippy_api::http::{Session, WithdrawalScope, Withdrawals};
use shippy_ipc::principal::Caller;
use shippy_ipc::records::{Page, ResultSummary, Selection, WithdrawalCounts};
use shippy_unit::{BlobId, Digest, Hint, Key};

use super::eviction::{Item, now};
use super::results::{self, Provenance};
use super::tombstones::{self, Fingerprint, Lineage, fingerprint};
use super::{Change, Hash, MAX_HASH, MIN_HASH, PROVENANCE, View, WITHDRAWN};
use super::{cursor, page, resume, sessions};

/// A random number, by which a client notices that another store has taken this one's place.
pub(super) const STORE_ID: &str = "store id";
/// A row with one of these in place of a hint ends a withdrawal, and gives its [`WithdrawalScope`].
const KNOWN: Hash = MIN_HASH;
const EVERYTHING: Hash = MAX_HASH;
const MAX_ROWS_PER_ANSWER: usize = 10_000;

pub fn list(view: &impl View, selection: &Selection, after: &str) -> Result<Page<ResultSummary>> {
    let (table, (_, start)) = (view.table(PROVENANCE)?, resume(after));
    let rows = table.range(&start.0..)?.map(|row| {
        let (key, provenance) = row?;
        let Provenance { summary, .. } = serde_json::from_slice(provenance.value())?;
        anyhow::Ok((cursor(0, key.value()), summary))
    });
    page(rows.filter(|row| row.as_ref().map_or(true, |(_, summary)| selection.picks(summary))))
}

pub fn is_any_after(view: &impl View, after: u64) -> Result<bool> {
    Ok(view.table(WITHDRAWN)?.last()?.is_some_and(|(last, _)| last.value() > after))
}

pub fn since(
    view: &impl View,
    caller: &Caller,
    after: u64,
    current: Session,
) -> Result<Withdrawals> {
    let table = view.table(WITHDRAWN)?;
    let mut rows = table.range((Bound::Excluded(after), Bound::Unbounded))?;
    let (mut withdrawn, mut reach, mut next) = (Vec::new(), None, after);
    for row in rows.by_ref().take(MAX_ROWS_PER_ANSWER) {
        let (sequence, hint) = row?;
        match hint.value() {
            KNOWN => reach = reach.max(Some(WithdrawalScope::Known)),
            EVERYTHING => reach = Some(WithdrawalScope::Everything),
            hint => withdrawn.push(Hint(*hint)),
        }
        next = sequence.value();
    }
    let store = Digest::of_value("store", &view.number(STORE_ID)?);
    let sessions = [sessions::ended(view)?, vec![current]].concat();
    let (more, read_only) = (rows.next().is_some(), caller.read_only);
    Ok(Withdrawals { store, sessions, withdrawn, reach, next, more, read_only })
}

/// What one pass over all results has withdrawn.
#[derive(Default)]
struct Pass {
    stored: u64,
    evicted: u64,
    files: HashSet<Fingerprint>,
}

impl Change {
    /// Also withdraws what was built on those results, however indirectly. Results that have left
    /// the store count like the others.
    pub fn withdraw(&mut self, selection: &Selection) -> Result<WithdrawalCounts> {
        let mut pass = self.withdraw_all(|result| selection.picks(&result.summary))?;
        let (results, mut dependents, mut evicted) = (pass.stored, 0, pass.evicted);
        while !pass.files.is_empty() {
            pass = self.withdraw_all(|it| it.built_on.iter().any(|it| pass.files.contains(it)))?;
            (dependents, evicted) = (dependents + pass.stored, evicted + pass.evicted);
        }
        let everything = tombstones::may_pick_forgotten(self, selection)?;
        self.announce(if everything { EVERYTHING } else { KNOWN })?;
        // With one phase, after a crash, redb would take damage to this commit for a torn write, and
        // undo the withdrawal.
        self.transaction.set_two_phase_commit(true);
        Ok(WithdrawalCounts { results, dependents, evicted, everything })
    }

    fn withdraw_all(&mut self, is_picked: impl Fn(&Lineage) -> bool) -> Result<Pass> {
        let mut stored = Vec::new();
        for row in self.table(PROVENANCE)?.iter()? {
            let (key, provenance) = row?;
            let Provenance { summary, built_on, .. } = serde_json::from_slice(provenance.value())?;
            // Picking does not look at a result's own files, so they are not read here.
            let result = Lineage::new(Key(Digest(*key.value())), summary, &built_on, &[]);
            stored.extend(is_picked(&result).then_some(result.key));
        }
        let (mut pass, mut keys) = (Pass::default(), HashSet::<Key>::from_iter(stored.clone()));
        for result in self.take_tombstones(&is_picked)? {
            // Its maker may have sent it again since, at a time that the selection does not pick.
            let is_back = results::lineage(self, result.key)?.is_some_and(|now| {
                now.summary.maker == result.summary.maker && now.files == result.files
            });
            let is_new = keys.insert(result.key);
            if is_back {
                stored.push(result.key);
            } else if is_new {
                pass.evicted += 1;
                self.announce(&result.key.hint().0)?;
            }
            pass.files.extend(result.files);
        }
        for key in stored {
            let Some(result) = results::lineage(self, key)? else { continue };
            pass.stored += 1;
            pass.files.extend(result.files);
            self.untrack(Item::Public(key))?;
            self.unpublish(key)?;
            self.announce(&key.hint().0)?;
        }
        // Many units make an empty file, and reading one is being built on none of them.
        pass.files.remove(&fingerprint(BlobId::of_bytes(&[])));
        Ok(pass)
    }

    /// Adds a row for clients to read. Rows are numbered by the clock, so that a store restored from a
    /// backup goes on past what clients have read.
    fn announce(&self, hint: &[u8; 32]) -> Result<()> {
        let mut withdrawn = self.transaction.open_table(WITHDRAWN)?;
        let last = withdrawn.last()?.map_or(0, |(last, _)| last.value());
        withdrawn.insert(now().max(last + 1), hint)?;
        Ok(())
    }
}
