//! Connections to the control socket, and the limits that keep one account from crowding out another.
//!
//! Each connection has a thread of its own, because a caller can make the broker block: NSS may wait for a
//! directory server, and closing a descriptor that was sent unasked waits as long as its sender likes.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::process::Resource;
use serde_json::{Map, Value};
use shippy_ipc::control::{Answer, Request};
use shippy_wire::{Channel, Credentials, Listener, Received};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::timeout;

use crate::Broker;
use crate::account::{Account, is_operator};
use crate::refusal::Refusal;
use crate::requests::Session;

const MAX_CONNECTIONS_PER_UID: usize = 64;

/// The connections of all non-administrators together. Fewer if descriptors are scarce.
const MAX_ORDINARY_CONNECTIONS: usize = 1024;

/// How long requests that were already sent have to finish when the broker stops.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

/// A lock that one uid's connections share, so its reference count is their number. It is held to write
/// the tokens file or ask the store, so that a uid has only one request in those queues.
pub type UidLock = Arc<Mutex<()>>;

pub async fn serve(mut listener: Listener, broker: Arc<Broker>, stop: impl Future<Output = ()>) {
    let ordinary = Arc::new(Semaphore::new(ordinary_connections()));
    let stopping = watch::Sender::new(());
    let mut uid_locks: HashMap<u32, Weak<Mutex<()>>> = HashMap::new();
    let mut stop = pin!(stop);
    loop {
        let channel = tokio::select! {
            channel = shippy_daemon::accept(&mut listener) => channel,
            () = &mut stop => break,
        };
        let Ok(peer) = channel.peer() else { continue };
        uid_locks.retain(|_, uid_lock| uid_lock.strong_count() > 0);
        let uid_lock = uid_locks.get(&peer.uid).and_then(Weak::upgrade).unwrap_or_default();
        uid_locks.insert(peer.uid, Arc::downgrade(&uid_lock));
        let admitted =
            Arc::strong_count(&uid_lock) <= MAX_CONNECTIONS_PER_UID || is_operator(peer.uid);
        let uid_lock = admitted.then_some(uid_lock);

        let (runtime, ordinary) = (Handle::current(), ordinary.clone());
        let (broker, stopped) = (broker.clone(), stopping.subscribe());
        let serve = move || {
            let connection = Connection { channel, peer, broker, stopped };
            runtime.block_on(connection.serve(uid_lock.as_ref(), &ordinary));
        };
        if let Err(error) = std::thread::Builder::new().spawn(serve) {
            log::warn!("cannot serve uid {}: {error}", peer.uid);
        }
        // Accepting never waits during a flood, and token checks share this thread.
        tokio::task::yield_now().await;
    }
    stopping.send_replace(());
    let _ = timeout(DRAIN_TIMEOUT, stopping.closed()).await;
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
    /// `uid_lock` is `None` if the uid has too many connections.
    async fn serve(self, uid_lock: Option<&UidLock>, ordinary: &Semaphore) {
        if let Err(refusal) = self.serve_requests(uid_lock, ordinary).await {
            self.send(refusal.into(), None).await;
        }
    }

    async fn serve_requests(
        &self,
        uid_lock: Option<&UidLock>,
        ordinary: &Semaphore,
    ) -> Result<(), Refusal> {
        let too_many = format!("an account may have {MAX_CONNECTIONS_PER_UID} connections at once");
        let uid_lock = uid_lock.ok_or(Refusal::unavailable(too_many))?;
        let account = Account::of(&self.channel, self.peer, &self.broker)?;
        let _permit = (!account.admin)
            .then(|| ordinary.try_acquire())
            .transpose()
            .map_err(|_| Refusal::unavailable("the control socket has too many connections"))?;
        let mut session =
            Session { broker: &self.broker, account, channel: &self.channel, uid_lock };

        let mut reply = (session.record().await?, None);
        while self.send(reply.0, reply.1).await {
            let Some(request) = self.receive().await else { break };
            let outcome = async { session.handle(request?).await }.await;
            reply = outcome.unwrap_or_else(|refusal| (refusal.into(), None));
        }
        Ok(())
    }

    fn idle_timeout(&self) -> Duration {
        self.broker.config.limits.control_idle_seconds.into()
    }

    /// Returns false if the caller stays connected and reads nothing. A caller that has hung up is no
    /// failure: the requests that it sent first are still to be carried out.
    async fn send(&self, answer: Answer, descriptor: Option<OwnedFd>) -> bool {
        let descriptor = descriptor.as_ref().map(AsFd::as_fd);
        timeout(self.idle_timeout(), self.channel.send(&answer, descriptor.as_slice()))
            .await
            .is_ok()
    }

    /// The next request, or `None` when the connection is to end.
    async fn receive(&self) -> Option<Result<Request, Refusal>> {
        let mut stopped = self.stopped.clone();
        let received = tokio::select! {
            received = timeout(self.idle_timeout(), self.channel.recv()) => received.ok()?,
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
