//! The agent's part in caching documentation.

use std::io;
use std::path::Path;
use std::process::{Command, ExitStatus};

use anyhow::Result;
use tempfile::TempDir;

use super::child::Cargo;
use crate::cargo::Invocation;
use crate::local::Store;
use crate::roles::rustdoc::{CAME_LATE, FINISH};
use crate::session::{self, Documenting};

pub struct Documentation {
    pub options: Documenting,
    opens: bool,
    _progress: TempDir,
}

/// As cargo reads it: a negative number leaves that many processors free.
fn jobs(Invocation { arguments, configuration, .. }: &Invocation) -> usize {
    let typed = arguments.value("--jobs").or(arguments.value("-j"));
    let number = match (typed, configuration.get(&["build", "jobs"])) {
        (Some(typed), _) => typed.to_str().and_then(|it| it.parse().ok()),
        (None, Some((value, _))) => value.as_integer().or_else(|| value.as_str()?.parse().ok()),
        (None, None) => None,
    };
    let processors = std::thread::available_parallelism().map_or(1, usize::from);
    match number.unwrap_or(0) as isize {
        spare @ ..=0 => processors.saturating_add_signed(spare).max(1),
        given => given.unsigned_abs(),
    }
}

impl Documentation {
    /// A tool that reads cargo's messages could open a crate's pages before the site is there.
    pub fn is_wanted(Invocation { arguments, .. }: &Invocation) -> bool {
        (arguments.is("doc") || arguments.is("rustdoc")) && !arguments.is_for_a_tool()
    }

    pub fn new(invocation: &Invocation, store: &Store) -> Result<Self> {
        let (progress, arguments) = (store.scratch_folder()?, &invocation.arguments);
        let is_in_order = arguments.is("doc") && !arguments.has(&["--no-deps"]);
        let options =
            Documenting { progress: progress.path().into(), jobs: jobs(invocation), is_in_order };
        Ok(Self { options, opens: arguments.has(&["--open"]), _progress: progress })
    }

    /// For a build that has ended with `status`. `plain` is cargo without shippy, which documents whatever is still
    /// missing, and opens the pages if it could not before.
    pub async fn finish(
        &self,
        status: ExitStatus,
        shippy: &Path,
        session: &str,
        mut plain: Command,
        cargo: &mut Cargo,
    ) -> io::Result<ExitStatus> {
        if self.options.progress.read_dir().is_ok_and(|mut it| it.next().is_none()) {
            return Ok(status);
        }
        let mut finisher = tokio::process::Command::new(shippy);
        finisher.arg(FINISH).env_clear().env(session::VARIABLE, session).kill_on_drop(true);
        let finished = tokio::select! {
            finished = finisher.status() => finished.ok().and_then(|it| it.code()),
            () = cargo.interrupted() => return Ok(std::os::unix::process::ExitStatusExt::from_raw(nix::libc::SIGINT)),
        };
        match finished {
            _ if !status.success() => Ok(status),
            Some(0) => Ok(status),
            Some(code) if code == i32::from(CAME_LATE) && !self.opens => Ok(status),
            _ => plain.status(),
        }
    }
}
