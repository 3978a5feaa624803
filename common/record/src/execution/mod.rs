//! One run of a recipe, from its command to its record.

mod argument_file;
mod edit;
mod expansion;
mod messages;
mod outputs;
mod record;
mod sandboxed;
mod site;
mod temporary_files;
mod test_run;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use shippy_inputs::{BuildContext, Layout, Uncacheable};
use shippy_observe::{
    Access, Event, EventSink, Listener, ObserveError, Observer, RunMode, Stream,
    stable_names_variable,
};
use shippy_unit::{Action, Driver, OutputArea, Read, Recipe, Record, UnitKind};

use crate::own_path::{self, PathUse};
use crate::reads::Recorder;
use crate::second_run::{Outcome, Scope};
use crate::{Remap, SecondRun};
pub use argument_file::ArgumentFile;
pub use edit::{Edit, FinishedEdit, ObservingCost};
use messages::{Echo, Messages};
use record::Cost;
pub use sandboxed::Sandboxed;
pub use site::archive_site;
pub use test_run::{FinishedTest, Surroundings};

/// How many chunks of output are buffered while a compilation may still be restarted.
const MAX_BUFFERED: usize = 64;

#[derive(Clone, Copy)]
pub struct Execution<'a> {
    pub recipe: &'a Recipe,
    pub here: BuildContext<'a>,
    pub observer: Observer<'a>,
    /// The real compiler. It is the toolchain root's `bin/rustc` where there is such a root.
    pub rustc: &'a Path,
    /// Arguments that the recipe omits: the width of messages, and the user's remapping options, of which the
    /// recipe has only the effect on the roots.
    pub unkeyed_arguments: &'a [String],
}

pub struct Finished {
    pub status: ExitStatus,
    /// What to store, or why nothing is.
    pub record: Result<Record, Uncacheable>,
    /// Present if the record needs a second run. Until then its key covers all that the run could learn.
    pub second_run: Option<SecondRun>,
    /// See [`crate::Verdict`].
    pub reproduced: Option<Record>,
    /// See [`shippy_observe::RunExit`].
    pub left_behind: Option<Listener>,
    /// What rustdoc made, as paths from its output folder.
    pub pages: Vec<PathBuf>,
}

struct RunSink<'a, 'e> {
    recorder: Recorder<'a>,
    messages: Messages<'a, 'e>,
    path_use: PathUse<'a>,
    /// Output that is withheld because the compilation may be restarted, and would print it again.
    buffered: Vec<(Stream, Vec<u8>)>,
    events: usize,
}

impl EventSink for RunSink<'_, '_> {
    fn event(&mut self, event: Event) {
        self.events += 1;
        if let Event::Path { path, access, .. } = &event {
            if !self.recorder.is_library_search(path, *access) {
                self.recorder.context.files.before_access(path, *access == Access::List);
            }
            self.path_use.on_access(path, *access);
        }
        // A server can read files on the run's behalf.
        let may_hide_reads = match &event {
            Event::Path { path, access: Access::Connect, .. } => path.exists(),
            other => matches!(other, Event::Network | Event::Unobservable(_)),
        };
        if may_hide_reads {
            self.recorder.context.files.before_unseen_access();
        }
        self.recorder.event(event);
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        self.buffered.push((stream, bytes.into()));
        let is_due =
            self.path_use.is_decided() || bytes.is_empty() || self.buffered.len() > MAX_BUFFERED;
        if is_due && !self.path_use.is_found {
            self.buffered.drain(..).for_each(|(stream, bytes)| self.messages.take(stream, &bytes));
        }
    }

    fn wants_restart(&self) -> bool {
        self.path_use.is_found
    }

    fn is_unstorable(&self) -> bool {
        self.recorder.failure.is_some()
    }
}

