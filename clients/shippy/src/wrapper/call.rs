//! What cargo asked for, of this process or of a relay.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fmt::Display};

use shippy_inputs::{Environment, own_umask, umask_of};
use shippy_unit::variables;

use crate::{RUN_SCRIPT, cargo, line, process};

pub struct Call {
    /// The program and its arguments, also those that cargo has moved to a file.
    pub command: Vec<OsString>,
    /// The same as cargo gave them, if that was with a file.
    abridged: Option<Vec<OsString>>,
    pub is_script: bool,
    /// As the program would have had it without shippy.
    pub environment: Environment,
    pub directory: PathBuf,
    /// A relay's standard output and error.
    streams: Option<[File; 2]>,
}

/// A command with the lines of cargo's argument file in that file's place.
///
/// A file that the user's flags name stays as it is. Its text would go to the box in the recipe,
/// whether or not the file may leave this machine.
fn in_full(command: &[OsString], directory: &Path) -> Option<Vec<OsString>> {
    let text = fs::read_to_string(directory.join(cargo::argument_file(command)?)).ok()?;
    // rustc takes such a line as it is, and on a command line would take it for a file.
    (!text.lines().any(|line| line.starts_with('@'))).then_some(())?;
    Some(command.split_last()?.1.iter().cloned().chain(text.lines().map(Into::into)).collect())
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
        (umask_of(&relay).ok()? == own_umask().ok()?).then_some(())?;
        let arguments = process::strings_in(&relay.join("cmdline")).ok()?;
        let arguments = arguments.get(1..).filter(|it| !it.is_empty())?;
        let environment = process::environment_of(&relay).ok()?;
        let streams = Some(<[OwnedFd; 2]>::try_from(streams).ok()?.map(File::from));
        Some(Self {
            streams,
            ..Self::new(arguments, environment, relay.join("cwd").read_link().ok()?)
        })
    }

    fn new(arguments: &[OsString], mut environment: Environment, directory: PathBuf) -> Self {
        let is_ours = |name: &str| {
            variables::is_shippys(name)
                || matches!(name, "RUSTC_WRAPPER" | "CARGO_BUILD_RUSTC_WRAPPER")
        };
        environment.retain(|name, _| !name.to_str().is_some_and(is_ours));
        let is_script = matches!(arguments, [role, _] if role == RUN_SCRIPT);
        let given = arguments[usize::from(is_script)..].to_vec();
        let (command, abridged) = match in_full(&given, &directory) {
            Some(command) => (command, Some(given)),
            None => (given, None),
        };
        Self { command, abridged, is_script, environment, directory, streams: None }
    }

    /// Cargo's questions about the compiler, and build scripts' probes, are no units.
    pub fn is_a_unit(&self) -> bool {
        self.is_script
            || self.variable("CARGO_CRATE_NAME").is_some()
                && !self.command.iter().any(|it| it == "-vV" || it == "___")
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(OsStr::new(name))?.to_str()
    }

    pub fn package(&self) -> String {
        self.variable("CARGO_PKG_NAME").unwrap_or_default().into()
    }

    fn as_given(&self) -> &[OsString] {
        self.abridged.as_ref().unwrap_or(&self.command)
    }

    pub fn plain(&self) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.as_given()[1..]).env_clear().envs(&self.environment);
        command
    }

    /// As cargo would have started it with another wrapper.
    pub fn through(&self, wrapper: &Path) -> Command {
        let mut command;
        if self.is_script {
            command = self.plain();
            command.env("RUSTC_WRAPPER", wrapper);
        } else {
            command = Command::new(wrapper);
            command.args(self.as_given()).env_clear().envs(&self.environment);
        }
        command
    }

    pub fn print(&self, stdout: &str, stderr: &str) -> io::Result<()> {
        let write = |to: &mut dyn Write, text: &str| {
            to.write_all(text.as_bytes()).and_then(|()| to.flush())
        };
        match &self.streams {
            Some([out, error]) => {
                write(&mut &*out, stdout).and_then(|()| write(&mut &*error, stderr))
            }
            None => {
                write(&mut io::stdout(), stdout).and_then(|()| write(&mut io::stderr(), stderr))
            }
        }
    }

    pub fn cannot_start(&self, error: impl Display) -> ExitCode {
        self.cannot_start_program(&self.command[0], error)
    }

    pub fn cannot_start_program(&self, program: &OsStr, error: impl Display) -> ExitCode {
        let _ = self.print("", &line(format_args!("cannot run {}: {error}", program.display())));
        ExitCode::from(127)
    }
}
