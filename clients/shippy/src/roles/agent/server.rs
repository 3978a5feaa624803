//! The agent's socket, which relays and wrappers connect to. One connection carries one unit.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::{cell::RefCell, rc::Rc, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use shippy_wire::{Address, Channel, Listener};
use tokio::sync::{Notify, mpsc};
use tokio::task::{JoinHandle, JoinSet, spawn_blocking, spawn_local};
use tokio::time::{sleep, timeout};

use super::handler::Handler;
use super::relayed::{self, Relayed};
use crate::remote::protocol::{self, Message, Reply, Request};
use crate::roles::project::{Projects, Runner};
use crate::{logging::OrLog, process, remote::Link, session::Session};

pub struct Server {
    name: String,
    task: JoinHandle<()>,
}

/// What the tasks of all connections share.
struct Shared {
    projects: Arc<Projects>,
    handler: Handler,
    /// The miss of each relay that is becoming a wrapper, by its process id and start time.
    handoffs: RefCell<HashMap<(i32, Option<String>), OwnedFd>>,
    last: Notify,
}

impl Server {
    /// The socket is abstract: it has no path to be too long, and none to be left behind.
    pub fn new_name() -> String {
        format!("shippy-agent-{}-{:016x}", std::process::id(), fastrand::u64(..))
    }

    pub fn start(name: String, session: Session, handler: Handler) -> Result<Self> {
        let mut listener = Listener::bind(Address::named(name.clone()))
            .context("cannot make the agent's socket")?;
        let projects = Projects::new(session).into();
        let (handoffs, last) = Default::default();
        let shared = Rc::new(Shared { projects, handler, handoffs, last });
        let task = spawn_local(async move {
            let mut wrappers = JoinSet::new();
            for number in 0.. {
                tokio::select! {
                    accepted = listener.accept() => match accepted.or_log("cannot accept a wrapper") {
                        Some(channel) => drop(wrappers.spawn_local(shared.clone().serve(channel, number))),
                        None => sleep(Duration::from_millis(10)).await,
                    },
                    Some(_) = wrappers.join_next() => {}
                    () = shared.last.notified() => break,
                }
            }
            wrappers.join_all().await;
        });
        Ok(Self { name, task })
    }

    /// Returns once everything that the wrappers sent has been handled, or after `limit`.
    pub async fn finish(mut self, limit: Duration) {
        let drained = async {
            Channel::connect(Address::named(self.name)).await?.send(&Message::Last {}, &[]).await?;
            anyhow::Ok((&mut self.task).await?)
        };
        let drained = timeout(limit, drained).await.unwrap_or_else(|it| Err(it.into()));
        drained.or_log("not every wrapper has ended");
        self.task.abort();
    }
}

impl Shared {
    async fn serve(self: Rc<Self>, channel: Channel, started: usize) {
        self.answer_all(&channel, started).await.or_log("a wrapper's connection failed");
    }

    /// `started` is greater for a unit that started later.
    async fn answer_all(&self, channel: &Channel, started: usize) -> Result<()> {
        // One user's build must never reach another's agent, which holds a token.
        let peer = channel.peer()?;
        anyhow::ensure!(peer.uid == nix::unistd::geteuid().as_raw(), "it is another user's");
        while let Some((message, documents)) = channel.recv().await? {
            let request = || protocol::decode(documents.first().context("no request came")?);
            let answer = match message {
                Message::Relay {} => {
                    let reply = self.relay(peer.pid, documents, started).await;
                    return Ok(channel.send(&reply.unwrap_or(Reply::Declined {}), &[]).await?);
                }
                Message::Resume {} => {
                    self.handoffs.borrow_mut().remove(&(peer.pid, process::start_time(peer.pid)))
                }
                Message::Call {} => {
                    let request = request()?;
                    let is_exec = matches!(request, Request::Exec(_));
                    let response = tokio::select! {
                        response = self.handler.handle(request, started) => response,
                        // Hanging up on the box in turn frees the run's slot.
                        _ = channel.closed(), if is_exec => break,
                    };
                    response.as_ref().map(protocol::encode).transpose()?
                }
                Message::Notify {} => {
                    self.handler.handle(request()?, started).await;
                    continue;
                }
                Message::Join {} => None,
                Message::Last {} => {
                    self.last.notify_one();
                    break;
                }
            };
            channel.send(&Reply::Answer {}, answer.as_ref().map(AsFd::as_fd).as_slice()).await?;
        }
        Ok(())
    }

    /// Serves a relay on another thread, and that thread's requests on this one. `None` leaves the
    /// call to a wrapper.
    async fn relay(&self, id: i32, streams: Vec<OwnedFd>, started: usize) -> Option<Reply> {
        let (projects, (sender, mut requests)) = (self.projects.clone(), mpsc::unbounded_channel());
        let deferred = self.handler.demands.deferred.clone();
        let thread = spawn_blocking(move || {
            let (project, link) = (projects.of_relay(id.cast_unsigned()), Link::InProcess(sender));
            project.warning.iter().for_each(|(fault, text)| link.warn(*fault, text));
            match project.runner {
                Runner::Shippy => relayed::serve(&project.session, &link, &deferred, id, streams),
                Runner::Another(_) | Runner::Nobody => None,
            }
        });
        while let Some((request, respond)) = requests.recv().await {
            // Nobody waits for the response to a notification.
            let _ = respond.send(self.handler.handle(request, started).await);
        }
        match thread.await.or_log("cannot serve a relay")?? {
            Relayed::Finished(reply) => Some(reply),
            Relayed::Missed(handoff) => {
                self.handoffs.borrow_mut().insert((id, process::start_time(id)), handoff);
                None
            }
        }
    }
}
