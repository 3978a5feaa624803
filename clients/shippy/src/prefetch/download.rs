//! Filling the buffer: the plan's results in batches, and their blobs in build order.

use std::cell::Cell;
use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use shippy_api::http::FetchMany;
use shippy_unit::{Blob, RecipeId, UnitResult};

use super::buffer::{PrefetchBuffer, Status};
use super::seals::OpenStep;
use super::split::{self, Cost};
use crate::cache::is_intermediate;
use crate::process;
use crate::remote::protocol::{Prefetched, in_download_order};
use crate::remote::{Backpressure, RateMeter, Remote};

/// How often an idle link is offered the units that were left to run.
const REVIEW_INTERVAL: Duration = Duration::from_millis(500);

pub struct Downloader<'a> {
    remote: &'a Remote,
    buffer: &'a PrefetchBuffer,
    plan: &'a [OpenStep],
    /// For each step of the plan so far, the blobs that the local store lacked and the time of its run.
    fetched: Vec<(Vec<Blob>, Duration)>,
    /// Whether the build defers files until they are read.
    defers: bool,
}

/// Whether a result holds a file that no build defers.
fn is_final(result: &UnitResult) -> bool {
    result.dep_info.is_some() && !result.files.keys().all(|path| is_intermediate(path.name()))
}

impl<'a> Downloader<'a> {
    pub fn new(
        remote: &'a Remote,
        buffer: &'a PrefetchBuffer,
        plan: &'a [OpenStep],
        defers: bool,
    ) -> Self {
        Self { remote, buffer, plan, fetched: Vec::new(), defers }
    }

    /// Goes on for as long as the build takes what comes.
    pub async fn run(mut self) {
        let is_here = |step: &OpenStep| self.remote.store.has_result(step.unit.key, !self.defers);
        let wanted = Vec::from_iter((0..self.plan.len()).filter(|&at| !is_here(&self.plan[at])));
        self.buffer.expect(wanted.iter().map(|&at| self.plan[at].unit.recipe).collect());
        self.fetched.resize_with(self.plan.len(), Default::default);
        self.download_all(&wanted).await;
        self.buffer.close();
    }

    async fn download_all(&mut self, wanted: &[usize]) -> Option<()> {
        for batch in wanted.chunks(FetchMany::MAX_UNITS) {
            self.buffer.wait_for_room(0).await.then_some(())?;
            self.fetch(batch).await?;
            self.remote.traffic.rate.get().map(|rate| self.rebalance(rate, 0));
            self.download().await?;
        }
        while self.steps(Status::QuickerToRun).next().is_some() {
            let rate = self.remote.traffic.rate.get()?;
            if self.rebalance(rate, 0) {
                self.download().await?;
            } else if let Some(at) = self.best_for_idle_link(rate) {
                self.download_unless_taken(at).await?;
            } else {
                tokio::time::sleep(REVIEW_INTERVAL).await;
            }
        }
        Some(())
    }

    /// Of the units that are left to run, the one that saves most time for its bytes, and that can be
    /// here before cargo gets to it.
    fn best_for_idle_link(&self, rate: f64) -> Option<usize> {
        let mut until_its_turn = 0.0;
        let in_time = self.steps(Status::QuickerToRun).filter_map(|at| {
            let (blobs, time) = &self.fetched[at];
            let seconds = self.remote.transfer_bytes(blobs) as f64 / rate;
            let is_in_time = seconds < until_its_turn;
            until_its_turn += time.as_secs_f64() / f64::from(process::cores());
            is_in_time.then_some((at, time.as_secs_f64() / seconds))
        });
        in_time.max_by(|one, other| one.1.total_cmp(&other.1)).map(|(at, _)| at)
    }

    /// No unit waits for this download. It is given up if its unit starts first.
    async fn download_unless_taken(&self, at: usize) -> Option<()> {
        let (blobs, unused) = (&self.fetched[at].0, (Cell::default(), Cell::default()));
        let queue = [(blobs.len(), self.plan[at].unit.recipe)].into();
        let mut arrivals = Arrivals::new(self, queue, &unused.0, &unused.1);
        let until_taken = async {
            let mut meter = RateMeter::new(&self.remote.traffic);
            while self.status(at).is_some() {
                meter.sample().await;
            }
        };
        tokio::select! {
            done = self.remote.download_many(blobs, &mut arrivals) => done,
            () = until_taken => Some(()),
        }
    }

    async fn fetch(&mut self, batch: &[usize]) -> Option<()> {
        let units = Vec::from_iter(batch.iter().map(|&at| self.plan[at].unit));
        let mut answers = self.remote.fetch_many(units.clone()).await?.found.into_iter();
        for (&at, unit) in batch.iter().zip(units) {
            let found = answers.next().flatten();
            if let Some(result) = found.as_ref().map(|it| &it.result) {
                let files = result.files.iter().filter(|_| !self.defers || is_final(result));
                let mut blobs = in_download_order(files);
                blobs.retain(|blob| !self.remote.store.holds_intact(*blob));
                self.fetched[at] = (blobs, Duration::from_millis(result.milliseconds.into()));
            }
            let hint = unit.key.hint();
            let found = found.map(|found| Prefetched { hint, found, is_quicker_to_run: false });
            self.buffer.add(unit.recipe, found);
            if self.fetched[at].0.is_empty() {
                self.buffer.update(unit.recipe, Status::Ready, 0);
            }
        }
        Some(())
    }

