//! Infers how a run's outputs got their modes.
//!
//! A mode can be fixed, follow the umask, or be copied from an input, and one run does not show which. A
//! second run has another umask and other input modes. The two together give a rule for any user.

mod fit;
mod umask;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};
use shippy_unit::{
    BlobId, Mode, ModeRule, Place, Read, Readings, Recipe, RelativePath, UnitResult, Value,
};

use fit::{Output, Pair};
use shippy_inputs::{Layout, Uncacheable};
pub use umask::UmaskGuard;

const SETGID: u32 = 0o2000;

/// The modes of one run's inputs and outputs.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Modes {
    /// What the umask allowed.
    allowed: Mode,
    /// The empty path is a script's output directory.
    outputs: BTreeMap<RelativePath, Mode>,
    inputs: BTreeMap<Place, Mode>,
}

/// Where an output's mode may have been copied from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum ModeSource {
    /// A file with this content.
    Content(BlobId),
    AnyFile,
    AnyFolder,
}

fn is_owner_only(mode: Mode) -> bool {
    mode.bits() & 0o044 == 0
}

fn is_executable(result: &UnitResult, output: &RelativePath) -> bool {
    result.files.get(output).is_none_or(|blob| blob.executable)
}

/// The files that a run read or passed to stat, and the directories that it listed.
fn inputs_in(readings: &Readings) -> impl Iterator<Item = (&Place, &Value)> {
    let inputs = readings.0.iter().filter_map(|reading| match reading {
        (Read::Path(place), value @ Value::File(_))
        | (Read::Status(place), value @ Value::Unopened(_))
        | (Read::Listing(place), value @ Value::Listing(_)) => Some((place, value)),
        _ => None,
    });
    inputs.filter(|(place, _)| place.root.is_supplied())
}

impl Modes {
    /// Reads the modes of the outputs of a run that has just finished.
    pub fn of_outputs(
        recipe: &Recipe,
        layout: &Layout,
        result: &UnitResult,
    ) -> Result<Self, Uncacheable> {
        let folder = layout.path(&recipe.outputs().folder).unwrap_or_default();
        let output_dir = recipe.policy().owns_output_folder.then(RelativePath::default);
        let mut outputs = BTreeMap::new();
        for output in result.files.keys().chain(&result.folders).chain(&output_dir) {
            let found = folder.join(output).symlink_metadata()?;
            // A directory inherits setgid, and so will a restored one.
            let inherited = if found.is_dir() { SETGID } else { 0 };
            if found.mode() & 0o7000 & !inherited != 0 && !output.is_empty() {
                let name = output.as_str();
                return Err(Uncacheable(format!(
                    "its output {name:?} is setuid, setgid or sticky"
                )));
            }
            outputs.insert(output.clone(), Mode::of(found.mode()));
        }
        Ok(Self { allowed: umask::allowed_in(&folder)?, outputs, inputs: BTreeMap::new() })
    }

    pub fn with_inputs(self, layout: &Layout, readings: &Readings) -> Self {
        let inputs = inputs_in(readings).filter_map(|(place, _)| {
            Some((place.clone(), Mode::of(layout.path(place)?.metadata().ok()?.mode())))
        });
        Self { inputs: inputs.collect(), ..self }
    }

    pub fn of_input(&self, place: &Place) -> Option<Mode> {
        self.inputs.get(place).copied()
    }

    /// Whether the umask makes every new file readable only by its owner.
    pub fn is_umask_private(&self) -> bool {
        is_owner_only(self.allowed)
    }

    /// The mode of an input in a second run.
    pub fn staged(&self, executable: bool, writable: bool) -> Mode {
        fit::staged(self.allowed, executable, writable)
    }

    pub fn invert_umask(&self) -> UmaskGuard {
        UmaskGuard::set(self.allowed)
    }

    fn is_usual(&self, result: &UnitResult, output: &RelativePath) -> bool {
        let usual = Mode::usual(is_executable(result, output));
        self.outputs[output].bits() == usual.bits() & self.allowed.bits()
    }

    /// Fails unless every mode follows the umask, as it must where only the toolchain wrote the outputs.
    pub fn check_all_are_usual(&self, result: &UnitResult) -> Result<(), Uncacheable> {
        match self.outputs.iter().find(|(output, _)| !self.is_usual(result, output)) {
            Some((output, mode)) => Err(Uncacheable(format!(
                "its output {:?} has mode {mode}, which does not follow the umask",
                output.as_str()
            ))),
            None => Ok(()),
        }
    }

