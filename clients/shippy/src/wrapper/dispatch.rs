//! Whether a call is shippy's to serve, or goes straight on to the compiler or to another wrapper.

use std::process::Command;

use super::{Call, agent_link::AgentLink};
use crate::cargo::Running;
use crate::project::{Project, Runner};
use crate::session::{self, Session};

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
        let Project { session, runner, warning } = match session.agent {
            Some(_) => Project::of(Running::above(std::process::id()).as_ref(), &session),
            None => Project { session, runner: Runner::Shippy, warning: None },
        };
        if let Some((fault, text)) = warning {
            AgentLink::connect(&session).warn(fault, text);
        }
        match runner {
            Runner::Another(wrapper) if may_hand_on => Self::Exec(call.through(&wrapper.program)),
            Runner::Shippy if call.is_a_unit() => Self::Serve(session),
            _ => Self::Exec(call.plain()),
        }
    }
}
