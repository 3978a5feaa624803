//! `shippy doctor`: tries what a build relies on, and gives the fix for each fault.

mod machine;
mod remote;

use std::fmt::Display;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::Format;
use crate::{output::counted, settings::Settings};

/// Check the local store, observing, the box, the token, the toolchain and the linker
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Ok,
    /// Builds lose something, and may be meant to.
    Note,
    Fault,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    state: State,
    found: String,
    fix: Option<String>,
}

#[derive(Default)]
struct Checks(Vec<Check>);

impl Checks {
    fn ok(&mut self, name: &'static str, found: impl Display) {
        self.0.push(Check { name, state: State::Ok, found: found.to_string(), fix: None });
    }

    fn flag(&mut self, state: State, name: &'static str, found: impl Display, fix: impl Display) {
        self.0.push(Check { name, state, found: format!("{found:#}"), fix: Some(fix.to_string()) });
    }

    fn note(&mut self, name: &'static str, found: impl Display, fix: impl Display) {
        self.flag(State::Note, name, found, fix);
    }

    fn fault(&mut self, name: &'static str, found: impl Display, fix: impl Display) {
        self.flag(State::Fault, name, found, fix);
    }
}

pub fn run(Arguments { format }: Arguments) -> Result<ExitCode> {
    let mut checks = Checks::default();
    match Settings::here() {
        Ok(settings) => {
            let here = machine::check(&mut checks, &settings)?;
            remote::check(&mut checks, &settings, &here)?;
        }
        Err(error) => {
            checks.fault("settings", error, "correct it; shippy-config.toml(5) lists the settings")
        }
    }
    let faults = checks.0.iter().filter(|it| it.state == State::Fault).count();
    format.print(&json!({ "faults": faults, "checks": checks.0 }), || {
        let lines = checks.0.iter().flat_map(|Check { name, state, found, fix }| {
            let state = match state {
                State::Ok => "ok",
                State::Note => "note",
                State::Fault => "FAULT",
            };
            let fix = fix.as_ref().map(|fix| format!("{:17}fix: {fix}", ""));
            [format!("{state:6}{name:11}{found}")].into_iter().chain(fix)
        });
        lines.chain([format!("{}.", counted(faults, "fault"))]).collect()
    })?;
    Ok(if faults == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