    /// The rules for a result that awaits a second run, and so is reused only under this umask. Until then an
    /// output that only its owner may read is treated as private, since the run may have chosen that mode.
    pub fn provisional_rules(&self, result: &UnitResult) -> Vec<ModeRule> {
        let outputs = self.outputs.iter().filter(|(output, mode)| {
            !self.is_usual(result, output) || is_owner_only(**mode) && !output.is_empty()
        });
        merged(outputs.map(|(output, &set)| {
            let rule = ModeRule { set, private: is_owner_only(set), ..ModeRule::default() };
            (rule, vec![output])
        }))
    }

    /// The rules for any user, inferred from this run and a second. The error is an output that no rule fits.
    pub fn rules<'a>(
        &'a self,
        second: &Self,
        readings: &Readings,
        result: &UnitResult,
    ) -> Result<Vec<ModeRule>, &'a RelativePath> {
        let (allowed, inputs) =
            ([self.allowed, second.allowed], self.inputs_by_source(second, readings));
        let mut groups: BTreeMap<_, Vec<&RelativePath>> = BTreeMap::new();
        for (path, &mode) in &self.outputs {
            let Some(&other) = second.outputs.get(path) else { continue };
            let (modes, executable) = ([mode, other], is_executable(result, path));
            // Cargo may have made a script's directory under another umask.
            let is_untouched = path.is_empty() && other == second.allowed;
            if !is_untouched && !(Output { modes, allowed, executable, is_copy: false }).is_usual()
            {
                let source = result.files.get(path).map_or(ModeSource::AnyFolder, |blob| {
                    let same = ModeSource::Content(blob.digest);
                    if inputs.contains_key(&same) { same } else { ModeSource::AnyFile }
                });
                groups.entry((modes, executable, source)).or_default().push(path);
            }
        }
        let rules = groups.into_iter().map(|((modes, executable, source), paths)| {
            let is_copy = matches!(source, ModeSource::Content(_));
            let output = Output { modes, allowed, executable, is_copy };
            let like = |source| output.rule(inputs.get(&source).map_or(&[], Vec::as_slice));
            let rule = like(source).or_else(|| is_copy.then(|| like(ModeSource::AnyFile))?);
            let rule = rule.ok_or(paths[0])?;
            let is_due_to_umask = self.is_umask_private()
                && !is_owner_only(Mode::of(rule.set.bits() | rule.kept.bits()));
            Ok((ModeRule { private: is_owner_only(modes[0]) && !is_due_to_umask, ..rule }, paths))
        });
        rules.collect::<Result<Vec<_>, _>>().map(merged)
    }

    fn inputs_by_source<'a>(
        &self,
        second: &Self,
        readings: &'a Readings,
    ) -> HashMap<ModeSource, Vec<(&'a Place, Pair)>> {
        let mut inputs: HashMap<_, Vec<_>> = HashMap::new();
        for (place, value) in inputs_in(readings) {
            let Some(modes) = self.of_input(place).zip(second.of_input(place)) else { continue };
            let mut add = |source| inputs.entry(source).or_default().push((place, modes.into()));
            if let Value::File(blob) = value {
                add(ModeSource::Content(blob.digest));
            }
            add(if let Value::Listing(_) = value {
                ModeSource::AnyFolder
            } else {
                ModeSource::AnyFile
            });
        }
        inputs
    }

    /// A [`Read::ReadOnly`] for each input whose read-only state the two runs did not vary.
    pub fn read_only_readings<'a>(
        &self,
        second: &Self,
        inputs: impl Iterator<Item = &'a Place>,
    ) -> impl Iterator<Item = (Read, Value)> {
        inputs.filter_map(|place| {
            let was_read_only = self.of_input(place)?.is_read_only();
            let value = if was_read_only { Value::Provided } else { Value::Absent };
            let was_tried =
                second.of_input(place).is_some_and(|it| it.is_read_only() != was_read_only);
            (!was_tried).then(|| (Read::ReadOnly(place.clone()), value))
        })
    }

    /// The files among the inputs, apart from cargo's libraries and programs.
    pub fn data_files(readings: &Readings) -> impl Iterator<Item = &Place> {
        let files = inputs_in(readings).filter(|(_, value)| !matches!(value, Value::Listing(_)));
        files.map(|(place, _)| place).filter(|place| !place.is_compiled())
    }
}

/// Merges identical rules, combining their outputs.
fn merged<'a>(rules: impl IntoIterator<Item = (ModeRule, Vec<&'a RelativePath>)>) -> Vec<ModeRule> {
    let mut all: BTreeMap<ModeRule, BTreeSet<RelativePath>> = BTreeMap::new();
    for (rule, outputs) in rules {
        all.entry(rule).or_default().extend(outputs.into_iter().cloned());
    }
    all.into_iter().map(|(rule, outputs)| ModeRule { outputs, ..rule }).collect()
}
