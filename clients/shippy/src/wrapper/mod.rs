//! One unit, from cargo's command to its outcome. Whatever goes wrong with the cache, the command's own
//! result is what cargo gets.

mod agent_link;
mod describe;
mod editing;
mod errand;
mod hit;
mod launcher;
mod miss;
mod public;
mod roots;
mod sharing;
mod toolchain;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};
use std::{env, io, time::Instant};

use shippy_observe::Listener;
use shippy_run::{Environment, Reason, Surroundings};
use shippy_unit::{Digest, variables};

use crate::protocol::{Fault, Kind, Outcome, Sharing, UnitReport};
use crate::{process, say, session::Session, store::Store};
use agent_link::AgentLink;
use describe::Unit;
pub use roots::package_roots;

/// What cargo asked for.
struct Call<'a> {
    /// The program and its arguments.
    command: &'a [OsString],
    /// As the program would have had it without shippy.
    environment: Environment,
}

/// A unit, with all that it takes to find, run and store it.
struct Work<'a> {
    call: &'a Call<'a>,
    session: &'a Session,
    store: &'a Store,
    agent: &'a AgentLink,
    unit: &'a Unit,
    recipe_digest: Digest,
    /// Whether the target directory has held this compilation before.
    was_held: bool,
    /// Stands for the box in marks, if there is a box.
    remote: Option<Digest>,
}

/// How a unit ended.
struct Ending {
    status: io::Result<ExitStatus>,
    outcome: Outcome,
    reason: String,
    sharing: Option<Sharing>,
}

impl<'a> Call<'a> {
    fn new(command: &'a [OsString]) -> Self {
        let is_ours = |name: &str| variables::is_shippys(name) || name == "RUSTC_WRAPPER";
        Self {
            command,
            environment: env::vars_os()
                .filter(|(name, _)| !name.to_str().is_some_and(is_ours))
                .collect(),
        }
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(std::ffi::OsStr::new(name))?.to_str()
    }

    fn plain(&self) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env_clear().envs(&self.environment);
        command
    }

    fn bypass(&self, reason: Reason) -> Ending {
        Ending {
            status: self.plain().status(),
            outcome: Outcome::Bypassed,
            reason: reason.0,
            sharing: None,
        }
    }

    fn cannot_start(&self, error: io::Error) -> ExitCode {
        say(format_args!("cannot run {}: {error}", self.command[0].display()));
        ExitCode::from(127)
    }

    fn carry_out(
        &self,
        kind: Kind,
        describe: impl FnOnce(&Session, &Store) -> Result<Unit, Reason>,
    ) -> ExitCode {
        let start = Instant::now();
        let Ok(session) = Session::of_cargo() else {
            return self.cannot_start(self.plain().exec());
        };
        let agent = AgentLink::connect(&session);
        let package = self.variable("CARGO_PKG_NAME").unwrap_or_default().to_owned();
        let ending = match Store::open(&session.store) {
            _ if session.uncached.contains(&package) => {
                self.bypass("shippy.toml opts this package out".into())
            }
            Err(error) => {
                agent.warn(Fault::LocalStore, format_args!("{error:#}"));
                self.bypass("the local store cannot be opened".into())
            }
            Ok(store) => match describe(&session, &store) {
                Err(reason) => self.bypass(reason),
                Ok(unit) => {
                    let recipe_digest = unit.recipe.digest();
                    Work {
                        call: self,
                        session: &session,
                        store: &store,
                        agent: &agent,
                        unit: &unit,
                        recipe_digest,
                        was_held: unit.dep_info().is_some_and(|path| path.exists()),
                        remote: session.has_box.then(|| agent.catch_up(&unit)).flatten(),
                    }
                    .settle()
                }
            },
        };
        let Ending { status, outcome, reason, sharing } = ending;
        agent.done(
            UnitReport { package, kind, outcome, reason, seconds: start.elapsed().as_secs_f64() },
            sharing,
        );
        status.map_or_else(|error| self.cannot_start(error), process::end_like)
    }
}

impl Work<'_> {
    fn here(&self) -> Surroundings<'_> {
        let Unit { layout, environment, recipe, .. } = self.unit;
        Surroundings { layout, environment, memo: &self.store.memo, base: recipe.directory.root }
    }

    fn settle(&self) -> Ending {
        self.unit.link_roots();
        self.forget_earlier_run();
        let mut ending = self.local_hit().or_else(|| self.box_hit()).unwrap_or_else(|| self.miss());
        if ending.status.as_ref().is_ok_and(ExitStatus::success)
            && let Err(error) = launcher::install(self.unit)
        {
            ending.status = Err(error);
        }
        if let Err(error) = self.store.keep_within(self.session.max_bytes) {
            self.agent.warn(
                Fault::LocalStore,
                format_args!("cannot keep the local store within its bound: {error}"),
            );
        }
        ending
    }
}

pub fn compile(command: &[OsString]) -> ExitCode {
    let call = Call::new(command);
    // Cargo's questions about the compiler, and build scripts' probes, are no units.
    if call.variable("CARGO_CRATE_NAME").is_none()
        || command.iter().any(|it| it == "-vV" || it == "___")
    {
        return call.cannot_start(call.plain().exec());
    }
    call.carry_out(describe::kind(&call), |session, store| {
        describe::compilation(&call, session, store)
    })
}

pub fn run_script(script: &Path) -> ExitCode {
    let command = [script.into()];
    let call = Call::new(&command);
    call.carry_out(Kind::BuildScriptRun, |session, store| {
        describe::script_run(&call, session, store)
    })
}

/// Serves the listener on standard input, so that a server which a unit started keeps working.
pub fn wave_through() -> ExitCode {
    let listener = io::stdin().as_fd().try_clone_to_owned();
    listener
        .map(|listener| Listener::from(listener).wave_through())
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
