//! Running a unit a second time, to learn where else its result holds.
//!
//! The second run gets only what the key covers, at other paths, and is shown another time, host, user
//! and environment. If it gives the same, the result holds wherever its key does. If not, a third run in
//! the same disguise, at the first one's own paths, shows whether it at least holds there.
//!
//! Client and sandbox both do this here, so the box's second run is no job of its own, and a worker's
//! is covered by the same audit as its first.

mod comparison;
mod decoys;
mod environment;
mod outcome;
mod stage;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shippy_inputs::{BuildContext, Environment, Layout, Reason};
use shippy_observe::{Observer, RunMode};
use shippy_unit::{ModeRule, Read, Readings, Record, RelativePath, Root, UnitResult};

use crate::Execution;
use crate::modes::Modes;
use comparison::{Comparison, Mismatch, Repeats};
pub(crate) use outcome::Outcome;
use outcome::keep_shared;
use stage::Stage;

/// A repeated run that takes this many times as long as the first, and this much more, is stuck.
const SLOWER: u32 = 20;
const SLACK: Duration = Duration::from_secs(60);

/// How much of a unit is run again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// Only a compilation's macros, since the rest follows from what they give.
    Expansion,
    /// A compilation in which no code of the build's has asked anything, so that only paths can matter.
    Compiler,
    Whole,
}

/// What a first run leaves for the second.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SecondRun {
    pub(crate) scope: Scope,
    pub(crate) hash_seed: i64,
    pub(crate) has_stable_names: bool,
    /// Whether a build can afford to wait for it.
    pub is_cheap: bool,
    /// Whether it can afford to run the whole unit again.
    pub(crate) whole_is_cheap: bool,
    /// Whether it can be made later, by a process that has only the variables which the key covers.
    pub can_wait: bool,
    /// Whether it looked at several of the checkout's files by path, as make does to compare their times.
    pub(crate) can_compare_times: bool,
    /// Whether it, or a program that it started, may have gone through the whole environment.
    pub(crate) has_walked: bool,
    /// The files that a script's feature probes left, and that it never opened.
    pub(crate) probes: BTreeSet<RelativePath>,
    /// The names of what it left in the temporary folder.
    pub(crate) leftovers: BTreeSet<String>,
    pub(crate) modes: Modes,
    /// Whether it asked if it may write to one of its inputs.
    pub(crate) has_asked_to_write: bool,
}

/// When a second run is made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    /// In a build that can wait only for a cheap run.
    InBuildIfCheap,
    /// In a build, whatever it costs.
    InBuild,
    /// In idle time or on the box, where the first run's own paths are not to be had.
    Deferred,
}

/// What came of a second run.
pub enum Verdict {
    /// The record no longer awaits one. It may be bound to its paths.
    Confirmed(Record),
    /// The result holds nowhere else, and perhaps not even here.
    Varies(Reason),
    /// Nothing has been shown either way.
    NotRun(Reason),
    /// Only a costly run could show it.
    TooCostly,
}

impl Execution<'_> {
    /// The rules for a first run's modes. What it takes to improve on them is left with `second_run`.
    pub(crate) fn first_modes(
        &self,
        readings: &Readings,
        result: &UnitResult,
        second_run: Option<&mut SecondRun>,
    ) -> Result<Vec<ModeRule>, Reason> {
        let modes = Modes::of_outputs(self.recipe, self.here.layout, result)?;
        let rules = match second_run.as_ref().map(|it| it.scope) {
            Some(Scope::Whole) => modes.provisional_rules(result),
            _ => modes.check_all_are_usual(result).map(|()| Vec::new())?,
        };
        if let Some(second_run) = second_run {
            second_run.modes = modes.with_inputs(self.here.layout, readings);
        }
        Ok(rules)
    }
}

impl SecondRun {
    /// `first` has given `record`. `scratch` is an empty folder in which programs can be started. In a
    /// build, the first run's outputs are still in place and nothing else is using them.
    pub fn make(
        &self,
        first: &Execution,
        record: &Record,
        scratch: &Path,
        timing: Timing,
    ) -> Verdict {
        let may_bind = timing != Timing::Deferred;
        match self.compare(first, record, scratch, timing) {
            Err(Mismatch::TooCostly) => Verdict::TooCostly,
            Err(Mismatch::Left(name)) => {
                Verdict::Varies(Reason(format!("it leaves {name:?} in the temporary folder")))
            }
            Ok(record) => Verdict::Confirmed(record),
            Err(Mismatch::Failed(why)) => Verdict::NotRun(why),
            Err(Mismatch::Differed(part)) => Verdict::Varies(Reason(format!(
                "a second run differed in {part}, so it depends on {}the time, the host, the user, a \
                 variable that it did not ask for by name, or chance",
                if may_bind { "" } else { "its paths, " }
            ))),
        }
    }

    /// Whether all that keeps the first run's record on its machine is an output's mode, which may be the
    /// umask's doing.
    pub fn may_lift_privacy(&self, record: &Record) -> bool {
        self.modes.umask_hides()
            && record.result.private_because().is_some()
            && record.readings.private_because().is_none()
    }

