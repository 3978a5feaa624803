//! The agent's socket, on which wrappers ask for the box and say how they ended.

use std::os::fd::{AsFd, OwnedFd};
use std::{rc::Rc, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use shippy_messages::http::MOST_JSON;
use shippy_wire::{Address, Channel, Listener, document};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet, spawn_blocking, spawn_local};
use tokio::time::{sleep, timeout};

use super::uploads::{self, SentBefore};
use super::{ahead::Ahead, remote::Remote, report::Report};
use crate::history::{Outcome, Story};
use crate::project::{Projects, Runner};
use crate::protocol::{Reply, Request, Sharing};
use crate::{session::Session, wrapper};

/// How long a wrapper that outlives cargo is waited for.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Server {
    name: String,
    task: JoinHandle<()>,
}

/// What a build with a box has.
pub struct WithBox {
    pub remote: Rc<Remote>,
    pub ahead: Rc<Ahead>,
    pub uploads: uploads::Sender,
}

struct Services {
    projects: Arc<Projects>,
    remote: Option<WithBox>,
    report: Rc<Report>,
    last: Notify,
}

impl Server {
    /// The socket is abstract: it has no path to be too long, and none to be left behind.
    pub fn new_name() -> String {
        format!("shippy-agent-{}-{:016x}", std::process::id(), fastrand::u64(..))
    }

    pub fn start(
        name: String,
        session: Session,
        remote: Option<WithBox>,
        report: Rc<Report>,
    ) -> Result<Self> {
        let mut listener = Listener::bind(Address::named(name.clone()))
            .context("cannot make the agent's socket")?;
        let projects = Projects::new(session).into();
        let services = Rc::new(Services { projects, remote, report, last: Notify::new() });
        let task = spawn_local(async move {
            let mut wrappers = JoinSet::new();
            for number in 0.. {
                tokio::select! {
                    accepted = listener.accept() => match accepted {
                        Ok(channel) => drop(wrappers.spawn_local(services.clone().serve(channel, number))),
                        Err(_) => sleep(Duration::from_millis(10)).await,
                    },
                    Some(_) = wrappers.join_next() => {}
                    () = services.last.notified() => break,
                }
            }
            wrappers.join_all().await;
        });
        Ok(Self { name, task })
    }

    /// Returns once everything that the wrappers sent has been heard.
    pub async fn finish(mut self) {
        let drained = async {
            Channel::connect(Address::named(self.name))
                .await
                .ok()?
                .send(&Request::Last {}, &[])
                .await
                .ok()?;
            (&mut self.task).await.ok()
        };
        let _ = timeout(PATIENCE, drained).await;
        self.task.abort();
    }
}

impl Services {
    /// `number` is greater for a unit that started later.
    async fn serve(self: Rc<Self>, channel: Channel, number: usize) {
        // One user's build must never reach another's agent, which holds a token.
        let peer = channel.peer().ok().filter(|peer| peer.uid == nix::unistd::geteuid().as_raw());
        let Some(peer) = peer else { return };
        while let Ok(Some((request, mut documents))) = channel.recv().await {
            let is_for_the_box = !matches!(request, Request::Relay {});
            let _waiter = self
                .remote
                .as_ref()
                .filter(|_| is_for_the_box)
                .map(|it| it.remote.traffic.waiters.add(1));
            let found = match (request, &self.remote) {
                (Request::Warn { fault, text }, _) => {
                    self.report.warn(fault, text);
                    continue;
                }
                (Request::Done {}, _) => return self.done(number, documents),
                (Request::Relay {}, _) => {
                    let reply = self.relay(peer.pid, documents).await.unwrap_or(Reply::Nothing {});
                    return drop(channel.send(&reply, &[]).await);
                }
                (Request::Last {}, _) => return self.last.notify_one(),
                (_, None) => None,
                (Request::CatchUp { toolchain }, Some(WithBox { remote, ahead, .. })) => {
                    ahead.note_toolchain(toolchain);
                    let _ = channel
                        .send(&Reply::CaughtUp { remote: remote.catch_up().await }, &[])
                        .await;
                    continue;
                }
                (Request::Foreseen { recipe }, Some(WithBox { ahead, .. })) => {
                    ahead.take(recipe).await.map(|foreseen| document::seal(&foreseen))
                }
                (Request::Lookup { recipe }, Some(WithBox { remote, .. })) => {
                    remote.lookup(recipe).await.map(|json| document::seal_bytes(&json))
                }
                (Request::Fetch { key, area }, Some(WithBox { remote, .. })) => {
                    remote.fetch(key, &area).await.map(|result| document::seal(&result))
                }
                (Request::Flush {}, Some(WithBox { remote, uploads, .. })) => {
                    remote.holding_the_build(uploads.flush()).await;
                    None
                }
                (Request::Exec {}, Some(WithBox { remote, .. })) => {
                    let Some(Ok(errand)) = documents.pop().map(|it| document::read(it, MOST_JSON))
                    else {
                        return;
                    };
                    // Hanging up on the box frees the run's slot.
                    tokio::select! {
                        answer = remote.holding_the_build(remote.exec(&errand)) => Some(document::seal(&answer)),
                        _ = channel.closed() => return,
                    }
                }
            };
            let _ = match found {
                Some(Ok(document)) => channel.send(&Reply::Found {}, &[document.as_fd()]).await,
                _ => channel.send(&Reply::Nothing {}, &[]).await,
            };
        }
    }

    /// `None` leaves the relay's call to a wrapper.
    async fn relay(&self, id: i32, streams: Vec<OwnedFd>) -> Option<Reply> {
        let projects = self.projects.clone();
        let serve = move || {
            let project = projects.of_relay(id.cast_unsigned());
            let reply = match project.runner {
                Runner::Shippy => wrapper::relayed(&project.session, id, streams),
                Runner::Another(_) | Runner::Nobody => None,
            };
            (project, reply)
        };
        let (project, reply) = spawn_blocking(serve).await.ok()?;
        project.warning.iter().for_each(|(fault, text)| self.report.warn(*fault, text));
        reply
    }

    fn done(&self, number: usize, documents: Vec<OwnedFd>) {
        let story = documents.first().and_then(|it| document::read_bytes(it, MOST_JSON).ok());
        let Some(Ok(unit)) = story.map(|json| serde_json::from_slice::<Story>(&json)) else {
            return;
        };
        let was_fetched = matches!(unit.report.outcome, Outcome::Box | Outcome::Remote);
        let unit = self.report.add(unit);
        let Some(WithBox { remote, ahead, uploads }) = &self.remote else { return };
        if was_fetched {
            remote.keep_bookmark();
        }
        match documents.get(1).map(|sharing| document::read(sharing, MOST_JSON)) {
            Some(Ok(Sharing { trace, upload })) => {
                let (key, started) = (trace.unit.key, number);
                match upload {
                    Some(upload) if trace.is_news => uploads.send(unit, upload),
                    Some(upload) => uploads.send_if_lost(SentBefore { unit, key, started, upload }),
                    None => {}
                }
                ahead.note_unit(number, trace);
            }
            Some(Err(error)) => self.report.drop_upload(unit, error),
            None => {}
        }
    }
}
