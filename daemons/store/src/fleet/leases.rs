//! A run on a worker: what that may read and send while it has the run, and how the run ends.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use shippy_daemon::Config;
use shippy_messages::principal::Caller;
use shippy_messages::store::{Cause, Refusal};
use shippy_messages::work::{Order, Outcome};
use shippy_unit::{Digest, Inputs, Recipe, UnitResult};
use tokio::sync::oneshot;

use super::roster::{RunnerId, SeatId};
use super::{Fleet, Seat};
use crate::blobs::Arrival;
use crate::{lock, verify};

pub(super) struct Lease {
    inputs: HashSet<Digest>,
    /// Its share pays for the outputs.
    asked_by: Caller,
    outputs: HashMap<Digest, Arrival>,
    /// How many more bytes of outputs it may send.
    room: u64,
    ended: Option<oneshot::Sender<Leased>>,
}

#[allow(clippy::large_enum_variant, reason = "nearly every lease is answered")]
pub enum Leased {
    /// With the outputs that the worker sent.
    Answered(Outcome, HashMap<Digest, Arrival>),
    Expired,
    /// The worker had gone before it heard of the run.
    Unheard,
}

impl Seat {
    pub async fn lease(
        &self,
        config: &Config,
        asked_by: &Caller,
        recipe: &Recipe,
        inputs: &Inputs,
    ) -> Leased {
        let (ended, ending) = oneshot::channel();
        let lease = Lease {
            inputs: inputs.blobs().into_iter().collect(),
            asked_by: asked_by.clone(),
            outputs: HashMap::new(),
            room: config.limits.run_write_bytes.as_u64(),
            ended: Some(ended),
        };
        let seconds = config.exec.lease_seconds.get();
        let order =
            Order { lease: self.id, seconds, recipe: recipe.clone(), inputs: inputs.clone() };
        {
            let mut state = lock(&self.fleet.state);
            if state.asking.remove(&self.id).is_none_or(|worker| worker.send(order).is_err()) {
                return Leased::Unheard;
            }
            state.roster.begin(self.id, Instant::now());
            state.leases.insert(self.id, lease);
        }
        // Heartbeats alone keep no run for ever.
        let longest = Duration::from(config.limits.run_seconds) + verify::GRACE;
        tokio::time::timeout(longest, ending)
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or(Leased::Expired)
    }
}

impl Fleet {
    /// Whatever a worker does under a lease renews it. Another's lease is as missing as one that is over.
    fn within<T>(
        &self,
        worker: &Caller,
        seat: SeatId,
        act: impl FnOnce(&mut Lease) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut state = lock(&self.state);
        let is_held = state.roster.renew(seat, RunnerId::Worker(worker.id), Instant::now());
        let lease = state.leases.get_mut(&seat).filter(|lease| is_held && lease.ended.is_some());
        lease.ok_or_else(|| Cause::Missing.because("no such lease, or it is over")).and_then(act)
    }

    pub fn heartbeat(&self, worker: &Caller, seat: SeatId) -> Result<(), Refusal> {
        self.within(worker, seat, |_| Ok(()))
    }

    pub(super) fn check_input(
        &self,
        worker: &Caller,
        seat: SeatId,
        blob: Digest,
    ) -> Result<(), Refusal> {
        self.within(worker, seat, |lease| {
            lease
                .inputs
                .contains(&blob)
                .then_some(())
                .ok_or_else(|| Cause::Missing.because("the run has no such input"))
        })
    }

    pub(super) fn payer(&self, worker: &Caller, seat: SeatId) -> Result<Caller, Refusal> {
        self.within(worker, seat, |lease| Ok(lease.asked_by.clone()))
    }

    pub(super) fn keep_output(
        &self,
        worker: &Caller,
        seat: SeatId,
        blob: Digest,
        output: Arrival,
    ) -> Result<(), Refusal> {
        self.within(worker, seat, |lease| {
            let room = lease
                .room
                .checked_sub(output.size())
                .filter(|_| lease.outputs.len() < UnitResult::MAX_FILES);
            lease.room = room.ok_or_else(|| {
                Cause::TooLarge.because("its outputs are more than a run may write")
            })?;
            lease.outputs.insert(blob, output);
            Ok(())
        })
    }

    pub(super) fn finish(
        &self,
        worker: &Caller,
        seat: SeatId,
        outcome: Outcome,
    ) -> Result<(), Refusal> {
        self.within(worker, seat, |lease| {
            let answered = Leased::Answered(outcome, std::mem::take(&mut lease.outputs));
            if let Some(job) = lease.ended.take() {
                let _ = job.send(answered);
            }
            Ok(())
        })?;
        let mut state = lock(&self.state);
        *state.runs.entry(worker.id).or_default() += 1;
        state.close([seat]);
        Ok(())
    }
}
