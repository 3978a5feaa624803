//! `shippy`: one program in several roles.
//!
//! Started by a user it is the build's *agent*, which runs cargo and alone talks to the box. Started by
//! cargo it is the *wrapper* of one compilation, and by a launcher that of one build script's run. A
//! wrapper uses the local store itself, and asks the agent for the rest. In a build with an agent, cargo
//! starts the small *relay* first, and the agent serves hits in the wrapper's stead. A *sentinel* helps
//! the agent to forward signals. After a build, a *primer* makes incremental state. Its own verbs, such as
//! `explain`, start no build.

mod agent;
mod cargo;
mod git;
mod history;
mod phrases;
mod primer;
mod process;
mod project;
mod protocol;
mod relay;
mod repository;
mod session;
mod settings;
mod signals;
mod store;
mod token;
mod vendor;
mod verbs;
mod wrapper;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::Write;
use std::{env, process::ExitCode};

/// How a launcher starts its script's wrapper.
const RUN_SCRIPT: &str = "--run-build-script";
/// How a wrapper starts a stand-in for itself, to serve the processes that its unit left behind.
const WAVE_THROUGH: &str = "--serve-left-processes";

pub fn main() -> ExitCode {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    match arguments.as_slice() {
        [role, _] if role == RUN_SCRIPT => wrapper::run(&arguments),
        [role] if role == WAVE_THROUGH => wrapper::wave_through(),
        [role, store] if role == primer::ROLE => primer::run(store.as_ref()),
        [role, cargo] if role == agent::sentinel::ROLE => agent::sentinel::run(cargo),
        [verb, ..] if verbs::is_one(verb) => verbs::run(&arguments),
        [help, verb] if help == "help" && verbs::is_one(verb) => {
            verbs::run(&[verb.clone(), "--help".into()])
        }
        command @ [_, ..] if relay::has_started_this() || cargo::is_compiler_call(command) => {
            wrapper::run(command)
        }
        _ => {
            if cargo::Arguments::would_quote_a_token(&arguments) {
                shippy_wire::tokens::refuse_in_arguments("shippy");
            }
            agent::run(&arguments)
        }
    }
}

/// One of shippy's own lines. Control characters in it stay text.
fn line(text: impl Display) -> String {
    format!("shippy: {}\n", shippy_wire::text::Escaped(&text.to_string()))
}

fn say(text: impl Display) {
    let _ = std::io::stderr().write_all(line(text).as_bytes());
}
