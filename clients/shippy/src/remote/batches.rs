//! The requests by which a build fetches ahead: for a plan, for many results, and for many blobs.

use anyhow::Result;
use serde_json::value::RawValue;
use shippy_api::http::{
    self, Bundle, FetchMany, FetchManyResponse, FindPlan, KeepPlan, Plan, UnitKey,
};
use shippy_http::Stalled;
use shippy_unit::{Blob, PlanId};
use shippy_wire::ijson;

use super::{Remote, STALL_TIMEOUT, traffic::CountGuard};

/// Decides how fast a bundle is read.
pub trait Backpressure {
    fn has_room(&self, length: u64) -> bool;
    /// Waits until `length` more bytes fit. False means to stop downloading.
    async fn wait_for_room(&self, length: u64) -> bool;
    /// Called after each blob in turn, with its size, or 0 if it was missing.
    fn blob_done(&mut self, length: u64);
}

impl Remote {
    pub async fn find_plan(&self, name: PlanId) -> Option<Plan> {
        let request = async {
            let answer =
                self.connection.post(http::FIND_PLAN, &FindPlan { name }, STALL_TIMEOUT).await?;
            Ok(ijson::from_slice(&answer.bytes(http::MAX_PLAN_BYTES as u64).await?)?)
        };
        self.read(request).await
    }

    /// A plan that the box does not take costs later builds some round trips, and nothing else.
    pub async fn keep_plan(&self, plan: &KeepPlan) {
        if !self.is_unwritable()
            && let Err(error) = self.connection.post(http::KEEP_PLAN, plan, STALL_TIMEOUT).await
        {
            log::debug!("cannot upload the plan: {error:#}");
            if error.is::<Stalled>() {
                self.disable(&error);
            }
        }
    }

    pub async fn fetch_many(
        &self,
        units: Vec<UnitKey>,
    ) -> Option<FetchManyResponse<Box<RawValue>>> {
        let request = FetchMany { units };
        let answer: FetchManyResponse<_> = self.read(self.ask(http::FETCH_MANY, &request)).await?;
        for (unit, found) in request.units.iter().zip(&answer.found) {
            self.fetched.borrow_mut().extend(found.as_ref().map(|_| unit.key));
            self.transfer_bytes.borrow_mut().extend(found.iter().flat_map(|it| &it.transfer_bytes));
        }
        Some(answer)
    }

    /// Downloads blobs in order, passing over those that are missing or bad. `None` if it did not get
    /// to the end.
    pub async fn download_many(
        &self,
        blobs: &[Blob],
        backpressure: &mut impl Backpressure,
    ) -> Option<()> {
        let downloaded = self.read(async {
            let mut pending = self.traffic.files_pending.add(blobs.len());
            for blobs in blobs.chunks(Bundle::MAX_BLOBS) {
                if !self.bundle(blobs, backpressure, &mut pending).await? {
                    return Ok(None);
                }
            }
            Ok(Some(()))
        });
        downloaded.await?
    }

    async fn bundle(
        &self,
        blobs: &[Blob],
        backpressure: &mut impl Backpressure,
        pending: &mut CountGuard<'_>,
    ) -> Result<bool> {
        let asked = Bundle { blobs: blobs.iter().map(|blob| blob.digest).collect() };
        let mut answer = self.connection.post(http::BUNDLE, &asked, STALL_TIMEOUT).await?;
        for &blob in blobs {
            let mut length = 0;
            let push = |bytes: &[u8]| {
                length = bytes.iter().fold(length, |sum, &byte| sum << 8 | u64::from(byte));
                Ok(())
            };
            answer.exactly(8, push).await?;
            if length != Bundle::MISSING {
                if !backpressure.has_room(length) {
                    if !backpressure.wait_for_room(length).await {
                        return Ok(false);
                    }
                    answer.resume();
                }
                if !self.receive(&mut answer, blob, length).await? {
                    self.report_mismatch(blob).await;
                    answer.resume();
                }
            }
            pending.decrement();
            backpressure.blob_done(if length == Bundle::MISSING { 0 } else { length });
            // The wrappers that wait for this blob are served on this thread.
            tokio::task::yield_now().await;
        }
        answer.bytes(0).await.map(|_| true)
    }
}
