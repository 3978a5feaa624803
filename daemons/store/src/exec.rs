//! A run that its client waits for. It takes its turn in the same queue as claims.

use std::collections::HashMap;
use std::num::NonZero;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shippy_daemon::Allowances;
use shippy_messages::http::{Exec, ExecAnswer};
use shippy_messages::principal::{Caller, ShareId, Token};
use shippy_messages::store::{Access, Cause, Json};
use shippy_unit::{Digest, Inputs, Invalid, Recipe};
use shippy_wire::Channel;
use tokio::sync::oneshot;

use crate::index::eviction::Holding;
use crate::index::shares;
use crate::queue::{Class, JobId, JobKind, Ticket};
use crate::requests::{self, Fault};
use crate::verify::{self, Setback, Turn};
use crate::{Store, lock, pulse};

const NO_RUNNER: &str = "the runners that could take it have gone";
const GONE: &str = "you have gone";

/// The requests that are running or waiting.
pub struct Waiting {
    places: Allowances<ShareId>,
    turns: Mutex<HashMap<JobId, oneshot::Sender<Turn>>>,
    count: AtomicU64,
}

impl Waiting {
    pub fn new(each: NonZero<u32>) -> Self {
        Self { places: Allowances::new(each.get()), turns: Mutex::default(), count: 0.into() }
    }

    pub fn give_turn(&self, turn: Turn) {
        let Some(waiting) = lock(&self.turns).remove(&turn.job) else { return };
        let _ = waiting.send(turn);
    }
}

/// A job's place in the queue, waiting or running. Dropping it gives that up.
struct Place<'a> {
    store: &'a Store,
    job: JobId,
}

impl<'a> Place<'a> {
    /// `None` once the runners that could take it have gone.
    async fn wait_for_turn(
        store: &'a Store,
        caller: &Caller,
        class: &Class,
    ) -> Option<(Self, Turn)> {
        let sequence = store.execs.count.fetch_add(1, Ordering::Relaxed);
        let place =
            Self { store, job: JobId { kind: JobKind::Exec, sequence, principal: caller.id } };
        let (give, turn) = oneshot::channel();
        lock(&store.execs.turns).insert(place.job, give);
        store.queue.send_modify(|queue| {
            queue.add(place.job, Ticket::independent(caller.share, class.clone()))
        });
        let stranded = async {
            while store.fleet.why_stranded(class).is_none() {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        };
        tokio::select! {
            turn = turn => Some((place, turn.ok()?)),
            () = stranded => None,
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        lock(&self.store.execs.turns).remove(&self.job);
        self.store.queue.send_modify(|queue| queue.finish(self.job));
    }
}

pub async fn serve(
    store: &Arc<Store>,
    frontend: &Channel,
    (caller, token): (Caller, &Option<Token>),
    body: Json,
    attached: Option<OwnedFd>,
) -> Result<ExecAnswer, Fault> {
    let limits = &store.config.limits;
    let _counted = store.execs.places.try_take(caller.share, 1).ok_or_else(|| {
        let most = limits.exec_requests;
        Cause::TooMany.because(format!("you have {most} runs under way or waiting already"))
    })?;
    if let Some(refusal) = shares::refusal(&store.index.read()?, limits, &caller, 1)? {
        return Err(refusal.into());
    }
    tokio::select! {
        answer = decide(store, frontend, (&caller, token), body, attached) => answer,
        () = store.pulse.pass_on(frontend, caller.share) => Ok(failed(GONE)),
        _ = frontend.closed() => Ok(failed(GONE)),
    }
}

async fn decide(
    store: &Arc<Store>,
    frontend: &Channel,
    (caller, token): (&Caller, &Option<Token>),
    body: Json,
    attached: Option<OwnedFd>,
) -> Result<ExecAnswer, Fault> {
    let (recipe, inputs) = store.parsers.take(caller.share, || parse(body, attached)).await?;
    if let Err(Invalid(reason)) = verify::check_runnable(&recipe) {
        return Ok(failed(reason));
    }
    let (ability, class) =
        (store.fleet.look_at_sandbox(&store.config).await, verify::class(caller, &recipe));
    if let Some(why) = store.fleet.why_stranded(&class) {
        return Ok(failed([ability.lacks, vec![why.into()]].concat().join(" ")));
    }
    let blobs = inputs.blobs();
    if let Some(missing) = missing(store, caller, &blobs)? {
        return Ok(missing);
    }

    // From here on, whatever goes wrong is a failed run and no HTTP status.
    if !pulse::tell(frontend, caller.share).await {
        return Ok(failed(GONE));
    }
    let Some((_place, turn)) = Place::wait_for_turn(store, caller, &class).await else {
        return Ok(failed(NO_RUNNER));
    };
    // The token and the rights may both have lapsed during the wait.
    let caller = store.callers.admit(token, Access::Write).await?;
    match missing(store, &caller, &blobs)? {
        Some(missing) => Ok(missing),
        None => carry_out(store, turn, &caller, &recipe, inputs).await,
    }
}

fn failed(reason: impl Into<String>) -> ExecAnswer {
    ExecAnswer::Failed { reason: reason.into() }
}

fn parse(body: Json, attached: Option<OwnedFd>) -> Result<(Recipe, Inputs), Fault> {
    let Exec { recipe, readings } = requests::parse(body, attached)?;
    let inputs = Inputs::new(&recipe, &readings);
    Ok((recipe, inputs.map_err(|why| Cause::Malformed.because(format!("it cannot run: {why}")))?))
}

fn missing(store: &Store, caller: &Caller, blobs: &[Digest]) -> Result<Option<ExecAnswer>, Fault> {
    blobs.iter().for_each(|digest| store.index.touch(Holding::Right(caller.id, *digest)));
    let blobs = store.lacking(&store.index.read()?, caller.id, blobs)?;
    Ok((!blobs.is_empty()).then_some(ExecAnswer::Missing { blobs }))
}

async fn carry_out(
    store: &Arc<Store>,
    turn: Turn,
    caller: &Caller,
    recipe: &Recipe,
    inputs: Inputs,
) -> Result<ExecAnswer, Fault> {
    let published = async {
        let run = verify::run(store, turn, caller, recipe, inputs).await?;
        let manifest = run.manifest().clone();
        Ok(ExecAnswer::Finished { manifest, hint: verify::publish(store, run).await?.hint() })
    };
    match published.await {
        Ok(answer) => Ok(answer),
        Err(Setback::Failed(reason)) => Ok(failed(reason)),
        Err(Setback::NoRunner(_)) => Ok(failed(NO_RUNNER)),
        Err(Setback::Unavailable(error)) => Err(error.into()),
    }
}
