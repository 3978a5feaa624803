//! Whether a call is shippy's to serve, or goes straight on to the compiler or to another wrapper.

use std::process::Command;

use crate::cargo::{Call, CargoProcess};
use crate::roles::project::{Project, Runner};
use crate::session::{self, Session};
use crate::{logging, remote::Link};

pub enum Dispatch {
    Serve(Session),
    /// This process becomes that command.
    Exec(Command),
}

impl Dispatch {
    /// `call` is this process's own.
    pub fn of(call: &Call) -> Self {
        // What shippy starts has none of its variables. So where another wrapper starts shippy in turn,
        // this is false, and the call is not handed back to it.
        let may_hand_on = std::env::var_os(session::VARIABLE).is_some();
        let session = (call.is_a_unit() || may_hand_on).then(Session::of_cargo);
        let Some(Ok(session)) = session else { return Self::Exec(call.plain()) };
        start_log(&session);
        let Project { session, runner, warning } = match session.agent {
            Some(_) => Project::of(CargoProcess::above(std::process::id()).as_ref(), &session),
            None => Project { session, runner: Runner::Shippy, warning: None },
        };
        if let Some((fault, text)) = warning {
            Link::connect(session.agent.as_deref()).warn(fault, text);
        }
        match runner {
            Runner::Another(wrapper) if may_hand_on => Self::Exec(call.through(&wrapper.program)),
            Runner::Shippy if call.is_a_unit() => Self::Serve(session),
            _ => Self::Exec(call.plain()),
        }
    }
}

/// The log never goes to a wrapper's own standard error, which cargo parses and keeps.
fn start_log(session: &Session) {
    let Some(filter) = &session.log else { return };
    match Link::connect(session.agent.as_deref()) {
        Link::NoAgent => logging::init_in_store(filter, &session.store),
        link => _ = logging::init(filter, move |line| link.log(line)),
    }
}
