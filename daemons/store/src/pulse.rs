//! Showing a client that waits for a run that the box is alive. The client gives up after 2.5 seconds
//! of silence, so a box that cannot finish the run must fall silent, and one that is only busy must not.

use std::sync::Arc;
use std::time::Duration;

use shippy_messages::principal::ShareId;
use shippy_messages::store::{Answer, Reply};
use shippy_wire::Channel;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::Store;

const BEAT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Pulse(watch::Sender<()>);

impl Pulse {
    /// Passes each beat on, and returns once the frontend has gone. Until the first, a request can
    /// still be refused with an HTTP status.
    pub async fn pass_on(&self, frontend: &Channel, share: ShareId) {
        sleep(BEAT).await;
        let mut beats = self.0.subscribe();
        while tell(frontend, share).await && beats.changed().await.is_ok() {}
    }
}

/// Says that the request is taken and not yet answered. False if the frontend has gone.
pub async fn tell(frontend: &Channel, share: ShareId) -> bool {
    frontend.send(&Reply { answer: Answer::Waiting, share: Some(share) }, &[]).await.is_ok()
}

/// Each beat waits for the other daemons that a run needs. One that is dead fails the run by itself.
pub async fn beat(store: Arc<Store>) {
    loop {
        sleep(BEAT).await;
        if !store.pulse.0.is_closed() {
            tokio::join!(
                store.callers.wait_for_broker(),
                store.fleet.look_at_sandbox(&store.config)
            );
            store.pulse.0.send_replace(());
        }
    }
}
