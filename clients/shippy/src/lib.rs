//! `shippy`: one program in several roles.
//!
//! Started by a user it is the build's *agent*, which runs cargo and alone talks to the box. Started by
//! cargo it is the *wrapper* of one compilation, and by a launcher that of one build script's run. A
//! *runner* stands in for rustdoc, and for a test program if tests are cached. A
//! wrapper uses the local store itself, and asks the agent for the rest. In a build with an agent, cargo
//! starts the small *relay* first, and the agent serves hits without a wrapper. A *sentinel* helps the
//! agent to forward signals. After a build, a *primer* makes incremental state. For plain cargo in a
//! shared folder, one *user's agent* serves every build. Its own verbs, such as `explain`, start no build.
//!
//! The modules are in layers, and import only from lower ones. shippy-internals(7) has the order.

mod cache;
mod cargo;
mod config_file;
mod explain;
mod git;
mod history;
mod local;
mod logging;
mod output;
mod prefetch;
mod prime;
mod process;
mod relay;
mod remote;
mod report;
mod repository;
mod roles;
mod session;
mod settings;
mod shares;
mod signals;
mod token;
mod verbs;

use std::ffi::OsString;
use std::{env, path::Path, process::ExitCode};

use cache::leftovers;
use roles::{agent, runner, rustdoc, wrapper};

pub fn main() -> ExitCode {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    if env::args_os().next().is_some_and(|it| Path::new(&it).ends_with(cargo::RUSTDOC)) {
        return runner::run(
            &[vec![cargo::RUN_TEST.into(), cargo::RUSTDOC.into()], arguments].concat(),
        );
    }
    match arguments.as_slice() {
        [role, _, ..] if role == cargo::RUN_TEST => runner::run(&arguments),
        [role, _] if role == cargo::RUN_SCRIPT => wrapper::run(&arguments),
        [role] if role == rustdoc::FINISH => rustdoc::finish(),
        [role] if role == leftovers::ROLE => leftovers::serve(),
        [role, store] if role == prime::ROLE => prime::run(store.as_ref()),
        [role, home] if role == agent::user::ROLE => agent::user::run(home.as_ref()),
        [role, cargo] if role == agent::sentinel::ROLE => agent::sentinel::run(cargo),
        [verb, ..] if verbs::is_own(verb) => verbs::run(&arguments),
        [help, verb] if help == "help" && verbs::is_own(verb) => {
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
