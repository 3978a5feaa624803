//! Asking the box for one run after another.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use shippy_daemon::layout;
use shippy_http::{Connection, StatusCode, status_of};
use shippy_messages::work::{self, Ask, Assignment};
use shippy_stage::helper;
use tokio::time::sleep;

use crate::Worker;
use crate::lease::Lease;

const PATIENCE: Duration = Duration::from_secs(2 * work::LONGEST_WAIT_SECONDS);
const PATIENCE_AT_START: Duration = Duration::from_secs(5);
/// The pause after a failure doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Slot<'a> {
    pub worker: &'a Worker,
    pub connection: Connection,
}

impl Slot<'_> {
    /// Fails if the box refuses the token. A box that cannot be reached yet is only logged.
    pub async fn introduce(&self) -> Result<()> {
        match self.ask(false).await {
            Err(error)
                if matches!(
                    status_of(&error),
                    Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
                ) =>
            {
                Err(error).context("the box refuses the token; `shippyctl worker add` makes one")
            }
            _ => Ok(()),
        }
    }

    pub async fn work(&self) {
        let mut pause = FIRST_PAUSE;
        loop {
            match self.ask(true).await {
                Ok(Assignment::Run(order)) => Lease::new(self, &order).carry_out().await,
                Ok(Assignment::Idle { .. }) => {}
                Err(_) => {
                    sleep(pause.mul_f32(0.5 + fastrand::f32())).await;
                    pause = LONGEST_PAUSE.min(2 * pause);
                    continue;
                }
            }
            pause = FIRST_PAUSE;
        }
    }

    /// Logs each change in what keeps this worker from work.
    async fn ask(&self, wait: bool) -> Result<Assignment> {
        let answer = self.post(wait).await;
        let hindrance = match &answer {
            Ok(Assignment::Run(_)) => None,
            Ok(Assignment::Idle { why }) => why.clone(),
            Err(error) => Some(format!("{error:#}")),
        };
        match (self.worker.hindrance.replace(hindrance.clone()), hindrance) {
            (before, Some(why)) if before.as_ref() != Some(&why) => {
                log::warn!("gets no work: {why}")
            }
            (Some(_), None) => log::info!("takes work from {}", self.connection.url()),
            _ => {}
        }
        answer
    }

    async fn post(&self, wait: bool) -> Result<Assignment> {
        let (Worker { slots, image, inventory, .. }, ability) =
            (self.worker, helper::ability().await);
        ensure!(ability.slots > 0, "{}", ability.lacks.join(" "));
        let toolchains = inventory.take(layout::TOOLCHAINS.as_ref());
        let ask = Ask { image: image.recent().await, toolchains, slots: *slots, wait };
        let patience = if wait { PATIENCE } else { PATIENCE_AT_START };
        let answer =
            async { self.connection.post(work::LEASE, &ask, patience).await?.json().await };
        answer.await.with_context(|| format!("cannot ask the box at {}", self.connection.url()))
    }
}
