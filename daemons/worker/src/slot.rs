//! Asking the box for one run after another.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use shippy_api::work::{self, LeaseRequest, LeaseResponse};
use shippy_http::{Connection, StatusCode, obstacle_of, status_of};
use shippy_stage::helper;
use tokio::time::timeout;

use crate::lease::Lease;
use crate::{Worker, probes};

const POLL_TIMEOUT: Duration = Duration::from_secs(2 * work::MAX_WAIT_SECONDS);
const REGISTER_TIMEOUT: Duration = Duration::from_secs(5);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);
/// The delay after a failed request, which doubles up to the maximum.
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// Room for one run at a time, with its own connection to the box.
pub struct Slot<'a> {
    pub worker: &'a Worker,
    pub connection: Connection,
}

impl Slot<'_> {
    /// Makes the worker known to the box. Fails if the box refuses the token.
    /// A box that cannot be reached yet is only logged.
    pub async fn register(&self) -> Result<()> {
        let Err(error) = self.request_lease(false).await else { return Ok(()) };
        match status_of(&error) {
            _ if obstacle_of(&error).is_some() => Ok(()),
            Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                Err(error).context("the box refuses the token; `shippyctl worker add` makes one")
            }
            _ => Ok(()),
        }
    }

    pub async fn work(&self) {
        let mut backoff = MIN_BACKOFF;
        while !*self.worker.is_stopping.borrow() {
            // A request that is dropped at once could lose a run that is on its way.
            let answer = tokio::select! {
                answer = self.request_lease(true) => answer,
                () = self.worker.stopped_for(LEAVE_TIMEOUT) => return,
            };
            match answer {
                Ok(LeaseResponse::Run(leased)) => {
                    let Self { worker, connection } = self;
                    Lease { worker, connection, leased: *leased }.execute().await
                }
                Ok(LeaseResponse::Idle { .. }) => {}
                Err(_) => {
                    let pause = backoff.mul_f32(0.5 + fastrand::f32());
                    let _ = timeout(pause, self.worker.stopped_for(Duration::ZERO)).await;
                    backoff = MAX_BACKOFF.min(2 * backoff);
                    continue;
                }
            }
            backoff = MIN_BACKOFF;
        }
    }

    /// Has the box answer the waiting requests, and send no more runs.
    pub async fn leave(&self) {
        let _ = self.request_lease(false).await;
    }

    /// Asks for a run, and logs each change in why this worker gets none.
    async fn request_lease(&self, wait: bool) -> Result<LeaseResponse> {
        let answer = self.post(wait).await;
        let idle_reason = match &answer {
            Ok(LeaseResponse::Run(_)) => None,
            Ok(LeaseResponse::Idle { why }) => why.clone(),
            Err(error) => Some(format!("{error:#}")),
        };
        probes::set_ready(idle_reason.is_none());
        match (self.worker.idle_reason.replace(idle_reason.clone()), idle_reason) {
            (before, Some(why)) if before.as_ref() != Some(&why) => {
                log::warn!("gets no work: {why}")
            }
            (Some(_), None) => log::info!("takes work from {}", self.connection.url()),
            _ => {}
        }
        answer
    }

    async fn post(&self, wait: bool) -> Result<LeaseResponse> {
        let (Worker { slots, image, platform, replica, is_stopping, .. }, capacity) =
            (self.worker, helper::capacity().await);
        ensure!(capacity.slots > 0, "{}", capacity.lacks.join(" "));
        let (image, platform, replica) =
            (image.recent().await, Some(platform.clone()), replica.clone());
        let (slots, wait) = if *is_stopping.borrow() { (0, false) } else { (*slots, wait) };
        let request = LeaseRequest { image, platform, replica, toolchains: None, slots, wait };
        let timeout = if wait { POLL_TIMEOUT } else { REGISTER_TIMEOUT };
        let answer =
            async { self.connection.post(work::LEASE, &request, timeout).await?.json().await };
        answer.await.with_context(|| format!("cannot ask the box at {}", self.connection))
    }
}
