//! Telling a client which of the results that it once sent the box no longer has.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use shippy_api::http::{FindLost, FindLostResponse};
use shippy_ipc::principal::{Caller, PrincipalId};
use shippy_ipc::store::Cause;
use shippy_unit::{BlobId, Key};

use crate::catalog::index::{results, withdrawals};
use crate::catalog::{Catalog, damage};
use crate::error::RequestError;

/// The answer shows no more than fetching each key would.
pub async fn find_lost(
    catalog: &Arc<Catalog>,
    caller: Caller,
    FindLost { keys, after }: FindLost,
) -> Result<FindLostResponse, RequestError> {
    if keys.len() > FindLost::MAX_KEYS {
        let why = format!("at most {} results can be asked about at once", FindLost::MAX_KEYS);
        return Err(Cause::TooLarge.because(why).into());
    }
    let (shared, asked, id) = (catalog.clone(), keys.clone(), caller.id);
    let suspects = catalog.file_checks.run(caller.share, move || suspects(&shared, id, &asked));
    damage::examine(catalog, &caller, suspects.await?).await?;

    let shared = catalog.clone();
    Ok(catalog.file_checks.run(caller.share, move || lost(&shared, id, keys, after)).await?)
}

/// The files of these results that may be damaged.
fn suspects(catalog: &Catalog, caller: PrincipalId, keys: &[Key]) -> Result<Vec<BlobId>> {
    let (view, mut files) = (catalog.index.read()?, HashSet::new());
    for &key in keys {
        let found = results::fetch(&view, caller, key, &catalog.image)?;
        files.extend(found.into_iter().flat_map(|found| found.files));
    }
    let suspect = |file| damage::is_suspect(&view, file).map(|it| it.then_some(file)).transpose();
    files.into_iter().filter_map(suspect).collect()
}

/// The keys that have no result. Each result that the box still has counts as used.
fn lost(
    catalog: &Catalog,
    caller: PrincipalId,
    keys: Vec<Key>,
    after: u64,
) -> Result<FindLostResponse> {
    let (view, image, mut lost) = (catalog.index.read()?, &catalog.image, Vec::new());
    // The caller has yet to drop its copies, and would undo the withdrawal by sending them.
    if withdrawals::is_any_after(&view, after)? {
        return Ok(FindLostResponse { keys: lost });
    }
    for key in keys {
        match results::fetch(&view, caller, key, image)? {
            Some(own) => {
                let public = results::fetch_public(&view, key, image)?;
                public.into_iter().chain([own]).for_each(|it| catalog.index.touch(it.item));
            }
            None => lost.push(key),
        }
    }
    Ok(FindLostResponse { keys: lost })
}
