//! One run of a recipe, from its command to its record.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use shippy_observe::{
    Access, CannotObserve, Event, Listener, Observation, Setting, Stream, Witness,
};
use shippy_unit::{
    Action, Driver, OutputArea, Read, Readings, Recipe, Record, Root, Rooted, UnitResult, Value,
    variables,
};

use crate::dep_info::{named_variables, rooted_dep_info};
use crate::messages::{Echo, Messages};
use crate::modes::Modes;
use crate::outputs::{Collector, Traces};
use crate::own_path::PathUse;
use crate::recorder::Recorder;
use crate::second_run::{Extent, Outcome};
use crate::{Layout, REMAP_OPTION, Reason, Remap, SecondRun, Surroundings, own_path, shortages};

/// A second run is cheap if the first took no more processor time than this, and no longer than the next.
const CHEAP_WORK: Duration = Duration::from_secs(1);
const CHEAP_WAIT: Duration = Duration::from_secs(3);
/// The most pieces of output that wait for a compilation to be certain of its paths.
const MAX_HELD: usize = 64;

#[derive(Clone, Copy)]
pub struct Execution<'a> {
    pub recipe: &'a Recipe,
    pub here: Surroundings<'a>,
    pub observation: Observation<'a>,
    /// The real compiler. It is the toolchain root's `bin/rustc` where there is such a root.
    pub rustc: &'a Path,
    /// Arguments that the recipe leaves out: the width of messages, and the user's remapping as it was
    /// given, whose effect on the roots the recipe has.
    pub cosmetic: &'a [String],
}

pub struct Finished {
    pub status: ExitStatus,
    /// What to store, or why nothing is.
    pub record: Result<Record, Reason>,
    /// Present if the record awaits one. Until then its key holds all that the run could learn.
    pub second_run: Option<SecondRun>,
    /// See [`shippy_observe::Ended`].
    pub left_behind: Option<Listener>,
}

struct Watcher<'a, 'e> {
    recorder: Recorder<'a>,
    messages: Messages<'a, 'e>,
    path_use: PathUse<'a>,
    /// What a compilation has printed that may yet start again, and print it again.
    held: Vec<(Stream, Vec<u8>)>,
}

impl Witness for Watcher<'_, '_> {
    fn event(&mut self, event: Event) {
        if let Event::Path { path, access, .. } = &event {
            self.path_use.follow(path, *access);
        }
        self.recorder.event(event);
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        self.held.push((stream, bytes.into()));
        let is_due = self.path_use.is_decided() || bytes.is_empty() || self.held.len() > MAX_HELD;
        if is_due && !self.path_use.is_found {
            self.held.drain(..).for_each(|(stream, bytes)| self.messages.take(stream, &bytes));
        }
    }

    fn has_given_up(&self) -> bool {
        self.path_use.is_found
    }

    fn objects(&self) -> bool {
        self.recorder.fault.is_some()
    }
}

