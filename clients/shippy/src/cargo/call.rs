//! One command that cargo has given to its wrapper, which is this process or a relay.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fmt::Display};

use shippy_inputs::{Environment, own_umask, umask_of};
use shippy_unit::{UnitKind, variables};

use super::{Hooks, RUN_TEST, RUSTDOC};
use crate::{history::Kind, logging::OrLog, output::line, process};

/// The argument by which a launcher starts its script's wrapper.
pub const RUN_SCRIPT: &str = "--run-build-script";

pub const INCREMENTAL: &str = "CARGO_INCREMENTAL";

pub struct Call {
    /// The program and its arguments, also those that cargo has moved to a file.
    pub command: Vec<OsString>,
    /// The command as cargo gave it, if that named an argument file.
    with_file: Option<Vec<OsString>>,
    pub kind: UnitKind,
    /// The user's own command that goes before a test program.
    pub runner: Vec<String>,
    /// The program's environment, without shippy's own variables.
    pub environment: Environment,
    pub directory: PathBuf,
    /// A relay's standard output and error.
    streams: Option<[File; 2]>,
}

/// A command with the lines of cargo's argument file in that file's place.
///
/// A file that the user's flags name stays as it is. Its text would go to the box in the recipe,
/// whether or not the file may leave this machine.
fn expand_argument_file(command: &[OsString], directory: &Path) -> Option<Vec<OsString>> {
    let text = fs::read_to_string(directory.join(super::argument_file(command)?));
    let text = text.or_log("cannot read cargo's argument file")?;
    // rustc takes such a line as it is, and on a command line would take it for a file.
    (!text.lines().any(|line| line.starts_with('@'))).then_some(())?;
    Some(command.split_last()?.1.iter().cloned().chain(text.lines().map(Into::into)).collect())
}

/// Whether this is cargo's call of rustdoc for a crate's pages.
fn documents(command: &[OsString]) -> bool {
    let has = |word| command.iter().any(|it| it == word);
    command.first().is_some_and(|it| it == RUSTDOC) && has("-o") && !has("--test")
}

impl Call {
    /// `arguments` are the wrapper's, and are not empty.
    pub fn own(arguments: &[OsString]) -> Self {
        Self::new(arguments, env::vars_os().collect(), env::current_dir().unwrap_or_default())
    }

    /// `None` unless paths mean the same to the relay as to this process, and it has the same umask.
    pub fn of_relay(id: i32, streams: Vec<OwnedFd>) -> Option<Self> {
        let relay = PathBuf::from(format!("/proc/{id}"));
        let view = |process: &Path| ["ns/mnt", "root"].map(|it| process.join(it).read_link().ok());
        (view(&relay) == view("/proc/self".as_ref())).then_some(())?;
        (umask_of(&relay).or_log("cannot read a relay's umask")? == own_umask().ok()?)
            .then_some(())?;
        let arguments =
            process::strings_in(&relay.join("cmdline")).or_log("cannot read a relay's command")?;
        let arguments = arguments.get(1..).filter(|it| !it.is_empty())?;
        let environment =
            process::environment_of(&relay).or_log("cannot read a relay's variables")?;
        let streams = Some(<[OwnedFd; 2]>::try_from(streams).ok()?.map(File::from));
        let directory = relay.join("cwd").read_link().or_log("cannot read a relay's folder")?;
        Some(Self { streams, ..Self::new(arguments, environment, directory) })
    }

    fn new(arguments: &[OsString], mut environment: Environment, directory: PathBuf) -> Self {
        let is_ours = |name: &str| {
            variables::is_shippy_setting(name)
                || matches!(name, "RUSTC_WRAPPER" | "CARGO_BUILD_RUSTC_WRAPPER")
        };
        environment.retain(|name, _| !name.to_str().is_some_and(is_ours));
        let (kind, given) = match arguments {
            [role, script] if role == RUN_SCRIPT => (UnitKind::Script, vec![script.clone()]),
            [role, command @ ..] if role == RUN_TEST && documents(command) => {
                (UnitKind::Doc, command.to_vec())
            }
            [role, test @ ..] if role == RUN_TEST => (UnitKind::Test, test.to_vec()),
            _ => (UnitKind::Compile, arguments.to_vec()),
        };
        let is_for_rustc = kind == UnitKind::Compile;
        let (command, with_file) =
            match is_for_rustc.then(|| expand_argument_file(&given, &directory)).flatten() {
                Some(command) => (command, Some(given)),
                None => (given, None),
            };
        Self { command, with_file, kind, runner: Vec::new(), environment, directory, streams: None }
    }

    /// Gives the unit the `CARGO_INCREMENTAL=0` that the agent has kept from cargo.
    pub fn turn_incremental_off(&mut self) {
        if self.environment.contains_key(OsStr::new(INCREMENTAL)) {
            return;
        }
        self.environment.insert(INCREMENTAL.into(), "0".into());
        let is_option = |pair: &[OsString]| {
            pair[0] == "-C" && pair[1].as_encoded_bytes().starts_with(b"incremental=")
        };
        if let Some(at) = self.command.windows(2).position(is_option) {
            self.command.drain(at..at + 2);
        }
    }

    /// Makes this the call that cargo would have made if it did not start tests through shippy.
    pub fn undo_hooks(&mut self, hooks: &Hooks) {
        hooks.undo(&mut self.environment);
        if self.is_rustdoc() {
            hooks.undo_for_rustdoc(&mut self.command);
        } else if self.kind == UnitKind::Test {
            self.runner = hooks.users_runner.clone();
        }
    }

