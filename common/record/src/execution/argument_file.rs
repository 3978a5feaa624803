//! Starting a compiler whose arguments are too long for the kernel. Like cargo, shippy then writes them
//! to a file, and gives the compiler `@file`.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use nix::unistd::{SysconfVar, sysconf};
use shippy_observe::{Access, Event, EventSink, ObserveError, RunExit, Stream};
use shippy_unit::{Action, Driver};
use tempfile::TempPath;

use crate::Execution;

/// The kernel's limit on one argument with 4 KiB pages, which is also its lowest limit on the total.
const MAX_ARGUMENT_BYTES: usize = 128 << 10;
/// The kernel's highest limit on the total, whatever the stack limit.
const MAX_TOTAL_BYTES: usize = 6 << 20;
/// Room for the variables that observing adds.
const RESERVED_BYTES: usize = 32 << 10;

fn is_too_long(command: &Command) -> bool {
    let limit = sysconf(SysconfVar::ARG_MAX).ok().flatten().and_then(|it| it.try_into().ok());
    let variables = command.get_envs().flat_map(|(name, value)| [name].into_iter().chain(value));
    // Each string takes a pointer and a terminating NUL too.
    let sizes = command.get_args().chain(variables).map(|it| it.len() + size_of::<usize>() + 1);
    sizes.sum::<usize>() + RESERVED_BYTES > limit.unwrap_or(MAX_ARGUMENT_BYTES).min(MAX_TOTAL_BYTES)
        || command.get_args().any(|it| it.len() >= MAX_ARGUMENT_BYTES)
}

/// Whether the argument keeps its meaning as a line of an argument file.
fn fits_on_line(argument: &OsStr) -> bool {
    let bytes = argument.as_bytes();
    !bytes.contains(&b'\n') && !bytes.ends_with(b"\r") && !bytes.starts_with(b"@")
}

/// The file is removed when this is dropped.
pub struct ArgumentFile(TempPath);

impl ArgumentFile {
    /// Moves the compiler's arguments to a file in its temporary directory, if they are too long. `command`
    /// is then rebuilt with only its program, its working directory and the variables that it sets.
    pub fn if_needed(command: &mut Command, driver: Driver) -> io::Result<Option<Self>> {
        if !is_too_long(command) || !command.get_args().all(fits_on_line) {
            return Ok(None);
        }
        let variables = || command.get_envs().filter_map(|(name, value)| Some((name, value?)));
        let folder = variables().find(|(name, _)| *name == "TMPDIR").map(|(_, it)| it);
        let mut file = tempfile::NamedTempFile::new_in(folder.unwrap_or("/tmp".as_ref()))?;
        let mut shorter = Command::new(command.get_program());
        shorter.env_clear().envs(variables());
        command.get_current_dir().map(|it| shorter.current_dir(it));
        let mut arguments = command.get_args();
        // Clippy's first argument is the compiler.
        shorter.args(arguments.by_ref().take(usize::from(driver == Driver::Clippy)));
        file.write_all(&Vec::from_iter(arguments.flat_map(|it| [it.as_bytes(), b"\n"])).concat())?;
        shorter.arg(["@".as_ref(), file.path().as_os_str()].join("".as_ref()));
        *command = shorter;
        Ok(Some(Self(file.into_temp_path())))
    }
}

/// Hides reads of the argument file from a sink, since the arguments are already in the recipe.
struct FilteredSink<'a> {
    file: &'a Path,
    sink: &'a mut dyn EventSink,
}

impl EventSink for FilteredSink<'_> {
    fn event(&mut self, event: Event) {
        match &event {
            Event::Path { path, access: Access::Read | Access::Stat, .. } if path == self.file => {}
            _ => self.sink.event(event),
        }
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        self.sink.output(stream, bytes);
    }

    fn is_unstorable(&self) -> bool {
        self.sink.is_unstorable()
    }

    fn wants_restart(&self) -> bool {
        self.sink.wants_restart()
    }
}

impl Execution<'_> {
    /// [`shippy_observe::Observer::run`], with an argument file if one is needed.
    pub(crate) fn observe(
        &self,
        mut command: Command,
        c_arguments: &[String],
        sink: &mut dyn EventSink,
    ) -> Result<RunExit, ObserveError> {
        let file = match self.recipe.action {
            Action::Compile { driver, .. } => ArgumentFile::if_needed(&mut command, driver)?,
            _ => None,
        };
        match &file {
            Some(ArgumentFile(file)) => {
                self.observer.run(command, c_arguments, &mut FilteredSink { file, sink })
            }
            None => self.observer.run(command, c_arguments, sink),
        }
    }
}
