//! shippy's own verbs. Every other is cargo's.

mod auth;
mod doctor;
mod explain;
mod gc;
mod setup;
mod share;
mod status;

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};
use serde::Serialize;
use shippy_wire::{text::Escaped, tokens};

use crate::{cargo, output::say};

#[derive(Parser)]
#[command(name = "shippy", bin_name = "shippy")]
#[command(no_binary_name = true, disable_help_subcommand = true)]
enum Verb {
    Auth(auth::Arguments),
    Doctor(doctor::Arguments),
    Explain(explain::Arguments),
    Gc(gc::Arguments),
    Setup(setup::Arguments),
    Status(status::Arguments),
}

pub fn is_own(word: &OsStr) -> bool {
    word.to_str().is_some_and(Verb::has_subcommand)
}

pub fn run(arguments: &[OsString]) -> ExitCode {
    tokens::refuse_in_arguments("shippy");
    crate::logging::init_on_stderr();
    let done = |()| ExitCode::SUCCESS;
    let outcome = match Verb::parse_from(arguments) {
        Verb::Auth(arguments) => auth::run(arguments).map(done),
        Verb::Doctor(arguments) => doctor::run(arguments),
        Verb::Explain(arguments) => explain::run(arguments).map(done),
        Verb::Gc(arguments) => gc::run(arguments).map(done),
        Verb::Setup(arguments) => setup::run(arguments).map(done),
        Verb::Status(arguments) => status::run(arguments).map(done),
    };
    outcome.unwrap_or_else(|error| {
        say(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

/// Adds a line about shippy after cargo's version, help or list of verbs.
pub fn add_to_cargo_output(asked: &cargo::Arguments) {
    let version = env!("CARGO_PKG_VERSION");
    if asked.is("version") || asked.verb().is_none() && asked.has(&["--version", "-V"]) {
        say(format_args!("version {version}"));
    } else if asked.rest().is_empty()
        && asked.verb().is_none_or(|verb| verb == "help")
        && !asked.has(&["--explain", "-Z"])
    {
        let verbs = Verb::command();
        let verbs = Vec::from_iter(verbs.get_subcommands().map(|it| it.get_name())).join(", ");
        say(format_args!("version {version} adds {verbs}, each with --help"));
    }
}

#[derive(Args)]
struct Format {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Format {
    /// A reader that has gone, as `head` does, is no failure.
    fn print(&self, answer: &impl Serialize, lines: impl FnOnce() -> Vec<String>) -> Result<()> {
        let text = match self.json {
            true => format!("{}\n", tokens::redact(&serde_json::to_string_pretty(answer)?)),
            false => lines().iter().map(|line| format!("{}\n", Escaped(line))).collect(),
        };
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        }
    }
}

/// Such as `4.2 s` or `1h 3m 20s`.
fn duration(seconds: f64) -> String {
    match seconds {
        ..60.0 => format!("{seconds:.1} s"),
        _ => humantime::format_duration(Duration::from_secs(seconds as u64)).to_string(),
    }
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}
