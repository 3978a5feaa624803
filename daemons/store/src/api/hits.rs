//! Giving out manifests, results and blobs.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use anyhow::Result;
use serde_json::value::RawValue;
use shippy_api::http::{Candidates, FetchMany, FetchManyResponse, FetchedResult, UnitKey};
use shippy_ipc::principal::{Caller, PrincipalId};
use shippy_ipc::store::Cause;
use shippy_unit::{BlobId, Key, RecipeId};

use super::Api;
use crate::blobs;
use crate::catalog::index::{Snapshot, eviction::Item, listings, payers, rights};
use crate::catalog::{Catalog, damage};
use crate::error::RequestError;
use crate::sync::{blocking, lock};

/// Once an answer to `FetchMany` is this long, the results that are left count as missing.
const MAX_ANSWER_BYTES: usize = 8 << 20;

/// Stored JSON, which is passed on without being decoded.
type Raw = Box<RawValue>;

pub fn no_such_blob() -> RequestError {
    Cause::Missing.because("no such blob, or it is not yours").into()
}

/// Fails unless the caller has a right to the blob. Returns whether its file shows a change.
async fn admit(
    catalog: &Arc<Catalog>,
    caller: &Caller,
    blob: BlobId,
) -> Result<bool, RequestError> {
    let principal = caller.id;
    let is_suspect = catalog.read(caller.share, move |catalog, view| {
        let has_right = catalog.missing(view, principal, &[blob])?.is_empty();
        has_right.then(|| damage::is_suspect(view, blob)).transpose()
    });
    is_suspect.await?.ok_or_else(no_such_blob)
}

/// The caller says that a download did not match its digest. The store believes only its own hash.
pub async fn recheck(
    catalog: &Arc<Catalog>,
    caller: &Caller,
    blob: BlobId,
) -> Result<(), RequestError> {
    admit(catalog, caller, blob).await?;
    Ok(damage::examine(catalog, caller, vec![blob]).await?)
}

pub async fn download(
    catalog: &Arc<Catalog>,
    caller: &Caller,
    blob: BlobId,
) -> Result<File, RequestError> {
    if admit(catalog, caller, blob).await? {
        damage::examine(catalog, caller, vec![blob]).await?;
    }
    catalog.touch_blob(caller.id, blob);
    catalog.open_blob(blob).await?.ok_or_else(no_such_blob)
}

/// The JSON of `Candidates`.
pub async fn lookup(api: &Api, caller: Caller, recipe: RecipeId) -> Result<Vec<u8>> {
    let candidates = api
        .catalog
        .read(caller.share, move |_, view| listings::candidates(view, caller.id, recipe));
    let candidates = candidates.await?;
    let mut activity = lock(&api.activity);
    activity.lookups += 1;
    activity.empty_lookups += u64::from(candidates.is_empty());
    Ok(serde_json::to_vec(&Candidates { candidates })?)
}

pub async fn fetch(api: &Api, caller: Caller, key: Key) -> Result<Vec<u8>, RequestError> {
    let found = api.catalog.read(caller.share, move |catalog, view| {
        let found = catalog.fetch(view, caller.id, key)?;
        // Only here has the caller computed the key itself. What it fetches ahead, a stranger's plan may have chosen.
        if caller.trusted && payers::is_paid_by_a_share(view, Item::Public(key))? {
            catalog.index.adopt(key);
        }
        Ok(found)
    });
    let found = found.await?;
    lock(&api.activity).hits += u64::from(found.is_some());
    Ok(found.ok_or_else(|| Cause::Missing.because("no result has this key"))?.json)
}

/// The JSON of `FetchManyResponse`.
pub async fn fetch_many(
    api: &Api,
    Caller { id, share, .. }: Caller,
    FetchMany { units }: FetchMany,
) -> Result<Vec<u8>, RequestError> {
    if units.len() > FetchMany::MAX_UNITS {
        let why = format!("at most {} results can be fetched at once", FetchMany::MAX_UNITS);
        return Err(Cause::TooLarge.because(why).into());
    }
    let (mut found, mut bytes) = (Vec::new(), 0);
    for unit in units {
        // Lets other requests run in between.
        tokio::task::coop::consume_budget().await;
        let one = api.catalog.read(share, move |catalog, view| fetch_one(catalog, view, id, unit));
        let one = if bytes < MAX_ANSWER_BYTES { one.await? } else { None };
        lock(&api.activity).hits_ahead += u64::from(one.is_some());
        bytes += one.as_ref().map_or(0, |it| it.manifest.get().len() + it.result.get().len());
        found.push(one);
    }
    let found = blocking(move || {
        found.iter_mut().flatten().for_each(|it| measure(&mut it.transfer_bytes));
        found
    });
    let found = found.await;
    Ok(serde_json::to_vec(&FetchManyResponse { found }).map_err(anyhow::Error::from)?)
}

/// Replaces the sizes of one result's blobs with what a packed download of them all takes. A blob that is
/// only in object storage keeps its size.
fn measure(sizes: &mut BTreeMap<BlobId, u64>) {
    for blob in Vec::from_iter(sizes.keys().copied()) {
        if let Ok((_, form)) = blobs::open_with_form(blob) {
            let part = form.part().filter(|part| sizes.contains_key(&part.digest));
            let saved = part.map_or(0, |part| part.frame.end - part.frame.start);
            sizes.insert(blob, form.length().saturating_sub(saved));
        }
    }
}

fn fetch_one(
    catalog: &Arc<Catalog>,
    view: &Snapshot,
    caller: PrincipalId,
    unit: UnitKey,
) -> Result<Option<FetchedResult<Raw, Raw>>> {
    let Some(manifest) = listings::manifest_of(view, caller, unit)? else { return Ok(None) };
    let Some(result) = catalog.fetch(view, caller, unit.key)? else { return Ok(None) };
    let sized = |&blob| Ok((blob, rights::size(view, blob)?.unwrap_or(0)));
    let transfer_bytes = result.files.iter().map(sized).collect::<Result<_>>()?;
    let (manifest, result) =
        (serde_json::from_slice(&manifest)?, serde_json::from_slice(&result.json)?);
    Ok(Some(FetchedResult { manifest, result, transfer_bytes }))
}
