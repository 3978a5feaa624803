//! Keeping what an observed run made in the local store.

use shippy_record::Finished;
use shippy_unit::{Key, Reason, Record, UnitResult};

use super::execute::{Observed, leftovers, second_run};
use super::{Completed, Context, Product, Stored, Unit, complete, deferred, share};
use crate::{history::Outcome, local::Origin, report::Fault};

/// `reasons` say why the unit ran. If its result cannot be stored, that reason replaces them.
pub fn record(cx: &Context, unit: &Unit, observed: Observed, reasons: Vec<Reason>) -> Completed {
    let Finished { status, record, second_run, reproduced, left_behind, pages } = observed.finished;
    left_behind.into_iter().for_each(leftovers::hand_over);
    let unstored = |why: String| {
        if status.success() {
            deferred::provide_for_outputs(cx, None);
        }
        let reason = if status.success() { Reason::NotStorable(why) } else { Reason::Failed(why) };
        Completed::new(Outcome::Ran, Ok(status), Product::Unstored, vec![reason])
    };
    let share_reproduced = || share::for_dependents(cx, unit, reproduced.as_ref()?);
    let record = match record {
        Ok(record) => record,
        Err(why) => return Completed { sharing: share_reproduced(), ..unstored(why.0) },
    };
    if let Some(why) = record.readings.volatile_reason() {
        let sharing = share::for_dependents(cx, unit, &record).or_else(share_reproduced);
        return Completed { sharing, ..unstored(why) };
    }
    let key = Key::new(unit.id, &record.readings);
    let ingested = cx.store.ingest(&unit.path(&unit.recipe.outputs().folder), &record.result);
    let inserted = ingested.and_then(|()| cx.store.insert(unit.id, key, &record, Origin::Here));
    if cx.or_warn(Fault::LocalStore, inserted).is_none() {
        return unstored("the local store could not take it".into());
    }
    second_run.into_iter().for_each(|it| second_run::postpone(cx, unit, it, &record));
    let stored = Stored { key, record, origin: Origin::Here };
    let mut completed =
        complete(cx, unit, Outcome::Ran, stored, reasons, observed.second_run_failure);
    completed.sharing = completed.sharing.or_else(share_reproduced);
    Completed { pages, ..completed }
}

pub fn has_same_files(finished: &Finished, expected: &UnitResult) -> bool {
    finished.record.as_ref().is_ok_and(|record| record.result.files == expected.files)
}

/// For a unit that ran although the box has a record of it. Nothing is uploaded, as the link is slow. If
/// the run made the box's files, the box's record is kept, as if they had been downloaded.
pub fn record_known(cx: &Context, unit: &Unit, observed: Observed, known: Record) -> Completed {
    let (key, reasons) = (Key::new(unit.id, &known.readings), vec![Reason::QuickerToRun]);
    let keep = || {
        cx.store.ingest(&unit.path(&unit.recipe.outputs().folder), &known.result)?;
        cx.store.insert(unit.id, key, &known, Origin::Box)
    };
    if has_same_files(&observed.finished, &known.result)
        && cx.or_warn(Fault::LocalStore, keep()).is_some()
    {
        let stored = Stored { key, record: known, origin: Origin::Box };
        let mut completed = complete(cx, unit, Outcome::Ran, stored, reasons, None);
        completed.sharing.iter_mut().for_each(|it| it.plan_unit.is_new = false);
        return completed;
    }
    Completed { sharing: None, ..record(cx, unit, observed, reasons) }
}
