//! How much shippy says, going by what the user asks of cargo.

use std::io::{self, IsTerminal};
use std::{env, ffi::OsString, path::Path};

use crate::cargo::{configuration, own};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    Quiet,
    Plain,
    /// With progress, on a terminal.
    Lively,
}

impl Manner {
    pub fn of(arguments: &[OsString], directory: &Path, cargo_home: &Path) -> Self {
        let tables = Vec::from_iter(configuration(directory, cargo_home));
        let setting = |variable: &str, keys: &[&str]| {
            env::var(variable).ok().or_else(|| {
                let value = tables.iter().find_map(|(_, table)| {
                    keys.iter().try_fold(table.get("term")?, |value, key| value.get(key))
                })?;
                Some(value.as_str().map_or_else(|| value.to_string(), String::from))
            })
        };
        // Switches can be run together, as in `-qr`.
        let has = |letter, name| {
            own(arguments).any(|it| {
                let letters = it.strip_prefix('-').unwrap_or_default();
                it == name
                    || letters.chars().take_while(|it| "qrv".contains(*it)).any(|it| it == letter)
            })
        };
        let is_quiet = setting("CARGO_TERM_QUIET", &["quiet"]).is_some_and(|it| it == "true");
        let wants_progress = setting("CARGO_TERM_PROGRESS_WHEN", &["progress", "when"])
            .is_none_or(|it| it != "never");
        let is_watched = io::stderr().is_terminal()
            && env::var_os("TERM").is_none_or(|it| it != "dumb")
            && env::var_os("CI").is_none_or(|it| it.is_empty());
        match () {
            () if has('q', "--quiet") || is_quiet && !has('v', "--verbose") => Self::Quiet,
            () if wants_progress && is_watched => Self::Lively,
            () => Self::Plain,
        }
    }
}
