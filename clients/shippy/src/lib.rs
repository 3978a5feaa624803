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
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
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
        command if is_compiler(command) => wrapper::run(command),
        _ => {
            if cargo::Arguments::would_quote_a_token(&arguments) {
                shippy_wire::tokens::refuse_in_arguments("shippy");
            }
            agent::run(&arguments)
        }
    }
}

/// Whether these arguments are a compiler's command line and not cargo's. Both can begin with `rustc`.
fn is_compiler(arguments: &[OsString]) -> bool {
    let Some((first, rest)) = arguments.split_first() else { return false };
    // A workspace wrapper puts the compiler second.
    let as_cargo_calls_it = rest
        .iter()
        .take(2)
        .take_while(|it| *it != "--")
        .any(|it| it == "--crate-name" || it == "-vV")
        || cargo::argument_file(arguments).is_some_and(|file| {
            // Cargo's questions about the compiler have no crate's name.
            env::var_os("CARGO_CRATE_NAME").is_some()
                || file.file_stem().is_some_and(|it| it == "cargo-argfile")
        });
    let is_a_scripts_probe = || {
        env::var_os("NUM_JOBS").is_some()
            && ["RUSTC", "RUSTC_WORKSPACE_WRAPPER"]
                .iter()
                .any(|name| env::var_os(name).as_ref() == Some(first))
    };
    let path = Path::new(first);
    match first.as_bytes() {
        [b'-' | b'+', ..] => false,
        _ if path.extension().is_some_and(|it| it == "rs") => false,
        _ if as_cargo_calls_it || is_a_scripts_probe() => true,
        name => name.contains(&b'/') && is_a_program(path),
    }
}

/// Cargo takes a path in the verb's place for a script. That may be executable too, by way of cargo or shippy.
fn is_a_program(path: &Path) -> bool {
    const MAX_SHEBANG_BYTES: u64 = 256;
    let first_line = || {
        let file = File::open(path).ok()?.take(MAX_SHEBANG_BYTES);
        BufReader::new(file).lines().next()?.ok()
    };
    let leads_to_cargo = |line: String| {
        let mut words = line.strip_prefix("#!").unwrap_or_default().split_whitespace();
        words.any(|word| Path::new(word).ends_with("cargo") || cargo::is_shippy(word))
    };
    process::is_executable(path) && !first_line().is_some_and(leads_to_cargo)
}

/// One of shippy's own lines. Control characters in it stay text.
fn line(text: impl Display) -> String {
    format!("shippy: {}\n", shippy_wire::text::Escaped(&text.to_string()))
}

fn say(text: impl Display) {
    let _ = std::io::stderr().write_all(line(text).as_bytes());
}
