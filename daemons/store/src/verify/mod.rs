//! Running claims again, and publishing what the sandbox makes of them.

mod archives;
mod rules;
mod sandbox;
mod stage;
mod stand_ins;
mod verdict;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use shippy_messages::principal::{Caller, PrincipalId};
use shippy_unit::{Inputs, Invalid, Key, Offer, Recipe, UnitResult};

pub use sandbox::{FinishedRun, ability};
pub use stage::clear as clear_stages;
pub use stand_ins::StandIn;
pub use verdict::{MOST_REASON_BYTES, describe};

use crate::index::claims::{self, Pending};
use crate::index::results::{self, Entry, Warrant};
use crate::queue::{Artifact, JobId, JobKind, Queue, Ticket};
use crate::{Store, blocking, index::Index, offers};
use sandbox::Run;
use stage::Stage;
use stand_ins::Plan;

/// A claim runs once, and again while it was given a variable that it did not read.
const MOST_RUNS: usize = 3;
/// How long to wait after each time that the box itself could not carry out a claim's run.
const PAUSES: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(15)];
/// How often a sandbox that runs nothing is asked again.
pub const ASK_AGAIN: Duration = Duration::from_secs(2);

/// Why a job led to no public result.
pub enum Setback {
    /// Trying again would not help.
    Failed(String),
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

/// The queue as the last process left it. What was running then is waiting now.
pub fn restore_queue(index: &Index) -> anyhow::Result<Queue> {
    let (snapshot, mut queue) = (index.read()?, Queue::default());
    for claim in claims::all_pending(&snapshot)? {
        let Pending { sender, offer } =
            claims::pending(&snapshot, claim)?.context("a pending claim is gone")?;
        // One that the rules now refuse gets its verdict when its turn comes.
        queue.add(claim, Ticket::new(sender.share, &offer, &offer.inputs().unwrap_or_default()));
    }
    Ok(queue)
}

/// Keeps the sandbox's slots busy, for as long as the store runs.
pub async fn dispatch(store: Arc<Store>) {
    let mut changes = store.queue.subscribe();
    let mut slots = 0;
    loop {
        let has_room = |queue: &Queue| queue.has_ready() && queue.running() < slots.max(1);
        let Ok(running) = changes.wait_for(has_room).await.map(|queue| queue.running()) else {
            return;
        };
        if running == 0 {
            slots = ability(&store.config).await.slots;
        }
        if slots == 0 {
            tokio::time::sleep(ASK_AGAIN).await;
            continue;
        }
        store.queue.send_modify(|queue| match queue.start() {
            Some(job) if job.kind == JobKind::Exec => store.execs.give_turn(job),
            Some(claim) => drop(tokio::spawn(attend(store.clone(), claim))),
            None => {}
        });
    }
}

/// Sees one claim through, outlasting the box's passing troubles.
async fn attend(store: Arc<Store>, claim: JobId) {
    for attempt in 0..=PAUSES.len() {
        let pause = PAUSES.get(attempt);
        let Err(error) = verify(&store, claim, pause.is_none()).await else { break };
        log::warn!("cannot verify claim {}: {error:#}", claim.sequence);
        tokio::time::sleep(pause.copied().unwrap_or_default()).await;
        if ability(&store.config).await.slots == 0 {
            return store.queue.send_modify(|queue| queue.put_back(claim));
        }
    }
    store.queue.send_modify(|queue| queue.finish(claim));
}

async fn verify(store: &Arc<Store>, claim: JobId, is_last_try: bool) -> anyhow::Result<()> {
    let snapshot = store.index.read()?;
    let pending = blocking(move || claims::pending(&snapshot, claim)).await?;
    let Some(Pending { sender, offer }) = pending else { return Ok(()) };
    let offer = Arc::new(offer);
    let (verdict, stand_in) = match reproduce(store, claim, &sender, offer.clone()).await {
        Ok((key, public)) => {
            let (stand_in, claimed) = (StandIn::needed(&offer, key, &public), offer.clone());
            let compare = move || verdict::compare(&claimed.result, &public);
            (store.comparers.take(sender.share, compare).await, stand_in)
        }
        Err(Setback::Failed(reason)) => (verdict::failed(&reason), None),
        Err(Setback::Unavailable(error)) if is_last_try => {
            (verdict::failed(&format!("the box could not run it: {error:#}")), None)
        }
        Err(Setback::Unavailable(error)) => return Err(error),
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
    claim: JobId,
    sender: &Caller,
    offer: Arc<Offer>,
) -> Result<(Key, UnitResult), Setback> {
    let shared = store.clone();
    let Plan { recipe, inputs, expected, is_public } =
        blocking(move || plan(&shared, claim.principal, &offer)).await?;
    let key = match is_public {
        true => list_again(store, claim.principal, expected).await?,
        false => publish(store, run(store, claim, sender, &recipe, inputs).await?).await?,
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
    match sandbox::has_toolchain(recipe.toolchain) {
        true => Ok(()),
        false => Err(Invalid(format!("its toolchain {} is not installed", recipe.toolchain))),
    }
}

/// Runs a recipe on inputs to which `asked_by` has just been seen to have a right.
pub async fn run(
    store: &Store,
    job: JobId,
    asked_by: &Caller,
    recipe: &Recipe,
    Inputs { tree, mut variables }: Inputs,
) -> Result<FinishedRun, Setback> {
    check_runnable(recipe)?;
    let stage = blocking(move || Stage::new(job, &tree)).await?;
    let runs = async {
        for _ in 0..MOST_RUNS {
            match sandbox::run(store, asked_by, recipe, &variables, &stage).await? {
                Run::Finished(run) => return Ok(*run),
                Run::LeftUnread(names) => variables.retain(|name, _| !names.contains(name)),
            }
        }
        Err(Setback::Failed(format!("each of {MOST_RUNS} runs left a variable unread")))
    };
    let outcome = runs.await;
    blocking(move || drop(stage)).await;
    outcome
}

pub async fn publish(store: &Store, run: FinishedRun) -> Result<Key, Setback> {
    let (key, image) = (run.key(), store.image.current());
    let published = store.index.write(move |change| change.publish(Warrant::Sandbox(run), image));
    published.await?.map(|()| key).map_err(|refusal| Setback::Failed(refusal.msg))
}
