//! Running claims again, and publishing what a runner makes of them.

mod archives;
mod attempt;
mod rules;
mod stand_ins;
mod trial;
mod verdict;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use shippy_daemon::layout;
use shippy_messages::principal::{Caller, PrincipalId};
use shippy_unit::{Digest, Inputs, Invalid, Key, Offer, Recipe, UnitResult};

pub use stand_ins::StandIn;
pub use trial::Upheld;
pub use verdict::{MOST_REASON_BYTES, describe};

use crate::fleet::Seat;
use crate::index::claims::{self, Pending};
use crate::index::results::{self, Entry, Warrant};
use crate::queue::{Artifact, Class, JobId, Queue, Ticket};
use crate::{Store, blocking, index::Index, offers};
use attempt::Task;
use stand_ins::Plan;
use trial::Trial;

/// How long to wait after each time that the box itself could not carry out a claim's run.
const PAUSES: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(15)];
/// How long a runner may take over a run, beyond the run's own limit.
pub const GRACE: Duration = Duration::from_secs(300);

/// A job that has been started.
pub struct Turn {
    pub job: JobId,
    /// As the queue knew it.
    pub class: Class,
    pub seat: Option<Seat>,
}

/// Why a job led to no public result.
pub enum Setback {
    /// Trying again would not help.
    Failed(String),
    /// The runners that could take it have gone.
    NoRunner(Class),
    /// The box's own trouble.
    Unavailable(anyhow::Error),
}

impl From<anyhow::Error> for Setback {
    fn from(error: anyhow::Error) -> Self {
        Self::Unavailable(error)
    }
}

impl From<Invalid> for Setback {
    fn from(why: Invalid) -> Self {
        Self::Failed(why.0)
    }
}

fn has_toolchain(digest: Digest) -> bool {
    Path::new(layout::TOOLCHAINS).join(digest.to_string()).is_dir()
}

pub fn class(asked_by: &Caller, recipe: &Recipe) -> Class {
    Class {
        holder: asked_by.holder().into(),
        toolchain: Some(recipe.toolchain).filter(|it| has_toolchain(*it)),
    }
}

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
    if let Some(digest) = store.lacking(&snapshot, principal, &offers::blobs_of(&inputs))?.first() {
        return Err(Setback::Failed(format!("its sender has no right to the input {digest}")));
    }
    stand_ins::plan(&snapshot, store.image.current(), principal, offer, &inputs)
}

async fn list_again(store: &Store, sender: PrincipalId, entry: Entry) -> anyhow::Result<Key> {
    store.index.write(move |change| change.list_again(sender, &entry).map(|()| entry.key())).await
}

/// Why the box does not run a recipe, if it does not.
pub fn check_runnable(recipe: &Recipe) -> Result<(), Invalid> {
    rules::may_run(recipe)?;
    match has_toolchain(recipe.toolchain) {
        true => Ok(()),
        false => Err(Invalid(format!("its toolchain {} is not installed", recipe.toolchain))),
    }
}

/// Runs a recipe on inputs to which `asked_by` has just been seen to have a right.
pub async fn run(
    store: &Arc<Store>,
    turn: Turn,
    asked_by: &Caller,
    recipe: &Recipe,
    inputs: Inputs,
) -> Result<Upheld, Setback> {
    check_runnable(recipe)?;
    Trial::new(Task { store, asked_by, recipe, inputs }, turn).decide().await
}

pub async fn publish(store: &Store, run: Upheld) -> Result<Key, Setback> {
    let (key, image) = (run.key(), store.image.current());
    let published = store.index.write(move |change| change.publish(Warrant::Run(run), image));
    published.await?.map(|()| key).map_err(|refusal| Setback::Failed(refusal.msg))
}
