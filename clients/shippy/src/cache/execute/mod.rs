//! Running a unit: on the box, here under observation, or with cargo's own command.

pub mod leftovers;
mod on_box;
pub mod second_run;
mod test_run;
mod verify;
mod writers;

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::sync::atomic::Ordering;

use shippy_inputs::FileView;
use shippy_observe::{Observer, PRELOAD, RunMode, Stream};
use shippy_record::{Execution, Finished, FinishedEdit, Remap, rename_compiled_script};
use shippy_unit::{Reason, UnitKind, UnitResult};

use super::edits::Edits;
use super::record::{has_same_files, record, record_known};
use super::{Completed, Context, Hit, Lookup, Miss, Product, Unit};
use super::{deferred, lookup, serve};
use crate::{history::Outcome, local::RunLock, logging::OrLog, process, report::Fault};
pub use test_run::{TestOutcome, run_test};
use writers::OutputsGuard;

/// How rustc tells cargo that an output is ready. Cargo takes the compiler's exit to mean the same.
const ARTIFACT_NOTICE: &[u8] = br#"{"$message_type":"artifact""#;

/// A unit that has missed and holds its locks. Its earlier outputs are still as they were.
pub struct PendingRun<'a> {
    cx: &'a Context<'a>,
    unit: &'a Unit,
    pub miss: Miss,
    pub is_edit: bool,
    outputs: OutputsGuard,
    _lock: Option<RunLock>,
}

/// A run under observation, after any second run that was worth making at once.
pub struct Observed {
    pub finished: Finished,
    /// Why the second run that was tried showed nothing.
    pub second_run_failure: Option<String>,
}

pub enum Resolution<'a> {
    Completed(Box<Completed>),
    MustRun(PendingRun<'a>),
}

/// For a miss, waits for any other build that is running the same unit, and looks again.
pub fn resolve<'a>(cx: &'a Context, unit: &'a Unit, lookup: Lookup) -> Resolution<'a> {
    let (hit, miss) = match lookup {
        Lookup::Hit(hit) if !cx.session.verify => {
            return Resolution::Completed(serve(cx, unit, *hit).into());
        }
        Lookup::Hit(hit) => (Some(*hit), Miss::default()),
        Lookup::Miss(miss) => (None, miss),
    };
    let outputs = OutputsGuard::take(&cx.store, unit);
    if let Some(completed) = hit.and_then(|hit| accept(cx, unit, &outputs, hit)) {
        return Resolution::Completed(completed.into());
    }
    let (is_edit, mut _lock) = (unit.is_edit(), None);
    if !is_edit {
        _lock = cx.store.lock(unit.id);
        // Another build may have stored the unit since the look-up.
        let hit = lookup::in_local_store(cx, unit);
        if let Some(completed) = hit.and_then(|hit| accept(cx, unit, &outputs, hit)) {
            return Resolution::Completed(completed.into());
        }
    }
    Resolution::MustRun(PendingRun { cx, unit, miss, is_edit, outputs, _lock })
}

/// Runs a unit that must run here even if it has a result.
pub fn run_anyway(cx: &Context, unit: &Unit, miss: Miss) -> Completed {
    let outputs = OutputsGuard::take(&cx.store, unit);
    PendingRun { cx, unit, miss, is_edit: false, outputs, _lock: None }.execute()
}

/// `None` if verifying has overwritten the hit's files, and they cannot be restored.
fn accept(cx: &Context, unit: &Unit, outputs: &OutputsGuard, hit: Hit) -> Option<Completed> {
    match cx.session.verify {
        true => verify::verify(cx, unit, outputs, hit),
        false => Some(serve(cx, unit, hit)),
    }
}

impl PendingRun<'_> {
    pub fn execute(self) -> Completed {
        let Self { cx, unit, ref outputs, .. } = self;
        if self.is_edit {
            let reason = match unit.recipe.kind() {
                UnitKind::Compile | UnitKind::Test => Reason::EditedCrate,
                UnitKind::Script => Reason::EditedScript,
                UnitKind::Doc | UnitKind::Site => Reason::EditedSite,
            };
            let status = run_edit(cx, unit, &self.miss);
            return Completed::new(Outcome::Ran, status, Product::Edited, vec![reason]);
        }
        let known = self.miss.on_box.map(|record| *record);
        let mut reasons = vec![if known.is_some() { Reason::QuickerToRun } else { Reason::Missed }];
        let remote = known.is_none().then(|| on_box::run(cx, unit)).flatten();
        match remote.map(|run| run.map(|hit| accept(cx, unit, outputs, hit))) {
            Some(Ok(Some(completed))) => return completed,
            Some(Err(why)) => reasons.push(Reason::NotRunOnBox(why.0)),
            Some(Ok(None)) | None => {}
        }
        reasons.extend(self.miss.has_other_key.then_some(Reason::OtherKeyOnBox));
        if !deferred::provide_for_run(cx, unit) {
            return Completed::new(Outcome::Ran, abandoned(), Product::Unstored, reasons);
        }
        let expected = known.as_ref().map(|record| &record.result);
        match run_observed(cx, unit, outputs, expected) {
            Ok(_) if cx.is_abandoned.load(Ordering::Relaxed) => {
                if unit.recipe.policy().owns_output_folder {
                    unit.outputs_folder()
                        .and_then(|it| it.empty())
                        .or_log("cannot remove a partial result");
                }
                Completed::new(Outcome::Ran, abandoned(), Product::Unstored, reasons)
            }
            Ok(observed) => match known {
                Some(known) => record_known(cx, unit, observed, known),
                None => record(cx, unit, observed, reasons),
            },
            Err(why) => {
                let text = format_args!("{why}; units that miss run without being stored");
                cx.link.warn(Fault::Observing, text);
                let (status, reasons) = (run_unobserved(cx, unit), vec![Reason::Bypassed(why)]);
                Completed::new(Outcome::Bypassed, status, Product::Unstored, reasons)
            }
        }
    }
}

