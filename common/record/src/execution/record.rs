//! Makes the record of a run that has succeeded, and decides whether it needs a second run.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use shippy_inputs::{Uncacheable, names::is_keyed_by_value};
use shippy_observe::{Access, RunMode, Stream};
use shippy_unit::{Place, Read, Readings, Record, Root, Rooted, UnitResult, Value, variables};

use super::Execution;
use super::messages::Messages;
use super::outputs::{OutputCollector, PathScanner};
use crate::dep_info::{named_variables, rooted_dep_info};
use crate::modes::Modes;
use crate::reads::Recorder;
use crate::second_run::Scope;
use crate::{REMAP_OPTION, Remap, SecondRun, shortages};

/// A second run is cheap if the first stayed within both of these limits.
const MAX_CHEAP_CPU: Duration = Duration::from_secs(1);
const MAX_CHEAP_ELAPSED: Duration = Duration::from_secs(3);
/// A shorter value turns up in outputs by chance, so it is searched for only with its name.
pub(super) const MIN_SECRET_BYTES: usize = 6;

#[derive(Clone, Copy)]
pub struct Cost {
    pub elapsed: Duration,
    pub cpu: Duration,
}

impl Execution<'_> {
    pub(super) fn record(
        &self,
        mut recorder: Recorder,
        messages: &Messages,
        remap: &Remap,
        cost: Cost,
    ) -> Result<(Record, Option<SecondRun>), Uncacheable> {
        self.check_fully_observed(&mut recorder)?;
        let (layout, is_first) = (self.here.layout, self.observer.mode == RunMode::Build);
        let mut result = UnitResult {
            stdout: messages.rooted(Stream::Stdout, layout)?,
            stderr: messages.rooted(Stream::Stderr, layout)?,
            milliseconds: cost.elapsed.as_millis().try_into().unwrap_or(u32::MAX),
            ..UnitResult::default()
        };
        let folder = self.path(&self.recipe.outputs().folder);
        let mut env_paths = Vec::new();
        match self.recipe.outputs().dep_info() {
            Some(name) => {
                let text = read_text(&folder.join(name))?;
                env_paths = self.note_dep_info(&mut recorder, &text);
                let text = rooted_dep_info(layout, &text);
                result.dep_info = Some(text.ok_or("its dep-info has one of shippy's marks")?);
            }
            None => match recorder.pages.as_ref().map(|it| it.variables.clone()) {
                Some(names) => env_paths = self.note_compiled_variables(&mut recorder, names),
                None => self.note_instructions(&mut recorder, &layout.expand(&result.stdout)),
            },
        }

        if !self.observer.is_sandboxed {
            recorder.drop_rejected_libraries();
        }
        let leftovers = recorder.take_leftovers();
        let mut embedded = self.collect_outputs(&recorder, &leftovers, &mut result)?;
        let is_in_env = |root: &Root| env_paths.iter().any(|(_, value)| value.names(*root));
        let unproven = Root::BUILD.into_iter().filter(is_in_env).map(Read::Location);
        let unproven = Vec::from_iter(unproven.filter(|read| !embedded.contains(read)));
        if is_first && !unproven.is_empty() && self.embeds_path(&env_paths) {
            embedded.extend(unproven);
        }
        embedded.into_iter().for_each(|read| recorder.note(read));
        result.linked_with = recorder.make_portable(&folder, &result);

        let mut second_run = self.plan_second_run(&recorder, &leftovers, remap, cost);
        let awaits = is_first && second_run.is_some();
        if awaits {
            recorder.note_unobserved_variables();
        }
        // Treat leftover temporary files like a read of the clock: they may be gone by the next build.
        let read_clock = recorder.exposure.read_clock || !leftovers.is_empty();
        let mut readings = recorder.finish()?;
        self.check_user_remapping(&readings)?;
        if awaits {
            self.add_provisional_reads(&mut readings, read_clock)?;
        }
        if is_first {
            result.modes = self.first_modes(&readings, &result, second_run.as_mut())?;
        }
        Ok((Record { readings, result }, second_run))
    }

    /// Fills in the result's files. Returns the roots and machine variables whose values appear in an output,
    /// a message or an input, and which the result must therefore be keyed on; and each
    /// secret that appears, as a suspect.
    pub(super) fn collect_outputs(
        &self,
        recorder: &Recorder,
        leftovers: &[PathBuf],
        result: &mut UnitResult,
    ) -> Result<BTreeSet<Read>, Uncacheable> {
        let (layout, mut scanner) = (self.here.layout, PathScanner::default());
        for (text, root) in layout.spellings() {
            scanner.add_pattern(text.as_bytes(), Read::Location(root));
        }
        self.search_inputs(recorder, &mut scanner)?;
        // A costly script's outputs, log and manifest would go to the box before any second run.
        for (name, value) in self.secrets().filter(|_| recorder.exposure.may_scan_env) {
            for text in self.signs_of_secret(name, value) {
                scanner.add_pattern(text.as_bytes(), Read::Suspect(name.into()));
                if missing_paths(recorder).any(|(_, place)| place.path.as_str().contains(&text)) {
                    scanner.found.insert(Read::Suspect(name.into()));
                }
            }
        }
        for name in &recorder.machine_variables {
            let value = self.here.variable(name).unwrap_or_default().as_bytes();
            if value.contains(&b'/') && value.len() > 1 {
                scanner.add_pattern(value, Read::Variable(name.clone()));
            }
        }
        let leftovers = leftovers.iter().filter_map(|it| Some((it, Read::Path(layout.place(it)?))));
        for (path, read) in leftovers.clone() {
            scanner.add_pattern(path.as_os_str().as_bytes(), read);
        }
        // An instruction that names the output directory can make a later compiler read any file in it.
        let is_named = crate::instructions(&result.stdout.0).any(|(name, value)| {
            name != "rerun-if-changed" && Rooted(value.into()).names(Root::Target)
        });
        let is_optional = &|path: &Path| {
            let is_rustc_only = path.extension().is_some_and(|it| it == "rmeta" || it == "d");
            !is_named && recorder.probes.contains(path) && is_rustc_only
        };
        let folder = &self.path(&self.recipe.outputs().folder);
        if !self.recipe.outputs().is_temporary {
            OutputCollector {
                is_optional,
                folder,
                context: self.here,
                scanner: &mut scanner,
                result,
            }
            .collect(self.recipe, &recorder.created)?;
        }
        // The page for a source outside its crate's folder is named after the source's whole path.
        for page in recorder.pages.iter().flat_map(|it| &it.written) {
            scanner.search(page.strip_prefix(folder).unwrap_or(page).as_os_str().as_bytes());
            scanner.search_file(page)?;
        }
        result.fits(self.recipe.outputs())?;
        for text in [&result.stdout, &result.stderr].into_iter().chain(&result.dep_info) {
            scanner.search(text.0.as_bytes());
        }
        match leftovers.clone().find(|(_, read)| scanner.found.contains(read)) {
            Some((path, _)) => {
                Err(Uncacheable(format!("it left {path:?} behind, and its outputs name that")))
            }
            None => Ok(scanner.found),
        }
    }

    /// The missing paths that a variable may have named, for a run that copied the environment. Any in the
    /// sources may be one. Elsewhere tools search by `PATH`, so the path must show the variable's value.
    fn doubtful_paths(&self, recorder: &Recorder) -> BTreeSet<Read> {
        let signs = self.secrets().flat_map(|(name, value)| self.signs_of_secret(name, value));
        let signs = Vec::from_iter(signs);
        let searched = self.here.variable("PATH").unwrap_or_default().to_string_lossy();
        let all =
            self.here.environment.iter().filter_map(|(name, it)| name.to_str().zip(it.to_str()));
        // A compiler looks for its messages by the locale, which a second run changes on purpose.
        let values = all.filter(|(name, _)| {
            is_keyed_by_value(name)
                && !self.recipe.covers_variable(name)
                && !recorder.reads.contains_key(&Read::Variable((*name).into()))
                && !variables::LOCALE.contains(name)
        });
        let values = Vec::from_iter(values.map(|(_, value)| value));
        let shows_a_value = |place: &Place| {
            let path = self.path(place);
            values.iter().any(|value| {
                let is_in_path = match value.len() < MIN_SECRET_BYTES {
                    true => {
                        let parts = value.trim_matches('/');
                        format!("{}/", path.display()).contains(&format!("/{parts}/"))
                    }
                    false => path.to_string_lossy().contains(value),
                };
                Path::new(value).starts_with(&path) || is_in_path && !searched.contains(value)
            })
        };
        let is_doubtful = |place: &Place| {
            place.root.is_supplied() && place.root != Root::Target
                || signs.iter().any(|text| place.path.as_str().contains(text))
                || place.root != Root::Target && shows_a_value(place)
        };
        missing_paths(recorder)
            .filter(|(_, place)| is_doubtful(place))
            .map(|(read, _)| read.clone())
            .collect()
    }

    /// The texts that show that a secret has been written out.
    fn signs_of_secret(&self, name: &str, value: &str) -> BTreeSet<String> {
        let text =
            if value.len() < MIN_SECRET_BYTES { format!("{name}={value}") } else { value.into() };
        // Messages are searched after the roots' paths in them have become marks.
        let rooted = self.here.layout.rooted(&text).map(|it| it.0);
        // Quoting changes a value's punctuation and line ends, and leaves its words.
        let word = value.split(|it: char| !it.is_ascii_alphanumeric()).max_by_key(|it| it.len());
        let word = word.filter(|it| it.len() >= MIN_SECRET_BYTES).map(String::from);
        rooted.into_iter().chain(word).chain([text]).collect()
    }

    /// The variables that are named like secrets and are not empty, apart from the recipe's.
    fn secrets(&self) -> impl Iterator<Item = (&str, &str)> {
        let all =
            self.here.environment.iter().filter_map(|(name, it)| name.to_str().zip(it.to_str()));
        all.filter(|(name, value)| {
            variables::is_secret(name, value)
                && !value.is_empty()
                && !self.recipe.covers_variable(name)
        })
    }

    /// `None` if the run could learn nothing that its key leaves out.
    fn plan_second_run(
        &self,
        recorder: &Recorder,
        leftovers: &[PathBuf],
        remap: &Remap,
        cost: Cost,
    ) -> Option<SecondRun> {
        let exposure = &recorder.exposure;
        // Only whole runs show what each leaves in the temporary directory.
        let scope = if leftovers.is_empty() { exposure.scope? } else { Scope::Whole };
        let whole_is_cheap = cost.elapsed <= MAX_CHEAP_ELAPSED && cost.cpu <= MAX_CHEAP_CPU;
        let macros_are_cheap = exposure.expansion_time.is_some_and(|it| it <= MAX_CHEAP_CPU);
        let folder = self.path(&self.recipe.outputs().folder);
        let probes = recorder
            .probes
            .iter()
            .filter_map(|it| it.strip_prefix(&folder).ok()?.to_str()?.parse().ok());
        let names =
            leftovers.iter().filter_map(|it| Some(it.file_name()?.to_string_lossy().into()));
        Some(SecondRun {
            scope,
            hash_seed: self.observer.hash_seed,
            can_compare_times: recorder.stat_paths.len() > 1,
            may_scan_env: exposure.may_scan_env,
            has_stable_names: !remap.stable_names().is_empty(),
            // Macros are first repeated with their full original environment, which is never saved to disk.
            can_wait: !(self.recipe.policy().runs_compiler && exposure.may_scan_env),
            is_cheap: whole_is_cheap || scope == Scope::Expansion && macros_are_cheap,
            whole_is_cheap,
            probes: probes.collect(),
            doubtful_paths: match exposure.may_scan_env && scope == Scope::Whole {
                true => self.doubtful_paths(recorder),
                false => BTreeSet::new(),
            },
            leftovers: names.collect(),
            git_configuration: recorder.git_configuration.clone(),
            has_unkeyed_git_configuration: recorder.git_discovery.holds_any(),
            modes: Modes::default(),
            checked_write_access: recorder.checked_write_access,
        })
    }

    /// The recipe covers the effect of the user's remapping on the roots, but not on source outside them.
    fn check_user_remapping(&self, readings: &Readings) -> Result<(), Uncacheable> {
        let is_outside_source = |(read, value): (&Read, &Value)| {
            matches!(value, Value::File(_))
                && read.place().is_some_and(|it| it.is_outside() && it.path.name().ends_with(".rs"))
        };
        let remaps = self.unkeyed_arguments.iter().any(|it| it.starts_with(REMAP_OPTION));
        match remaps && readings.0.iter().any(is_outside_source) {
            true => {
                Err("it has source outside the build, whose remapping its key does not cover"
                    .into())
            }
            false => Ok(()),
        }
    }

    /// Fails if the run may have made an unobserved read, or have run short of a resource.
    pub(super) fn check_fully_observed(&self, recorder: &mut Recorder) -> Result<(), Uncacheable> {
        if let Some(failure) = recorder.failure.take() {
            return Err(failure);
        }
        if !recorder.preloaded {
            return Err(
                "it is statically linked, so its reads of variables cannot be observed".into()
            );
        }
        if let Some(program) = recorder.awaiting_preload.values().min() {
            return Err(Uncacheable(format!(
                "it started {program:?} statically linked or without its variables, so what that read \
                 of them and of the clock cannot be observed"
            )));
        }
        if recorder.exposure.scope.is_some() {
            shortages::check_disk(&self.path(&self.recipe.outputs().folder))?;
            if !self.observer.is_sandboxed {
                shortages::check_limits()?;
            }
        }
        Ok(())
    }

    /// Restricts reuse until a second run. Other units' outputs get new mtimes in every build, so skip those.
    pub(super) fn add_provisional_reads(
        &self,
        readings: &mut Readings,
        read_clock: bool,
    ) -> Result<(), Uncacheable> {
        let files = readings.0.iter().filter(|(_, value)| {
            matches!(value, Value::File(_) | Value::Unopened(_) | Value::Listing(_))
        });
        let files = files.filter_map(|(read, _)| read.place());
        let files = files
            .filter(|it| !matches!(it.root, Root::Target | Root::Toolchain) && !it.is_system());
        let reads = files.cloned().map(Read::Modified).chain([Read::Circumstances]);
        for read in BTreeSet::from_iter(reads.chain(read_clock.then_some(Read::Clock))) {
            let value = self.here.value(&read)?;
            readings.0.insert(read, value);
        }
        Ok(())
    }

    /// Keys the variables in the dep-info. Returns those whose values contain a root's path.
    pub(super) fn note_dep_info(
        &self,
        recorder: &mut Recorder,
        dep_info: &str,
    ) -> Vec<(String, Rooted)> {
        self.note_compiled_variables(recorder, named_variables(dep_info).map(|(name, _)| name))
    }

    fn note_compiled_variables(
        &self,
        recorder: &mut Recorder,
        names: impl IntoIterator<Item = String>,
    ) -> Vec<(String, Rooted)> {
        let arguments = self.recipe.compiler_arguments();
        if arguments.is_some_and(|it| it.codegen("target-cpu") == Some("native")) {
            recorder.note(Read::Processor);
        }
        let mut paths = Vec::new();
        for name in names.into_iter().filter(|name| variables::can_be_keyed(name)) {
            let read = Read::Variable(name.clone());
            if let Ok(Value::Text(value)) = self.here.value(&read)
                && value.contains_root()
            {
                paths.push((name.clone(), value));
            }
            // `env!` embeds the value itself, so even `PATH` and `HOME` are keyed by value.
            if !self.recipe.covers_variable(&name) {
                recorder.note(read);
            }
        }
        paths
    }

    fn note_instructions(&self, recorder: &mut Recorder, stdout: &str) {
        let target = self.recipe.variables.get("TARGET").map_or("", AsRef::as_ref);
        variables::c_toolchain_names(target).iter().for_each(|name| recorder.variable(name));
        for instruction in crate::instructions(stdout) {
            match instruction {
                ("rerun-if-env-changed", name) if !variables::is_machine_specific(name) => {
                    recorder.variable(name)
                }
                ("rerun-if-changed", path) => {
                    let path = self.path(&self.recipe.directory).join(path);
                    recorder.path(&path, Access::Stat, true, std::process::id());
                }
                _ => {}
            }
        }
    }

    /// A root's path written literally in an input does not move with the checkout, so it binds the result.
    /// Rust libraries are skipped, since one that contains a path is itself bound.
    fn search_inputs(&self, recorder: &Recorder, scanner: &mut PathScanner) -> io::Result<()> {
        for (read, (value, _)) in &recorder.reads {
            if let (Read::Path(place), Value::File(_)) = (read, value)
                && matches!(place.root, Root::Source | Root::Target)
                && !matches!(place.path.name().rsplit_once('.'), Some((_, "rlib" | "rmeta")))
            {
                scanner.search_file(&self.path(place))?;
            }
        }
        Ok(())
    }
}

fn missing_paths<'r>(recorder: &'r Recorder) -> impl Iterator<Item = (&'r Read, &'r Place)> {
    recorder.reads.iter().filter_map(|(read, (value, _))| match (read, value) {
        (
            Read::Path(place) | Read::Status(place) | Read::Listing(place),
            Value::Absent | Value::BehindAFile,
        ) => Some((read, place)),
        _ => None,
    })
}

pub(super) fn read_text(path: &Path) -> Result<String, Uncacheable> {
    match path.symlink_metadata() {
        Ok(file) if file.is_file() && file.len() <= UnitResult::MAX_TEXT_BYTES as u64 => {
            Ok(fs::read_to_string(path)?)
        }
        _ => Err("its dep-info is missing or too large".into()),
    }
}