impl Execution<'_> {
    /// A script's output folder must be empty.
    pub fn run(&self, echo: Echo) -> Result<Finished, CannotObserve> {
        self.run_with(Remap::new(self.recipe, self.here.layout), echo)
    }

    fn run_with(&self, remap: Remap, echo: Echo) -> Result<Finished, CannotObserve> {
        let layout = self.here.layout;
        let mut command = self.command();
        let mut recorder = Recorder::new(self.recipe, self.here, self.observation.preload);
        recorder.path(command.get_program().as_ref(), Access::Execute, true, std::process::id());
        let messages =
            Messages::new(self.recipe.outputs().stem.is_some().then_some(&remap), &mut *echo);
        if let Action::Compile { arguments, .. } = &self.recipe.action {
            // Of several remappings the last wins.
            command
                .args(remap.for_rustc())
                .args(self.cosmetic)
                .args(arguments.iter().map(|it| layout.expand(it)));
        }
        remap.real_roots().for_each(|root| recorder.note(Read::Location(root)));
        let for_c = remap.for_c(own_path::c_can_take_a_stable_name(self.recipe, layout));
        let mut watcher =
            Watcher { recorder, messages, path_use: PathUse::new(self, &remap), held: Vec::new() };
        let (start, worked) = (Instant::now(), childrens_work());
        let ended = self.observe(command, &for_c, &mut watcher)?;
        if watcher.path_use.is_found {
            drop(watcher);
            return self.run_with(remap.turned_off(), echo);
        }
        let (waited, worked) = (start.elapsed(), childrens_work() - worked);
        if ended.status.success() {
            watcher.recorder.made.extend(set_script_aside(self.recipe, layout));
        }
        let was_stopped = self.observation.setting != Setting::Needed;
        let recorded = match (ended.status.success(), &ended.left_behind) {
            (false, _) => Err(watcher
                .recorder
                .fault
                .filter(|_| was_stopped)
                .unwrap_or_else(|| Reason(format!("it failed with {}", ended.status)))),
            (_, Some(_)) => Err("it left a process running".into()),
            (true, None) => self.record(watcher, &remap, waited, worked),
        };
        let (record, second_run) = match recorded {
            Ok((record, second_run)) => (Ok(record), second_run),
            Err(reason) => (Err(reason), None),
        };
        Ok(Finished { status: ended.status, record, second_run, left_behind: ended.left_behind })
    }

    /// Runs so much of the unit, to be compared.
    pub(crate) fn repeat(&self, extent: Extent, has_stable_names: bool) -> Result<Outcome, Reason> {
        if extent == Extent::Expansion {
            return self.expansion(has_stable_names);
        }
        let finished = self.run(&mut |_, _| ()).map_err(|error| Reason(error.to_string()))?;
        let Record { readings, result } = finished.record?;
        let (probes, litter) =
            finished.second_run.map(|it| (it.probes, it.litter)).unwrap_or_default();
        Ok(Outcome { readings, result, probes, litter, expansion: None })
    }

    fn path(&self, place: &shippy_unit::Place) -> PathBuf {
        self.here.layout.path(place).unwrap_or_default()
    }

    /// The program with its environment, and none of the recipe's arguments.
    pub(crate) fn command(&self) -> Command {
        let mut command = match &self.recipe.action {
            Action::Compile { driver, .. } => compiler(self.rustc, *driver),
            Action::Script { program } => Command::new(self.path(program)),
        };
        command
            .current_dir(self.path(&self.recipe.directory))
            .env_clear()
            .envs(self.here.environment);
        command
    }

    fn record(
        &self,
        Watcher { mut recorder, messages, .. }: Watcher,
        remap: &Remap,
        waited: Duration,
        worked: Duration,
    ) -> Result<(Record, Option<SecondRun>), Reason> {
        self.check_it_was_seen_whole(&mut recorder)?;
        let milliseconds = waited.as_millis().try_into().unwrap_or(u32::MAX);
        let is_first = self.observation.setting == Setting::Needed;
        let layout = self.here.layout;
        let (stdout, stderr) =
            (messages.rooted(Stream::Stdout, layout)?, messages.rooted(Stream::Stderr, layout)?);
        let mut result = UnitResult { stdout, stderr, milliseconds, ..UnitResult::default() };
        let (area, folder) = (self.recipe.outputs(), self.path(&self.recipe.outputs().folder));
        let mut paths_asked_for = Vec::new();
        match area.dep_info() {
            Some(name) => {
                let text = read_text(&folder.join(name))?;
                paths_asked_for = self.note_what_the_compiler_named(&mut recorder, &text);
                result.dep_info = Some(
                    rooted_dep_info(layout, &text)
                        .ok_or("its dep-info has one of shippy's marks")?,
                );
            }
            None => self.note_what_the_script_named(&mut recorder, &layout.expand(&result.stdout)),
        }

        let mut traces = Traces::default();
        layout
            .spellings()
            .iter()
            .for_each(|(text, root)| traces.want(text.as_bytes(), Read::Location(*root)));
        self.search_inputs(&recorder, &mut traces)?;
        for (name, value) in
            recorder.by_effect.iter().filter_map(|name| Some((name, self.here.variable(name)?)))
        {
            if value.as_bytes().contains(&b'/') && value.len() > 1 {
                traces.want(value.as_bytes(), Read::Variable(name.clone()));
            }
        }
        let litter = recorder.take_litter();
        let litter: Vec<_> = litter
            .iter()
            .filter_map(|path| Some((path, Read::Path(layout.place(path)?))))
            .collect();
        litter
            .iter()
            .for_each(|(path, read)| traces.want(path.as_os_str().as_bytes(), read.clone()));
        let probes = std::mem::take(&mut recorder.probes);
        // An instruction that names the folder can have a later compiler look into it.
        let is_named = crate::instructions(&result.stdout.0).any(|(name, value)| {
            name != "rerun-if-changed" && Rooted(value.into()).names(Root::Target)
        });
        let is_for_rustc_alone =
            |path: &Path| path.extension().is_some_and(|it| it == "rmeta" || it == "d");
        Collector {
            dispensable: &|path| !is_named && probes.contains(path) && is_for_rustc_alone(path),
            folder: &folder,
            layout,
            memo: self.here.memo,
            traces: &mut traces,
            result: &mut result,
        }
        .collect(area, &recorder.made)?;
        result.fits(area)?;
        [&result.stdout, &result.stderr]
            .into_iter()
            .chain(&result.dep_info)
            .for_each(|text| traces.search(text.0.as_bytes()));

        if let Some((path, _)) = litter.iter().find(|(_, read)| traces.found.contains(read)) {
            return Err(Reason(format!("it left {path:?} behind, and its outputs name that")));
        }

        let roots = Root::BUILD
            .into_iter()
            .filter(|root| paths_asked_for.iter().any(|(_, value)| value.names(*root)));
        let unproven: Vec<_> =
            roots.map(Read::Location).filter(|read| !traces.found.contains(read)).collect();
        if is_first && !unproven.is_empty() && self.keeps_a_path(&paths_asked_for) {
            traces.found.extend(unproven);
        }
        traces.found.into_iter().for_each(|read| recorder.note(read));
        result.linked_with = recorder.free_from_this_system(&folder, &result);

        // Only whole runs show what each leaves.
        if !litter.is_empty() {
            recorder.curiosity.extent = Some(Extent::Whole);
        }
        let mut second_run = recorder.curiosity.extent.map(|extent| {
            let whole_is_cheap = waited <= CHEAP_WAIT && worked <= CHEAP_WORK;
            let is_cheap = match (extent, recorder.curiosity.expanding) {
                (Extent::Expansion, Some(expanding)) => whole_is_cheap || expanding <= CHEAP_WORK,
                _ => whole_is_cheap,
            };
            let names = probes
                .iter()
                .filter_map(|it| it.strip_prefix(&folder).ok()?.to_str()?.parse().ok());
            let left =
                litter.iter().filter_map(|(it, _)| Some(it.file_name()?.to_string_lossy().into()));
            SecondRun {
                extent,
                hash_seed: self.observation.hash_seed,
                can_compare_times: recorder.looked_at.len() > 1,
                has_walked: recorder.curiosity.can_walk,
                has_stable_names: !remap.stable_names().is_empty(),
                // The macros are first run as they were, for which they need all the variables that they had.
                can_wait: area.stem.is_none() || !recorder.curiosity.can_walk,
                is_cheap,
                whole_is_cheap,
                probes: names.collect(),
                litter: left.collect(),
                modes: Modes::default(),
                has_asked_to_write: recorder.has_asked_to_write,
            }
        });
        let awaits = is_first && second_run.is_some();
        if awaits {
            recorder.note_unseen_variables();
        }
        // Like the time, what it left in the temporary folder may be gone by the next build.
        let has_read_the_clock = recorder.curiosity.has_read_the_clock || !litter.is_empty();
        let mut readings = recorder.settle()?;
        let is_outside = |(read, value): (&Read, &Value)| {
            matches!(value, Value::File(_))
                && read.place().is_some_and(|it| {
                    crate::recorder::is_outside(it) && it.path.name().ends_with(".rs")
                })
        };
        if self.cosmetic.iter().any(|it| it.starts_with(REMAP_OPTION))
            && readings.0.iter().any(is_outside)
        {
            return Err(
                "it has source outside the build, whose remapping its key does not cover".into()
            );
        }
        if awaits {
            self.bind_to_its_circumstances(&mut readings, has_read_the_clock)?;
        }
        if is_first {
            result.modes = self.first_modes(&readings, &result, second_run.as_mut())?;
        }
        Ok((Record { readings, result }, second_run))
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
        if recorder.curiosity.extent.is_some() {
            shortages::check_disk(&self.path(&self.recipe.outputs().folder))?;
            if !self.observation.is_sandboxed {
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
                        Access::Look,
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
    fn search_inputs(&self, recorder: &Recorder, traces: &mut Traces) -> io::Result<()> {
        for (read, (value, _)) in &recorder.seen {
            if let (Read::Path(place), Value::File(_)) = (read, value)
                && matches!(place.root, Root::Source | Root::Target)
                && !matches!(place.path.name().rsplit_once('.'), Some((_, "rlib" | "rmeta")))
            {
                traces.search_file(&self.path(place))?;
            }
        }
        Ok(())
    }
}

/// The command that starts a toolchain's compiler, so far without its arguments.
pub fn compiler(rustc: &Path, driver: Driver) -> Command {
    match driver {
        Driver::Rustc => Command::new(rustc),
        Driver::Clippy => {
            let mut clippy = Command::new(rustc.with_file_name("clippy-driver"));
            clippy.arg(rustc);
            clippy
        }
    }
}

/// If the recipe has just compiled a build script, gives it the name by which its runs know it.
pub fn set_script_aside(recipe: &Recipe, layout: &Layout) -> Option<PathBuf> {
    let folder = layout.path(&recipe.outputs().folder)?;
    let aside = folder.join(OutputArea::SCRIPT);
    fs::rename(folder.join(recipe.compiled_script()?), &aside).ok().map(|()| aside)
}

fn read_text(path: &Path) -> Result<String, Reason> {
    match path.symlink_metadata() {
        Ok(file) if file.is_file() && file.len() <= UnitResult::MOST_TEXT as u64 => {
            Ok(fs::read_to_string(path)?)
        }
        _ => Err("its dep-info is missing or too large".into()),
    }
}

/// The processor time of all the children that this process has waited for.
fn childrens_work() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).ok();
    let micros = usage.map_or(0, |it| (it.user_time() + it.system_time()).num_microseconds());
    Duration::from_micros(micros.cast_unsigned())
}