    pub fn is_rustdoc(&self) -> bool {
        self.kind == UnitKind::Test && self.command[0] == RUSTDOC
    }

    /// The compiler's arguments as cargo gave them.
    pub fn compiler_arguments(&self) -> &[OsString] {
        &self.as_given()[1 + usize::from(self.is_clippy())..]
    }

    /// Cargo's questions about the compiler, build scripts' probes and lists of tests are no units.
    pub fn is_a_unit(&self) -> bool {
        match self.kind {
            UnitKind::Script | UnitKind::Doc | UnitKind::Site => true,
            UnitKind::Test if self.is_rustdoc() => self.command.iter().any(|it| it == "--test"),
            UnitKind::Test => !self.command.iter().any(|it| it == "--list"),
            UnitKind::Compile => {
                self.variable("CARGO_CRATE_NAME").is_some()
                    && !self.command.iter().any(|it| it == "-vV" || it == "___")
            }
        }
    }

    /// The folder in which rustdoc is to put a crate's pages.
    pub fn site_folder(&self) -> Option<PathBuf> {
        let pair = self.command.windows(2).find(|it| it[0] == "-o")?;
        Some(self.directory.join(&pair[1]))
    }

    pub fn is_clippy(&self) -> bool {
        Path::new(&self.command[0]).ends_with("clippy-driver")
    }

    /// Works for arguments that are not understood too, since those units are reported as well.
    pub fn report_kind(&self) -> Kind {
        let has = |pair: [&str; 2]| self.command.windows(2).any(|it| it == pair);
        let emits = self.command.iter().find_map(|it| it.to_str()?.strip_prefix("--emit="));
        let links = emits.is_none_or(|list| list.contains("link"));
        let is_test = self.command.iter().any(|it| it == "--test") || has(["--cfg", "test"]);
        let compiles_script = self.crate_name().starts_with("build_script_")
            && self.variable("CARGO_BIN_NAME").is_none();
        match self.kind {
            UnitKind::Script => Kind::BuildScriptRun,
            UnitKind::Test if self.is_rustdoc() => Kind::Doctest,
            UnitKind::Test => Kind::TestRun,
            UnitKind::Doc | UnitKind::Site => Kind::Doc,
            UnitKind::Compile if compiles_script => Kind::BuildScript,
            UnitKind::Compile if !links && self.is_clippy() => Kind::Clippy,
            UnitKind::Compile if !links => Kind::Check,
            UnitKind::Compile if is_test => Kind::Test,
            UnitKind::Compile if has(["--crate-type", "proc-macro"]) => Kind::Macro,
            UnitKind::Compile if has(["--crate-type", "bin"]) => Kind::Binary,
            UnitKind::Compile => Kind::Library,
        }
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(OsStr::new(name))?.to_str()
    }

    pub fn package(&self) -> String {
        self.variable("CARGO_PKG_NAME").unwrap_or_default().into()
    }

    pub fn version(&self) -> &str {
        self.variable("CARGO_PKG_VERSION").unwrap_or_default()
    }

    /// Empty for a script's run.
    pub fn crate_name(&self) -> &str {
        if self.kind == UnitKind::Test && !self.is_rustdoc() {
            let name = Path::new(&self.command[0]).file_name().and_then(OsStr::to_str);
            return name.and_then(|it| it.rsplit_once('-')).unwrap_or_default().0;
        }
        self.variable("CARGO_CRATE_NAME").unwrap_or_default()
    }

    fn as_given(&self) -> &[OsString] {
        self.with_file.as_ref().unwrap_or(&self.command)
    }

    /// The command as cargo would have started it without a wrapper.
    pub fn plain(&self) -> Command {
        let words = Vec::from_iter(
            self.runner.iter().map(OsStr::new).chain(self.as_given().iter().map(AsRef::as_ref)),
        );
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).env_clear().envs(&self.environment);
        command
    }

    /// The command as cargo would have started it with another wrapper.
    pub fn through(&self, wrapper: &Path) -> Command {
        let mut command;
        match self.kind {
            UnitKind::Script | UnitKind::Test | UnitKind::Doc | UnitKind::Site => {
                command = self.plain();
                command.env("RUSTC_WRAPPER", wrapper);
            }
            UnitKind::Compile => {
                command = Command::new(wrapper);
                command.args(self.as_given()).env_clear().envs(&self.environment);
            }
        }
        command
    }

    pub fn print(&self, stdout: &str, stderr: &str) -> io::Result<()> {
        let (out, error): (&mut dyn Write, &mut dyn Write) = match &self.streams {
            Some([out, error]) => (&mut &*out, &mut &*error),
            None => (&mut io::stdout(), &mut io::stderr()),
        };
        out.write_all(stdout.as_bytes())?;
        out.flush()?;
        error.write_all(stderr.as_bytes())
    }

    pub fn cannot_start(&self, error: impl Display) -> ExitCode {
        self.cannot_start_program(&self.command[0], error)
    }

    pub fn cannot_start_program(&self, program: &OsStr, error: impl Display) -> ExitCode {
        self.print("", &line(format_args!("cannot run {}: {error}", program.display())))
            .or_log("cannot print an error");
        ExitCode::from(127)
    }
}
