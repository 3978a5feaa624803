//! The requests by which a build fetches ahead: for a plan, and for many results.

use serde_json::value::RawValue;
use shippy_api::http::{
    self, FetchMany, FetchManyResponse, FetchedResult, FindPlan, KeepPlan, Plan, UnitKey,
};
use shippy_http::Stalled;
use shippy_unit::PlanId;
use shippy_wire::ijson;

use super::{Remote, STALL_TIMEOUT};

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
            if let Some(FetchedResult { result, .. }) = found {
                self.related.borrow_mut().note(result, |blob| self.transfer_bytes(&[blob]));
            }
        }
        Some(answer)
    }
}
