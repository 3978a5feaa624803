//! Running a unit a second time, to learn where else its result holds.
//!
//! The second run gets only what the key covers, at other paths, and is shown another time, host, user
//! and environment. If it gives the same, the result holds wherever its key does. If not, a third run in
//! the same disguise, at the first one's own paths, shows whether it at least holds there.
//!
//! Client and sandbox both do this here, so the box's second run is no job of its own, and a worker's
//! is covered by the same audit as its first.

mod environment;
mod stage;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shippy_observe::{Observation, Setting};
use shippy_unit::{
    Digest, ModeRule, Read, Readings, Record, RelativePath, Root, Rooted, UnitResult,
};

use crate::modes::Modes;
use crate::{Environment, Execution, Layout, Reason, Surroundings};
use environment::Common;
use stage::{ReadOnly, Stage, Times};

/// A repeated run that takes this many times as long as the first, and this much more, is stuck.
const SLOWER: u32 = 20;
const SLACK: Duration = Duration::from_secs(60);

/// How much of a unit is run again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    /// Only a compilation's macros, since the rest follows from what they give.
    Expansion,
    /// A compilation in which no code of the build's has asked anything, so that only paths can matter.
    Compiler,
    Whole,
}

/// What a first run leaves for the second.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SecondRun {
    pub(crate) extent: Extent,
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
    pub(crate) litter: BTreeSet<String>,
    pub(crate) modes: Modes,
    /// Whether it asked if it may write to one of its inputs.
    pub(crate) has_asked_to_write: bool,
}

/// When a second run is made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// In a build that can wait only for a cheap run.
    Hurried,
    /// In a build, whatever it costs.
    Patient,
    /// In idle time or on the box, where the first run's own paths are not to be had.
    Apart,
}

/// What came of a second run.
pub enum Finding {
    /// The record no longer awaits one. It may be bound to its paths.
    Holds(Record),
    /// The result holds nowhere else, and perhaps not even here.
    Varies(Reason),
    /// Nothing has been shown either way.
    NotMade(Reason),
    /// Only a costly run could show it.
    TooCostly,
}

/// What is compared of one run.
pub(crate) struct Outcome {
    pub readings: Readings,
    pub result: UnitResult,
    pub probes: BTreeSet<RelativePath>,
    pub litter: BTreeSet<String>,
    /// In place of a result, where only macros ran.
    pub expansion: Option<Digest>,
}

/// The runs on one stage, which all gave the same as the first.
#[derive(Default)]
struct Repeats {
    outcomes: Vec<Outcome>,
    modes: Vec<ModeRule>,
    /// What the key must hold of the inputs' modes.
    read_only: Readings,
}

