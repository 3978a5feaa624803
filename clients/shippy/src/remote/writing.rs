//! Sending the box results and runs, with the files that it asks for.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use shippy_api::http::{self, ExecResponse, FindLost, FindLostResponse, OfferResponse};
use shippy_http::{Refusal, StatusCode, obstacle_of, status_of};
use shippy_inputs::system_image;
use shippy_system::image::platform_name;
use shippy_unit::{BlobId, Key, Offer, Platform};
use tokio::time::timeout;

use super::protocol::{ExecRequest, Paths};
use super::{LocalError, Remote, WRITE_STALL_TIMEOUT};
use crate::{logging::OrLog, report::Fault};

/// After this long, in the queue and running, the unit runs here.
const EXEC_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const BLOBS_LOST: &str = "it lost blobs that it had just taken";

/// How long the box has asked to be left alone, if that is what went wrong.
fn retry_delay(error: &anyhow::Error) -> Option<Duration> {
    error.downcast_ref::<Refusal>()?.retry_after
}

impl Remote {
    /// Adds these blobs to the bytes that are left to send.
    pub fn count_pending(&self, blobs: impl Iterator<Item = BlobId>, paths: &Paths) {
        let size = |blob| Some((blob, paths.get(&blob)?.metadata().ok()?.len()));
        self.traffic.pending_uploads.borrow_mut().extend(blobs.filter_map(size));
    }

    /// This machine's. It is found once, here, and not by each unit's process.
    fn platform(&self) -> Option<Platform> {
        let find = || Platform { name: platform_name(), image: system_image(&self.store.memo) };
        Some(self.platform.get_or_init(find).clone())
    }

    /// It never answers `Missing`.
    pub async fn offer(&self, offer: &Offer, paths: &Paths) -> Result<OfferResponse> {
        let offer = &Offer { platform: self.platform(), ..offer.clone() };
        let ask = async || {
            self.connection.post(http::OFFER, offer, WRITE_STALL_TIMEOUT).await?.json().await
        };
        let offered = self.write(async {
            let mut answer = ask().await?;
            if let OfferResponse::Missing { blobs } = answer {
                self.upload_all(blobs, paths).await?;
                answer = ask().await?;
            }
            ensure!(!matches!(answer, OfferResponse::Missing { .. }), BLOBS_LOST);
            Ok(answer)
        });
        let offered = offered.await;
        offer.outputs().for_each(|(_, blob)| self.traffic.sent(&blob.digest));
        offered.inspect_err(|error| retry_delay(error).iter().for_each(|_| self.disable(error)))
    }

    /// The keys among these whose results the box has lost. Empty if the box does not say.
    pub async fn find_lost(&self, keys: Vec<Key>) -> HashSet<Key> {
        let asked = FindLost { keys, after: self.cursor.get().map_or(0, |it| it.after) };
        let lost = self.write(async {
            match self.connection.post(http::FIND_LOST, &asked, WRITE_STALL_TIMEOUT).await {
                Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => Ok(Vec::new()),
                answer => answer?.json().await.map(|FindLostResponse { keys }| keys),
            }
        });
        let lost = lost.await.or_log("cannot ask which results the box has lost");
        lost.into_iter().flatten().collect()
    }

    /// Has the box run a recipe. It never answers `Missing`.
    pub async fn exec(&self, ExecRequest { exec, paths }: &ExecRequest) -> ExecResponse {
        let exec = &http::Exec { platform: self.platform(), ..exec.clone() };
        let ask = async || {
            let answer =
                self.connection.post_unless_busy(http::EXEC, exec, WRITE_STALL_TIMEOUT).await?;
            answer.json_after_keepalives().await
        };
        let run = async {
            let mut answer = ask().await?;
            if let ExecResponse::Missing { blobs } = answer {
                self.upload_all(blobs, paths).await?;
                answer = ask().await?;
            }
            ensure!(!matches!(answer, ExecResponse::Missing { .. }), BLOBS_LOST);
            Ok(answer)
        };
        let failed = |reason: String| ExecResponse::Failed { reason };
        if Instant::now() < self.busy_until.get() {
            return failed("the box is busy".into());
        }
        match timeout(EXEC_TIMEOUT, self.write(run)).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(error)) => {
                self.busy_until.set(Instant::now() + retry_delay(&error).unwrap_or_default());
                failed(format!("{error:#}"))
            }
            Err(_) => failed(format!("it took over {} minutes", EXEC_TIMEOUT.as_secs() / 60)),
        }
    }

    /// Runs requests that write to the box, and decides what a failure means for the rest of the build.
    async fn write<T>(&self, requests: impl Future<Output = Result<T>>) -> Result<T> {
        ensure!(!self.refuses_writes.get(), "the box takes no uploads from this token");
        let url = self.connection.url();
        self.while_up(requests).await.inspect_err(|error| match status_of(error) {
            Some(StatusCode::PAYLOAD_TOO_LARGE | StatusCode::FORBIDDEN)
                if obstacle_of(error).is_some() =>
            {
                self.warn_of_refused_upload(error)
            }
            _ if obstacle_of(error).is_some() => self.disable(error),
            // These concern this one unit.
            Some(StatusCode::PAYLOAD_TOO_LARGE) => {}
            _ if retry_delay(error).is_some() => {}
            None if error.is::<LocalError>() => {}
            // A read-only token, or none: that is how some jobs are meant to run.
            Some(StatusCode::FORBIDDEN) => self.refuses_writes.set(true),
            Some(StatusCode::UNAUTHORIZED) if !self.connection.has_token() => {
                self.refuses_writes.set(true)
            }
            Some(StatusCode::INSUFFICIENT_STORAGE) => {
                self.refuses_writes.set(true);
                self.report
                    .warn(Fault::Box, format!("the box at {url} takes no more uploads: {error}"));
            }
            Some(StatusCode::BAD_REQUEST) => {
                let text = format!(
                    "the box at {url} refused an upload, and may be of another version: {error}"
                );
                self.report.warn(Fault::Box, text);
            }
            _ => self.disable(error),
        })
    }
}
