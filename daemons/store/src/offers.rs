//! Taking an offer: a trusted principal's is published, and anyone else's is kept as a claim. So is one that
//! awaits a second run, since its sender is believed about what it ran and not about where else that holds.

use std::collections::BTreeSet;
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
use crate::queue::Ticket;
use crate::requests::{self, Fault};
use crate::{Store, blobs, verify};

/// A well-formed offer.
struct Checked {
    /// The blobs that its sender must have a right to.
    blobs: Vec<Digest>,
    purpose: Purpose,
}

enum Purpose {
    Publish(Warrant),
    Claim { entry: Entry, inputs: Vec<Digest>, ticket: Ticket, pending: Vec<u8> },
}

pub async fn take(
    store: &Arc<Store>,
    sender: Caller,
    body: Json,
    attached: Option<OwnedFd>,
) -> Result<Answer, Fault> {
    if !sender.trusted && store.queue.borrow().is_full_for(sender.share) {
        return Err(Cause::NoRoom.because("too many of your claims are waiting to be run").into());
    }
    let (shared, caller) = (store.clone(), sender.clone());
    let checked = store.parsers.take(sender.share, move || {
        let checked = check(&caller, requests::parse(body, attached)?)?;
        let missing = shared.lacking(&shared.index.read()?, caller.id, &checked.blobs)?;
        blobs::ensure_room(0).context("cannot take an offer")?;
        Ok::<_, Fault>((checked, missing))
    });
    let (Checked { blobs, purpose }, missing) = checked.await?;
    if !missing.is_empty() {
        return Ok(Answer::Missing { blobs: missing });
    }

    let shared = store.clone();
    let kept = store.index.write(move |change| {
        // The first look spared the writer. This one counts, because a right can lapse.
        let missing = shared.lacking(change, sender.id, &blobs)?;
        Ok(match purpose {
            _ if !missing.is_empty() => Ok((Answer::Missing { blobs: missing }, None)),
            Purpose::Publish(warrant) => {
                change.publish(warrant, shared.image.current())?.map(|()| (Answer::Published, None))
            }
            Purpose::Claim { entry, inputs, ticket, pending } => {
                let claim = change.claim(&sender, &entry, inputs, &pending)?;
                claim.map(|claim| (Answer::Claimed, claim.map(|claim| (claim, ticket))))
            }
        })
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
    let mut blobs: BTreeSet<_> = offer.result.files.values().map(|blob| blob.digest).collect();
    let is_proven =
        !offer.readings.awaits_a_second_run() && offer.readings.manifest().is_vouched_for();
    let purpose = match TrustedPrincipal::new(caller).filter(|_| is_proven) {
        Some(trusted) => Purpose::Publish(Warrant::Uploader(trusted, entry)),
        None => {
            let (ticket, inputs) = (
                Ticket::new(caller.share, verify::class(caller, &offer.recipe), &offer, &inputs),
                inputs.blobs(),
            );
            blobs.extend(&inputs);
            let pending = Pending { sender: caller.clone(), offer };
            let pending = serde_json::to_vec(&pending).context("cannot write a claim")?;
            Purpose::Claim { entry, inputs, ticket, pending }
        }
    };
    Ok(Checked { blobs: Vec::from_iter(blobs), purpose })
}
