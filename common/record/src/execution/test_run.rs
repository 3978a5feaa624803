//! A test's run. Its result is that it passed, with what it printed.
//!
//! Observing must not change a test. So a test is killed before any call that would keep it from being stored,
//! and its caller runs it again plainly. Up to then it has had no effect but its temporary files.
//!
//! nextest runs each test beside others, and under a time limit. There a test that is late, or whose temporary
//! files others may share, goes on under observation unless that would change it.

use std::io::PipeReader;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use shippy_inputs::{Uncacheable, names::is_keyed_by_value};
use shippy_observe::{
    Access, Event, EventSink, Interaction, ObserveError, Observer, RunMode, Stream,
};
use shippy_unit::{Action, Place, Read, Record, Rooted, Surrounding, UnitResult, Value, variables};

use super::messages::{Echo, Messages};
use super::record::MIN_SECRET_BYTES;
use super::temporary_files::TemporaryFiles;
use super::{Execution, Finished};
use crate::reads::{Recorder, programs};

/// For this long a test's output is held back, so that a new start does not print it twice.
const TRIAL_TIME: Duration = Duration::from_secs(1);
/// Instrumented code reads this variable, to learn where its counters go.
const COVERAGE_VARIABLE: &str = "LLVM_PROFILE_FILE";
const INPUT_PATHS: [&str; 3] = ["/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"];

/// What a test would have around it, if it were not observed.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    /// Which of [`Surrounding::Input`] and [`Surrounding::Terminal`] it would have.
    pub present: &'a [Surrounding],
    /// Kills all its processes.
    pub kill: &'a dyn Fn(),
}

pub struct FinishedTest {
    pub finished: Finished,
    /// Whether the run was killed, and the test has yet to run. `finished.record` says why.
    pub must_restart: bool,
    /// See [`shippy_observe::RunExit`].
    pub open_streams: Vec<(PipeReader, Stream)>,
}

struct TestSink<'a, 'e> {
    recorder: Recorder<'a>,
    messages: Messages<'a, 'e>,
    echo: Echo<'e>,
    surroundings: Surroundings<'a>,
    start: Instant,
    /// `None` once the output is being passed on.
    held: Option<Vec<(Stream, Vec<u8>)>>,
    restart: Option<Uncacheable>,
    temporary: TemporaryFiles,
    /// The text of the test's program, under nextest.
    program_text: Option<Vec<u8>>,
    /// Whether it has made a temporary file whose name is fixed, so that other tests may be using it.
    has_shared_file: bool,
}

/// Whether starting this program gives privileges, which no observed process can gain.
fn is_privileged(program: &Path) -> bool {
    let has_capabilities =
        || rustix::fs::getxattr(program, "security.capability", &mut [0u8; 0]).is_ok();
    program
        .metadata()
        .is_ok_and(|it| it.is_file() && (it.mode() & 0o6000 != 0 || has_capabilities()))
}

