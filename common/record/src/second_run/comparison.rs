//! The repeated runs on one stage, each compared with the first run.

use std::path::Path;

use shippy_inputs::{Layout, Reason};
use shippy_unit::{ModeRule, Readings, Record, Root};

use super::environment::{self, Common};
use super::stage::{ReadOnly, Stage, Times};
use super::{Outcome, Scope, SecondRun, Timing};
use crate::Execution;
use crate::modes::Modes;

/// The runs on one stage, which all gave the same as the first.
#[derive(Default)]
pub struct Repeats {
    pub outcomes: Vec<Outcome>,
    pub modes: Vec<ModeRule>,
    /// What the key must hold of the inputs' modes.
    pub read_only: Readings,
}

/// Why a repeated run is no evidence for the first.
pub enum Mismatch {
    /// In this part.
    Differed(String),
    /// Both left a file of this name in the temporary folder.
    Left(String),
    Failed(Reason),
    TooCostly,
}

impl From<Reason> for Mismatch {
    fn from(why: Reason) -> Self {
        Self::Failed(why)
    }
}

/// A first run, and the disguised runs that are held against it.
pub struct Comparison<'a> {
    pub second_run: &'a SecondRun,
    pub first: &'a Execution<'a>,
    pub record: &'a Record,
    pub original: Outcome,
    pub timing: Timing,
}

impl Comparison<'_> {
    /// The runs at other paths. A script that copies a source and then writes to the copy fails if the
    /// source is read-only. So if the first try fails, the key holds which inputs are.
    pub fn elsewhere(&self, stage: &Stage) -> Result<Repeats, Mismatch> {
        // The sandbox refuses every write to an input. A read-only copy would hide that a client does not.
        if self.second_run.has_asked_to_write {
            return self.on(stage, ReadOnly::Kept);
        }
        self.on(stage, ReadOnly::Flipped).or_else(|mismatch| {
            let has_data = Modes::data_files(&self.record.readings).any(|it| stage.moves(it.root));
            match has_data && matches!(mismatch, Mismatch::Differed(_) | Mismatch::Failed(_)) {
                true => self.on(stage, ReadOnly::Kept),
                false => Err(mismatch),
            }
        })
    }

    /// How each run on this stage dates its files. Most units need only one run.
    fn variations(&self, stage: &Stage) -> &'static [Times] {
        let SecondRun { can_compare_times, has_walked, is_cheap, ref leftovers, .. } =
            *self.second_run;
        if can_compare_times && stage.moves(Root::Source) {
            // Every pair of files then has both orders, and once no file is newer than another.
            &[Times::Reversed, Times::ReversedButForTies, Times::Equal]
        } else if has_walked && is_cheap || !leftovers.is_empty() {
            &[Times::Reversed; 2]
        } else {
            &[Times::Reversed]
        }
    }

    /// For macros that gave other text: whether the crate still compiles to the first run's outputs.
    fn compare_compiled(
        &self,
        compile: impl FnOnce() -> Result<Outcome, Reason>,
    ) -> Result<(), Mismatch> {
        if self.timing == Timing::InBuildIfCheap && !self.second_run.whole_is_cheap {
            return Err(Mismatch::TooCostly);
        }
        let first = self.second_run.outcome_of(self.record);
        let difference = first.difference_from(&compile()?, self.first.recipe.kind());
        difference.map_or(Ok(()), |part| Err(Mismatch::Differed(part)))
    }

    /// The runs on this stage, if all gave the same.
    fn on(&self, stage: &Stage, read_only: ReadOnly) -> Result<Repeats, Mismatch> {
        let kind = self.first.recipe.kind();
        let (mut repeats, mut is_first_the_measure) = (Repeats::default(), false);
        for times in self.variations(stage) {
            stage.lay_out(*times, &self.second_run.modes, read_only)?;
            let is_first = repeats.outcomes.is_empty();
            if kind.policy().owns_output_folder && !stage.moves(Root::Target) && !is_first {
                stage.empty_outputs()?;
            }
            let common = if is_first { Common::Flipped } else { Common::Changed };
            let (layout, environment) = environment::on(stage, common)?;
            let run = |scope| {
                self.second_run.repeat(self.first, self.record, scope, &layout, &environment, true)
            };
            let repeat = run(self.second_run.scope)?;
            // A later unit could know a name that is fixed or follows from a path, and a hit would not make the file.
            let earlier =
                repeats.outcomes.first().map_or(&self.second_run.leftovers, |it| &it.leftovers);
            if let Some(name) = repeat.leftovers.intersection(earlier).next() {
                return Err(Mismatch::Left(name.clone()));
            }
            let measure =
                repeats.outcomes.first().filter(|_| is_first_the_measure).unwrap_or(&self.original);
            match measure.difference_from(&repeat, kind) {
                None => {}
                // Macros often write unused items in the order of their paths' hashes. Only compiling shows
                // whether a difference reaches the outputs. What a decoy gives is unused too, and a real
                // variable's would not be.
                Some(_)
                    if repeat.expansion.is_some()
                        && is_first
                        && !self.second_run.has_walked
                        && stage.moves(Root::Target) =>
                {
                    self.compare_compiled(|| run(Scope::Whole))?;
                    is_first_the_measure = true;
                }
                Some(part) => return Err(Mismatch::Differed(part)),
            }
            if is_first {
                (repeats.modes, repeats.read_only) = self.modes(&layout, &repeat, read_only)?;
            }
            repeats.outcomes.push(repeat);
        }
        Ok(repeats)
    }

    /// What a repeat shows of how the outputs get their modes, and what it leaves open about the inputs'.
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
        let untried = Readings(first.untried(&second, inputs).collect());
        Ok((rules, untried))
    }

    /// The same at the first run's own paths. A script's outputs are put aside meanwhile.
    pub fn in_place(&self, scratch: &Path) -> Result<Repeats, Mismatch> {
        let stage = Stage::plan(self.first, &self.record.readings, scratch, |_| true)?;
        match self.second_run.scope {
            Scope::Expansion => self.on(&stage, ReadOnly::Flipped),
            Scope::Compiler => Ok(Repeats::default()),
            Scope::Whole if !self.first.recipe.policy().is_pipelined => {
                stage.with_outputs_aside(|| self.on(&stage, ReadOnly::Flipped))?
            }
            Scope::Whole => {
                Err(Reason::from("a compilation cannot run again in its own place").into())
            }
        }
    }
}