/// Why a repeated run is no evidence for the first.
enum Mismatch {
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

impl Execution<'_> {
    /// The rules for a first run's modes. What it takes to improve on them is left with `second_run`.
    pub(crate) fn first_modes(
        &self,
        readings: &Readings,
        result: &UnitResult,
        second_run: Option<&mut SecondRun>,
    ) -> Result<Vec<ModeRule>, Reason> {
        let modes = Modes::of_outputs(self.recipe, self.here.layout, result)?;
        let rules = match second_run.as_ref().map(|it| it.extent) {
            Some(Extent::Whole) => modes.provisional_rules(result),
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
        occasion: Occasion,
    ) -> Finding {
        let may_bind = occasion != Occasion::Apart;
        match self.compare(first, record, scratch, occasion) {
            Err(Mismatch::TooCostly) => Finding::TooCostly,
            Err(Mismatch::Left(name)) => {
                Finding::Varies(Reason(format!("it leaves {name:?} in the temporary folder")))
            }
            Ok(record) => Finding::Holds(record),
            Err(Mismatch::Failed(why)) => Finding::NotMade(why),
            Err(Mismatch::Differed(part)) => Finding::Varies(Reason(format!(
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
        occasion: Occasion,
    ) -> Result<Record, Mismatch> {
        let may_bind = occasion != Occasion::Apart;
        // What a macro makes of a decoy may be unused, and so show in the expansion alone.
        let is_a_compilation = first.recipe.arguments().is_some();
        let macros = Self { extent: Extent::Expansion, litter: BTreeSet::new(), ..self.clone() };
        let of_macros = (is_a_compilation && self.has_walked && self.extent == Extent::Whole)
            .then(|| macros.compare(first, record, scratch, occasion))
            .transpose()?;
        let original = match self.extent {
            Extent::Expansion => {
                let Surroundings { layout, environment, .. } = first.here;
                self.repeat(first, record, self.extent, layout, environment, false)?
            }
            Extent::Compiler | Extent::Whole => self.outcome_of(record),
        };
        let _umask = self.modes.other_umask();
        let comparison = Comparison { second_run: self, first, record, original, occasion };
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
            Some(Err(mismatch)) if self.extent == Extent::Whole && !comparison.is_script() => {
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
            .filter(|_| comparison.is_script())
            .for_each(|it| keep_shared(&mut result, &it.result));
        Ok(Record { readings, result })
    }

    fn outcome_of(&self, record: &Record) -> Outcome {
        let (readings, probes) = (Readings::default(), self.probes.clone());
        Outcome {
            readings,
            result: record.result.clone(),
            probes,
            litter: self.litter.clone(),
            expansion: None,
        }
    }

    fn repeat(
        &self,
        first: &Execution,
        record: &Record,
        extent: Extent,
        layout: &Layout,
        environment: &Environment,
        disguised: bool,
    ) -> Result<Outcome, Reason> {
        let within = SLOWER * Duration::from_millis(record.result.milliseconds.into()) + SLACK;
        let toolchain = layout.given(Root::Toolchain).map(|it| Path::new(it).join("bin/rustc"));
        let (setting, hash_seed) = (Setting::Repeated { within, disguised }, self.hash_seed);
        let execution = Execution {
            here: Surroundings { layout, environment, ..first.here },
            observation: Observation { setting, hash_seed, ..first.observation },
            rustc: toolchain.as_deref().unwrap_or(first.rustc),
            ..*first
        };
        execution.repeat(extent, self.has_stable_names)
    }
}

/// A first run, and the disguised runs that are held against it.
struct Comparison<'a> {
    second_run: &'a SecondRun,
    first: &'a Execution<'a>,
    record: &'a Record,
    original: Outcome,
    occasion: Occasion,
}

impl Comparison<'_> {
    fn is_script(&self) -> bool {
        self.first.recipe.outputs().stem.is_none()
    }

    /// The runs at other paths. A script that copies a source and then writes to the copy fails if the
    /// source is read-only. So if the first try fails, the key holds which inputs are.
    fn elsewhere(&self, stage: &Stage) -> Result<Repeats, Mismatch> {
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

    /// The runs on this stage, if all gave the same. Most units need only one.
    fn on(&self, stage: &Stage, read_only: ReadOnly) -> Result<Repeats, Mismatch> {
        let SecondRun { can_compare_times, has_walked, is_cheap, .. } = *self.second_run;
        let has_litter = !self.second_run.litter.is_empty();
        let variations = match (
            can_compare_times && stage.moves(Root::Source),
            has_walked && is_cheap || has_litter,
        ) {
            // Every pair of files then has both orders, and once no file is newer than another.
            (true, _) => &[Times::Reversed, Times::ReversedButForTies, Times::Equal][..],
            (false, true) => &[Times::Reversed; 2],
            (false, false) => &[Times::Reversed],
        };
        let (mut repeats, mut is_first_the_measure) = (Repeats::default(), false);
        for times in variations {
            stage.lay_out(*times, &self.second_run.modes, read_only)?;
            let is_first = repeats.outcomes.is_empty();
            if self.is_script() && !stage.moves(Root::Target) && !is_first {
                stage.empty_outputs()?;
            }
            let common = if is_first { Common::Flipped } else { Common::Changed };
            let (layout, environment) = environment::on(stage, common)?;
            let run = |extent| {
                self.second_run.repeat(self.first, self.record, extent, &layout, &environment, true)
            };
            let repeat = run(self.second_run.extent)?;
            // A later unit could know a name that is fixed or follows from a path, and a hit would not make the file.
            let earlier = repeats.outcomes.first().map_or(&self.second_run.litter, |it| &it.litter);
            if let Some(name) = repeat.litter.intersection(earlier).next() {
                return Err(Mismatch::Left(name.clone()));
            }
            let measure =
                repeats.outcomes.first().filter(|_| is_first_the_measure).unwrap_or(&self.original);
            match measure.difference_from(&repeat, self.is_script()) {
                None => {}
                // Macros often write unused items in the order of their paths' hashes. Only compiling shows
                // whether a difference reaches the outputs. What a decoy gives is unused too, and a real
                // variable's would not be.
                Some(_)
                    if repeat.expansion.is_some()
                        && is_first
                        && !has_walked
                        && stage.moves(Root::Target) =>
                {
                    if self.occasion == Occasion::Hurried && !self.second_run.whole_is_cheap {
                        return Err(Mismatch::TooCostly);
                    }
                    let first = self.second_run.outcome_of(self.record);
                    if let Some(part) = first.difference_from(&run(Extent::Whole)?, false) {
                        return Err(Mismatch::Differed(part));
                    }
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
    fn in_place(&self, scratch: &Path) -> Result<Repeats, Mismatch> {
        let stage = Stage::plan(self.first, &self.record.readings, scratch, |_| true)?;
        match self.second_run.extent {
            Extent::Expansion => self.on(&stage, ReadOnly::Flipped),
            Extent::Compiler => Ok(Repeats::default()),
            Extent::Whole if self.is_script() => {
                stage.with_outputs_aside(|| self.on(&stage, ReadOnly::Flipped))?
            }
            Extent::Whole => {
                Err(Reason::from("a compilation cannot run again in its own place").into())
            }
        }
    }
}

impl Outcome {
    /// The first thing that differs, for people. Of what a script prints, cargo reads only instructions.
    fn difference_from(&self, other: &Self, is_script: bool) -> Option<String> {
        let (one, two) = (&self.result, &other.result);
        let is_leftover = |path: &&RelativePath| {
            [self, other]
                .iter()
                .all(|it| it.probes.contains(*path) || !it.result.files.contains_key(*path))
        };
        let file = one.differing_files(two).find(|path| !is_leftover(path));
        let differs = |part: bool, name: &str| part.then(|| name.to_owned());
        let told = |result: &UnitResult| -> Vec<String> {
            let told = result.stdout.0.lines().filter(|it| is_an_instruction(it));
            // The order of what cargo is to watch means nothing, and is often that of a folder's entries.
            let (watched, others): (Vec<_>, _) = told.partition(|it| it.contains(":rerun-if-"));
            others.into_iter().chain(BTreeSet::from_iter(watched)).map(String::from).collect()
        };
        differs(self.expansion != other.expansion, "what its macros gave")
            .or(file.map(|path| format!("{:?}", path.as_str())))
            .or(match is_script {
                true => differs(one.folders != two.folders, "its folders")
                    .or(differs(told(one) != told(two), "its instructions")),
                false => {
                    let [one, two] = [one, two].map(with_sorted_dep_info);
                    one.differing_parts(&two).next().map(String::from)
                }
            })
    }
}

/// The order in which dep-info names files means nothing to cargo.
fn with_sorted_dep_info(result: &UnitResult) -> UnitResult {
    let sorted = |text: &Rooted| {
        let (notes, rules): (Vec<_>, Vec<_>) = text.0.lines().partition(|it| it.starts_with('#'));
        let words = rules.into_iter().flat_map(str::split_whitespace).chain(notes);
        Rooted(Vec::from_iter(BTreeSet::from_iter(words)).join("\n"))
    };
    UnitResult { dep_info: result.dep_info.as_ref().map(sorted), ..result.clone() }
}

fn is_an_instruction(line: &str) -> bool {
    line.trim_start().starts_with("cargo:")
}

/// Takes from a script's result what another run did not give too: probes under a name that nothing else can
/// know, and lines of its log. Such a line can hold a time, or a variable that the key does not cover.
fn keep_shared(result: &mut UnitResult, other: &UnitResult) {
    crate::cmake::keep_shared_rules(result, other);
    let gone = result.files.extract_if(.., |path, _| !other.files.contains_key(path));
    for (path, _) in gone {
        result.modes.iter_mut().for_each(|rule| _ = rule.outputs.remove(&path));
    }
    for (text, other) in [(&mut result.stdout, &other.stdout), (&mut result.stderr, &other.stderr)]
    {
        let known: HashSet<_> = other.0.lines().collect();
        let is_known = |line: &&str| line.lines().all(|line| known.contains(line));
        text.0 = text.0.split_inclusive('\n').filter(is_known).collect();
    }
}
