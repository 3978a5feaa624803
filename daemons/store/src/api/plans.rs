//! Taking and giving out plans for fetching ahead, which are only advice.

use anyhow::Context;
use shippy_api::http::KeepPlan;
use shippy_ipc::principal::{Caller, PrincipalId};
use shippy_ipc::store::Cause;
use shippy_unit::PlanId;

use super::Api;
use super::body::Body;
use crate::blobs;
use crate::catalog::Catalog;
use crate::catalog::index::plans;
use crate::error::RequestError;

pub async fn put(api: &Api, author: Caller, body: Body) -> Result<(), RequestError> {
    let parsed = api.parsers.run(author.share, move || {
        let KeepPlan { name, plan } = body.parse()?;
        blobs::ensure_room(0).context("cannot take a plan")?;
        Ok::<_, RequestError>((name, serde_json::to_vec(&plan).context("cannot write a plan")?))
    });
    let (name, json) = parsed.await?;
    Ok(api.catalog.index.write(move |change| change.put_plan(&author, name, &json)).await??)
}

pub fn find(catalog: &Catalog, caller: PrincipalId, name: PlanId) -> Result<Vec<u8>, RequestError> {
    let found = plans::find(&catalog.index.read()?, caller, name)?;
    let (item, json) = found.ok_or_else(|| Cause::Missing.because("no plan has this name"))?;
    catalog.index.touch(item);
    Ok(json)
}
