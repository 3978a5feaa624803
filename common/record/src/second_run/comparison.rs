//! The repeated runs on one stage, each compared with the first run.

use std::cell::OnceCell;
use std::path::Path;

use shippy_inputs::{Layout, Uncacheable};
use shippy_unit::{ModeRule, Readings, Record, Root};

use super::environment::{self, CommonVariables};
use super::stage::{MtimeOrder, ReadOnly, Stage};
use super::{Outcome, Scope, SecondRun, Timing};
use crate::Execution;
use crate::modes::Modes;

/// The repeated runs on one stage, all of which matched the first run.
#[derive(Default)]
pub struct Repeats {
    pub outcomes: Vec<Outcome>,
    pub modes: Vec<ModeRule>,
    /// The [`shippy_unit::Read::ReadOnly`] entries to add to the key.
    pub read_only: Readings,
}

/// Why a repeated run does not confirm the first.
pub enum Mismatch {
    /// The outputs differed in the named part.
    Differed(String),
    /// Both runs left a file of this name in the temporary directory.
    Leftover(String),
    Failed(Uncacheable),
    TooCostly,
}

impl From<Uncacheable> for Mismatch {
    fn from(why: Uncacheable) -> Self {
        Self::Failed(why)
    }
}

/// A first run, against which spoofed runs are compared.
pub struct Comparison<'a> {
    pub second_run: &'a SecondRun,
    pub first: &'a Execution<'a>,
    pub record: &'a Record,
    pub original: Outcome,
    pub timing: Timing,
    /// The first repeat that differed.
    pub differing: &'a OnceCell<Outcome>,
}