/// The options for observing a run on this machine, where there is no sandbox.
pub fn observer(preload: &Path, hash_seed: i64) -> Observer<'_> {
    Observer { preload, is_sandboxed: false, mode: RunMode::Build, hash_seed, confine: &|| Ok(()) }
}

/// The status of a unit that did not run, because its build is starting again.
pub fn abandoned() -> io::Result<ExitStatus> {
    Ok(ExitStatus::from_raw(1 << 8))
}

/// A run that makes the `expected` files needs no second run. An error means that nothing was started.
fn run_observed(
    cx: &Context,
    unit: &Unit,
    outputs: &OutputsGuard,
    expected: Option<&UnitResult>,
) -> Result<Observed, String> {
    if unit.recipe.policy().owns_output_folder {
        let emptied = unit.outputs_folder().and_then(|folder| folder.empty());
        emptied.map_err(|error| format!("cannot empty a script's output folder: {error}"))?;
    }
    let (library, preload) = process::memory_file(PRELOAD)
        .map_err(|error| format!("reads cannot be observed here: {error}"))?;
    let execution = execution(cx, unit, &preload);
    let mut echo = |stream, bytes: &[u8]| echo(cx, stream, bytes);
    let has_another_writer = outputs.has_another_writer(cx.call, unit);
    let finished = leftovers::outliving_signals(&library, || execution.run(&mut echo));
    let mut finished = finished.map_err(|error| error.to_string())?;
    if has_another_writer && finished.record.is_ok() {
        finished.record = Err("a process of an earlier build was still writing its outputs".into());
    }
    let is_expected = expected.is_some_and(|it| has_same_files(&finished, it));
    let make_second = || second_run::make_if_worthwhile(cx, unit, &execution, &mut finished);
    let second_run_failure = (!is_expected).then(make_second).flatten();
    Ok(Observed { finished, second_run_failure })
}

fn execution<'a>(cx: &'a Context, unit: &'a Unit, preload: &'a Path) -> Execution<'a> {
    Execution {
        recipe: &unit.recipe,
        here: cx.build_context(unit),
        observer: observer(preload, fastrand::i64(..)),
        rustc: &unit.rustc,
        unkeyed_arguments: &unit.unkeyed_arguments,
    }
}

fn echo(cx: &Context, stream: Stream, bytes: &[u8]) {
    // A dependent can run on the box only once this unit is there, so it must not start early.
    if stream == Stream::Stderr && cx.session.exec.is_some() {
        let lines = bytes.split_inclusive(|&byte| byte == b'\n');
        lines
            .filter(|line| !line.starts_with(ARTIFACT_NOTICE))
            .for_each(|line| pass_on(stream, line));
    } else {
        pass_on(stream, bytes);
    }
}

fn pass_on(stream: Stream, bytes: &[u8]) {
    let written = match stream {
        Stream::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        Stream::Stderr => io::stderr().write_all(bytes),
    };
    written.or_log("cannot pass a unit's output to cargo");
}

/// Runs an edited unit with cargo's own arguments. A crate is observed where that can be done cheaply.
fn run_edit(cx: &Context, unit: &Unit, miss: &Miss) -> io::Result<ExitStatus> {
    let Some((edits, state)) = Edits::of(cx, unit).zip(unit.incremental.as_ref()) else {
        return run_unobserved(cx, unit);
    };
    if !deferred::provide_everything(cx.session, cx.link) {
        return abandoned();
    }
    let state = cx.store.memo.real_path(cx.call.directory.join(state));
    let preload = edits.is_worth_observing().then(|| process::memory_file(PRELOAD));
    let observed = preload.and_then(|it| it.or_log("cannot observe an edit")).and_then(
        |(library, preload)| {
            let mut echo = |stream, bytes: &[u8]| echo(cx, stream, bytes);
            let run = || {
                execution(cx, unit, &preload).run_edit(
                    cx.call.compiler_arguments(),
                    &state,
                    &mut echo,
                )
            };
            leftovers::outliving_signals(&library, run).or_log("cannot observe an edit")
        },
    );
    let (status, edit, cost) = match observed {
        Some(FinishedEdit { status, edit, cost, left_behind }) => {
            left_behind.into_iter().for_each(leftovers::hand_over);
            (status, edit.or_log("an edit cannot be stored"), Some(cost))
        }
        None => (run_plainly(cx, unit)?, None, None),
    };
    if status.success() {
        edits.note_run(edit, cost, &miss.candidates).or_log("cannot record an edit");
    }
    Ok(status)
}

fn run_unobserved(cx: &Context, unit: &Unit) -> io::Result<ExitStatus> {
    match deferred::provide_everything(cx.session, cx.link) {
        true => run_plainly(cx, unit),
        false => abandoned(),
    }
}

/// Runs cargo's own command. Its messages can still name remapped sources of its dependencies.
fn run_plainly(cx: &Context, unit: &Unit) -> io::Result<ExitStatus> {
    let remap = Remap::new(&unit.recipe, &unit.layout);
    let mut command = cx.call.plain();
    let mut child =
        command.args(remap.incremental_remap_option()).stderr(Stdio::piped()).spawn()?;
    for line in child.stderr.take().into_iter().flat_map(|pipe| BufReader::new(pipe).split(b'\n')) {
        let mut line = String::from_utf8_lossy(&line?).into_owned() + "\n";
        remap.undo(&mut line);
        io::stderr().write_all(line.as_bytes())?;
    }
    let status = child.wait()?;
    if status.success() {
        rename_compiled_script(&unit.recipe, &unit.layout);
    }
    Ok(status)
}
