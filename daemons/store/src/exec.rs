//! A run that its client waits for. It takes its turn in the same queue as claims.

use std::collections::HashMap;
use std::num::NonZero;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::Context;
use shippy_daemon::Allowances;
use shippy_messages::http::{Exec, ExecAnswer};
use shippy_messages::principal::{Caller, ShareId, Token};
use shippy_messages::store::{Access, Answer, Cause, Json, Reply};
use shippy_unit::{Digest, Inputs, Invalid, Recipe};
use shippy_wire::Channel;
use tokio::sync::oneshot;

use crate::index::eviction::Holding;
use crate::index::shares;
use crate::queue::{JobId, JobKind, Ticket};
use crate::requests::{self, Fault};
use crate::verify::{self, Setback};
use crate::{Store, lock, offers};

/// The requests that are running or waiting.
pub struct Waiting {
    places: Allowances<ShareId>,
    turns: Mutex<HashMap<JobId, oneshot::Sender<()>>>,
    count: AtomicU64,
}

impl Waiting {
    pub fn new(each: NonZero<u32>) -> Self {
        Self { places: Allowances::new(each.get()), turns: Mutex::default(), count: 0.into() }
    }

    pub fn give_turn(&self, job: JobId) {
        if let Some(turn) = lock(&self.turns).remove(&job) {
            let _ = turn.send(());
        }
    }
}

/// A job's place in the queue, and then its slot. Dropping it gives up either.
struct Place<'a> {
    store: &'a Store,
    job: JobId,
}

impl<'a> Place<'a> {
    async fn wait_for_turn(store: &'a Store, caller: &Caller) -> Self {
        let sequence = store.execs.count.fetch_add(1, Ordering::Relaxed);
        let place =
            Self { store, job: JobId { kind: JobKind::Exec, sequence, principal: caller.id } };
        let (give, turn) = oneshot::channel();
        lock(&store.execs.turns).insert(place.job, give);
        store.queue.send_modify(|queue| queue.add(place.job, Ticket::independent(caller.share)));
        let _ = turn.await;
        place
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
    let (recipe, inputs) = store.parsers.take(caller.share, || parse(body, attached)).await?;
    if let Err(Invalid(reason)) = verify::check_runnable(&recipe) {
        return Ok(ExecAnswer::Failed { reason });
    }
    let ability = verify::ability(&store.config).await;
    if ability.slots == 0 {
        return Ok(ExecAnswer::Failed { reason: ability.lacks.join(" ") });
    }
    let blobs = offers::blobs_of(&inputs);
    if let Some(missing) = missing(store, &caller, &blobs)? {
        return Ok(missing);
    }

    let waiting = Reply { answer: Answer::Waiting, share: Some(caller.share) };
    frontend.send(&waiting, &[]).await.context("the frontend has gone")?;
    let run = async {
        let place = Place::wait_for_turn(store, &caller).await;
        // The token and the rights may both have lapsed during the wait.
        let caller = store.callers.admit(token, Access::Write).await?;
        match missing(store, &caller, &blobs)? {
            Some(missing) => Ok(missing),
            None => carry_out(store, place.job, &caller, &recipe, inputs).await,
        }
    };
    tokio::select! {
        answer = run => answer,
        _ = frontend.closed() => Ok(ExecAnswer::Failed { reason: "you have gone".into() }),
    }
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
    store: &Store,
    job: JobId,
    caller: &Caller,
    recipe: &Recipe,
    inputs: Inputs,
) -> Result<ExecAnswer, Fault> {
    let published = async {
        let mut run = verify::run(store, job, caller, recipe, inputs).await?;
        let manifest = std::mem::take(&mut run.manifest);
        Ok(ExecAnswer::Finished { manifest, hint: verify::publish(store, run).await?.hint() })
    };
    match published.await {
        Ok(answer) => Ok(answer),
        Err(Setback::Failed(reason)) => Ok(ExecAnswer::Failed { reason }),
        Err(Setback::Unavailable(error)) => Err(error.into()),
    }
}
