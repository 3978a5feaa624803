//! Runs a unit a second time, to learn where else its result is valid.
//!
//! The second run gets only what the key covers, at other paths, with a spoofed time, host, user and
//! environment. If its output is the same, the result is valid wherever the key matches. If not, a third run,
//! spoofed alike but at the original paths, shows whether the result is at least valid there.
//!
//! Client and sandbox both use this code. So on the box a second run is part of the same job as the first,
//! and a worker's is covered by the same audit.

mod comparison;
mod decoys;
mod environment;
mod git;
mod outcome;
mod stage;

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shippy_inputs::{BuildContext, Environment, Layout, Uncacheable};
use shippy_observe::{Observer, RunMode};
use shippy_unit::{ModeRule, Place, Read, Readings, Record, RelativePath, Root, UnitResult};

use crate::Execution;
use crate::modes::Modes;
use comparison::{Comparison, Mismatch, Repeats};
pub(crate) use outcome::Outcome;
use outcome::keep_shared;
use stage::Stage;

/// A repeated run times out after this multiple of the first run's duration, plus the margin.
const TIMEOUT_FACTOR: u32 = 20;
const TIMEOUT_MARGIN: Duration = Duration::from_secs(60);

/// How much of a unit is run again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// Only macro expansion, since the rest of the compilation follows from its output.
    Expansion,
    /// A compilation in which no macro queried the system, so that only paths can matter.
    Compiler,
    Whole,
}

/// The plan for a second run, made from what the first run did.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SecondRun {
    pub(crate) scope: Scope,
    pub(crate) hash_seed: i64,
    pub(crate) has_stable_names: bool,
    /// Whether the second run is quick enough for a build to wait for it.
    pub is_cheap: bool,
    /// Whether rerunning the whole unit would be that quick too.
    pub(crate) whole_is_cheap: bool,
    /// Whether it can be deferred to a process that has only the variables which the key covers.
    pub can_wait: bool,
    /// Whether the run passed several files in the checkout to stat, as make does to compare their mtimes.
    pub(crate) can_compare_times: bool,
    /// Whether the run, or a program that it started, may have iterated over the environment.
    pub(crate) may_scan_env: bool,
    /// The files that a script's feature probes wrote, and that the script never opened.
    pub(crate) probes: BTreeSet<RelativePath>,
    /// The missing paths that may have come from a variable which the key leaves out.
    #[serde(default)]
    pub(crate) doubtful_paths: BTreeSet<Read>,
    /// The names of the files that the run left in the temporary directory.
    pub(crate) leftovers: BTreeSet<String>,
    /// The files of git's configuration that the script read. A run at other paths goes without them.
    #[serde(default)]
    pub(crate) git_configuration: BTreeSet<Place>,
    /// Whether a git that found no repository read its configuration. See [`Stage::vary_git_failure`].
    #[serde(default)]
    pub(crate) has_unkeyed_git_configuration: bool,
    pub(crate) modes: Modes,
    /// Whether the run checked for write access to one of its inputs.
    pub(crate) checked_write_access: bool,
}

/// When a second run is made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    /// In a build that can wait only for a cheap run.
    InBuildIfCheap,
    /// In a build, whatever it costs.
    InBuild,
    /// In idle time or on the box, where the first run's paths are not available for a third run.
    Deferred,
}

/// The conclusion of a second run.
#[expect(clippy::large_enum_variant, reason = "returned once per second run, and never stored")]
pub enum Verdict {
    /// The result is reproducible. The updated record may be bound to its paths.
    Confirmed {
        record: Record,
        /// If it is bound to them, what a script also gave at other paths, as for [`Self::Varies`].
        reproduced: Option<Record>,
    },
    /// The output differed, so the result must not be reused.
    Varies {
        why: Uncacheable,
        /// If a script gave the same instructions, its record with only the files that were the same. Those
        /// hold nothing that the key leaves out, so what is built from them may be shared.
        reproduced: Option<Record>,
    },
    /// The second run failed, which proves nothing either way.
    NotRun(Uncacheable),
    /// Deciding needs a full recompilation, which [`Timing::InBuildIfCheap`] forbids.
    TooCostly,
}

