//! Taking an offer: a trusted principal's is published, and anyone else's is kept as a claim. So is one that
//! awaits a second run, since its sender is believed about what it ran and not about where else that holds.

use std::collections::BTreeSet;

use anyhow::Context;
use shippy_api::http::OfferResponse;
use shippy_ipc::principal::Caller;
use shippy_ipc::store::Cause;
use shippy_unit::{BlobId, Offer};
use shippy_wire::Channel;

use super::Api;
use super::body::Body;
use super::keepalive::while_wanted;
use crate::catalog::index::claims::PendingClaim;
use crate::catalog::index::entry::Entry;
use crate::catalog::index::results::{TrustedPrincipal, Warrant};
use crate::error::RequestError;
use crate::schedule::queue::JobSpec;
use crate::{blobs, verify};

/// A well-formed offer.
struct CheckedOffer {
    /// The blobs that its sender must have a right to.
    blobs: Vec<BlobId>,
    purpose: Purpose,
}

enum Purpose {
    Publish(Warrant),
    Claim { entry: Entry, inputs: Vec<BlobId>, spec: JobSpec, pending: Vec<u8>, can_run: bool },
}

pub async fn accept(
    api: &Api,
    frontend: &Channel,
    sender: Caller,
    body: Body,
) -> Result<OfferResponse, RequestError> {
    if !sender.trusted && api.queue.borrow().is_full_for(sender.share) {
        return Err(Cause::NoRoom.because("too many of your claims are waiting to be run").into());
    }
    let (catalog, caller) = (api.catalog.clone(), sender.clone());
    let checked = api.parsers.run(sender.share, move || {
        let checked = check(&caller, body.parse()?)?;
        let missing = catalog.missing(&catalog.index.read()?, caller.id, &checked.blobs)?;
        // The uploads that follow make room in the share, and should not drop what the offer has there.
        if !missing.is_empty() {
            checked.blobs.iter().for_each(|blob| catalog.touch_blob(caller.id, *blob));
        }
        blobs::ensure_room(0).context("cannot take an offer")?;
        Ok::<_, RequestError>((checked, missing))
    });
    let (CheckedOffer { blobs, purpose }, missing) = while_wanted(frontend, checked).await?;
    if !missing.is_empty() {
        return Ok(OfferResponse::Missing { blobs: missing });
    }

    let catalog = api.catalog.clone();
    let kept = api.catalog.index.write(move |change| {
        // A right can lapse, so this check is the one that counts. The earlier only spares the writer.
        let missing = catalog.missing(change, sender.id, &blobs)?;
        Ok(match purpose {
            _ if !missing.is_empty() => Ok((OfferResponse::Missing { blobs: missing }, None)),
            Purpose::Publish(warrant) => {
                change.publish(warrant, &catalog.image)?.map(|()| (OfferResponse::Published, None))
            }
            Purpose::Claim { entry, inputs, spec, pending, can_run } => {
                let claim = change.claim(&sender, &entry, inputs, &pending)?;
                let answer =
                    if can_run { OfferResponse::Claimed } else { OfferResponse::AwaitsToolchain };
                claim.map(|claim| (answer, claim.map(|claim| (claim, spec))))
            }
        })
    });
    let (answer, queued) = kept.await??;
    // A claim is queued before it is answered, so that it is ahead of those that are built on it.
    if let Some((claim, spec)) = queued {
        spec.class().platform.iter().for_each(|it| api.runners.note_client(it));
        api.queue.send_modify(|queue| queue.add(claim.into(), spec));
    }
    Ok(answer)
}

fn check(caller: &Caller, offer: Offer) -> Result<CheckedOffer, RequestError> {
    let inputs = offer.inputs();
    let inputs =
        inputs.map_err(|why| Cause::Malformed.because(format!("the offer is refused: {why}")))?;
    let entry = Entry::new(&offer.recipe, &offer.readings, &offer.result)?;
    let mut blobs: BTreeSet<_> = offer.result.files.values().map(|blob| blob.digest).collect();
    let is_proven = !offer.readings.needs_second_run() && offer.readings.manifest().is_servable();
    let purpose = match TrustedPrincipal::new(caller).filter(|_| is_proven) {
        Some(trusted) => Purpose::Publish(Warrant::for_upload(trusted, entry)),
        None => {
            let class = verify::job_class(caller, offer.recipe.toolchain, &offer.platform);
            let can_run = class.toolchain.is_some();
            let spec = JobSpec::new(caller.share, class, &offer, &inputs);
            let inputs = inputs.blobs();
            blobs.extend(&inputs);
            let pending = PendingClaim { sender: caller.clone(), offer };
            let pending = serde_json::to_vec(&pending).context("cannot write a claim")?;
            Purpose::Claim { entry, inputs, spec, pending, can_run }
        }
    };
    Ok(CheckedOffer { blobs: Vec::from_iter(blobs), purpose })
}
