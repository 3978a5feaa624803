//! Running a unit a second time, to learn where else its result holds.
//!
//! The second run gets only what the key covers, at other paths, and is shown another time, host, user
//! and environment. If it gives the same, the result holds wherever its key does. If not, a third run at
//! those same paths, with nothing else changed, shows whether the paths alone made the difference.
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
use shippy_unit::{Digest, Read, Readings, Record, RelativePath, Root, Rooted, UnitResult};

use crate::{Environment, Execution, Layout, Reason, Surroundings};
use stage::Stage;

/// A repeated run that takes this many times as long as the first, and this much more, is stuck.
const SLOWER: u32 = 20;
const SLACK: Duration = Duration::from_secs(60);

/// How much of a unit is run again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    /// Only a compilation's macros, since the rest follows from what they give.
    Expansion,
    Whole,
}

/// What a first run leaves for the second.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SecondRun {
    pub(crate) extent: Extent,
    pub(crate) hash_seed: i64,
    /// Whether a build can afford to wait for it.
    pub is_cheap: bool,
    /// The files that a script's feature probes left, and that it never opened.
    pub(crate) probes: BTreeSet<RelativePath>,
}

/// What came of a second run.
pub enum Finding {
    /// The record no longer awaits one. It may be bound to its paths.
    Holds(Record),
    /// The result holds nowhere else, and perhaps not even here.
    Varies(Reason),
    /// Nothing has been shown either way.
    NotMade(Reason),
}

/// What is compared of one run.
pub(crate) struct Outcome {
    pub readings: Readings,
    pub result: UnitResult,
    pub probes: BTreeSet<RelativePath>,
    /// In place of a result, where only macros ran.
    pub expansion: Option<Digest>,
}

impl SecondRun {
    /// `first` has given `record`. `scratch` is an empty folder in which programs can be started.
    pub fn make(&self, first: &Execution, record: &Record, scratch: &Path) -> Finding {
        self.compare(first, record, scratch, true).unwrap_or_else(Finding::NotMade)
    }

    /// The same with no third run, for a caller that has only the variables which the key covers.
    pub fn confirm(&self, first: &Execution, record: &Record, scratch: &Path) -> Option<Record> {
        match self.compare(first, record, scratch, false) {
            Ok(Finding::Holds(record)) => Some(record),
            _ => None,
        }
    }

    fn compare(
        &self,
        first: &Execution,
        record: &Record,
        scratch: &Path,
        may_bind: bool,
    ) -> Result<Finding, Reason> {
        let within = SLOWER * Duration::from_millis(record.result.milliseconds.into()) + SLACK;
        let repeat = |layout: &Layout, environment: &Environment, disguised| {
            let toolchain = layout.given(Root::Toolchain).map(|it| Path::new(it).join("bin/rustc"));
            let setting = Setting::Repeated { within, disguised };
            let execution = Execution {
                here: Surroundings { layout, environment, ..first.here },
                observation: Observation {
                    setting,
                    hash_seed: self.hash_seed,
                    ..first.observation
                },
                rustc: toolchain.as_deref().unwrap_or(first.rustc),
                ..*first
            };
            execution.repeat(self.extent)
        };
        let (mut readings, result) = (record.readings.confirmed(), record.result.clone());
        let original = match self.extent {
            Extent::Expansion => repeat(first.here.layout, first.here.environment, false)?,
            Extent::Whole => {
                let (readings, probes) = (Readings::default(), self.probes.clone());
                Outcome { readings, result: result.clone(), probes, expansion: None }
            }
        };
        let stage = Stage::plan(first, &record.readings, scratch)?;
        let elsewhere = |is_disguised| {
            let (layout, environment) = environment::on(&stage, is_disguised)?;
            stage.lay_out(is_disguised)?;
            Ok::<_, Reason>(repeat(&layout, &environment, is_disguised))
        };
        let second = elsewhere(true)?.map_err(|why| Reason(format!("elsewhere {why}")))?;
        let is_script = first.recipe.outputs().stem.is_none();
        let mut lasting = Vec::new();
        let result = match original.difference_from(&second, is_script) {
            None if is_script => shared_part(result, &second),
            None => result,
            Some(part) => {
                let third = may_bind.then(|| elsewhere(false)).transpose()?.and_then(Result::ok);
                let Some(third) =
                    third.filter(|it| it.difference_from(&second, is_script).is_none())
                else {
                    return Ok(Finding::Varies(Reason(format!(
                        "a second run differed in {part}, so it depends on the time, the host, the \
                         user, a variable that it did not ask for by name, or chance"
                    ))));
                };
                lasting.extend(stage.moved_roots().map(Read::Location));
                if is_script { shared_lines(result, &[&second, &third]) } else { result }
            }
        };
        // Only where the two roots lie apart does it show from which of them a run climbed.
        lasting
            .extend(second.readings.0.into_keys().filter(|it| matches!(it, Read::AboveTarget(_))));
        for read in lasting {
            let value = first.here.value(&read)?;
            readings.0.entry(read).or_insert(value);
        }
        Ok(Finding::Holds(Record { readings, result }))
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
                false => one.differing_parts(two).next().map(String::from),
            })
    }
}

fn is_an_instruction(line: &str) -> bool {
    line.trim_start().starts_with("cargo:")
}

/// A script's result without what only its first run gave: probes under a name that nothing else can know,
/// and lines of its log.
fn shared_part(mut result: UnitResult, second: &Outcome) -> UnitResult {
    result.files.retain(|path, _| second.result.files.contains_key(path));
    shared_lines(result, &[second])
}

/// A line that another run did not print can hold a time, or a variable that the key does not cover.
fn shared_lines(mut result: UnitResult, others: &[&Outcome]) -> UnitResult {
    let keep = |text: &mut Rooted, other: &Rooted, keeps_instructions: bool| {
        let known: HashSet<_> = other.0.split_inclusive('\n').collect();
        let stays =
            |line: &&str| known.contains(line) || keeps_instructions && is_an_instruction(line);
        text.0 = text.0.split_inclusive('\n').filter(stays).collect();
    };
    for other in others {
        keep(&mut result.stdout, &other.result.stdout, true);
        keep(&mut result.stderr, &other.result.stderr, false);
    }
    result
}
