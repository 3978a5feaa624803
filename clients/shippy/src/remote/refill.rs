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
    while let Some(message) = incoming.recv().await {
        if let Message::SendAgain(result) = message {
            held.push(result);
            if held.len() == FindLost::MAX_KEYS {
                pass_lost(&mut held, &outgoing, &remote).await;
            }
        } else {
            // A new result may be built on those that are held, so it goes after them.
            pass_lost(&mut held, &outgoing, &remote).await;
            let _ = outgoing.send(message);
        }
    }
    pass_lost(&mut held, &outgoing, &remote).await;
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
