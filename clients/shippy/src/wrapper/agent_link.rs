//! A wrapper's connection to its build's agent. Without one, every question is answered with nothing.

use std::fmt::Display;
use std::os::fd::{AsFd, BorrowedFd};

use serde::de::DeserializeOwned;
use shippy_messages::http::{ExecAnswer, MOST_JSON};
use shippy_unit::{Digest, Root};
use shippy_wire::{Address, blocking::Channel, document};

use super::describe::Unit;
use crate::protocol::{Errand, Fault, Reply, Request, Sharing, Toolchain, UnitReport};
use crate::session::Session;

/// A reason or a warning is cut here, so that its message fits a datagram.
const LONGEST_TEXT: usize = 4000;

pub struct AgentLink(Option<Channel>);

fn shortened(text: &str) -> String {
    shippy_wire::text::Escaped(text).to_string().chars().take(LONGEST_TEXT).collect()
}

impl AgentLink {
    pub fn connect(session: &Session) -> Self {
        let channel =
            session.agent.clone().and_then(|name| Channel::connect(Address::named(name)).ok());
        // Anyone can take an abstract name once its owner has gone.
        Self(channel.filter(|channel| {
            channel.peer().is_ok_and(|peer| peer.uid == nix::unistd::geteuid().as_raw())
        }))
    }

    /// What stands for the box in marks.
    pub fn catch_up(&self, unit: &Unit) -> Option<Digest> {
        let root = unit.layout.given(Root::Toolchain).map(Into::into);
        let toolchain = Toolchain { root, digest: unit.recipe.toolchain };
        match self.0.as_ref()?.call(&Request::CatchUp { toolchain }, &[]).ok()?.0 {
            Reply::CaughtUp { remote } => Some(remote),
            _ => None,
        }
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Option<T> {
        self.call(request, &[])
    }

    pub fn exec(&self, errand: &Errand) -> Option<ExecAnswer> {
        self.call(&Request::Exec {}, &[document::seal(errand).ok()?.as_fd()])
    }

    fn call<T: DeserializeOwned>(&self, request: &Request, sent: &[BorrowedFd]) -> Option<T> {
        let (_, documents) = self.0.as_ref()?.call::<Reply>(request, sent).ok()?;
        document::read(documents.first()?, MOST_JSON).ok()
    }

    pub fn warn(&self, fault: Fault, text: impl Display) {
        if let Some(channel) = &self.0 {
            let _ = channel.send(&Request::Warn { fault, text: shortened(&text.to_string()) }, &[]);
        }
    }

    pub fn done(&self, mut unit: UnitReport, sharing: Option<Sharing>) {
        let Some(channel) = &self.0 else { return };
        let sharing =
            sharing.map(|sharing| document::seal(&sharing)).transpose().unwrap_or_else(|error| {
                unit.reason += &format!("; it cannot be sent to the box: {error}");
                None
            });
        unit.reason = shortened(&unit.reason);
        let _ = channel.send(&Request::Done { unit }, sharing.as_ref().map(AsFd::as_fd).as_slice());
    }
}
