//! The store's two sockets: who may ask what, parsing requests, and writing answers.

mod about;
pub mod admin;
mod auth;
mod body;
mod exec;
pub mod frontend;
mod hits;
mod keepalive;
mod metrics;
mod offers;
mod plans;
mod refill;
mod status;
mod workers;

use std::sync::{Arc, Mutex};

use shippy_daemon::{Config, Quotas};
use shippy_ipc::principal::ShareId;
use shippy_ipc::status::Activity;
use tokio::sync::RwLock;

use crate::catalog::Catalog;
use crate::runners::Runners;
use crate::schedule::SharedQueue;
use crate::sync::FairLimiter;
use crate::verify::Verifier;
use auth::Authenticator;
use keepalive::Keepalive;

/// An offer takes several times its size in memory while it is parsed.
const MAX_CONCURRENT_PARSES: usize = 2;

/// The layers that requests reach, and the state of the requests themselves. Nothing outside this
/// layer sees it.
pub struct Api {
    config: Arc<Config>,
    catalog: Arc<Catalog>,
    queue: SharedQueue,
    runners: Arc<Runners>,
    verifier: Arc<Verifier>,
    auth: Authenticator,
    keepalive: Keepalive,
    /// Limits the parsing of large bodies.
    parsers: FairLimiter,
    /// Limits each share's `/v1/exec` requests, running or waiting.
    execs: Quotas<ShareId>,
    /// This layer's counts of requests. They are in memory alone, so that a hit writes nothing.
    activity: Mutex<Activity>,
    /// Each request holds this for reading, so that a stop can wait for them all.
    in_flight: RwLock<()>,
}

impl Api {
    pub fn new(
        config: Arc<Config>,
        catalog: Arc<Catalog>,
        queue: SharedQueue,
        runners: Arc<Runners>,
        verifier: Arc<Verifier>,
    ) -> Self {
        let (auth, parsers) = (Authenticator::new(), FairLimiter::new(MAX_CONCURRENT_PARSES));
        let execs = Quotas::new(config.limits.exec_requests.get());
        let (keepalive, activity, in_flight) = Default::default();
        Self {
            config,
            catalog,
            queue,
            runners,
            verifier,
            auth,
            keepalive,
            parsers,
            execs,
            activity,
            in_flight,
        }
    }

    /// Keeps the clients that wait for a run informed that the box is alive.
    pub async fn send_keepalives(self: Arc<Self>) {
        self.keepalive.tick_forever(&self.auth, &self.runners).await
    }

    /// Returns once no request is under way.
    pub async fn drain(&self) {
        drop(self.in_flight.write().await);
    }
}
