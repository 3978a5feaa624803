//! The wrapper: the process that cargo starts for one unit, unless the agent has served it as a hit.

mod dispatch;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{ExitCode, ExitStatus};
use std::{io, time::Instant};

use shippy_unit::Reason;

use super::unit::{self, Handoff};
use crate::cache::{self, Completed, Context, Lookup, Product, Resolution};
use crate::explain::{self, Diagnosis};
use crate::{cargo::Call, history::Outcome, prime, process, relay, remote::Link, session::Session};
use dispatch::Dispatch;

pub fn run(arguments: &[OsString]) -> ExitCode {
    let (start, call) = (Instant::now(), Call::own(arguments));
    let session = match Dispatch::of(&call) {
        Dispatch::Serve(session) => session,
        Dispatch::Exec(mut command) => {
            let error = command.exec();
            return call.cannot_start_program(command.get_program(), error);
        }
    };
    let link = Link::connect(session.agent.as_deref());
    let status = through_cache(&call, &session, &link, start).unwrap_or_else(|why| {
        let (status, reasons) = (call.plain().status(), vec![Reason::Bypassed(why.0)]);
        let completed = Completed::new(Outcome::Bypassed, status, Product::Unstored, reasons);
        let entry = unit::journal_entry(&call, &completed, None, Vec::new(), start);
        unit::report(&session, &link, entry, completed)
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
            let diagnosis = explain::diagnose(cx, &unit, &run);
            (run.execute(), diagnosis)
        }
    };
    Ok(unit::conclude(cx, &unit, completed, diagnosis, start))
}
