//! Sees each claim from the queue to its verdict.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use shippy_messages::principal::{Caller, PrincipalId};
use shippy_unit::{Key, Offer, UnitResult};

use super::stand_ins::{self, Plan};
use super::{Setback, StandIn, Turn, class, describe, publish, run, verdict};
use crate::index::claims::{self, Pending};
use crate::index::results::{self, Entry};
use crate::queue::{Artifact, Queue, Ticket};
use crate::{Store, blocking, index::Index};

/// How long to wait after each time that the box itself could not carry out a claim's run.
const PAUSES: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(15)];

/// The queue as the last process left it. What was running then is waiting now.
pub fn restore_queue(index: &Index) -> anyhow::Result<Queue> {
    let (snapshot, mut queue) = (index.read()?, Queue::default());
    for claim in claims::all_pending(&snapshot)? {
        let Pending { sender, offer } =
            claims::pending(&snapshot, claim)?.context("a pending claim is gone")?;
        // One that the rules now refuse gets its verdict when its turn comes.
        let (class, inputs) = (class(&sender, &offer.recipe), offer.inputs().unwrap_or_default());
        queue.add(claim, Ticket::new(sender.share, class, &offer, &inputs));
    }
    Ok(queue)
}

/// Sees one claim through, outlasting the box's passing troubles.
pub async fn attend(store: Arc<Store>, Turn { job, class, mut seat }: Turn) {
    for attempt in 0..=PAUSES.len() {
        let (pause, turn) =
            (PAUSES.get(attempt), Turn { job, class: class.clone(), seat: seat.take() });
        match verify(&store, turn, pause.is_none()).await {
            Ok(()) | Err(Setback::Failed(_)) => break,
            Err(Setback::NoRunner(class)) => {
                return store.queue.send_modify(|queue| queue.put_back(job, class));
            }
            Err(Setback::Unavailable(error)) => {
                log::warn!("cannot verify claim {}: {error:#}", job.sequence)
            }
        }
        tokio::time::sleep(pause.copied().unwrap_or_default()).await;
        store.fleet.look_at_sandbox(&store.config).await;
    }
    store.queue.send_modify(|queue| queue.finish(job));
}

async fn verify(store: &Arc<Store>, turn: Turn, is_last_try: bool) -> Result<(), Setback> {
    let (snapshot, claim) = (store.index.read()?, turn.job);
    let pending = blocking(move || claims::pending(&snapshot, claim)).await?;
    let Some(Pending { sender, offer }) = pending else { return Ok(()) };
    let offer = Arc::new(offer);
    let (verdict, stand_in) = match reproduce(store, turn, &sender, offer.clone()).await {
        Ok((key, public)) => {
            let (stand_in, claimed) = (StandIn::needed(&offer, key, &public), offer.clone());
            let compare = move || verdict::compare(&claimed.result, &public);
            (store.comparers.take(sender.share, compare).await, stand_in)
        }
        Err(Setback::Failed(reason)) => (verdict::failed(&reason), None),
        Err(Setback::Unavailable(error)) if is_last_try => {
            (verdict::failed(&format!("the box could not run it: {error:#}")), None)
        }
        Err(passing) => return Err(passing),
    };
    let why = verdict.why().map(|why| format!(": {why}")).unwrap_or_default();
    let outcome = format!("{} {}{why}", describe(&offer.recipe), verdict.name());
    let (key, claimed) = (offer.key(), Artifact::made_by(&offer));
    let settle = store
        .index
        .write(move |change| change.settle((claim, key), verdict, claimed, stand_in.as_ref()));
    if settle.await? {
        log::info!("claim {} of {} for {outcome}", claim.sequence, sender.name);
    }
    Ok(())
}

/// Sees to it that a claim's unit has a public result, and returns that.
async fn reproduce(
    store: &Arc<Store>,
    turn: Turn,
    sender: &Caller,
    offer: Arc<Offer>,
) -> Result<(Key, UnitResult), Setback> {
    let (shared, principal) = (store.clone(), turn.job.principal);
    let Plan { recipe, inputs, expected, is_public } =
        blocking(move || plan(&shared, principal, &offer)).await?;
    let key = match is_public {
        true => list_again(store, principal, expected).await?,
        false => publish(store, run(store, turn, sender, &recipe, inputs).await?).await?,
    };
    // Not always this run's: the first result under a key stays.
    let public = results::public(&store.index.read()?, key, store.image.current())?;
    Ok((key, public.context("its result went as soon as it was public")?))
}

fn plan(store: &Store, principal: PrincipalId, offer: &Offer) -> Result<Plan, Setback> {
    let (snapshot, inputs) = (store.index.read()?, offer.inputs()?);
    if let Some(digest) = store.lacking(&snapshot, principal, &inputs.blobs())?.first() {
        return Err(Setback::Failed(format!("its sender has no right to the input {digest}")));
    }
    stand_ins::plan(&snapshot, store.image.current(), principal, offer, &inputs)
}

async fn list_again(store: &Store, sender: PrincipalId, entry: Entry) -> anyhow::Result<Key> {
    store.index.write(move |change| change.list_again(sender, &entry).map(|()| entry.key())).await
}
