//! When a unit's second run is made: at once, in idle time, or by the box.

use shippy_record::{Execution, Finished, SecondRun, Timing, Verdict};
use shippy_unit::{Key, Record};

use crate::cache::{Context, Unit};
use crate::{local::Postponed, report::Fault};

/// The key that the result will have if a second run gives the same.
fn confirmed_key(unit: &Unit, record: &Record) -> Key {
    Key::new(unit.id, &record.readings.confirmed())
}

/// Makes the second run that `finished` awaits, and updates its record. Returns why, if the second run
/// was tried and showed nothing.
///
/// A cheap one is always made. A costly one is made if the unit has now run twice for want of it,
/// another build waits for it, it is being verified, or only a second run can show that it may go to
/// the box: that the umask made an output private, or that it did not use a suspect variable.
pub fn make_if_worthwhile(
    cx: &Context,
    unit: &Unit,
    first: &Execution,
    finished: &mut Finished,
) -> Option<String> {
    let (record, second_run) = (finished.record.as_ref().ok()?, finished.second_run.as_ref()?);
    let (store, key) = (&cx.store, confirmed_key(unit, record));
    let enables_sharing = unit.box_id.is_some() && second_run.may_become_shareable(record);
    let is_needed = || enables_sharing || store.is_postponed(key) || store.is_awaited(unit.id);
    let timing = match cx.session.verify || !store.has_failed_second_run(key) && is_needed() {
        true => Timing::InBuild,
        false if second_run.is_cheap => Timing::InBuildIfCheap,
        false => return None,
    };
    let scratch = cx.or_warn(Fault::LocalStore, store.scratch_folder())?;
    let mut failure = None;
    match second_run.make(first, record, scratch.path(), timing) {
        Verdict::Confirmed { record, reproduced } => {
            (finished.record, finished.reproduced) = (Ok(record), reproduced)
        }
        Verdict::Varies { why, reproduced } => {
            (finished.record, finished.reproduced) = (Err(why), reproduced)
        }
        Verdict::TooCostly => return None,
        Verdict::NotRun(why) => failure = Some(why.0),
    }
    finished.second_run = None;
    store.finish_second_run(unit.id, key, failure.is_some() || finished.record.is_err());
    failure
}

/// Leaves a second run for idle time. The first run's record is in the local store.
pub fn postpone(cx: &Context, unit: &Unit, second_run: SecondRun, record: &Record) {
    let key = confirmed_key(unit, record);
    let can_wait = cx.session.prime && second_run.can_wait && !cx.store.has_failed_second_run(key);
    let postponed = can_wait.then(|| postponed(unit, second_run, record)).flatten();
    cx.or_warn(Fault::LocalStore, cx.store.postpone(unit.id, key, postponed));
}

/// What the primer needs to make a second run. `None` if that would write a secret down.
fn postponed(unit: &Unit, second_run: SecondRun, record: &Record) -> Option<Postponed> {
    let recipe = &unit.recipe;
    let mut kept = unit.keyed_environment(&record.readings)?;
    // The second run has one of these only if the first did not.
    for name in unit
        .environment
        .keys()
        .filter_map(|it| it.to_str())
        .filter(|it| shippy_inputs::is_common(it))
    {
        kept.entry(name.into()).or_default();
    }
    Some(Postponed {
        recipe: recipe.clone(),
        record: record.clone(),
        second_run,
        rustc: unit.rustc.clone(),
        unkeyed_arguments: unit.unkeyed_arguments.clone(),
        variables: kept,
        roots: unit.roots(),
    })
}
