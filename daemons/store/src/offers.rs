//! Taking an offer: a trusted principal's is published, and anyone else's is kept as a claim.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Context;
use shippy_messages::http::Answer;
use shippy_messages::principal::Caller;
use shippy_messages::store::{Cause, Json};
use shippy_unit::{Digest, Offer};

use crate::callers::TrustedPrincipal;
use crate::index::claims::Pending;
use crate::index::results::{Entry, Warrant};
use crate::index::rights;
use crate::queue::Ticket;
use crate::requests::{self, Fault};
use crate::{Store, blocking, uploads};

/// A well-formed offer.
struct Checked {
    /// The blobs that its sender must have a right to.
    blobs: Vec<Digest>,
    purpose: Purpose,
}

enum Purpose {
    Publish(Warrant),
    Claim { entry: Entry, ticket: Ticket, pending: Vec<u8> },
}

pub async fn take(
    store: &Arc<Store>,
    caller: Caller,
    body: Json,
    attached: Option<OwnedFd>,
) -> Result<Answer, Fault> {
    let sender = caller.id;
    let turn = store.parsers.acquire().await.context("the store is stopping")?;
    let shared = store.clone();
    let (Checked { blobs, purpose }, missing) = blocking(move || {
        let checked = check(&caller, requests::parse(body, attached)?)?;
        let missing = shared.lacking(&shared.index.read()?, sender, &checked.blobs)?;
        Ok::<_, Fault>((checked, missing))
    })
    .await?;
    drop(turn);
    if !missing.is_empty() {
        return Ok(Answer::Missing { blobs: missing });
    }

    let shared = store.clone();
    let kept = store.index.write(move |change| {
        if rights::is_forgotten(change, sender)? {
            return Ok(Err(uploads::removed()));
        }
        // The first look spared the writer. This one counts, because a right can lapse.
        let missing = shared.lacking(change, sender, &blobs)?;
        Ok(Ok(match purpose {
            _ if !missing.is_empty() => (Answer::Missing { blobs: missing }, None),
            Purpose::Publish(warrant) => {
                change.publish(warrant).map(|()| (Answer::Published, None))?
            }
            Purpose::Claim { entry, ticket, pending } => {
                let claim = change.claim(sender, &entry, &blobs, &pending)?;
                (Answer::Claimed, claim.map(|claim| (claim, ticket)))
            }
        }))
    });
    let (answer, queued) = kept.await??;
    // Before the answer, so that a claim is in the queue ahead of those that were built on it.
    if let Some((claim, ticket)) = queued {
        store.queue.send_modify(|queue| queue.add(claim, ticket));
    }
    Ok(answer)
}

fn check(caller: &Caller, offer: Offer) -> Result<Checked, Fault> {
    let inputs = offer.inputs();
    let inputs =
        inputs.map_err(|why| Cause::Malformed.because(format!("the offer is refused: {why}")))?;
    let entry = Entry::new(&offer.recipe, &offer.readings, &offer.result)?;
    let mut blobs: Vec<_> = offer.result.files.values().map(|blob| blob.digest).collect();
    let purpose = match TrustedPrincipal::new(caller) {
        Some(trusted) => Purpose::Publish(Warrant::Uploader(trusted, entry)),
        None => {
            blobs.extend(inputs.files().map(|(_, blob)| blob.digest));
            let ticket = Ticket::new(caller.share, &offer, &inputs);
            let pending = Pending { sender: caller.name.clone(), share: caller.share, offer };
            let pending = serde_json::to_vec(&pending).context("cannot write a claim")?;
            Purpose::Claim { entry, ticket, pending }
        }
    };
    blobs.sort_unstable();
    blobs.dedup();
    Ok(Checked { blobs, purpose })
}
