//! When a unit's second run is made: at once, in idle time, or by the box.

use shippy_record::{Execution, Finished, SecondRun, Timing, Verdict};
use shippy_unit::{Key, Read, Record, Root, variables};

use super::Work;
use crate::protocol::Fault;
use crate::store::Postponed;

impl Work<'_> {
    /// The key that the result will have if a second run gives the same.
    fn hoped_for(&self, record: &Record) -> Key {
        Key::new(self.recipe_digest, &record.readings.confirmed())
    }

    /// A costly one is made too if the unit has now run twice for want of it, another build waits for it, it
    /// is being verified, or only a second run can show that its outputs' modes let it go to the box.
    pub(super) fn run_again_if_affordable(
        &self,
        first: &Execution,
        finished: Finished,
    ) -> Finished {
        let (Ok(record), Some(second_run)) = (&finished.record, &finished.second_run) else {
            return finished;
        };
        let key = self.hoped_for(record);
        let may_go_after_it = self.remote.is_some() && second_run.may_lift_privacy(record);
        let is_needed = || {
            may_go_after_it
                || self.store.has_put_off(key)
                || self.store.is_awaited(self.recipe_digest)
        };
        let is_worth_it = !self.store.was_in_vain(key) && is_needed();
        let occasion = match self.session.verify || is_worth_it {
            true => Timing::InBuild,
            false if second_run.is_cheap => Timing::InBuildIfCheap,
            false => return finished,
        };
        let Some(scratch) = self.unless_faulty(Fault::LocalStore, self.store.scratch_folder())
        else {
            return finished;
        };
        let record = match second_run.make(first, record, scratch.path(), occasion) {
            Verdict::Confirmed(record) => Ok(record),
            Verdict::Varies(why) => Err(why),
            Verdict::TooCostly => return finished,
            Verdict::NotRun(why) => {
                self.store.settle_second_run(key, true);
                self.second_run_failure.get_or_init(|| why);
                return Finished { second_run: None, ..finished };
            }
        };
        self.store.settle_second_run(key, record.is_err());
        Finished { record, second_run: None, ..finished }
    }

    /// Leaves it for idle time. The record is in the local store.
    pub(super) fn put_off(&self, second_run: SecondRun, record: &Record) {
        let key = self.hoped_for(record);
        let can_wait = self.session.prime && second_run.can_wait && !self.store.was_in_vain(key);
        let postponed = can_wait.then(|| self.postponed(second_run, record)).flatten();
        self.unless_faulty(Fault::LocalStore, self.store.put_off(key, postponed));
    }

    /// `None` if that would write a secret down.
    fn postponed(&self, second_run: SecondRun, record: &Record) -> Option<Postponed> {
        let (recipe, layout) = (&self.unit.recipe, &self.unit.layout);
        let mut kept = std::collections::BTreeMap::new();
        for (name, value) in &self.unit.environment {
            let Some(name) = name.to_str() else { continue };
            let is_keyed = record.readings.0.contains_key(&Read::Variable(name.into()));
            (!is_keyed || !variables::looks_secret(name)).then_some(())?;
            // No jobserver outlives its build.
            let is_machines = variables::belongs_to_machine(name) && name != "CARGO_MAKEFLAGS";
            if is_keyed || recipe.covers_variable(name) || is_machines {
                kept.insert(name.into(), value.to_str()?.into());
            } else if shippy_inputs::is_common(name) {
                // The second run has this one only if the first did not.
                kept.insert(name.into(), String::new());
            }
        }
        let roots = Root::BUILD.into_iter().chain([Root::Home]);
        Some(Postponed {
            recipe: recipe.clone(),
            record: record.clone(),
            second_run,
            rustc: self.unit.rustc.clone(),
            unkeyed_arguments: self.unit.unkeyed_arguments.clone(),
            variables: kept,
            roots: roots.filter_map(|it| Some((it, layout.given(it)?.into()))).collect(),
        })
    }
}
