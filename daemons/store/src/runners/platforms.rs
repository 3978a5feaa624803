//! The platforms that the box has results of, and those that its clients have.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use anyhow::Result;
use shippy_ipc::principal::PrincipalId;
use shippy_ipc::status::PlatformStatus;
use shippy_unit::{ImageId, Platform};

use super::{Runners, State};
use crate::catalog::index::workers::WorkerRecord;
use crate::schedule::queue::JobClass;
use crate::sync::lock;

/// Clients name their platforms themselves, so only the latest are kept.
const MAX_CLIENT_PLATFORMS: usize = 16;
/// With so many, a status still fits a datagram.
const MAX_LISTED: usize = 32;

impl Runners {
    /// Call it after each change to a worker's images or to whether it may work.
    pub(super) fn update_platforms(&self, state: &mut State) {
        let is_counted =
            |it: &&WorkerRecord| it.suspended.is_none() && self.config.exec.image.is_none();
        let records = state.records.values().filter(is_counted);
        self.catalog.image.set_workers(records.clone().flat_map(|it| it.images.clone()).collect());
        let with_pool = |record: &WorkerRecord| {
            let pool = self.config.pool(&record.pool).filter(|_| !record.drained);
            Vec::from_iter(record.images.iter().filter_map(|image| Some((*image, pool.clone()?))))
        };
        state.table.awaited = records.flat_map(with_pool).collect();
    }

    async fn change_images(
        &self,
        worker: PrincipalId,
        change: impl FnOnce(&mut BTreeSet<ImageId>, BTreeSet<ImageId>),
    ) -> Result<()> {
        let record = {
            let state = &mut *lock(&self.state);
            let Some(replicas) = state.replicas.get(&worker) else { return Ok(()) };
            let record = state.records.entry(worker).or_default();
            let before = record.images.clone();
            change(&mut record.images, replicas.values().map(|it| it.image).collect());
            if record.images == before {
                return Ok(());
            }
            let record = record.clone();
            self.update_platforms(state);
            record
        };
        self.catalog.index.write(move |change| change.set_worker(worker, &record)).await
    }

    /// Has the box serve what was made with this image, for as long as the worker has it.
    pub async fn keep_image(&self, worker: PrincipalId, image: ImageId) -> Result<()> {
        self.change_images(worker, |images, _| _ = images.insert(image)).await
    }

    /// For a worker that has just said which image it has.
    pub(super) async fn drop_old_images(&self, worker: PrincipalId) -> Result<()> {
        self.change_images(worker, |images, present| images.retain(|it| present.contains(it))).await
    }

    pub fn note_client(&self, platform: &Platform) {
        let latest = &mut lock(&self.state).client_platforms;
        latest.retain(|it| it.image != platform.image);
        latest.insert(0, platform.clone());
        latest.truncate(MAX_CLIENT_PLATFORMS);
    }

    /// The images of the runners that could take a job like this from a client with their platform.
    pub fn images_for(&self, class: &JobClass) -> BTreeSet<ImageId> {
        let state = lock(&self.state);
        state.table.able(class, Instant::now()).iter().map(|it| it.platform.image).collect()
    }

    /// Those with most runners first, and then those with most jobs.
    pub fn platforms(&self) -> Vec<PlatformStatus> {
        let ready = Vec::from_iter(
            self.queue.borrow().ready().map(|(class, jobs)| (class.platform.clone(), jobs)),
        );
        let (state, now, mut all) = (lock(&self.state), Instant::now(), BTreeMap::new());
        let mut add = |platform: &Platform, runners: u64, jobs: usize| {
            let new = || PlatformStatus { platform: platform.clone(), runners: 0, jobs: 0 };
            let status = all.entry(platform.image).or_insert_with(new);
            (status.runners, status.jobs) = (status.runners + runners, status.jobs + jobs as u64);
        };
        let unauditable = state.table.unauditable(now);
        for runner in state.table.connected(now).filter(|it| it.blocked.is_none()) {
            add(&runner.platform, (!unauditable.contains(&runner.id)).into(), 0);
        }
        state.client_platforms.iter().for_each(|it| add(it, 0, 0));
        ready.iter().for_each(|(platform, jobs)| platform.iter().for_each(|it| add(it, 0, *jobs)));
        let mut all = Vec::from_iter(all.into_values());
        all.sort_by_key(|it| std::cmp::Reverse((it.runners, it.jobs)));
        all.truncate(MAX_LISTED);
        all
    }
}