impl Execution<'_> {
    /// The mode rules for a first run. Saves the observed modes in `second_run`, which refines the rules.
    pub(crate) fn first_modes(
        &self,
        readings: &Readings,
        result: &UnitResult,
        second_run: Option<&mut SecondRun>,
    ) -> Result<Vec<ModeRule>, Uncacheable> {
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
    /// Repeats `first`, which produced `record`. `scratch` must be an empty directory that allows exec.
    /// During a build, the first run's outputs must still be in place and unused.
    pub fn make(
        &self,
        first: &Execution,
        record: &Record,
        scratch: &Path,
        timing: Timing,
    ) -> Verdict {
        let may_bind = timing != Timing::Deferred;
        let differing = OnceCell::new();
        let compared = self.compare(first, record, scratch, timing, &differing);
        let reproduced = differing.get().and_then(|it| self.reproduced(first, record, it));
        match compared {
            Err(Mismatch::TooCostly) => Verdict::TooCostly,
            Err(Mismatch::Leftover(name)) => {
                let why = Uncacheable(format!("it leaves {name:?} in the temporary folder"));
                Verdict::Varies { why, reproduced: None }
            }
            Ok(record) => Verdict::Confirmed { record, reproduced },
            Err(Mismatch::Failed(why)) => Verdict::NotRun(why),
            Err(Mismatch::Differed(part)) => Verdict::Varies {
                why: Uncacheable(format!(
                    "a second run differed in {part}, so it depends on {}the time, the host, the user, a \
                 variable that it did not ask for by name, or chance",
                    if may_bind { "" } else { "its paths, " }
                )),
                reproduced,
            },
        }
    }

    fn reproduced(&self, first: &Execution, record: &Record, repeat: &Outcome) -> Option<Record> {
        first.recipe.policy().prints_instructions.then_some(())?;
        let result = repeat.common_part_of(&record.result)?;
        let mut readings = record.readings.confirmed();
        readings.0.extend(self.unneeded(first, record, std::slice::from_ref(repeat)));
        Some(Record { readings, result })
    }

    /// Whether the record is private only for what a second run can clear up: a suspect variable, or an
    /// output's mode that may be the umask's doing.
    pub fn may_become_shareable(&self, record: &Record) -> bool {
        record.private_reason().is_some()
            && record.readings.confirmed().private_reason().is_none()
            && (record.result.private_reason().is_none() || self.modes.is_umask_private())
    }

    /// `differing` gets the first repeat that gave something else.
    fn compare(
        &self,
        first: &Execution,
        record: &Record,
        scratch: &Path,
        timing: Timing,
        differing: &OnceCell<Outcome>,
    ) -> Result<Record, Mismatch> {
        let may_bind = timing != Timing::Deferred;
        let policy = first.recipe.policy();
        // Code that a macro generates from a decoy may be unused, and so show only in the expansion.
        let macros = Self { scope: Scope::Expansion, leftovers: BTreeSet::new(), ..self.clone() };
        let macro_record =
            (policy.runs_compiler && self.may_scan_env && self.scope == Scope::Whole)
                .then(|| macros.compare(first, record, scratch, timing, &OnceCell::new()))
                .transpose()?;
        let original = match self.scope {
            Scope::Expansion => {
                let BuildContext { layout, environment, .. } = first.here;
                self.repeat(first, record, self.scope, layout, environment, false)?
            }
            Scope::Compiler | Scope::Whole => self.outcome_of(record),
        };
        let _umask = self.modes.invert_umask();
        let comparison =
            Comparison { second_run: self, first, record, original, timing, differing };
        let is_bound = |root| record.readings.0.contains_key(&Read::Location(root));
        // A root that the result is already bound to is not moved, so its surroundings stay the same too.
        let mut relocated = Stage::plan(first, &record.readings, scratch, |root| {
            root != Root::Target && is_bound(root)
        })?;
        relocated.hide_git_configuration(&self.git_configuration);
        if self.has_unkeyed_git_configuration {
            relocated.vary_git_failure();
        }
        let (mut readings, mut extra_reads) = (record.readings.confirmed(), BTreeSet::new());
        let tried =
            (!may_bind || !is_bound(Root::Target)).then(|| comparison.relocated(&relocated));
        let Repeats { outcomes: repeats, modes, read_only } = match tried {
            Some(Ok(repeats)) => {
                readings.0.extend(self.unneeded(first, record, &repeats.outcomes));
                repeats
            }
            Some(Err(mismatch @ (Mismatch::TooCostly | Mismatch::Leftover(_)))) => {
                return Err(mismatch);
            }
            Some(Err(mismatch)) if !may_bind => return Err(mismatch),
            // Dependents may already be reading a compilation's outputs, so it cannot be rerun in place.
            Some(Err(mismatch)) if self.scope == Scope::Whole && policy.is_pipelined => {
                return Err(mismatch);
            }
            _ => {
                let roots =
                    Root::BUILD.into_iter().filter(|root| first.here.layout.given(*root).is_some());
                extra_reads.extend(roots.map(Read::Location));
                let repeats = comparison.in_place(scratch)?;
                // A run that sees other mtimes may open more files, as git does.
                let read = repeats.outcomes.iter().flat_map(|it| it.readings.0.keys());
                extra_reads.extend(
                    read.filter(|it| it.place().is_some_and(|it| it.root.is_supplied())).cloned(),
                );
                repeats
            }
        };
        // Only a run with the source and target roots apart shows which one an upward search started from.
        let read = repeats.iter().flat_map(|it| it.readings.0.keys());
        extra_reads.extend(read.filter(|it| matches!(it, Read::AboveTarget(_))).cloned());
        // Another value of the variable that named such a path could name a file that exists.
        let is_repeated = |read| repeats.iter().any(|it| it.readings.0.contains_key(read));
        if !readings.0.keys().filter(|read| self.is_doubtful(read)).all(is_repeated) {
            return Err(Mismatch::Failed(
                "it did not look for all the files that the first did".into(),
            ));
        }
        // If the checkout was not moved, no run saw its mtimes in another order, so they stay keyed.
        if is_bound(Root::Source) || extra_reads.contains(&Read::Location(Root::Source)) {
            let times = record
                .readings
                .0
                .keys()
                .filter(|it| matches!(it, Read::Modified(at) if at.root == Root::Source));
            readings.0.extend(times.map(|read| (read.clone(), record.readings.0[read].clone())));
        }
        readings.0.extend(macro_record.into_iter().flat_map(|it| it.readings.0));
        extra_reads.extend(self.reads_behind_git_configuration(first, &readings));
        for read in extra_reads {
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

    /// A missing path near a root is recorded as a search above that root.
    fn is_doubtful(&self, read: &Read) -> bool {
        let mut places = self.doubtful_paths.iter().filter_map(Read::place);
        match read {
            Read::Above(end) | Read::AboveTarget(end) => places.any(|it| {
                !it.root.is_supplied() && Path::new(it.path.as_str()).ends_with(end.as_str())
            }),
            _ => self.doubtful_paths.contains(read),
        }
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
    ) -> Result<Outcome, Uncacheable> {
        let timeout = TIMEOUT_FACTOR * Duration::from_millis(record.result.milliseconds.into())
            + TIMEOUT_MARGIN;
        let toolchain = layout.given(Root::Toolchain).map(|it| Path::new(it).join("bin/rustc"));
        let (mode, hash_seed) = (RunMode::Repeat { timeout, spoofed }, self.hash_seed);
        let execution = Execution {
            here: BuildContext { layout, environment, ..first.here },
            observer: Observer { mode, hash_seed, ..first.observer },
            rustc: toolchain.as_deref().unwrap_or(first.rustc),
            ..*first
        };
        let base = first.recipe.directory.root;
        execution.repeat(
            scope,
            self.has_stable_names,
            layout.real(base) != first.here.layout.real(base),
        )
    }
}
