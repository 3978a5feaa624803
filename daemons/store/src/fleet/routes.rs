//! What a worker asks of the store.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shippy_daemon::layout;
use shippy_messages::principal::{Caller, Token};
use shippy_messages::store::{Access, Cause, Json};
use shippy_messages::work::{Ask, Assignment, Finish, LONGEST_WAIT_SECONDS, MOST_SLOTS};
use shippy_unit::Digest;
use shippy_wire::Channel;
use tokio::sync::oneshot;

use super::roster::{Runner, RunnerId, SeatId};
use super::{Fleet, new_seat};
use crate::requests::{self, Fault};
use crate::{Store, hits, lock, uploads};

/// The worker as the roster is to know it. Only its pool is not on its own word.
fn describe(store: &Store, worker: &Caller, ask: &Ask) -> Runner {
    let own = store.fleet.inventory.take(layout::TOOLCHAINS.as_ref());
    let matching = ask.toolchains.iter().filter(|(id, components)| own.get(id) == Some(components));
    let toolchains = BTreeSet::from_iter(matching.map(|(id, _)| *id));
    let (name, image) = (worker.pool.as_deref().unwrap_or_default(), store.image.current());
    let pool = store.config.pool(name);
    let hindrance = match () {
        () if pool.is_none() => Some(format!("the box's configuration has no pool {name:?}")),
        () if ask.image != image => {
            Some(format!("its system image is {}, and the box's is {image}", ask.image))
        }
        () if toolchains.is_empty() => {
            Some("none of its toolchains is the box's, with the same components".into())
        }
        () => None,
    };
    Runner {
        id: RunnerId::Worker(worker.id),
        name: worker.name.clone(),
        pool: pool.unwrap_or_default(),
        toolchains: Some(toolchains),
        slots: ask.slots.min(MOST_SLOTS),
        hindrance: store.fleet.record(worker.id).hindrance().or(hindrance),
    }
}

/// Takes a seat back when its worker stops waiting, unless a job has it by then.
struct Offered<'a>(&'a Fleet, SeatId, RunnerId);

impl Offered<'_> {
    fn take_back(&self) {
        let mut state = lock(&self.0.state);
        state.roster.note_leaving(self.2, Instant::now());
        if !state.roster.is_taken(self.1) {
            state.close([self.1]);
        }
    }
}

impl Drop for Offered<'_> {
    fn drop(&mut self) {
        self.take_back();
    }
}

pub async fn lease(
    store: &Store,
    frontend: &Channel,
    (worker, token): (Caller, &Option<Token>),
    ask: Ask,
) -> Result<Assignment, Fault> {
    let (fleet, runner, seat) = (&*store.fleet, describe(store, &worker, &ask), new_seat());
    let (id, (give, mut order)) = (runner.id, oneshot::channel());
    let idle = || {
        let why = lock(&fleet.state).roster.runner(id).and_then(|it| it.hindrance.clone());
        Ok(Assignment::Idle { why })
    };
    lock(&fleet.state).roster.greet(runner, Instant::now());
    if !ask.wait {
        return idle();
    }
    {
        let mut state = lock(&fleet.state);
        // One that has just restarted may still have as many leases as it has slots.
        if !state.roster.offer(seat, id, 2 * ask.slots.min(MOST_SLOTS)) {
            return Err(Cause::TooMany
                .because("you have asked for more runs than you have slots")
                .into());
        }
        state.asking.insert(seat, give);
    }
    let offered = Offered(fleet, seat, id);
    fleet.changed.notify_one();
    let time_out = async {
        tokio::time::sleep(Duration::from_secs(LONGEST_WAIT_SECONDS)).await;
        offered.take_back();
        frontend.closed().await
    };
    let order = tokio::select! {
        order = &mut order => order.ok(),
        _ = time_out => None,
        _ = frontend.closed() => None,
    };
    let Some(order) = order else { return idle() };
    // The token may have been revoked during the wait.
    store.callers.admit(token, Access::Work).await?;
    Ok(Assignment::Run(order.into()))
}

pub async fn input(
    store: &Arc<Store>,
    worker: &Caller,
    seat: SeatId,
    blob: Digest,
) -> Result<File, Fault> {
    store.fleet.check_input(worker, seat, blob)?;
    hits::open(store, blob).await
}

pub async fn output(
    store: &Store,
    worker: &Caller,
    (seat, blob): (SeatId, Digest),
    pipe: Option<OwnedFd>,
) -> Result<(), Fault> {
    // A refusal would name whose share it is.
    let payer = Caller { name: "whoever asked".into(), ..store.fleet.payer(worker, seat)? };
    let (arrival, _room) = uploads::receive(store, worker.id, &payer, pipe, blob).await?;
    Ok(store.fleet.keep_output(worker, seat, blob, arrival)?)
}

pub async fn finish(
    store: &Store,
    worker: &Caller,
    body: Json,
    attached: Option<OwnedFd>,
) -> Result<(), Fault> {
    let Finish { lease, outcome } =
        store.parsers.take(worker.share, || requests::parse(body, attached)).await?;
    Ok(store.fleet.finish(worker, lease, outcome)?)
}
