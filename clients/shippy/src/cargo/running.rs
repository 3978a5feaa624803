//! A cargo that is running, as `/proc` shows it.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use shippy_inputs::Environment;

use super::{Arguments, Invocation};
use crate::process;

/// A process can replace itself with another cargo, and its id can be used again. Two of these are
/// equal only if neither has happened.
#[derive(PartialEq)]
pub struct CargoProcess {
    id: u32,
    start_time: Option<String>,
    command: Vec<OsString>,
    directory: PathBuf,
}

impl CargoProcess {
    /// Does not check that the process is a cargo.
    pub fn with_id(id: u32) -> io::Result<Self> {
        let folder = PathBuf::from(format!("/proc/{id}"));
        Ok(Self {
            start_time: process::start_time(id),
            command: process::strings_in(&folder.join("cmdline"))?,
            directory: folder.join("cwd").read_link()?,
            id,
        })
    }

    /// The nearest cargo among the ancestors of a process. That of a compiler's wrapper is its parent,
    /// and that of a script's probe is further up.
    pub fn above(mut id: u32) -> Option<Self> {
        loop {
            id = process::parent_of(id)?;
            let ancestor = Self::with_id(id).ok()?;
            if Path::new(ancestor.command.first()?).ends_with("cargo") {
                return Some(ancestor);
            }
        }
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn arguments(&self) -> &[OsString] {
        self.command.get(1..).unwrap_or_default()
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn environment(&self) -> io::Result<Environment> {
        process::environment_of(format!("/proc/{}", self.id).as_ref())
    }

    /// What this cargo would do if it had these variables.
    pub fn invocation(&self, environment: &Environment) -> Invocation {
        let arguments = Arguments::parse(self.arguments());
        Invocation::within(&self.directory, arguments, environment)
    }
}
