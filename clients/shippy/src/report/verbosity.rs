//! How much shippy says, going by what the user asks of cargo.

use std::env;
use std::io::{self, IsTerminal};

use crate::cargo::Invocation;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verbosity {
    Quiet,
    Normal,
    /// Also shows transfers' progress, on a terminal.
    Progress,
}

impl Verbosity {
    pub fn of(Invocation { arguments, configuration, .. }: &Invocation) -> Self {
        let setting = |keys| configuration.get(keys).map(|(value, _)| value);
        let is_terminal = io::stderr().is_terminal();
        // Cargo says nothing of building a script, unless someone is watching.
        let is_quiet = setting(&["term", "quiet"]) == Some(true.into())
            || arguments.script().is_some() && !is_terminal;
        let wants_progress = setting(&["term", "progress", "when"]) != Some("never".into());
        let is_watched = is_terminal
            && env::var_os("TERM").is_none_or(|it| it != "dumb")
            && env::var_os("CI").is_none_or(|it| it.is_empty());
        match () {
            () if arguments.has(&["-q", "--quiet"]) => Self::Quiet,
            () if is_quiet && !arguments.has(&["-v", "--verbose"]) => Self::Quiet,
            () if wants_progress && is_watched => Self::Progress,
            () => Self::Normal,
        }
    }
}
