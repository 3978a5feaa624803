//! Running claims again, and publishing what the sandbox makes of them.

mod rules;
mod sandbox;
mod stage;
mod stand_ins;
mod verdict;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use shippy_messages::principal::PrincipalId;
use shippy_unit::{Invalid, Offer, UnitResult};

pub use sandbox::{FinishedRun, ability};
pub use stage::clear as clear_stages;
pub use stand_ins::StandIn;
pub use verdict::Verdict;

use crate::index::claims::{self, Pending};
use crate::index::results::{self, Entry, Warrant};
use crate::queue::{Artifact, ClaimId, Queue, Ticket};
use crate::{Store, blocking, index::Index};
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

/// Why a claim led to no public result.
enum Setback {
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

/// The box's own result for a claim's unit.
enum Source {
    Run(FinishedRun),
    AlreadyPublic(Entry),
}

/// The queue as the last process left it. What was running then is waiting now.
pub fn restore_queue(index: &Index) -> anyhow::Result<Queue> {
    let (snapshot, mut queue) = (index.read()?, Queue::default());
    for claim in claims::all_pending(&snapshot)? {
        let Pending { share, offer, .. } =
            claims::pending(&snapshot, claim)?.context("a pending claim is gone")?;
        // One that the rules now refuse gets its verdict when its turn comes.
        queue.add(claim, Ticket::new(share, &offer, &offer.inputs().unwrap_or_default()));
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
        store.queue.send_modify(|queue| {
            if let Some(claim) = queue.start() {
                tokio::spawn(attend(store.clone(), claim));
            }
        });
    }
}

/// Sees one claim through, outlasting the box's passing troubles.
async fn attend(store: Arc<Store>, claim: ClaimId) {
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

async fn verify(store: &Arc<Store>, claim: ClaimId, is_last_try: bool) -> anyhow::Result<()> {
    let snapshot = store.index.read()?;
    let pending = blocking(move || claims::pending(&snapshot, claim)).await?;
    let Some(Pending { sender, offer, .. }) = pending else { return Ok(()) };
    let offer = Arc::new(offer);
    let outcome = match reproduce(store, claim, offer.clone()).await {
        Ok(source) => Ok(source),
        Err(Setback::Failed(reason)) => Err(reason),
        Err(Setback::Unavailable(error)) if is_last_try => {
            Err(format!("the box could not run it: {error:#}"))
        }
        Err(Setback::Unavailable(error)) => return Err(error),
    };
    let unit = verdict::describe(&offer.recipe);
    if let Some(verdict) = settle(store, claim, offer, outcome).await? {
        log::info!("claim {} of {sender} for {unit} {verdict}", claim.sequence);
    }
    Ok(())
}

async fn reproduce(
    store: &Arc<Store>,
    claim: ClaimId,
    offer: Arc<Offer>,
) -> Result<Source, Setback> {
    let shared = store.clone();
    let Plan { recipe, inputs, expected, is_public } =
        blocking(move || plan(&shared, claim.principal, &offer)).await?;
    if is_public {
        return Ok(Source::AlreadyPublic(expected));
    }
    rules::may_run(&recipe)?;
    if !sandbox::has_toolchain(recipe.toolchain) {
        return Err(Setback::Failed(format!(
            "its toolchain {} is not installed",
            recipe.toolchain
        )));
    }
    let mut variables = inputs.variables;
    let stage = blocking(move || Stage::new(claim, &inputs.tree)).await?;
    let runs = async {
        for _ in 0..MOST_RUNS {
            match sandbox::run(&store.config, claim.principal, &recipe, &variables, &stage).await? {
                Run::Finished(run) => return Ok(Source::Run(*run)),
                Run::LeftUnread(names) => variables.retain(|name, _| !names.contains(name)),
            }
        }
        Err(Setback::Failed(format!("each of {MOST_RUNS} runs left a variable unread")))
    };
    let outcome = runs.await;
    blocking(move || drop(stage)).await;
    outcome
}

fn plan(store: &Store, principal: PrincipalId, offer: &Offer) -> Result<Plan, Setback> {
    let (snapshot, inputs) = (store.index.read()?, offer.inputs()?);
    let files: Vec<_> = inputs.files().map(|(_, blob)| blob.digest).collect();
    if let Some(digest) = store.lacking(&snapshot, principal, &files)?.first() {
        return Err(Setback::Failed(format!("its sender has no right to the input {digest}")));
    }
    stand_ins::plan(&snapshot, principal, offer, &inputs)
}

/// Publishes, compares and records in one change. Gives `None` if the claim's principal is gone.
async fn settle(
    store: &Store,
    claim: ClaimId,
    offer: Arc<Offer>,
    outcome: Result<Source, String>,
) -> anyhow::Result<Option<Verdict>> {
    let claimed = Artifact::made_by(&offer);
    let settled = store.index.write(move |change| {
        if !change.is_pending(claim)? {
            return Ok(None);
        }
        let key = match outcome {
            Ok(Source::Run(run)) => {
                let key = run.key();
                change.publish(Warrant::Sandbox(run)).map(|()| Ok(key))?
            }
            Ok(Source::AlreadyPublic(entry)) => {
                change.list_again(claim.principal, &entry).map(|()| Ok(entry.key()))?
            }
            Err(reason) => Err(reason),
        };
        let (verdict, stand_in) = match key {
            Ok(key) => {
                // Not always this run's: the first result under a key stays.
                let public: UnitResult =
                    results::public(change, key)?.context("a result is gone")?;
                (Verdict::compare(&offer.result, &public), StandIn::needed(&offer, key, &public))
            }
            Err(reason) => (Verdict::failed(&reason), None),
        };
        change.set_stand_in(claim.principal, &claimed, stand_in.as_ref())?;
        change.settle(claim, verdict::describe(&offer.recipe), verdict.clone())?;
        Ok(Some(verdict))
    });
    settled.await
}
