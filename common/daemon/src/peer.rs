//! Accepting connections.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use shippy_wire::{Channel, Listener};

/// Accepting fails when descriptors or memory run out, and would fail again at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The next connection. A failure is logged and retried. Safe to cancel.
pub async fn accept(listener: &mut Listener) -> Channel {
    loop {
        match listener.accept().await {
            Ok(channel) => return channel,
            Err(error) => log::warn!("cannot accept a connection: {error}"),
        }
        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
    }
}

/// A socket that one uid alone may use.
pub struct PeerListener {
    listener: Listener,
    uid: u32,
}

impl PeerListener {
    /// Needs a running tokio runtime.
    pub fn new(socket: OwnedFd, uid: u32) -> io::Result<Self> {
        Ok(Self { listener: Listener::from_fd(socket)?, uid })
    }

    /// The next connection from that uid. Any other is closed unread. Safe to cancel.
    pub async fn accept(&mut self) -> Channel {
        loop {
            let channel = accept(&mut self.listener).await;
            match channel.peer() {
                Ok(peer) if peer.uid == self.uid => return channel,
                Ok(peer) => log::warn!("refused uid {} on a socket for uid {}", peer.uid, self.uid),
                Err(error) => log::warn!("refused a peer that cannot be identified: {error}"),
            }
        }
    }
}

/// Runs a daemon that answers one other, with a task for each connection, until it is told to stop.
pub fn serve_peer<F: Future<Output = ()> + Send + 'static>(
    (socket, uid): (OwnedFd, u32),
    readiness: crate::Readiness,
    answer: impl Fn(Channel) -> F,
) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let mut listener = PeerListener::new(socket, uid)?;
        let mut terminated = std::pin::pin!(crate::termination()?);
        readiness.announce();
        loop {
            tokio::select! {
                peer = listener.accept() => tokio::spawn(answer(peer)),
                () = &mut terminated => return Ok(()),
            };
        }
    });
    runtime.shutdown_background();
    outcome
}
