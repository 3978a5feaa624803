//! Showing a client that waits for a run that the box is alive. The client gives up after 2.5 seconds
//! of silence, so a box that cannot finish the run must fall silent, and one that is only busy must not.
//! Uploads have keepalives too, which go only as far as the frontend.

use std::sync::Arc;
use std::time::Duration;

use shippy_ipc::principal::ShareId;
use shippy_ipc::store::{Answer, Cause, Reply};
use shippy_wire::Channel;
use tokio::time::sleep;

use super::Api;
use crate::error::RequestError;

const INTERVAL: Duration = Duration::from_millis(500);

/// Sends a keepalive at each tick, and returns once the frontend has gone. The first is delayed,
/// because after it a request can no longer be refused with an HTTP status.
pub async fn forward(api: &Api, frontend: &Channel, share: ShareId) {
    sleep(INTERVAL).await;
    let mut ticks = api.keepalive_ticks.subscribe();
    while send(frontend, share).await && ticks.changed().await.is_ok() {}
}

/// Each tick waits for the other daemons that a run needs, so one that hangs silences the box. One
/// that is dead fails the run by itself.
pub async fn tick_forever(api: Arc<Api>) {
    loop {
        sleep(INTERVAL).await;
        if !api.keepalive_ticks.is_closed() {
            tokio::join!(api.auth.wait_for_broker(), api.runners.probe_sandbox());
            api.keepalive_ticks.send_replace(());
        }
    }
}

/// Awaits `work`, or drops it once the frontend has gone. The frontend's limits end with a request, so
/// work that stayed in a queue after that could pile up without bound.
pub async fn while_wanted<T>(
    frontend: &Channel,
    work: impl Future<Output = Result<T, RequestError>>,
) -> Result<T, RequestError> {
    tokio::select! {
        biased;
        outcome = work => outcome,
        closed = frontend.closed() => {
            closed.map_err(|error| anyhow::Error::new(error).context("cannot watch a request"))?;
            Err(Cause::Unavailable.because("the caller has gone").into())
        }
    }
}

/// Like [`while_wanted`], with keepalives, since queueing and packing can take any time.
pub async fn during_upload<T>(
    frontend: &Channel,
    share: ShareId,
    upload: impl Future<Output = Result<T, RequestError>>,
) -> Result<T, RequestError> {
    let mut upload = std::pin::pin!(while_wanted(frontend, upload));
    loop {
        match tokio::time::timeout(INTERVAL, &mut upload).await {
            Ok(outcome) => return outcome,
            Err(_) => _ = send(frontend, share).await,
        }
    }
}

/// Says that the request is taken and not yet answered. False if the frontend has gone.
pub async fn send(frontend: &Channel, share: ShareId) -> bool {
    frontend.send(&Reply { answer: Answer::Waiting, share: Some(share) }, &[]).await.is_ok()
}