impl Execution<'_> {
    /// A script's output directory must be empty.
    pub fn run(&self, echo: Echo) -> Result<Finished, ObserveError> {
        self.run_with(Remap::new(self.recipe, self.here.layout), true, echo)
    }

    fn run_with(
        &self,
        remap: Remap,
        may_write_sources: bool,
        echo: Echo,
    ) -> Result<Finished, ObserveError> {
        let layout = self.here.layout;
        let mut command = self.command();
        let mut recorder = self.recorder();
        recorder.may_write_sources = may_write_sources;
        recorder.remaps_standard_library =
            self.recipe.policy().runs_compiler && remap.standard_library().is_some();
        recorder.path(command.get_program().as_ref(), Access::Execute, true, std::process::id());
        let messages =
            Messages::new(self.recipe.policy().runs_compiler.then_some(&remap), &mut *echo);
        if let Action::Compile { arguments, .. } = &self.recipe.action {
            // Of several remappings the last wins.
            command
                .args(remap.for_rustc())
                .args(self.unkeyed_arguments)
                .args(arguments.iter().map(|it| layout.expand(it)));
        }
        remap.real_roots().for_each(|root| recorder.note(Read::Location(root)));
        let for_c = remap.for_c(own_path::can_remap_c_macros(self.recipe, self.here));
        let mut sink = RunSink {
            events: 0,
            recorder,
            messages,
            path_use: PathUse::new(self, &remap),
            buffered: Vec::new(),
        };
        let (start, cpu_before) = (Instant::now(), children_cpu_time());
        let ended = self.observe(command, &for_c, &mut sink)?;
        if sink.path_use.is_found {
            drop(sink);
            return self.run_with(remap.turned_off(), may_write_sources, echo);
        }
        let cost = Cost { elapsed: start.elapsed(), cpu: children_cpu_time() - cpu_before };
        if ended.status.success() {
            sink.recorder.created.extend(rename_compiled_script(self.recipe, layout));
        }
        let pages = sink.recorder.pages.iter().flat_map(|it| it.made.clone()).collect();
        let is_repeat = self.observer.mode != RunMode::Build;
        let recorded = match (ended.status.success(), &ended.left_behind) {
            (false, _) => Err(sink
                .recorder
                .failure
                .filter(|_| is_repeat)
                .unwrap_or_else(|| Uncacheable(format!("it failed with {}", ended.status)))),
            (_, Some(_)) => Err("it left a process running".into()),
            (true, None) => self.record(sink.recorder, &sink.messages, &remap, cost),
        };
        let (record, second_run) = match recorded {
            Ok((record, second_run)) => (Ok(record), second_run),
            Err(reason) => (Err(reason), None),
        };
        let (status, left_behind) = (ended.status, ended.left_behind);
        Ok(Finished { status, record, second_run, reproduced: None, left_behind, pages })
    }

    /// Reruns the given scope of the unit, for comparison.
    pub(crate) fn repeat(
        &self,
        scope: Scope,
        has_stable_names: bool,
        has_own_sources: bool,
    ) -> Result<Outcome, Uncacheable> {
        if scope == Scope::Expansion {
            return self.expansion(has_stable_names);
        }
        if self.recipe.kind() == UnitKind::Doc {
            return Err(
                "rustdoc's pages cannot be compared, and only its macros can run again".into()
            );
        }
        let finished = self.run_with(
            Remap::new(self.recipe, self.here.layout),
            has_own_sources,
            &mut |_, _| (),
        );
        let finished = finished.map_err(|error| Uncacheable(error.to_string()))?;
        let Record { readings, result } = finished.record?;
        let (probes, leftovers) =
            finished.second_run.map(|it| (it.probes, it.leftovers)).unwrap_or_default();
        Ok(Outcome { readings, result, probes, leftovers, expansion: None })
    }

    fn path(&self, place: &shippy_unit::Place) -> PathBuf {
        self.here.layout.path(place).unwrap_or_default()
    }

    fn recorder(&self) -> Recorder<'_> {
        Recorder::new(self.recipe, self.here, self.observer.preload)
    }

    /// The program with its environment. A compiler has none of the recipe's arguments yet.
    pub(crate) fn command(&self) -> Command {
        let mut command = match &self.recipe.action {
            Action::Compile { driver, .. } => compiler(self.rustc, *driver),
            Action::Script { program } => Command::new(self.path(program)),
            Action::Test { runner, program, arguments } => {
                self.test_command(runner, program, arguments)
            }
            Action::Site(_) => unreachable!("a site is run one crate at a time"),
            Action::Doctest { arguments } | Action::Doc { arguments } => {
                let mut rustdoc = Command::new(self.rustc.with_file_name("rustdoc"));
                rustdoc.args(arguments.iter().map(|it| self.here.layout.expand(it)));
                rustdoc
            }
        };
        command
            .current_dir(self.path(&self.recipe.directory))
            .env_clear()
            .envs(self.here.environment)
            .env_remove(stable_names_variable());
        if self.recipe.kind() == UnitKind::Doc {
            let remap = Remap::new(self.recipe, self.here.layout);
            command.env(stable_names_variable(), remap.for_rustdoc());
        }
        command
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

/// If the recipe has just compiled a build script, renames it to [`OutputArea::SCRIPT`].
pub fn rename_compiled_script(recipe: &Recipe, layout: &Layout) -> Option<PathBuf> {
    let folder = layout.path(&recipe.outputs().folder)?;
    let aside = folder.join(OutputArea::SCRIPT);
    fs::rename(folder.join(recipe.compiled_script()?), &aside).ok().map(|()| aside)
}

/// The processor time of all the children that this process has waited for.
fn children_cpu_time() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).ok();
    let micros = usage.map_or(0, |it| (it.user_time() + it.system_time()).num_microseconds());
    Duration::from_micros(micros.cast_unsigned())
}
