//! Keeping what an observed run made in the local store.

use shippy_record::Finished;
use shippy_unit::{Key, Reason};

use super::execute::{Observed, leftovers, second_run};
use super::{Completed, Context, Product, Stored, Unit, complete};
use crate::{history::Outcome, local::Origin, report::Fault};

/// `reasons` say why the unit ran. If its result cannot be stored, that reason replaces them.
pub fn record(cx: &Context, unit: &Unit, observed: Observed, reasons: Vec<Reason>) -> Completed {
    let Finished { status, record, second_run, left_behind } = observed.finished;
    left_behind.into_iter().for_each(leftovers::hand_over);
    let unstored = |why: String| {
        let reason = if status.success() { Reason::NotStorable(why) } else { Reason::Failed(why) };
        Completed::new(Outcome::Ran, Ok(status), Product::Unstored, vec![reason])
    };
    let record = match record {
        Ok(record) => record,
        Err(why) => return unstored(why.0),
    };
    let key = Key::new(unit.id, &record.readings);
    let ingested = cx.store.ingest(&unit.path(&unit.recipe.outputs().folder), &record.result);
    let inserted = ingested.and_then(|()| cx.store.insert(unit.id, key, &record, Origin::Here));
    if cx.or_warn(Fault::LocalStore, inserted).is_none() {
        return unstored("the local store could not take it".into());
    }
    second_run.into_iter().for_each(|it| second_run::postpone(cx, unit, it, &record));
    let stored = Stored { key, record, origin: Origin::Here };
    complete(cx, unit, Outcome::Ran, stored, reasons, observed.second_run_failure)
}
