//! The one interface by which a unit reaches its build's agent, and through it the box.

use std::fmt::Display;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use shippy_api::http::{Candidate, Candidates, ExecResponse};
use shippy_unit::{Digest, Key, OutputArea, RecipeId, UnitResult};
use shippy_wire::{Address, blocking::Channel, ijson};
use tokio::sync::{mpsc, oneshot};

use super::protocol::{self, ExecRequest, Message, Prefetched, Reply, Request, Response};
use super::protocol::{Demand, Download, Downloaded, Sharing, Toolchain, Upload};
use crate::{history::JournalEntry, logging::OrLog, output::sanitized, report::Fault};

/// A request from a thread of the agent, with the way to answer it.
pub type InProcessCall = (Request, oneshot::Sender<Option<Response>>);

/// Every method blocks, and gives `None` if the agent or the box has nothing or cannot be reached.
pub enum Link {
    /// Under plain cargo.
    NoAgent,
    Socket(Channel),
    /// For a thread of the agent itself.
    InProcess(mpsc::UnboundedSender<InProcessCall>),
}

impl Link {
    /// `name` is the abstract name of the agent's socket.
    pub fn connect(name: Option<&str>) -> Self {
        let connect = |name: &str| Channel::connect(Address::named(name.to_owned()));
        let channel = name.and_then(|name| connect(name).or_log("cannot reach the agent"));
        // Anyone can take an abstract name once its owner has gone.
        let channel = channel.filter(|channel| {
            channel.peer().is_ok_and(|peer| peer.uid == nix::unistd::geteuid().as_raw())
        });
        channel.map_or(Self::NoAgent, Self::Socket)
    }

    pub fn has_agent(&self) -> bool {
        !matches!(self, Self::NoAgent)
    }

    /// What the agent found out about this process's unit while the process was still the relay.
    pub fn resume<T: DeserializeOwned>(&self) -> Option<T> {
        let Self::Socket(channel) = self else { return None };
        exchange(channel, &Message::Resume {}, None).or_log("cannot resume from the relay")?
    }

    /// Waits until the local store holds nothing that the box has withdrawn. Returns the box's id.
    pub fn catch_up(&self, toolchain: Toolchain) -> Option<Digest> {
        let Response::BoxId(id) = self.call(Request::CatchUp(toolchain))? else { return None };
        Some(id)
    }

    /// The result that the build's plan has for a recipe, once the agent has downloaded what it will,
    /// and whether the unit is quicker to run.
    pub fn prefetched(&self, recipe: RecipeId) -> Option<(Candidate, UnitResult, bool)> {
        let response = self.call(Request::Prefetched(recipe))?;
        let Response::Prefetched(Prefetched { hint, found, is_quicker_to_run }) = response else {
            return None;
        };
        let manifest = self.parse(&found.manifest)?;
        Some((Candidate { manifest, hints: vec![hint] }, found.result, is_quicker_to_run))
    }

    pub fn lookup(&self, recipe: RecipeId) -> Option<Vec<Candidate>> {
        let Response::Candidates(json) = self.call(Request::Lookup(recipe))? else { return None };
        self.parse(&json).map(|Candidates { candidates }| candidates)
    }

    /// The box's result, without its blobs.
    pub fn fetch(&self, key: Key, area: OutputArea) -> Option<UnitResult> {
        let Response::Result(result) = self.call(Request::Fetch(key, area))? else { return None };
        Some(result)
    }

    pub fn download(&self, download: Download) -> Downloaded {
        match self.call(Request::Download(download)) {
            Some(Response::Downloaded(outcome)) => outcome,
            _ => Downloaded::Incomplete,
        }
    }

    /// Waits until these deferred files are in place. False if they cannot be had, and cargo has ended.
    pub fn demand(&self, demand: Demand) -> bool {
        !matches!(self.call(Request::Demand(demand)), Some(Response::Provided(false)))
    }

    /// Waits until no upload is under way.
    pub fn flush(&self) {
        self.call(Request::Flush);
    }

    /// Has the box run a unit, and waits for the run.
    pub fn exec(&self, request: ExecRequest) -> Option<ExecResponse> {
        // A request that is not I-JSON would fail later, and be taken for a fault of the box.
        ijson::to_vec(&request.exec).or_log("cannot write a request for a run")?;
        let Response::Exec(answer) = self.call(Request::Exec(request.into()))? else { return None };
        Some(answer)
    }

    /// The agent prints the warning, since cargo would keep and replay what a wrapper printed.
    pub fn warn(&self, fault: Fault, text: impl Display) {
        if !self.has_agent() || self.notify(Request::Warn(fault, sanitized(&text))).is_err() {
            log::warn!("{text}");
        }
    }

    /// Has the agent print a line of the debug log. A failure is not logged, as that would recurse.
    pub fn log(&self, line: &str) {
        let _ = self.notify(Request::Log(line.into()));
    }

    /// Adds a unit to the build's report, and starts its upload if it has one.
    pub fn done(&self, entry: JournalEntry, sharing: Option<Sharing>) {
        self.notify(Request::Done((entry, sharing).into())).or_log("cannot report a unit");
    }

    /// Waits until the agent has taken all that was sent before.
    pub fn sync(&self) {
        self.call(Request::RanAfterAll(Vec::new()));
    }

    /// Says that the units with these ids have run, although they were reported as hits.
    pub fn ran_after_all(&self, units: Vec<Digest>) {
        self.call(Request::RanAfterAll(units));
    }

    /// Starts an upload whose outcome the report gives with the unit of this id.
    pub fn upload_for(&self, unit: Digest, upload: Box<Upload>) {
        self.call(Request::UploadFor(unit, upload));
    }

    fn parse<T: DeserializeOwned>(&self, json: &RawValue) -> Option<T> {
        let text = "cannot read an answer of the box, which may be of another version";
        let parsed = ijson::from_slice(json.get().as_bytes());
        parsed.inspect_err(|error| self.warn(Fault::Box, format_args!("{text}: {error}"))).ok()
    }

    fn call(&self, request: Request) -> Option<Response> {
        let response = match self {
            Self::NoAgent => return None,
            Self::Socket(channel) => protocol::encode(&request)
                .and_then(|request| exchange(channel, &Message::Call {}, Some(request))),
            Self::InProcess(agent) => send(agent, request).and_then(|it| Ok(it.blocking_recv()?)),
        };
        response.or_log("the agent gave no answer")?
    }

    fn notify(&self, request: Request) -> Result<()> {
        match self {
            Self::NoAgent => Ok(()),
            Self::Socket(channel) => {
                Ok(channel.send(&Message::Notify {}, &[protocol::encode(&request)?.as_fd()])?)
            }
            Self::InProcess(agent) => send(agent, request).map(drop),
        }
    }
}

fn send(
    agent: &mpsc::UnboundedSender<InProcessCall>,
    request: Request,
) -> Result<oneshot::Receiver<Option<Response>>> {
    let (respond, response) = oneshot::channel();
    Ok(agent.send((request, respond)).map(|()| response)?)
}

fn exchange<T: DeserializeOwned>(
    channel: &Channel,
    message: &Message,
    document: Option<OwnedFd>,
) -> Result<Option<T>> {
    let sent = document.as_ref().map(AsFd::as_fd);
    let (_, received) = channel.call::<Reply>(message, sent.as_slice())?;
    received.first().map(protocol::decode).transpose()
}
