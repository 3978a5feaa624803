//! Makes the record of a run that has succeeded, and decides whether it needs a second run.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use shippy_inputs::Reason;
use shippy_observe::{Access, RunMode, Stream};
use shippy_unit::{Read, Readings, Record, Root, Rooted, UnitResult, Value, variables};

use super::Execution;
use super::messages::Messages;
use super::outputs::{Collector, PathScanner};
use crate::dep_info::{named_variables, rooted_dep_info};
use crate::modes::Modes;
use crate::reads::Recorder;
use crate::second_run::Scope;
use crate::{REMAP_OPTION, Remap, SecondRun, shortages};

/// A second run is cheap if the first took no more processor time than this, and no longer than the next.
const CHEAP_WORK: Duration = Duration::from_secs(1);
const CHEAP_WAIT: Duration = Duration::from_secs(3);

/// How long a run took.
#[derive(Clone, Copy)]
pub struct Cost {
    pub elapsed: Duration,
    pub processor: Duration,
}

impl Execution<'_> {
    pub(super) fn record(
        &self,
        mut recorder: Recorder,
        messages: &Messages,
        remap: &Remap,
        cost: Cost,
    ) -> Result<(Record, Option<SecondRun>), Reason> {
        self.check_it_was_seen_whole(&mut recorder)?;
        let (layout, is_first) = (self.here.layout, self.observer.mode == RunMode::Build);
        let mut result = UnitResult {
            stdout: messages.rooted(Stream::Stdout, layout)?,
            stderr: messages.rooted(Stream::Stderr, layout)?,
            milliseconds: cost.elapsed.as_millis().try_into().unwrap_or(u32::MAX),
            ..UnitResult::default()
        };
        let folder = self.path(&self.recipe.outputs().folder);
        let mut paths_asked_for = Vec::new();
        match self.recipe.outputs().dep_info() {
            Some(name) => {
                let text = read_text(&folder.join(name))?;
                paths_asked_for = self.note_what_the_compiler_named(&mut recorder, &text);
                let text = rooted_dep_info(layout, &text);
                result.dep_info = Some(text.ok_or("its dep-info has one of shippy's marks")?);
            }
            None => self.note_what_the_script_named(&mut recorder, &layout.expand(&result.stdout)),
        }

        let leftovers = recorder.take_leftovers();
        let mut held = self.collect_outputs(&recorder, &leftovers, &mut result)?;
        let asked_for = |root: &Root| paths_asked_for.iter().any(|(_, value)| value.names(*root));
        let unproven = Root::BUILD.into_iter().filter(asked_for).map(Read::Location);
        let unproven = Vec::from_iter(unproven.filter(|read| !held.contains(read)));
        if is_first && !unproven.is_empty() && self.keeps_a_path(&paths_asked_for) {
            held.extend(unproven);
        }
        held.into_iter().for_each(|read| recorder.note(read));
        result.linked_with = recorder.free_from_this_system(&folder, &result);

        let mut second_run = self.plan_second_run(&recorder, &leftovers, remap, cost);
        let awaits = is_first && second_run.is_some();
        if awaits {
            recorder.note_unseen_variables();
        }
        // Like the time, what it left in the temporary folder may be gone by the next build.
        let has_read_the_clock = recorder.exposure.has_read_the_clock || !leftovers.is_empty();
        let mut readings = recorder.finish()?;
        self.check_the_users_remapping_is_keyed(&readings)?;
        if awaits {
            self.bind_to_its_circumstances(&mut readings, has_read_the_clock)?;
        }
        if is_first {
            result.modes = self.first_modes(&readings, &result, second_run.as_mut())?;
        }
        Ok((Record { readings, result }, second_run))
    }

    /// Fills in the result's files. Returns the roots and the machine's variables whose text is in an
    /// output, a message or an input, which binds the result to them.
    fn collect_outputs(
        &self,
        recorder: &Recorder,
        leftovers: &[PathBuf],
        result: &mut UnitResult,
    ) -> Result<BTreeSet<Read>, Reason> {
        let (layout, mut scanner) = (self.here.layout, PathScanner::default());
        for (text, root) in layout.spellings() {
            scanner.want(text.as_bytes(), Read::Location(root));
        }
        self.search_inputs(recorder, &mut scanner)?;
        for name in &recorder.by_effect {
            let value = self.here.variable(name).unwrap_or_default().as_bytes();
            if value.contains(&b'/') && value.len() > 1 {
                scanner.want(value, Read::Variable(name.clone()));
            }
        }
        let leftovers = leftovers.iter().filter_map(|it| Some((it, Read::Path(layout.place(it)?))));
        for (path, read) in leftovers.clone() {
            scanner.want(path.as_os_str().as_bytes(), read);
        }
        // An instruction that names the output folder can have a later compiler look into it.
        let is_named = crate::instructions(&result.stdout.0).any(|(name, value)| {
            name != "rerun-if-changed" && Rooted(value.into()).names(Root::Target)
        });
        let dispensable = &|path: &Path| {
            let is_for_rustc_alone = path.extension().is_some_and(|it| it == "rmeta" || it == "d");
            !is_named && recorder.probes.contains(path) && is_for_rustc_alone
        };
        let folder = &self.path(&self.recipe.outputs().folder);
        Collector { dispensable, folder, here: self.here, scanner: &mut scanner, result }
            .collect(self.recipe, &recorder.made)?;
        result.fits(self.recipe.outputs())?;
        for text in [&result.stdout, &result.stderr].into_iter().chain(&result.dep_info) {
            scanner.search(text.0.as_bytes());
        }
        match leftovers.clone().find(|(_, read)| scanner.found.contains(read)) {
            Some((path, _)) => {
                Err(Reason(format!("it left {path:?} behind, and its outputs name that")))
            }
            None => Ok(scanner.found),
        }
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
        // Only whole runs show what each leaves in the temporary folder.
        let scope = if leftovers.is_empty() { exposure.scope? } else { Scope::Whole };
        let whole_is_cheap = cost.elapsed <= CHEAP_WAIT && cost.processor <= CHEAP_WORK;
        let macros_are_cheap = exposure.expanding.is_some_and(|it| it <= CHEAP_WORK);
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
            can_compare_times: recorder.looked_at.len() > 1,
            has_walked: exposure.can_walk,
            has_stable_names: !remap.stable_names().is_empty(),
            // Macros are first repeated with every variable that they had, and those are not written down.
            can_wait: !(self.recipe.policy().runs_compiler && exposure.can_walk),
            is_cheap: whole_is_cheap || scope == Scope::Expansion && macros_are_cheap,
            whole_is_cheap,
            probes: probes.collect(),
            leftovers: names.collect(),
            modes: Modes::default(),
            has_asked_to_write: recorder.has_asked_to_write,
        })
    }

    /// The recipe holds what the user's remapping does to the roots, but not to source outside them.
    fn check_the_users_remapping_is_keyed(&self, readings: &Readings) -> Result<(), Reason> {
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

    /// Fails if the run may have read something unseen, or taken a shortage for an answer.
    fn check_it_was_seen_whole(&self, recorder: &mut Recorder) -> Result<(), Reason> {
        if let Some(fault) = recorder.fault.take() {
            return Err(fault);
        }
        if !recorder.preloaded {
            return Err(
                "it is statically linked, so its reads of variables cannot be observed".into()
            );
        }
        if let Some(program) = recorder.unpreloaded.values().min() {
            return Err(Reason(format!(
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

    /// What other units made is as new as the build, so its times are no part of this.
    fn bind_to_its_circumstances(
        &self,
        readings: &mut Readings,
        has_read_the_clock: bool,
    ) -> Result<(), Reason> {
        let files = readings.0.iter().filter(|(_, value)| {
            matches!(value, Value::File(_) | Value::Unopened(_) | Value::Listing(_))
        });
        let files = files.filter_map(|(read, _)| read.place());
        let files = files
            .filter(|it| !matches!(it.root, Root::Target | Root::Toolchain) && !it.is_system());
        let reads = files.cloned().map(Read::Modified).chain([Read::Circumstances]);
        for read in BTreeSet::from_iter(reads.chain(has_read_the_clock.then_some(Read::Clock))) {
            let value = self.here.value(&read)?;
            readings.0.insert(read, value);
        }
        Ok(())
    }

    /// Returns those variables whose values hold a root.
    fn note_what_the_compiler_named(
        &self,
        recorder: &mut Recorder,
        dep_info: &str,
    ) -> Vec<(String, Rooted)> {
        if self.recipe.arguments().is_some_and(|it| it.codegen("target-cpu") == Some("native")) {
            recorder.note(Read::Processor);
        }
        let mut paths = Vec::new();
        for (name, _) in named_variables(dep_info).filter(|(name, _)| variables::can_be_keyed(name))
        {
            let read = Read::Variable(name.clone());
            if let Ok(Value::Text(value)) = self.here.value(&read)
                && value.names_a_root()
            {
                paths.push((name.clone(), value));
            }
            // `env!` gives the text itself, so even `PATH` and `HOME` count by it.
            if !self.recipe.covers_variable(&name) {
                recorder.note(read);
            }
        }
        paths
    }

    fn note_what_the_script_named(&self, recorder: &mut Recorder, stdout: &str) {
        let target = self.recipe.variables.get("TARGET").map_or("", AsRef::as_ref);
        variables::of_the_c_toolchain(target).iter().for_each(|name| recorder.variable(name));
        for instruction in crate::instructions(stdout) {
            match instruction {
                ("rerun-if-env-changed", name) if !variables::belongs_to_machine(name) => {
                    recorder.variable(name)
                }
                ("rerun-if-changed", path) => {
                    recorder.path(
                        &self.path(&self.recipe.directory).join(path),
                        Access::Stat,
                        true,
                        std::process::id(),
                    );
                }
                _ => {}
            }
        }
    }

    /// A path that is written out in an input stays the same when the checkout moves, so it must not be
    /// taken for one that cargo gave. Libraries are left out: one that holds a path is bound itself.
    fn search_inputs(&self, recorder: &Recorder, scanner: &mut PathScanner) -> io::Result<()> {
        for (read, (value, _)) in &recorder.seen {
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

fn read_text(path: &Path) -> Result<String, Reason> {
    match path.symlink_metadata() {
        Ok(file) if file.is_file() && file.len() <= UnitResult::MAX_TEXT_BYTES as u64 => {
            Ok(fs::read_to_string(path)?)
        }
        _ => Err("its dep-info is missing or too large".into()),
    }
}
