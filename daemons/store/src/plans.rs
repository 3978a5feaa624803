//! Taking and giving out plans for fetching ahead, which are only advice.

use std::os::fd::OwnedFd;

use anyhow::Context;
use shippy_messages::http::KeepPlan;
use shippy_messages::principal::{Caller, PrincipalId};
use shippy_messages::store::{Cause, Json};
use shippy_unit::Digest;

use crate::requests::{self, Fault};
use crate::{Store, blobs, index::plans};

pub async fn take(
    store: &Store,
    author: Caller,
    body: Json,
    attached: Option<OwnedFd>,
) -> Result<(), Fault> {
    let parsed = store.parsers.take(author.share, move || {
        let KeepPlan { name, plan } = requests::parse(body, attached)?;
        blobs::ensure_room(0).context("cannot take a plan")?;
        Ok::<_, Fault>((name, serde_json::to_vec(&plan).context("cannot write a plan")?))
    });
    let (name, json) = parsed.await?;
    Ok(store.index.write(move |change| change.keep_plan(&author, name, &json)).await??)
}

pub fn find(store: &Store, caller: PrincipalId, name: Digest) -> Result<Vec<u8>, Fault> {
    let found = plans::find(&store.index.read()?, caller, name)?;
    let (holding, json) = found.ok_or_else(|| Cause::Missing.because("no plan has this name"))?;
    store.index.touch(holding);
    Ok(json)
}