impl Comparison<'_> {
    /// Repeats the run at other paths, with read-only and writable inputs swapped. A script that writes to a
    /// copy of a source then fails, so it is retried unswapped, and keyed on which inputs are read-only.
    pub fn relocated(&self, stage: &Stage) -> Result<Repeats, Mismatch> {
        // The sandbox refuses every write to an input. A read-only copy would hide that a client does not.
        if self.second_run.checked_write_access {
            return self.run_on(stage, ReadOnly::Kept);
        }
        self.run_on(stage, ReadOnly::Flipped).or_else(|mismatch| {
            let has_data = Modes::data_files(&self.record.readings).any(|it| stage.moves(it.root));
            match has_data && matches!(mismatch, Mismatch::Differed(_) | Mismatch::Failed(_)) {
                true => self.run_on(stage, ReadOnly::Kept),
                false => Err(mismatch),
            }
        })
    }

    /// The order of mtimes for each run on this stage. Most units need only one run.
    fn mtime_orders(&self, stage: &Stage) -> &'static [MtimeOrder] {
        let SecondRun { can_compare_times, may_scan_env, is_cheap, ref leftovers, .. } =
            *self.second_run;
        if can_compare_times && stage.moves(Root::Source) {
            // This tries every pair of files in both orders, and with equal mtimes.
            &[MtimeOrder::Reversed, MtimeOrder::ReversedKeepingTies, MtimeOrder::Equal]
        } else if may_scan_env && is_cheap || !leftovers.is_empty() || stage.has_broken_git {
            &[MtimeOrder::Reversed; 2]
        } else {
            &[MtimeOrder::Reversed]
        }
    }

    /// After an expansion has differed, checks whether the crate still compiles to the first run's outputs.
    fn compare_compiled(
        &self,
        compile: impl FnOnce() -> Result<Outcome, Uncacheable>,
    ) -> Result<(), Mismatch> {
        if self.timing == Timing::InBuildIfCheap && !self.second_run.whole_is_cheap {
            return Err(Mismatch::TooCostly);
        }
        let first = self.second_run.outcome_of(self.record);
        let difference = first.difference_from(
            &compile()?,
            self.first.recipe.kind(),
            self.second_run.may_scan_env,
        );
        difference.map_or(Ok(()), |part| Err(Mismatch::Differed(part)))
    }

    /// Makes the runs on this stage, and fails unless all match the first run.
    fn run_on(&self, stage: &Stage, read_only: ReadOnly) -> Result<Repeats, Mismatch> {
        let kind = self.first.recipe.kind();
        let (mut repeats, mut has_new_baseline) = (Repeats::default(), false);
        for times in self.mtime_orders(stage) {
            stage.materialize(*times, &self.second_run.modes, read_only)?;
            let is_first = repeats.outcomes.is_empty();
            if kind.policy().owns_output_folder && !stage.moves(Root::Target) && !is_first {
                stage.empty_outputs()?;
            }
            let common = if is_first { CommonVariables::Unset } else { CommonVariables::Changed };
            let (layout, environment) = environment::for_stage(stage, common)?;
            let run = |scope| {
                self.second_run.repeat(self.first, self.record, scope, &layout, &environment, true)
            };
            let repeat = run(self.second_run.scope)?;
            // A later unit could open a file with a predictable name, which a hit would not create.
            let earlier =
                repeats.outcomes.first().map_or(&self.second_run.leftovers, |it| &it.leftovers);
            if let Some(name) = repeat.leftovers.intersection(earlier).next() {
                return Err(Mismatch::Leftover(name.clone()));
            }
            let baseline =
                repeats.outcomes.first().filter(|_| has_new_baseline).unwrap_or(&self.original);
            match baseline.difference_from(&repeat, kind, self.second_run.may_scan_env) {
                None => {}
                // Macros often emit unused items ordered by a hash of their paths, and only compiling shows
                // whether that reaches the outputs. This is not tried if decoys may be the cause, since a
                // decoy's code is unused where a real variable's would not be.
                Some(_)
                    if repeat.expansion.is_some()
                        && is_first
                        && !self.second_run.may_scan_env
                        && stage.moves(Root::Target) =>
                {
                    self.compare_compiled(|| run(Scope::Whole))?;
                    has_new_baseline = true;
                }
                Some(part) => {
                    self.differing.get_or_init(|| repeat);
                    return Err(Mismatch::Differed(part));
                }
            }
            if is_first {
                (repeats.modes, repeats.read_only) = self.modes(&layout, &repeat, read_only)?;
            }
            repeats.outcomes.push(repeat);
        }
        Ok(repeats)
    }

    /// Infers the outputs' mode rules from a repeat, and the inputs whose read-only state must be keyed.
    fn modes(
        &self,
        layout: &Layout,
        repeat: &Outcome,
        read_only: ReadOnly,
    ) -> Result<(Vec<ModeRule>, Readings), Mismatch> {
        let (first, Record { readings, result }) = (&self.second_run.modes, self.record);
        let second = Modes::of_outputs(self.first.recipe, layout, &repeat.result)?;
        let second = second.with_inputs(layout, readings);
        let rules = first.rules(&second, readings, result);
        let rules =
            rules.map_err(|path| Mismatch::Differed(format!("the mode of {:?}", path.as_str())))?;
        let kept = Modes::data_files(readings).filter(|_| read_only == ReadOnly::Kept);
        let inputs = kept.chain(rules.iter().flat_map(|rule| &rule.sources));
        let read_only_readings = Readings(first.read_only_readings(&second, inputs).collect());
        Ok((rules, read_only_readings))
    }

    /// Repeats the run at its original paths. A script's outputs are moved aside meanwhile.
    pub fn in_place(&self, scratch: &Path) -> Result<Repeats, Mismatch> {
        let mut stage = Stage::plan(self.first, &self.record.readings, scratch, |_| true)?;
        if self.second_run.has_unkeyed_git_configuration {
            stage.vary_git_failure();
        }
        match self.second_run.scope {
            Scope::Expansion => self.run_on(&stage, ReadOnly::Flipped),
            Scope::Compiler => Ok(Repeats::default()),
            Scope::Whole if !self.first.recipe.policy().is_pipelined => {
                stage.with_outputs_aside(|| self.run_on(&stage, ReadOnly::Flipped))?
            }
            Scope::Whole => {
                Err(Uncacheable::from("a compilation cannot run again in its own place").into())
            }
        }
    }
}
