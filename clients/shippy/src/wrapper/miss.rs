//! Running a unit that no store has.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{ExitStatus, Stdio};

use shippy_observe::{Observer, PRELOAD, RunMode, Stream};
use shippy_record::{Execution, Finished, Remap, set_script_aside};
use shippy_unit::{Key, Record};

use super::stand_in::{hand_over, outliving_signals};
use super::{Ending, Work};
use crate::history::{Cause, MISSED, Outcome};
use crate::process;
use crate::protocol::Fault;
use crate::store::Origin;

/// How rustc tells cargo that an output is ready. Cargo takes the compiler's exit as the same news.
const ARTIFACT_NOTICE: &[u8] = br#"{"$message_type":"artifact""#;

impl Work<'_> {
    pub(super) fn miss(&self) -> Ending {
        let _busy = self.store.be_busy();
        self.claim_outputs();
        if self.is_edit() {
            self.cancel_priming();
            let (causes, earlier) = self.causes();
            let reason = match self.is_script() {
                true => "it was edited, so it runs with what it left in OUT_DIR and is not stored",
                false => "it was edited, so it is compiled incrementally and not stored",
            };
            let ending = self.unobserved(Outcome::Ran, reason.into());
            if ending.has_succeeded() {
                self.remember_edit(earlier);
            }
            return Ending { causes, ..ending };
        }
        let _lock = self.store.lock(self.recipe_digest);
        // Another build may have stored it since the first look.
        if let Some(ending) = self.local_hit() {
            return ending;
        }
        let (causes, _) = self.causes();
        let ending = self.run();
        if ending.causes.is_empty() { Ending { causes, ..ending } } else { ending }
    }

    fn run(&self) -> Ending {
        let reason = match self.run_on_box() {
            Some(Ok(ending)) => return ending,
            Some(Err(why)) => format!("{MISSED}, and did not run on the box: {why}"),
            None => MISSED.into(),
        };
        match self.observed() {
            Ok(finished) => self.keep(finished, &reason),
            Err(error) => {
                self.agent.warn(
                    Fault::Observing,
                    format_args!("{error}; units that miss run without being stored"),
                );
                self.unobserved(Outcome::Bypassed, error)
            }
        }
    }

    /// An error means that nothing was started.
    pub(super) fn observed(&self) -> Result<Finished, String> {
        if self.unit.recipe.outputs().stem.is_none() {
            // A clean build gives a script an empty folder.
            let emptied = self.unit.outputs_folder().and_then(|folder| folder.empty());
            emptied.map_err(|error| format!("cannot empty a script's output folder: {error}"))?;
        }
        let (library, preload) = process::memory_file(PRELOAD)
            .map_err(|error| format!("reads cannot be observed here: {error}"))?;
        let execution = Execution {
            recipe: &self.unit.recipe,
            here: self.here(),
            observer: Observer {
                preload: &preload,
                is_sandboxed: false,
                mode: RunMode::Build,
                hash_seed: fastrand::i64(..),
                confine: &|| Ok(()),
            },
            rustc: &self.unit.rustc,
            unkeyed_arguments: &self.unit.unkeyed_arguments,
        };
        let mut echo = |stream, bytes: &[u8]| {
            let _ = match stream {
                Stream::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
                // A dependent can run on the box only once this unit is there.
                Stream::Stderr if self.session.exec.is_some() => bytes
                    .split_inclusive(|&byte| byte == b'\n')
                    .filter(|line| !line.starts_with(ARTIFACT_NOTICE))
                    .try_for_each(|line| io::stderr().write_all(line)),
                Stream::Stderr => io::stderr().write_all(bytes),
            };
        };
        let has_company = self.has_another_writer();
        let finished = outliving_signals(&library, || execution.run(&mut echo));
        let mut finished = finished.map_err(|error| error.to_string())?;
        if has_company && finished.record.is_ok() {
            finished.record =
                Err("a process of an earlier build was still writing its outputs".into());
        }
        Ok(self.run_again_if_affordable(&execution, finished))
    }

    pub(super) fn keep(
        &self,
        Finished { status, record, second_run, left_behind }: Finished,
        reason: &str,
    ) -> Ending {
        if let Some(listener) = left_behind {
            hand_over(listener);
        }
        let unstored = |why: &str| Ending {
            // It would have run, whatever else had changed.
            causes: Vec::from_iter(
                status.success().then(|| Cause::Own(format!("it cannot be stored: {why}"))),
            ),
            ..Ending::new(Ok(status), Outcome::Ran, format!("not stored: {why}"))
        };
        let record = match record {
            Ok(record) => record,
            Err(reason) => return unstored(&reason.0),
        };
        let key = Key::new(self.recipe_digest, &record.readings);
        match self.unless_faulty(Fault::LocalStore, self.store(key, &record)) {
            Some(()) => {
                second_run.into_iter().for_each(|it| self.put_off(it, &record));
                self.ending(Outcome::Ran, Origin::Here, reason, key, &record)
            }
            None => unstored("the local store could not take it"),
        }
    }

    fn store(&self, key: Key, Record { readings, result }: &Record) -> anyhow::Result<()> {
        self.store.ingest(&self.unit.path(&self.unit.recipe.outputs().folder), result)?;
        self.store.insert(self.recipe_digest, readings.manifest(), key, result, Origin::Here)
    }

    /// Runs cargo's own command. Its messages can still name remapped sources of its dependencies.
    fn unobserved(&self, outcome: Outcome, reason: String) -> Ending {
        let remap = Remap::new(&self.unit.recipe, &self.unit.layout);
        let mut command = self.call.plain();
        command.args(remap.for_quoting_in_an_edit());
        let status = command.stderr(Stdio::piped()).spawn().and_then(|mut child| {
            for line in
                child.stderr.take().into_iter().flat_map(|pipe| BufReader::new(pipe).split(b'\n'))
            {
                let mut line = String::from_utf8_lossy(&line?).into_owned() + "\n";
                remap.undo(&mut line);
                io::stderr().write_all(line.as_bytes())?;
            }
            child.wait()
        });
        if status.as_ref().is_ok_and(ExitStatus::success) {
            set_script_aside(&self.unit.recipe, &self.unit.layout);
        }
        Ending::new(status, outcome, reason)
    }
}
