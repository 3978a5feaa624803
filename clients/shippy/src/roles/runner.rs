//! The runner: the process that cargo or nextest starts in place of a test program or of rustdoc.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Instant;

use shippy_inputs::Uncacheable;
use shippy_unit::{Reason, UnitKind};

use super::{rustdoc, unit, wrapper};
use crate::cache::{self, Completed, Context, Lookup, Product, TestOutcome};
use crate::cargo::{Call, Hooks};
use crate::explain::{self, Diagnosis};
use crate::{history::Outcome, process, remote::Link, session::Session};

pub fn run(arguments: &[OsString]) -> ExitCode {
    let (start, mut call) = (Instant::now(), Call::own(arguments));
    let Ok(session) = Session::of_cargo(|_, _| None) else {
        return wrapper::exec(&call, call.plain());
    };
    wrapper::start_log(&session);
    session.adapt(&mut call);
    let is_doc = call.kind == UnitKind::Doc;
    if call.is_a_unit() && (is_doc || session.hooks.as_ref().is_some_and(Hooks::caches_tests)) {
        let link = Link::connect(session.agent.as_deref());
        let through_cache = if is_doc { rustdoc::through_cache } else { through_cache };
        let reason = match through_cache(&call, &session, &link, start) {
            Ok(code) => return code,
            Err(reason) => reason,
        };
        // It is reported first, so that the test can take this process's place.
        let outcome =
            if matches!(reason, Reason::Bypassed(_)) { Outcome::Bypassed } else { Outcome::Ran };
        let completed =
            Completed::new(outcome, Ok(Default::default()), Product::Unstored, vec![reason]);
        let entry = unit::journal_entry(&call, &completed, None, Vec::new(), start);
        let _ = unit::report(&session, &link, entry, completed);
    }
    let (command, _library) =
        if is_doc { cache::site::plain_rustdoc(&call) } else { (call.plain(), None) };
    wrapper::exec(&call, command)
}

/// An error means that the test has yet to run, and is why it must run unobserved.
fn through_cache(
    call: &Call,
    session: &Session,
    link: &Link,
    start: Instant,
) -> Result<ExitCode, Reason> {
    let bypassed = |why: Uncacheable| Reason::Bypassed(why.0);
    let cx = &Context::open(call, session, link).map_err(bypassed)?;
    let unit = cache::describe(cx).map_err(bypassed)?;
    let (completed, diagnosis) = match cache::look_up(cx, &unit) {
        Lookup::Hit(hit) => (cache::serve(cx, &unit, *hit), Diagnosis::default()),
        Lookup::Miss(miss) => {
            let diagnosis = explain::diagnose(cx, &unit, &miss, false);
            match cache::run_test(cx, &unit, &miss) {
                TestOutcome::Completed(completed) => (*completed, diagnosis),
                TestOutcome::MustRunPlainly(reason) => return Err(reason),
            }
        }
    };
    let status = unit::conclude(cx, &unit, completed, diagnosis, start);
    Ok(status.map_or_else(|error| call.cannot_start(error), process::exit_like))
}
