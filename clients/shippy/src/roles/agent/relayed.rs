//! Serving a relay's call on a thread of the agent, if that takes no run.

use std::os::fd::OwnedFd;
use std::time::Instant;

use crate::cache::{self, Context, Deferred, Lookup, compiler_queries};
use crate::remote::protocol::{self, Reply};
use crate::roles::unit::{self, Handoff};
use crate::{cargo::Call, explain::Diagnosis, logging::OrLog, remote::Link, session::Session};

pub enum Relayed {
    /// The relay exits as the reply says.
    Finished(Reply),
    /// The relay becomes a wrapper, and resumes from the [`Handoff`] in this document.
    Missed(OwnedFd),
}

/// `None` leaves everything to a wrapper.
pub fn serve(
    session: &Session,
    link: &Link,
    deferred: &Deferred,
    relay: i32,
    streams: Vec<OwnedFd>,
) -> Option<Relayed> {
    let (start, mut call) = (Instant::now(), Call::of_relay(relay, streams)?);
    session.adapt(&mut call);
    let served = if call.is_a_unit() {
        (!session.verify).then_some(())?;
        // The wrapper meets the same error, and reports it as the reason for bypassing.
        let cx = &mut Context::open(&call, session, link).ok()?;
        cx.deferred = session.deferral.map(|_| deferred);
        let unit = cache::describe(cx).ok()?;
        let completed = match cache::look_up(cx, &unit) {
            Lookup::Hit(hit) => cache::serve(cx, &unit, *hit),
            Lookup::Miss(miss) => {
                let handoff = protocol::encode(&Handoff { unit, miss });
                return handoff.or_log("cannot hand a miss to its wrapper").map(Relayed::Missed);
            }
        };
        unit::conclude(cx, &unit, completed, Diagnosis::default(), start).map(drop)
    } else {
        call.print(&compiler_queries::answer(&call, session)?, "")
    };
    Some(Relayed::Finished(match served.map_err(|error| call.cannot_start(error)) {
        Ok(()) => Reply::Served {},
        Err(_) => Reply::Failed {},
    }))
}
