//! Sending again the results that the box has lost.
//!
//! A local hit on a result that ran here, and was sent before, is held back. The box is asked about
//! many at once, so a warm build costs one round trip, and only those that it has lost go on.

use std::rc::Rc;

use shippy_api::http::FindLost;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use super::Remote;
use super::uploads::{Message, Reupload};

/// Passes messages on in order, and drops the results that the box still has.
pub async fn filter(
    mut incoming: UnboundedReceiver<Message>,
    outgoing: UnboundedSender<Message>,
    remote: Rc<Remote>,
) {
    let mut held = Vec::new();
    loop {
        let message = match incoming.recv().await {
            Some(Message::SendAgain(result)) if held.len() + 1 < FindLost::MAX_KEYS => {
                held.push(result);
                continue;
            }
            Some(Message::SendAgain(result)) => {
                held.push(result);
                pass_lost(&mut held, &outgoing, &remote).await;
                continue;
            }
            other => other,
        };
        // A new result may be built on those that are held, so it goes after them.
        pass_lost(&mut held, &outgoing, &remote).await;
        let Some(message) = message else { return };
        let _ = outgoing.send(message);
    }
}

async fn pass_lost(held: &mut Vec<Reupload>, outgoing: &UnboundedSender<Message>, remote: &Remote) {
    if held.is_empty() {
        return;
    }
    let lost = remote.find_lost(held.iter().map(|result| result.key).collect()).await;
    held.sort_by_key(|result| result.started);
    for result in held.drain(..).filter(|result| lost.contains(&result.key)) {
        let _ = outgoing.send(Message::SendAgain(result));
    }
}
