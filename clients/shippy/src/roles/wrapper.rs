//! The wrapper: the process that cargo starts for one unit, unless the agent has served it as a hit.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, ExitStatus};
use std::{io, time::Instant};

use shippy_unit::Reason;

use super::agent::user;
use super::project::{Project, Runner};
use super::unit::{self, Handoff};
use crate::cache::{self, Completed, Context, Lookup, Product, Resolution};
use crate::cargo::{Call, CargoProcess};
use crate::explain::{self, Diagnosis};
use crate::session::{self, Session};
use crate::{history::Outcome, logging, prime, process, relay, remote::Link};

pub fn run(arguments: &[OsString]) -> ExitCode {
    let (start, mut call) = (Instant::now(), Call::own(arguments));
    // Shippy removes its variables from what it starts. So if another wrapper starts shippy in turn,
    // this is false, and the call is not handed back to that wrapper.
    let may_hand_on = std::env::var_os(session::VARIABLE).is_some();
    let session = (call.is_a_unit() || may_hand_on).then(|| Session::of_cargo(user::join));
    let Some(Ok(session)) = session else { return exec(&call, call.plain()) };
    start_log(&session);
    session.adapt(&mut call);
    let Project { session, runner, warning } = match session.agent.is_some() && !session.is_joined {
        true => Project::of(CargoProcess::above(std::process::id()).as_ref(), &session),
        false => Project { session, runner: Runner::Shippy, warning: None },
    };
    if let Some((fault, text)) = warning {
        Link::connect(session.agent.as_deref()).warn(fault, text);
    }
    match runner {
        Runner::Another(wrapper) if may_hand_on => exec(&call, call.through(&wrapper.program)),
        Runner::Shippy if call.is_a_unit() => serve(&call, &session, start),
        _ => exec(&call, call.plain()),
    }
}

/// The log never goes to a wrapper's own standard error, which cargo parses and keeps.
pub(super) fn start_log(session: &Session) {
    let Some(filter) = &session.log else { return };
    match Link::connect(session.agent.as_deref()) {
        Link::NoAgent => logging::init_in_store(filter, &session.store),
        _ if session.is_joined => logging::init_in_store(filter, &session.store),
        link => _ = logging::init(filter, move |line| link.log(line)),
    }
}

/// Returns only if this process cannot become the command.
pub(super) fn exec(call: &Call, mut command: Command) -> ExitCode {
    let error = command.exec();
    call.cannot_start_program(command.get_program(), error)
}

fn serve(call: &Call, session: &Session, start: Instant) -> ExitCode {
    let link = Link::connect(session.agent.as_deref());
    let status = through_cache(call, session, &link, start).unwrap_or_else(|why| {
        let can_run = cache::provide_everything(session, &link);
        let status = if can_run { call.plain().status() } else { cache::abandoned() };
        let reasons = vec![Reason::Bypassed(why.0)];
        let completed = Completed::new(Outcome::Bypassed, status, Product::Unstored, reasons);
        let entry = unit::journal_entry(call, &completed, None, Vec::new(), start);
        unit::report(session, &link, entry, completed)
    });
    status.map_or_else(|error| call.cannot_start(error), process::exit_like)
}

/// The outer error is the reason to bypass the unit, and means that nothing has run.
fn through_cache(
    call: &Call,
    session: &Session,
    link: &Link,
    start: Instant,
) -> Result<io::Result<ExitStatus>, shippy_inputs::Uncacheable> {
    let cx = &Context::open(call, session, link)?;
    let (unit, lookup) = match relay::has_started_this().then(|| link.resume()).flatten() {
        Some(Handoff { mut unit, miss }) => {
            unit.set_environment(call);
            (unit, Lookup::Miss(miss))
        }
        None => {
            let unit = cache::describe(cx)?;
            let lookup = cache::look_up(cx, &unit);
            (unit, lookup)
        }
    };
    let (completed, diagnosis) = match cache::resolve(cx, &unit, lookup) {
        Resolution::Completed(completed) => (*completed, Diagnosis::default()),
        Resolution::MustRun(run) => {
            if run.is_edit {
                prime::cancel(cx, &unit);
            }
            let diagnosis = explain::diagnose(cx, &unit, &run.miss, run.is_edit);
            (run.execute(), diagnosis)
        }
    };
    Ok(unit::conclude(cx, &unit, completed, diagnosis, start))
}
