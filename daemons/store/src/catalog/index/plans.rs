//! Plans for fetching ahead. The box keeps one for each name and author, and vouches for none.

use anyhow::Result;
use redb::ReadableTable;
use shippy_ipc::principal::{Caller, PrincipalId, ShareId};
use shippy_ipc::store::Refusal;
use shippy_unit::PlanId;

use super::eviction::Item;
use super::payers::Payer;
use super::shares::{Cost, payer};
use super::{Change, PLAN_TEXTS, PLANS, Principal, ROW_BYTES, View};

/// The newest of the caller's own and trusted principals' plans, or else the newest of anyone's.
pub fn find(
    view: &impl View,
    caller: PrincipalId,
    name: PlanId,
) -> Result<Option<(Item, Vec<u8>)>> {
    let mut best = None;
    for row in view.table(PLANS)?.range((&name.0, Principal::MIN)..=(&name.0, Principal::MAX))? {
        let (author, plan) = row?;
        let ((_, author), (trusted, written, ..)) = (author.value(), plan.value());
        best = best.max(Some((trusted || author == caller.0, written, author)));
    }
    let Some((.., author)) = best else { return Ok(None) };
    let text = view.table(PLAN_TEXTS)?.get((author, &name.0))?.map(|text| text.value().into());
    Ok(text.map(|text| (Item::Plan(PrincipalId(author), name), text)))
}

pub(super) fn payer_of(view: &impl View, of: PrincipalId, name: PlanId) -> Result<Option<ShareId>> {
    Ok(view.table(PLANS)?.get((&name.0, of.0))?.and_then(|plan| plan.value().2).map(ShareId))
}

impl Change {
    pub fn put_plan(
        &mut self,
        author: &Caller,
        name: PlanId,
        json: &[u8],
    ) -> Result<Result<(), Refusal>> {
        let cost = Cost { payer: payer(author), rows: 2 * ROW_BYTES + json.len() as u64, blobs: 0 };
        if let Some(refusal) = self.admit(author, cost.total())? {
            return Ok(Err(refusal));
        }
        self.charge(cost)?;
        self.drop_plan(author.id, name)?;
        let row = (author.trusted, self.next_sequence()?, cost.payer.map(|it| it.0), cost.rows);
        self.put(PLANS, (&name.0, author.id.0), row)?;
        self.put(PLAN_TEXTS, (author.id.0, &name.0), json)?;
        self.track_for(Item::Plan(author.id, name), Payer::of(cost.payer)).map(Ok)
    }

    pub(super) fn drop_plan(&self, author: PrincipalId, name: PlanId) -> Result<()> {
        self.delete(PLAN_TEXTS, (author.0, &name.0))?;
        let row =
            self.transaction.open_table(PLANS)?.remove((&name.0, author.0))?.map(|it| it.value());
        let Some((.., share, rows)) = row else { return Ok(()) };
        self.refund(Cost { payer: share.map(ShareId), rows, blobs: 0 })
    }

    pub(super) fn drop_plans(&mut self, author: PrincipalId) -> Result<()> {
        let names = self.hashes_of(PLAN_TEXTS, author)?;
        names.into_iter().try_for_each(|name| self.remove(Item::Plan(author, PlanId(name))))
    }
}
