//! A wrapper's connection to its build's agent. Without one, every question is answered with nothing.

use std::fmt::Display;
use std::os::fd::{AsFd, BorrowedFd};

use serde::de::DeserializeOwned;
use shippy_messages::http::{ExecAnswer, MOST_JSON};
use shippy_unit::{Digest, Root};
use shippy_wire::{Address, blocking::Channel, document};

use super::describe::Unit;
use crate::protocol::{Errand, Fault, Reply, Request, Sharing, Toolchain};
use crate::{history::Story, phrases::add_clause};
use crate::{session::Session, store::Store};

/// A warning is cut here, so that its message fits a datagram.
const LONGEST_TEXT: usize = 4000;

pub struct AgentLink<'a> {
    channel: Option<Channel>,
    session: &'a Session,
}

fn shortened(text: &str) -> String {
    shippy_wire::text::Escaped(text).to_string().chars().take(LONGEST_TEXT).collect()
}

impl<'a> AgentLink<'a> {
    pub fn connect(session: &'a Session) -> Self {
        let channel =
            session.agent.clone().and_then(|name| Channel::connect(Address::named(name)).ok());
        // Anyone can take an abstract name once its owner has gone.
        let channel = channel.filter(|channel| {
            channel.peer().is_ok_and(|peer| peer.uid == nix::unistd::geteuid().as_raw())
        });
        Self { channel, session }
    }

    /// What stands for the box in marks.
    pub fn catch_up(&self, unit: &Unit) -> Option<Digest> {
        let root = unit.layout.given(Root::Toolchain).map(Into::into);
        let toolchain = Toolchain { root, digest: unit.recipe.toolchain };
        match self.channel.as_ref()?.call(&Request::CatchUp { toolchain }, &[]).ok()?.0 {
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
        let (_, documents) = self.channel.as_ref()?.call::<Reply>(request, sent).ok()?;
        let unreadable = |error: &_| {
            self.warn(
                Fault::Box,
                format_args!(
                    "cannot read an answer of the box, which may be of another version: {error}"
                ),
            )
        };
        document::read(documents.first()?, MOST_JSON).inspect_err(unreadable).ok()
    }

    pub fn warn(&self, fault: Fault, text: impl Display) {
        if let Some(channel) = &self.channel {
            let _ = channel.send(&Request::Warn { fault, text: shortened(&text.to_string()) }, &[]);
        }
    }

    pub fn done(&self, mut story: Story, sharing: Option<Sharing>) {
        let sharing =
            sharing.map(|sharing| document::seal(&sharing)).transpose().unwrap_or_else(|error| {
                add_clause(
                    &mut story.report.reason,
                    format_args!("it cannot be sent to the box: {error}"),
                );
                None
            });
        story.report.reason = shortened(&story.report.reason);
        let Some(channel) = &self.channel else { return self.record(story) };
        // Not I-JSON, which refuses some characters that a file's name can have.
        let story =
            serde_json::to_vec(&story).ok().and_then(|json| document::seal_bytes(&json).ok());
        let Some(story) = story else { return };
        let documents = Vec::from_iter([&story].into_iter().chain(&sharing).map(AsFd::as_fd));
        let _ = channel.send(&Request::Done {}, &documents);
    }

    /// What the agent would have written down.
    fn record(&self, story: Story) {
        let (Ok(store), story) = (Store::open(&self.session.store), [story]) else { return };
        let _ = store.add_to_tally(&story);
        let _ = self.session.journal.as_ref().map(|build| store.write_journal(build, &story));
    }
}