impl TestSink<'_, '_> {
    /// What the test is about to do, if that rules out observing it although it would not for a script.
    fn conflict(&self, event: &Event) -> Option<&'static str> {
        let context = self.recorder.context;
        // rustc asks how wide a warning may be. A test that starts it may look at that warning.
        let compiles_doc_test = |thread| {
            matches!(self.recorder.recipe.action, Action::Doctest { .. })
                && programs::is_first_compiler(thread, context)
        };
        Some(match event {
            Event::Interaction { with: Interaction::Seccomp, .. } => "it used seccomp",
            Event::Interaction { with: Interaction::Tracing, .. } => "it used ptrace",
            Event::Path { path, access: Access::Execute, .. } if is_privileged(path) => {
                "it started a program that gains privileges"
            }
            // bash opens it as it starts.
            Event::Path { path, thread, .. }
                if path.as_os_str() == "/dev/tty"
                    && !programs::is_shell(*thread, context.files)
                    && !compiles_doc_test(*thread) =>
            {
                "it used its terminal"
            }
            Event::Variable { name, .. } if name == COVERAGE_VARIABLE => "it measures coverage",
            _ if self.temporary.is_full() => "it made too many temporary files",
            _ => return None,
        })
    }

    /// Whether it has used a stream that is not as it would be under cargo.
    fn missing_stream(&self) -> Option<&'static str> {
        let used = &self.recorder.test.as_ref()?.used_streams;
        Some(match self.surroundings.present.iter().find(|it| used.contains(it))? {
            Surrounding::Input => "it read its standard input",
            _ => "it asked for its terminal",
        })
    }

    fn on_path(&mut self, path: &Path, access: Access, thread: u32) {
        if access == Access::Read && INPUT_PATHS.iter().any(|it| path.as_os_str() == *it) {
            self.recorder.event(Event::Interaction { with: Interaction::Input, thread });
        }
        if self.recorder.failure.is_none() && self.temporary.on_access(path, access) {
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            let is_fixed = |text: &Vec<u8>| memchr::memmem::find(text, name).is_some();
            self.has_shared_file |= self.recorder.is_temporary(path)
                && !self.recorder.is_created(path)
                && self.program_text.as_ref().is_some_and(is_fixed);
        }
    }

    fn pass_on_held_output(&mut self) {
        for (stream, bytes) in self.held.take().into_iter().flatten() {
            (self.echo)(stream, &bytes);
        }
    }
}

impl EventSink for TestSink<'_, '_> {
    fn event(&mut self, event: Event) {
        if self.restart.is_some() {
            return;
        }
        let conflict = self.conflict(&event);
        if let Event::Path { path, access, thread, .. } = &event {
            self.on_path(path, *access, *thread);
        }
        self.recorder.event(event);
        let goes_on = self.has_shared_file || self.program_text.is_some() && self.held.is_none();
        let failure = self.recorder.failure.clone().filter(|_| !goes_on);
        self.restart = conflict.or(self.missing_stream()).map(Into::into).or(failure);
        if self.restart.is_some() {
            (self.surroundings.kill)();
        }
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        self.messages.take(stream, bytes);
        match &mut self.held {
            _ if self.restart.is_some() => {}
            Some(held) => held.push((stream, bytes.into())),
            None => (self.echo)(stream, bytes),
        }
    }

    fn tick(&mut self) {
        let is_full = |held: &Vec<_>| held.len() > super::MAX_BUFFERED;
        if self.restart.is_none()
            && (self.start.elapsed() > TRIAL_TIME || self.held.as_ref().is_some_and(is_full))
        {
            self.pass_on_held_output();
        }
    }

    fn is_unstorable(&self) -> bool {
        self.recorder.failure.is_some()
    }

    fn wants_restart(&self) -> bool {
        self.restart.is_some()
    }
}

