//! Connections to the control socket, and the limits that keep one account from crowding out another.
//!
//! Each has a thread of its own, because a caller can make the broker block: NSS may wait for a
//! directory server, and closing a descriptor that was sent unasked waits as long as its sender likes.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::process::Resource;
use serde_json::{Map, Value};
use shippy_messages::control::{Answer, Request};
use shippy_wire::{Channel, Credentials, Listener, Received};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::timeout;

use crate::Broker;
use crate::account::{Account, is_operator};
use crate::refusal::Refusal;
use crate::requests::Session;

const MAX_CONNECTIONS_PER_UID: usize = 64;

/// Of all who are not administrators together. Lowered if descriptors are scarce.
const MAX_ORDINARY_CONNECTIONS: usize = 1024;

/// How long requests that were already sent have to finish when the broker stops.
const DRAIN: Duration = Duration::from_secs(3);

/// Shared by one uid's connections, so its count of references is their number. Whoever holds it may
/// write the tokens file or ask the store: a uid has one place in those queues.
pub type Turn = Arc<Mutex<()>>;

pub async fn serve(mut listener: Listener, broker: Arc<Broker>, stop: impl Future<Output = ()>) {
    let ordinary = Arc::new(Semaphore::new(ordinary_connections()));
    let stopping = watch::Sender::new(());
    let mut turns: HashMap<u32, Weak<Mutex<()>>> = HashMap::new();
    let mut stop = pin!(stop);
    loop {
        let channel = tokio::select! {
            channel = shippy_daemon::accept(&mut listener) => channel,
            () = &mut stop => break,
        };
        let Ok(peer) = channel.peer() else { continue };
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(&peer.uid).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(peer.uid, Arc::downgrade(&turn));
        let admitted = Arc::strong_count(&turn) <= MAX_CONNECTIONS_PER_UID || is_operator(peer.uid);
        let turn = admitted.then_some(turn);

        let (runtime, ordinary) = (Handle::current(), ordinary.clone());
        let (broker, stopped) = (broker.clone(), stopping.subscribe());
        let serve = move || {
            let connection = Connection { channel, peer, broker, stopped };
            runtime.block_on(connection.serve(turn.as_ref(), &ordinary));
        };
        if let Err(error) = std::thread::Builder::new().spawn(serve) {
            log::warn!("cannot serve uid {}: {error}", peer.uid);
        }
        // Accepting never waits during a flood, and token checks share this thread.
        tokio::task::yield_now().await;
    }
    stopping.send_replace(());
    let _ = timeout(DRAIN, stopping.closed()).await;
}

/// Half of all descriptors are kept for administrators and the store.
fn ordinary_connections() -> usize {
    let allowed = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    usize::try_from(allowed / 2).unwrap_or(usize::MAX).min(MAX_ORDINARY_CONNECTIONS)
}

struct Connection {
    channel: Channel,
    peer: Credentials,
    broker: Arc<Broker>,
    /// Changes when the broker stops.
    stopped: watch::Receiver<()>,
}

impl Connection {
    /// `turn` is `None` if the uid has too many connections.
    async fn serve(self, turn: Option<&Turn>, ordinary: &Semaphore) {
        if let Err(refusal) = self.converse(turn, ordinary).await {
            self.send(refusal.into(), None).await;
        }
    }

    async fn converse(&self, turn: Option<&Turn>, ordinary: &Semaphore) -> Result<(), Refusal> {
        let too_many = format!("an account may have {MAX_CONNECTIONS_PER_UID} connections at once");
        let turn = turn.ok_or(Refusal::unavailable(too_many))?;
        let account = Account::of(&self.channel, self.peer, &self.broker)?;
        let _place = (!account.admin)
            .then(|| ordinary.try_acquire())
            .transpose()
            .map_err(|_| Refusal::unavailable("the control socket has too many connections"))?;
        let session = Session { broker: &self.broker, account, channel: &self.channel, turn };

        let mut reply = (session.record(), None);
        while self.send(reply.0, reply.1).await {
            let Some(request) = self.receive().await else { break };
            let outcome = async { session.carry_out(request?).await }.await;
            reply = outcome.unwrap_or_else(|refusal| (refusal.into(), None));
        }
        Ok(())
    }

    fn idle_limit(&self) -> Duration {
        self.broker.config.limits.control_idle_seconds.into()
    }

    /// False if the caller stays connected and reads nothing. That it has gone is no failure: what
    /// it sent before going is still to be carried out.
    async fn send(&self, answer: Answer, descriptor: Option<OwnedFd>) -> bool {
        let descriptor = descriptor.as_ref().map(AsFd::as_fd);
        timeout(self.idle_limit(), self.channel.send(&answer, descriptor.as_slice())).await.is_ok()
    }

    /// `None` ends the connection.
    async fn receive(&self) -> Option<Result<Request, Refusal>> {
        let mut stopped = self.stopped.clone();
        let received = tokio::select! {
            received = timeout(self.idle_limit(), self.channel.recv()) => received.ok()?,
            _ = stopped.changed() => {
                // The caller can send no more, and what it has sent is still read.
                rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Read).ok()?;
                self.channel.recv().await
            }
        };
        match received {
            Ok(message) => message.map(parse),
            Err(error) => error.is_bad_message().then(|| Err(Refusal::invalid(error))),
        }
    }
}

fn null_in(fields: &Map<String, Value>) -> Option<&String> {
    fields.iter().find_map(|(name, value)| match value {
        Value::Null => Some(name),
        _ => null_in(value.as_object()?),
    })
}

/// serde alone would take `["delete"]` for a request, and `null` for a field that is left out.
fn parse((message, descriptors): Received<Value>) -> Result<Request, Refusal> {
    if !descriptors.is_empty() {
        return Err(Refusal::invalid("no request takes descriptors"));
    }
    let fields = message.as_object().ok_or_else(|| Refusal::invalid("a request is an object"))?;
    if let Some(field) = null_in(fields) {
        return Err(Refusal::invalid(format!("{field:?} is null: leave it out instead")));
    }
    serde_json::from_value(message).map_err(Refusal::invalid)
}