    fn compare(
        &self,
        first: &Execution,
        record: &Record,
        scratch: &Path,
        timing: Timing,
    ) -> Result<Record, Mismatch> {
        let may_bind = timing != Timing::Deferred;
        let policy = first.recipe.policy();
        // What a macro makes of a decoy may be unused, and so show in the expansion alone.
        let macros = Self { scope: Scope::Expansion, leftovers: BTreeSet::new(), ..self.clone() };
        let of_macros = (policy.runs_compiler && self.has_walked && self.scope == Scope::Whole)
            .then(|| macros.compare(first, record, scratch, timing))
            .transpose()?;
        let original = match self.scope {
            Scope::Expansion => {
                let BuildContext { layout, environment, .. } = first.here;
                self.repeat(first, record, self.scope, layout, environment, false)?
            }
            Scope::Compiler | Scope::Whole => self.outcome_of(record),
        };
        let _umask = self.modes.other_umask();
        let comparison = Comparison { second_run: self, first, record, original, timing };
        let is_bound = |root| record.readings.0.contains_key(&Read::Location(root));
        // A root that binds the result already stays where it is, with all that lies around it.
        let elsewhere = Stage::plan(first, &record.readings, scratch, |root| {
            root != Root::Target && is_bound(root)
        })?;
        let (mut readings, mut lasting) = (record.readings.confirmed(), BTreeSet::new());
        let tried =
            (!may_bind || !is_bound(Root::Target)).then(|| comparison.elsewhere(&elsewhere));
        let Repeats { outcomes: repeats, modes, read_only } = match tried {
            Some(Ok(repeats)) => repeats,
            Some(Err(mismatch @ (Mismatch::TooCostly | Mismatch::Left(_)))) => {
                return Err(mismatch);
            }
            Some(Err(mismatch)) if !may_bind => return Err(mismatch),
            // Dependents have begun to read a compilation's outputs, so it cannot run in their place.
            Some(Err(mismatch)) if self.scope == Scope::Whole && policy.is_pipelined => {
                return Err(mismatch);
            }
            _ => {
                let roots =
                    Root::BUILD.into_iter().filter(|root| first.here.layout.given(*root).is_some());
                lasting.extend(roots.map(Read::Location));
                let repeats = comparison.in_place(scratch)?;
                // With other times on its files it can open more of them, as git does.
                let read = repeats.outcomes.iter().flat_map(|it| it.readings.0.keys());
                lasting.extend(
                    read.filter(|it| it.place().is_some_and(|it| it.root.is_supplied())).cloned(),
                );
                repeats
            }
        };
        // Only where the two roots lie apart does it show from which of them a run climbed.
        let read = repeats.iter().flat_map(|it| it.readings.0.keys());
        lasting.extend(read.filter(|it| matches!(it, Read::AboveTarget(_))).cloned());
        // Where the checkout stayed in place, no run has had its files' times in another order.
        if is_bound(Root::Source) || lasting.contains(&Read::Location(Root::Source)) {
            let times = record
                .readings
                .0
                .keys()
                .filter(|it| matches!(it, Read::Modified(at) if at.root == Root::Source));
            readings.0.extend(times.map(|read| (read.clone(), record.readings.0[read].clone())));
        }
        readings.0.extend(of_macros.into_iter().flat_map(|it| it.readings.0));
        for read in lasting {
            let value = first.here.value(&read)?;
            readings.0.entry(read).or_insert(value);
        }
        readings.0.extend(read_only.0);
        let mut result = UnitResult { modes, ..record.result.clone() };
        repeats
            .iter()
            .filter(|_| policy.prints_instructions)
            .for_each(|it| keep_shared(&mut result, &it.result));
        Ok(Record { readings, result })
    }

    fn outcome_of(&self, record: &Record) -> Outcome {
        let (readings, probes) = (Readings::default(), self.probes.clone());
        Outcome {
            readings,
            result: record.result.clone(),
            probes,
            leftovers: self.leftovers.clone(),
            expansion: None,
        }
    }

    fn repeat(
        &self,
        first: &Execution,
        record: &Record,
        scope: Scope,
        layout: &Layout,
        environment: &Environment,
        spoofed: bool,
    ) -> Result<Outcome, Reason> {
        let timeout = SLOWER * Duration::from_millis(record.result.milliseconds.into()) + SLACK;
        let toolchain = layout.given(Root::Toolchain).map(|it| Path::new(it).join("bin/rustc"));
        let (mode, hash_seed) = (RunMode::Repeat { timeout, spoofed }, self.hash_seed);
        let execution = Execution {
            here: BuildContext { layout, environment, ..first.here },
            observer: Observer { mode, hash_seed, ..first.observer },
            rustc: toolchain.as_deref().unwrap_or(first.rustc),
            ..*first
        };
        execution.repeat(scope, self.has_stable_names)
    }
}
