//! One unit, from cargo's command to its outcome. Whatever goes wrong with the cache, the command's own
//! result is what cargo gets.

mod agent_link;
mod basis;
mod call;
mod causes;
mod describe;
mod dispatch;
mod editing;
mod errand;
mod hit;
mod launcher;
mod miss;
mod public;
mod questions;
mod roots;
mod script;
mod second_run;
mod sharing;
mod source_links;
mod stand_in;
mod toolchain;
mod user_remap;
mod verify;
mod withheld;
mod writers;

use std::cell::OnceCell;
use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{ExitCode, ExitStatus};
use std::{env, io, time::Instant};

use shippy_inputs::{BuildContext, Memo, Reason};
use shippy_observe::Listener;
use shippy_unit::Digest;

use crate::history::{Cause, Outcome, Story, UnitReport, Verified};
use crate::phrases::add_clause;
use crate::protocol::{Fault, Reply, Sharing};
use crate::relay::agreed::AFTER_A_MISS;
use crate::store::{Lock, Store};
use crate::{process, session::Session};
use agent_link::AgentLink;
use call::Call;
use describe::Unit;
use dispatch::Dispatch;
pub use roots::package_roots;
pub use toolchain::Toolchain;

/// A unit, with all that it takes to find, run and store it.
struct Work<'a> {
    call: &'a Call,
    session: &'a Session,
    store: Store,
    agent: &'a AgentLink<'a>,
    unit: Unit,
    recipe_digest: Digest,
    /// Whether the target directory has held this compilation before.
    was_held: bool,
    /// Stands for the box in marks, if there is a box.
    remote: Option<Digest>,
    /// Set before the unit runs. `None` within if a wrapper of an earlier build still has its outputs.
    outputs_lock: OnceCell<Option<Lock>>,
    /// Why the second run that was tried showed nothing.
    second_run_failure: OnceCell<Reason>,
}

/// How a unit ended.
struct Ending {
    status: io::Result<ExitStatus>,
    outcome: Outcome,
    reason: String,
    sharing: Option<Sharing>,
    causes: Vec<Cause>,
    verified: Option<Verified>,
    spared_seconds: f64,
    id: Option<Digest>,
}

impl Ending {
    fn new(status: io::Result<ExitStatus>, outcome: Outcome, reason: String) -> Self {
        let (sharing, causes, verified, spared_seconds, id) = Default::default();
        Self { status, outcome, reason, sharing, causes, verified, spared_seconds, id }
    }

    fn has_succeeded(&self) -> bool {
        self.status.as_ref().is_ok_and(ExitStatus::success)
    }

    fn noting(mut self, clause: &str) -> Self {
        add_clause(&mut self.reason, clause);
        self
    }

    fn report(self, call: &Call, agent: &AgentLink, start: Instant) -> io::Result<ExitStatus> {
        let Self { status, outcome, reason, sharing, causes, verified, spared_seconds, id } = self;
        let (package, kind, seconds) =
            (call.package(), describe::kind(call), start.elapsed().as_secs_f64());
        let says_more =
            |name: &&str| *name != package.replace('-', "_") && !name.starts_with("build_script_");
        let target = call.variable("CARGO_CRATE_NAME").filter(says_more).map(String::from);
        let version = call.variable("CARGO_PKG_VERSION").unwrap_or_default().into();
        let report = UnitReport { package, kind, outcome, reason, seconds, verified };
        agent.done(Story { report, version, target, id, spared_seconds, causes }, sharing);
        status
    }
}

impl<'a> Work<'a> {
    /// An error is the reason to bypass the unit.
    fn new(call: &'a Call, session: &'a Session, agent: &'a AgentLink) -> Result<Self, Reason> {
        if session.uncached.contains(&call.package()) {
            return Err("shippy.toml opts this package out".into());
        }
        let store = Store::open(&session.store).map_err(|error| {
            agent.warn(Fault::LocalStore, format_args!("{error:#}"));
            "the local store cannot be opened"
        })?;
        let describe = if call.is_script { describe::script_run } else { describe::compilation };
        let unit = describe(call, session, &store)?;
        let (recipe_digest, was_held) =
            (unit.recipe.digest(), unit.dep_info().is_some_and(|it| it.exists()));
        let remote = session.has_box.then(|| agent.catch_up(&unit)).flatten();
        let (outputs_lock, second_run_failure) = Default::default();
        let work = Self {
            call,
            session,
            store,
            agent,
            unit,
            recipe_digest,
            was_held,
            remote,
            outputs_lock,
            second_run_failure,
        };
        work.forget_earlier_run();
        Ok(work)
    }

    fn here(&self) -> BuildContext<'_> {
        let Unit { layout, environment, recipe, .. } = &self.unit;
        BuildContext { layout, environment, files: &self.store.memo, base: recipe.directory.root }
    }

    fn hit(&self) -> Option<Ending> {
        self.local_hit().or_else(|| self.box_hit())
    }

    fn tidy_after(&self, mut ending: Ending) -> Ending {
        ending.id = Some(causes::id_of(&self.unit.recipe));
        if ending.has_succeeded()
            && let Err(error) = launcher::install(&self.unit)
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

/// This process is the wrapper.
pub fn run(arguments: &[OsString]) -> ExitCode {
    let (start, call) = (Instant::now(), Call::own(arguments));
    let session = match Dispatch::of(&call) {
        Dispatch::Serve(session) => session,
        Dispatch::Exec(mut command) => {
            let error = command.exec();
            return call.cannot_start_program(command.get_program(), error);
        }
    };
    let agent = AgentLink::connect(&session);
    let has_missed =
        env::args_os().next().is_some_and(|it| it.as_encoded_bytes() == AFTER_A_MISS.to_bytes());
    let ending = match Work::new(&call, &session, &agent) {
        Ok(work) => {
            let hit = (!has_missed).then(|| work.hit()).flatten();
            work.tidy_after(hit.unwrap_or_else(|| work.miss()))
        }
        Err(Reason(reason)) => Ending::new(call.plain().status(), Outcome::Bypassed, reason),
    };
    ending
        .report(&call, &agent, start)
        .map_or_else(|error| call.cannot_start(error), process::end_like)
}

/// A thread of the agent does for a relay what takes no run. `None` leaves everything to a wrapper.
pub fn relayed(session: &Session, relay: i32, streams: Vec<OwnedFd>) -> Option<Reply> {
    let (start, call) = (Instant::now(), Call::of_relay(relay, streams)?);
    let served = if call.is_a_unit() {
        (!session.verify).then_some(())?;
        let agent = AgentLink::connect(session);
        let work = Work::new(&call, session, &agent).ok()?;
        let Some(ending) = work.hit() else { return Some(Reply::Missed {}) };
        work.tidy_after(ending).report(&call, &agent, start).map(drop)
    } else {
        call.print(&questions::answer(&call, session)?, "")
    };
    Some(match served.map_err(|error| call.cannot_start(error)) {
        Ok(()) => Reply::Served {},
        Err(_) => Reply::Failed {},
    })
}

/// The compiler that cargo would use in this folder, with its toolchain.
pub fn toolchain_here(memo: &Memo) -> Result<Toolchain, Reason> {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    Toolchain::of(&rustc, &Call::own(std::slice::from_ref(&rustc)), memo)
}

/// Serves the listener on standard input, so that a server which a unit started keeps working.
pub fn wave_through() -> ExitCode {
    let listener = io::stdin().as_fd().try_clone_to_owned();
    listener
        .map(|listener| Listener::from(listener).pass_through())
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
