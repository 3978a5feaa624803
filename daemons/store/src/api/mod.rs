//! The store's two sockets: who may ask what, parsing requests, and writing answers.

mod about;
pub mod admin;
mod auth;
mod body;
mod exec;
pub mod frontend;
mod hits;
pub mod keepalive;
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
use tokio::sync::{RwLock, watch};

use crate::catalog::Catalog;
use crate::runners::Runners;
use crate::schedule::SharedQueue;
use crate::sync::FairLimiter;
use crate::verify::Verifier;
use auth::Authenticator;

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
    keepalive_ticks: watch::Sender<()>,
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
        Self {
            auth: Authenticator::new(),
            keepalive_ticks: watch::Sender::default(),
            parsers: FairLimiter::new(MAX_CONCURRENT_PARSES),
            execs: Quotas::new(config.limits.exec_requests.get()),
            activity: Mutex::default(),
            in_flight: RwLock::default(),
            config,
            catalog,
            queue,
            runners,
            verifier,
        }
    }

    /// Returns once no request is under way.
    pub async fn drain(&self) {
        drop(self.in_flight.write().await);
    }
}