impl Execution<'_> {
    pub(super) fn test_command(
        &self,
        runner: &[Rooted],
        program: &Place,
        arguments: &[Rooted],
    ) -> Command {
        let expand =
            |words: &[Rooted]| Vec::from_iter(words.iter().map(|it| self.here.layout.expand(it)));
        // A test can see its own path, so that is spelled as cargo spells it.
        let program = format!(
            "{}/{}",
            self.here.layout.given(program.root).unwrap_or_default(),
            program.path
        );
        let words = [expand(runner), vec![program], expand(arguments)].concat();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command
    }

    pub fn run_test(
        &self,
        surroundings: Surroundings,
        echo: Echo,
    ) -> Result<FinishedTest, ObserveError> {
        let (command, mut recorder, mut discard) =
            (self.command(), self.recorder(), |_, _: &[u8]| ());
        recorder.may_write_sources = false;
        let program = self.find_program(command.get_program().as_ref());
        if is_privileged(&program) {
            return Err(std::io::Error::other("its runner gains privileges").into());
        }
        recorder.path(&program, Access::Execute, true, std::process::id());
        let test = if let Action::Test { program, .. } = &self.recipe.action {
            Some(program)
        } else {
            None
        };
        let mut sink = TestSink {
            recorder,
            messages: Messages::new(None, &mut discard),
            echo,
            surroundings,
            start: Instant::now(),
            held: Some(Vec::new()),
            restart: None,
            temporary: TemporaryFiles::default(),
            program_text: self
                .here
                .variable("NEXTEST")
                .and(test)
                .map(|it| self.here.files.searched_text(&self.path(it))),
            has_shared_file: false,
        };
        let ended =
            Observer { mode: RunMode::Test, ..self.observer }.run(command, &[], &mut sink)?;
        let must_restart = sink.restart.is_some();
        let record = match (sink.restart.take(), &ended.left_behind) {
            (Some(why), _) => {
                sink.temporary.remove();
                Err(why)
            }
            (None, left_behind) => {
                sink.pass_on_held_output();
                match left_behind {
                    _ if !ended.status.success() => {
                        Err(Uncacheable(format!("it failed with {}", ended.status)))
                    }
                    Some(_) => Err("it left a process running".into()),
                    None => self.record_pass(sink.recorder, &sink.messages, sink.start.elapsed()),
                }
            }
        };
        let (status, left_behind) = (ended.status, ended.left_behind);
        let finished = Finished {
            status,
            record,
            second_run: None,
            reproduced: None,
            left_behind,
            pages: Vec::new(),
        };
        Ok(FinishedTest { finished, must_restart, open_streams: ended.open_streams })
    }

    /// The user's runner can be a name on `PATH`, or a path from the working directory.
    fn find_program(&self, program: &Path) -> PathBuf {
        let name = program.to_str().and_then(|it| it.parse().ok());
        let found = name.and_then(|name| self.here.find_program(&name));
        found.unwrap_or_else(|| self.path(&self.recipe.directory).join(program))
    }

    fn record_pass(
        &self,
        mut recorder: Recorder,
        messages: &Messages,
        elapsed: Duration,
    ) -> Result<Record, Uncacheable> {
        self.check_fully_observed(&mut recorder)?;
        if recorder.checked_write_access {
            return Err("it asked whether it may write to one of its inputs".into());
        }
        let mut result = UnitResult {
            stdout: messages.rooted(Stream::Stdout, self.here.layout)?,
            stderr: messages.rooted(Stream::Stderr, self.here.layout)?,
            milliseconds: elapsed.as_millis().try_into().unwrap_or(u32::MAX),
            ..UnitResult::default()
        };
        if !self.observer.is_sandboxed {
            recorder.drop_rejected_libraries();
        }
        let embedded = self.collect_outputs(&recorder, &[], &mut result)?;
        embedded.into_iter().for_each(|read| recorder.note(read));
        recorder.note_unobserved_by_test();
        if recorder.exposure.may_scan_env {
            self.printed_variables(messages).for_each(|name| recorder.variable(name));
        }
        let used = recorder.test.as_ref().map(|it| it.used_streams.clone()).unwrap_or_default();
        let mut readings = recorder.finish()?;
        // Whatever this process has, the run had no input and no terminal.
        readings.0.extend(used.into_iter().map(|it| (Read::Surrounding(it), Value::Absent)));
        Ok(Record { readings, result })
    }

    /// The variables whose values are in the output. A child that copies the environment may have printed them.
    fn printed_variables(&self, messages: &Messages) -> impl Iterator<Item = &str> {
        let output = [messages.text(Stream::Stdout), messages.text(Stream::Stderr)].concat();
        let all =
            self.here.environment.iter().filter_map(|(name, it)| name.to_str().zip(it.to_str()));
        let printed = all.filter(move |(name, value)| {
            let text =
                if value.len() < MIN_SECRET_BYTES { &format!("{name}={value}") } else { *value };
            is_keyed_by_value(name)
                && !variables::is_machine_specific(name)
                && memchr::memmem::find(&output, text.as_bytes()).is_some()
        });
        printed.map(|(name, _)| name)
    }
}
