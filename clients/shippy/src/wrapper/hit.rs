//! Verdict a unit's result, here or on the box, and putting it in place.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::process::ExitStatus;

use anyhow::{Context, Result, ensure};
use shippy_inputs::own_umask;
use shippy_messages::http::{Candidate, Candidates, Found};
use shippy_record::{named_variables, real_dep_info};
use shippy_unit::{Key, Mode, Read, Readings, Record, Root, UnitResult, Value};

use super::{Ending, Work};
use crate::history::Outcome;
use crate::protocol::{Fault, Foreseen, Request};
use crate::store::{Origin, OutputModes};

impl Work<'_> {
    /// Turns a fault into a warning and a miss.
    pub(super) fn unless_faulty<T>(&self, fault: Fault, attempt: Result<T>) -> Option<T> {
        attempt.inspect_err(|error| self.agent.warn(fault, format_args!("{error:#}"))).ok()
    }

    pub(super) fn local_hit(&self) -> Option<Ending> {
        let manifests =
            self.unless_faulty(Fault::LocalStore, self.store.manifests(self.recipe_digest))?;
        manifests.iter().find_map(|(manifest, _)| {
            let readings = self.here().readings(manifest).ok().filter(|it| self.vouches_for(it))?;
            let key = Key::new(self.recipe_digest, &readings);
            let (result, origin) =
                self.unless_faulty(Fault::LocalStore, self.store.result(key))??;
            self.unless_faulty(Fault::LocalStore, self.check(&result))?;
            self.unless_faulty(Fault::LocalStore, self.restore(&result))?.then_some(())?;
            self.serve(Outcome::Local, origin, key, &Record { readings, result })
        })
    }

    pub(super) fn box_hit(&self) -> Option<Ending> {
        self.remote?;
        self.foreseen_hit().or_else(|| {
            let found: Candidates =
                self.agent.ask(&Request::Lookup { recipe: self.recipe_digest })?;
            found.candidates.into_iter().find_map(|candidate| self.fetch(candidate, Outcome::Box))
        })
    }

    fn foreseen_hit(&self) -> Option<Ending> {
        // No plan has what is being edited.
        let asked =
            (!self.is_edit()).then_some(Request::Foreseen { recipe: self.recipe_digest })?;
        let Foreseen { hint, found: Found { manifest, result } } = self.agent.ask(&asked)?;
        let candidate = Candidate { manifest, hints: vec![hint] };
        let mut ending = self.take(candidate, Outcome::Box, |_| Some(result))?;
        ending.sharing.iter_mut().for_each(|sharing| sharing.trace.is_news = false);
        Some(ending)
    }

    /// Fetches the result that a manifest from the box leads to here, if it has one.
    pub(super) fn fetch(&self, candidate: Candidate, outcome: Outcome) -> Option<Ending> {
        let area = self.unit.recipe.outputs().clone();
        self.take(candidate, outcome, |key| self.agent.ask(&Request::Fetch { key, area }))
    }

    fn take(
        &self,
        candidate: Candidate,
        outcome: Outcome,
        result_of: impl FnOnce(Key) -> Option<UnitResult>,
    ) -> Option<Ending> {
        // No honest result rests on something private, and a key could confirm a guess at it.
        let readings = self.here().shareable_readings(&candidate.manifest)?;
        self.vouches_for(&readings).then_some(())?;
        let key = Key::new(self.recipe_digest, &readings);
        candidate.hints.contains(&key.hint()).then_some(())?;
        let result = result_of(key)?;
        self.unless_faulty(
            Fault::Box,
            self.check(&result).context("refused a result from the box"),
        )?;
        self.unless_faulty(Fault::LocalStore, self.restore(&result))?.then_some(())?;
        let kept =
            self.store.insert(self.recipe_digest, candidate.manifest, key, &result, Origin::Box);
        self.unless_faulty(Fault::LocalStore, kept);
        self.serve(outcome, Origin::Box, key, &Record { readings, result })
    }

    /// Of what the first release stored, only plain compilations stand: those that need no second run, and
    /// no real path.
    fn vouches_for(&self, readings: &Readings) -> bool {
        let needs_its_path = |read: &Read| {
            let source = read.place().filter(|it| it.root != Root::Toolchain && !it.is_system());
            source.is_some_and(|it| {
                shippy_record::may_use_its_path(&self.unit.path(it), &self.store.memo)
            })
        };
        readings.0.contains_key(&Read::Preloads)
            || !readings.hold_foreign_code()
                && shippy_record::is_plain(&self.unit.recipe)
                && shippy_record::Remap::applies_to(&self.unit.recipe)
                && !readings.0.keys().any(needs_its_path)
                && self.here().value(&Read::Preloads) == Ok(Value::Absent)
    }

    /// The record's files have been restored.
    fn serve(&self, outcome: Outcome, origin: Origin, key: Key, record: &Record) -> Option<Ending> {
        let spared_seconds = f64::from(record.result.milliseconds) / 1000.0;
        let ending = || Ending { spared_seconds, ..self.ending(outcome, origin, "", key, record) };
        match self.session.verify {
            true => self.verify(&record.result, ending),
            false => Some(self.replay(&record.result, ending())),
        }
    }

    /// Whatever led to a result, it must be this unit's and agree with this machine's variables.
    fn check(&self, result: &UnitResult) -> Result<()> {
        result.fits(self.unit.recipe.outputs())?;
        let dep_info =
            result.dep_info.as_ref().map(|text| self.unit.layout.expand(text)).unwrap_or_default();
        for (name, value) in named_variables(&dep_info) {
            ensure!(
                self.here().variable(&name) == value.as_deref().map(OsStr::new),
                "it was built with another value of {name:?}"
            );
        }
        Ok(())
    }

    /// `None` if a rule cannot tell an output's mode here, as when the inputs that it may be from differ.
    fn modes<'r>(&self, result: &'r UnitResult) -> Option<OutputModes<'r>> {
        let mut modes = OutputModes::new();
        let umask = if result.modes.is_empty() { Mode::default() } else { own_umask().ok()? };
        for rule in &result.modes {
            let mut copied = rule.sources.iter().map(|source| {
                rule.mode(Some(Mode::of(self.unit.path(source).metadata().ok()?.mode())), umask)
            });
            let mode = copied.next().unwrap_or_else(|| rule.mode(None, umask))?;
            copied.all(|other| other == Some(mode)).then_some(())?;
            modes.extend(rule.outputs.iter().map(|output| (output, mode)));
        }
        Some(modes)
    }

    /// False if the result has lost a blob, or cannot be used here.
    pub(super) fn restore(&self, result: &UnitResult) -> Result<bool> {
        if self.would_discard_work(result) {
            return Ok(false);
        }
        let (Some(modes), true) = (self.modes(result), self.store.holds_all(result)?) else {
            return Ok(false);
        };
        let folder = self
            .unit
            .outputs_folder()
            .context("cannot restore through a link in the target directory")?;
        let Some((name, text)) =
            self.unit.recipe.outputs().dep_info().zip(result.dep_info.as_ref())
        else {
            folder.empty().context("cannot empty a script's output folder")?;
            let restored = self.store.restore(&folder, result, &modes).and_then(|is_whole| {
                for (path, text) in shippy_record::restored_rules(result, &self.unit.layout) {
                    // The lists of headers are not restored. With makefiles that are newer than the objects, make compiles each again.
                    folder.open(&path.parent().unwrap_or_default())?.write(
                        path.name(),
                        false,
                        |file| {
                            file.write_all(text.as_bytes())?;
                            file.set_modified(std::time::SystemTime::now())
                        },
                    )?;
                }
                Ok(is_whole)
            });
            // The script must not take a part of a result for its own earlier work.
            if !matches!(restored, Ok(true)) {
                let _ = folder.empty();
            }
            return restored;
        };
        let is_whole = self.store.restore(&folder, result, &modes)?;
        if is_whole {
            let text = real_dep_info(&self.unit.layout, text);
            folder
                .write(&name, false, |file| file.write_all(text.as_bytes()))
                .with_context(|| format!("cannot write {name}"))?;
        }
        Ok(is_whole)
    }

    /// Comes last: one of the messages tells cargo that dependents can start.
    pub(super) fn replay(&self, result: &UnitResult, ending: Ending) -> Ending {
        let [stdout, stderr] =
            [&result.stdout, &result.stderr].map(|it| self.unit.layout.expand(it));
        let printed = self.call.print(&stdout, &stderr);
        Ending { status: printed.map(|()| ExitStatus::default()), ..ending }
    }
}
