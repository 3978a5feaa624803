//! One run of a recipe, from its command to its record.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::{fs, io, time::Instant};

use shippy_observe::{
    Access, CannotObserve, Event, Listener, Network, Observation, Stream, Witness,
};
use shippy_unit::{
    Action, Driver, FileName, OutputArea, Read, Recipe, Record, Root, Rooted, UnitResult, Value,
    variables,
};

use crate::dep_info::{named_variables, rooted_dep_info};
use crate::messages::{Echo, Messages};
use crate::outputs::{Collector, Traces};
use crate::recorder::Recorder;
use crate::{Environment, Layout, Memo, Reason, Remap, Surroundings, expansion};

pub struct Execution<'a> {
    pub recipe: &'a Recipe,
    pub here: Surroundings<'a>,
    pub observation: Observation<'a>,
    /// The real compiler. It is the toolchain root's `bin/rustc` where there is such a root.
    pub rustc: &'a Path,
    /// Arguments that change only how a compiler's messages look.
    pub cosmetic: &'a [String],
}

pub struct Finished {
    pub status: ExitStatus,
    /// What to store, or why nothing is.
    pub record: Result<Record, Reason>,
    /// See [`shippy_observe::Ended`].
    pub left_behind: Option<Listener>,
}

struct Watcher<'a, 'e> {
    recorder: Recorder<'a>,
    messages: Messages<'a, 'e>,
}

impl Witness for Watcher<'_, '_> {
    fn event(&mut self, event: Event) {
        self.recorder.event(event);
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        self.messages.take(stream, bytes);
    }
}

impl Execution<'_> {
    /// A script's output folder must be empty.
    pub fn run(&self, echo: Echo) -> Result<Finished, CannotObserve> {
        let layout = self.here.layout;
        let remap = Remap::new(self.recipe, layout);
        let mut command = self.command();
        let mut recorder = Recorder::new(self.recipe, self.here, self.observation.preload);
        recorder.path(command.get_program().as_ref(), Access::Execute, true, std::process::id());
        let messages = Messages::new(self.recipe.outputs().stem.is_some().then_some(&remap), echo);
        if let Action::Compile { arguments, .. } = &self.recipe.action {
            // The user's own remapping comes later, and so wins.
            command
                .args(remap.for_rustc())
                .args(arguments.iter().map(|it| layout.expand(it)))
                .args(self.cosmetic);
        }
        let mut watcher = Watcher { recorder, messages };
        let start = Instant::now();
        let ended = self.observation.run(command, &remap.for_c(), &mut watcher)?;
        let milliseconds = start.elapsed().as_millis().try_into().unwrap_or(u32::MAX);
        if ended.status.success() {
            watcher.recorder.made.extend(set_script_aside(self.recipe, layout));
        }
        let record = match (ended.status.success(), &ended.left_behind) {
            (false, _) => Err(Reason(format!("it failed with {}", ended.status))),
            (_, Some(_)) => Err("it left a process running".into()),
            (true, None) => self.record(watcher, milliseconds),
        };
        Ok(Finished { status: ended.status, record, left_behind: ended.left_behind })
    }

    fn path(&self, place: &shippy_unit::Place) -> PathBuf {
        self.here.layout.path(place).unwrap_or_default()
    }

    /// The program with its environment, and none of the recipe's arguments.
    fn command(&self) -> Command {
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
        Watcher { mut recorder, messages }: Watcher,
        milliseconds: u32,
    ) -> Result<Record, Reason> {
        if let Some(fault) = recorder.fault {
            return Err(fault);
        }
        if !recorder.preloaded {
            return Err(
                "it is statically linked, so its reads of variables cannot be observed".into()
            );
        }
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
        Collector {
            folder: &folder,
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
        if let Some(arguments) = self.recipe.arguments().filter(|_| !unproven.is_empty())
            && expansion::keeps_a_path(
                self.command(),
                &arguments,
                &paths_asked_for,
                layout,
                self.observation,
            )
        {
            traces.found.extend(unproven);
        }
        traces.found.into_iter().for_each(|read| recorder.note(read));
        result.linked_with = recorder.free_from_this_system(&folder, &result);
        Ok(Record { readings: recorder.settle()?, result })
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

/// As cargo sets it, for scripts and macros that are linked to shared Rust libraries.
fn library_path(recipe: &Recipe, toolchain: &str, layout: &Layout) -> String {
    let mut folders = vec![format!("{toolchain}/lib")];
    let host = recipe.variables.get("HOST").and_then(|host| host.0.parse::<FileName>().ok());
    folders.extend(host.map(|host| format!("{toolchain}/lib/rustlib/{host}/lib")));
    let searched = recipe
        .arguments()
        .map(|it| it.search_folders("dependency").filter_map(Rooted::place_in).collect::<Vec<_>>());
    folders.extend(
        searched
            .into_iter()
            .flatten()
            .filter_map(|place| Some(layout.path(&place)?.to_str()?.to_owned())),
    );
    folders.join(":")
}

/// The start of a failed run's messages, as much as is worth showing.
const COMPLAINT: usize = 2000;

/// Runs a recipe as the box does: with nothing but the given variables, and no network.
pub fn again(
    recipe: &Recipe,
    variables: &BTreeMap<String, Rooted>,
    layout: &Layout,
    preload: &Path,
    memo: &Memo,
    confine: &(dyn Fn() -> io::Result<()> + Sync),
) -> Result<Record, Reason> {
    let toolchain = layout.given(Root::Toolchain).ok_or("the run has no toolchain")?;
    let rustc = format!("{toolchain}/bin/rustc");
    let jobs = std::thread::available_parallelism().map_or(1, usize::from);
    let machines = [
        ("PATH", crate::image::PATH.into()),
        ("HOME", layout.given(Root::Home).ok_or("the run has no home")?.into()),
        ("LD_LIBRARY_PATH", library_path(recipe, toolchain, layout)),
        ("NUM_JOBS", jobs.to_string()),
        ("CARGO", format!("{toolchain}/bin/cargo")),
        ("RUSTC", rustc.clone()),
        ("RUSTDOC", format!("{toolchain}/bin/rustdoc")),
    ];
    let given = variables
        .iter()
        .chain(&recipe.variables)
        .filter(|(name, _)| !variables::belongs_to_machine(name));
    let given = given
        .filter(|(name, _)| variables::can_be_keyed(name))
        .map(|(name, value)| (name.as_str(), layout.expand(value)));
    let environment: Environment =
        given.chain(machines).map(|(name, value)| (name.into(), value.into())).collect();
    let execution = Execution {
        recipe,
        here: Surroundings { layout, environment: &environment, memo, base: recipe.directory.root },
        observation: Observation { preload, network: Network::Refused, confine },
        rustc: rustc.as_ref(),
        cosmetic: &[],
    };
    let mut complaint = Vec::new();
    let finished = execution.run(&mut |stream, bytes| {
        if stream == Stream::Stderr && complaint.len() < COMPLAINT {
            complaint.extend(bytes.iter().take(COMPLAINT));
        }
    });
    let finished = finished.map_err(|error| Reason(error.to_string()))?;
    finished.record.map_err(|reason| match finished.status.success() {
        true => reason,
        false => Reason(format!("{reason}: {:?}", String::from_utf8_lossy(&complaint))),
    })
}