    fn status(&self, at: usize) -> Option<Status> {
        self.buffer.status(self.plan[at].unit.recipe)
    }

    fn steps(&self, status: Status) -> impl Iterator<Item = usize> {
        (0..self.plan.len()).filter(move |&at| self.status(at) == Some(status))
    }

    /// Moves units between the link and the processors, and says whether it did. `partial` bytes of the
    /// first download have arrived.
    fn rebalance(&self, rate: f64, mut partial: u64) -> bool {
        let statuses = Vec::from_iter((0..self.plan.len()).map(|at| self.status(at)));
        let is_open = |at: usize| statuses[at].is_some_and(|it| it != Status::Ready);
        let costs =
            self.plan.iter().zip(&self.fetched).enumerate().map(|(at, (step, (blobs, time)))| {
                if !is_open(at) {
                    return Cost { after: &step.after, ..Cost::default() };
                }
                let arrived = if statuses[at] == Some(Status::Downloading) {
                    std::mem::take(&mut partial)
                } else {
                    0
                };
                let bytes = self.remote.transfer_bytes(blobs).saturating_sub(arrived);
                // To run a unit, a build that defers files would have to download its dependencies.
                let run_seconds =
                    if self.defers { self.time_to_run_all() } else { *time }.as_secs_f64();
                Cost { download_seconds: bytes as f64 / rate, run_seconds, after: &step.after }
            });
        let present = Vec::from_iter(statuses.iter().map(|it| *it == Some(Status::QuickerToRun)));
        let Some(runs) = split::improve(&Vec::from_iter(costs), &present, process::cores()) else {
            return false;
        };
        log::debug!(
            "at {rate:.0} bytes a second, {} units are quicker to run",
            runs.iter().filter(|it| **it).count()
        );
        for at in (0..runs.len()).filter(|&at| is_open(at)) {
            let status = if runs[at] { Status::QuickerToRun } else { Status::Downloading };
            self.buffer.update(self.plan[at].unit.recipe, status, 0);
        }
        true
    }

    fn time_to_run_all(&self) -> Duration {
        self.fetched.iter().map(|(_, time)| *time).sum::<Duration>() / process::cores()
    }

    /// Downloads until no step is left to, starting again whenever the split changes.
    async fn download(&self) -> Option<()> {
        let traffic = &self.remote.traffic;
        loop {
            let (mut blobs, mut listed, mut queue) = (Vec::new(), HashSet::new(), VecDeque::new());
            for at in self.steps(Status::Downloading) {
                let own = self.fetched[at].0.iter().copied();
                blobs.extend(
                    own.filter(|it| listed.insert(*it) && !self.remote.store.holds_intact(*it)),
                );
                queue.push_back((blobs.len(), self.plan[at].unit.recipe));
            }
            let (has_paused, step_start) = (&Cell::new(false), &Cell::new(traffic.received.get()));
            let mut arrivals = Arrivals::new(self, queue, has_paused, step_start);
            arrivals.publish_complete();
            let until_rebalanced = async {
                let mut meter = RateMeter::new(traffic);
                loop {
                    // A link that has filled the buffer is ahead of the build.
                    let rate = if has_paused.get() {
                        std::future::pending().await
                    } else {
                        meter.sample().await
                    };
                    let partial = traffic.received.get() - step_start.get();
                    if rate.is_some_and(|rate| !has_paused.get() && self.rebalance(rate, partial)) {
                        return;
                    }
                }
            };
            tokio::select! {
                done = self.remote.download_many(&blobs, &mut arrivals) => return done,
                () = until_rebalanced => {}
            }
        }
    }
}

/// Releases each result to its unit as its last blob comes in.
struct Arrivals<'a> {
    downloader: &'a Downloader<'a>,
    /// Each recipe with the number of blobs after which its result is complete.
    queue: VecDeque<(usize, RecipeId)>,
    blobs_done: usize,
    /// The size of the blobs that have come for the queue's first result.
    downloaded: u64,
    has_paused: &'a Cell<bool>,
    /// The count of received bytes when the queue's first result began.
    step_start: &'a Cell<u64>,
}

impl<'a> Arrivals<'a> {
    fn new(
        downloader: &'a Downloader,
        queue: VecDeque<(usize, RecipeId)>,
        has_paused: &'a Cell<bool>,
        step_start: &'a Cell<u64>,
    ) -> Self {
        Self { downloader, queue, blobs_done: 0, downloaded: 0, has_paused, step_start }
    }

    fn publish_complete(&mut self) {
        let Downloader { buffer, remote, .. } = self.downloader;
        let whole = self.queue.iter().take_while(|(blobs, _)| *blobs <= self.blobs_done).count();
        for (_, recipe) in self.queue.drain(..whole) {
            buffer.update(recipe, Status::Ready, std::mem::take(&mut self.downloaded));
            self.step_start.set(remote.traffic.received.get());
        }
    }
}

impl Backpressure for Arrivals<'_> {
    fn has_room(&self, length: u64) -> bool {
        self.downloader.buffer.has_room(self.downloaded.saturating_add(length))
    }

    async fn wait_for_room(&self, length: u64) -> bool {
        self.has_paused.set(true);
        self.downloader.buffer.wait_for_room(self.downloaded.saturating_add(length)).await
    }

    fn blob_done(&mut self, length: u64) {
        (self.blobs_done, self.downloaded) = (self.blobs_done + 1, self.downloaded + length);
        self.publish_complete();
    }
}
