//! Giving out manifests, results and blobs.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use shippy_messages::http::FetchMany;
use shippy_messages::principal::{Caller, PrincipalId};
use shippy_messages::store::Cause;
use shippy_unit::{Digest, Key};

use crate::index::eviction::Holding;
use crate::index::{View, listings, results};
use crate::requests::Fault;
use crate::{Store, blobs, damage, lock, overflow};

/// Once an answer is this long, the results that are left count as missing.
const FULL_ANSWER: usize = 8 << 20;

/// A client gives the box up after 2.5 seconds. A blob that takes longer to come back from object
/// storage is missed, and is there for the next.
const PATIENCE: Duration = Duration::from_secs(2);

fn missing() -> Fault {
    Cause::Missing.because("no such blob, or it is not yours").into()
}

fn require_right(store: &Store, caller: &Caller, digest: Digest) -> Result<(), Fault> {
    let lacking = store.lacking(&store.index.read()?, caller.id, &[digest])?;
    lacking.is_empty().then_some(()).ok_or_else(missing)
}

/// The caller says that a download did not match its digest. The store believes only its own hash.
pub async fn recheck(store: &Arc<Store>, caller: &Caller, digest: Digest) -> Result<(), Fault> {
    require_right(store, caller, digest)?;
    Ok(damage::examine(store, caller, vec![digest]).await?)
}

pub async fn download(store: &Arc<Store>, caller: &Caller, digest: Digest) -> Result<File, Fault> {
    require_right(store, caller, digest)?;
    if damage::is_suspect(&store.index.read()?, digest)? {
        damage::examine(store, caller, vec![digest]).await?;
    }
    store.index.touch(Holding::Right(caller.id, digest));
    store.config.overflow.iter().for_each(|_| store.index.touch(Holding::Copy(digest)));
    open(store, digest).await
}

/// For a caller who has the right to it.
pub async fn open(store: &Arc<Store>, digest: Digest) -> Result<File, Fault> {
    if let Ok(file) = blobs::open(digest) {
        return Ok(file);
    }
    let coming = overflow::bring_back(store, &store.index.read()?, &[digest], None)?;
    if let Some(coming) = coming {
        let _ = tokio::time::timeout(PATIENCE, coming).await;
    }
    match blobs::open(digest) {
        Err(error) if error.kind() == ErrorKind::NotFound => Err(missing()),
        file => Ok(file.with_context(|| format!("cannot open the blob {digest}"))?),
    }
}

/// The result's JSON. The caller gains the right to its files.
fn grant(
    store: &Arc<Store>,
    view: &impl View,
    caller: PrincipalId,
    key: Key,
) -> anyhow::Result<Option<Vec<u8>>> {
    let Some(found) = results::fetch(view, caller, key, store.image.current())? else {
        return Ok(None);
    };
    store.index.touch(found.holding);
    lock(&store.grants).add(caller, &found.files);
    overflow::bring_back(
        store,
        view,
        &found.files,
        (found.holding == Holding::Public(key)).then_some(key),
    )?;
    Ok(Some(found.json))
}

/// The JSON of `Candidates`.
pub fn lookup(store: &Store, caller: PrincipalId, recipe: Digest) -> Result<Vec<u8>, Fault> {
    let found = listings::candidates(&store.index.read()?, caller, recipe)?;
    let mut activity = lock(&store.activity);
    activity.lookups += 1;
    activity.empty_lookups += u64::from(found == listings::NO_CANDIDATES);
    Ok(found)
}

pub fn fetch(store: &Arc<Store>, caller: PrincipalId, key: Key) -> Result<Vec<u8>, Fault> {
    let found = grant(store, &store.index.read()?, caller, key)?;
    lock(&store.activity).hits += u64::from(found.is_some());
    Ok(found.ok_or_else(|| Cause::Missing.because("no result has this key"))?)
}

/// The JSON of `Founds`.
pub async fn fetch_many(
    store: &Arc<Store>,
    caller: PrincipalId,
    FetchMany { units }: FetchMany,
) -> Result<Vec<u8>, Fault> {
    if units.len() > FetchMany::MOST {
        let why = format!("at most {} results can be fetched at once", FetchMany::MOST);
        return Err(Cause::TooLarge.because(why).into());
    }
    let mut answer = br#"{"found":["#.to_vec();
    for (position, unit) in units.into_iter().enumerate() {
        // Others' look-ups go in between.
        tokio::task::coop::consume_budget().await;
        let view = store.index.read()?;
        let manifest =
            (answer.len() < FULL_ANSWER).then(|| listings::manifest_of(&view, caller, unit));
        let manifest = manifest.transpose()?.flatten();
        let result =
            manifest.as_ref().map(|_| grant(store, &view, caller, unit.key)).transpose()?;
        answer.extend((position > 0).then_some(b','));
        let found = manifest.zip(result.flatten());
        lock(&store.activity).hits_ahead += u64::from(found.is_some());
        match found {
            Some((manifest, result)) => answer.extend(
                [br#"{"manifest":"#, &manifest[..], br#","result":"#, &result, b"}"].concat(),
            ),
            None => answer.extend(b"null"),
        }
    }
    answer.extend(b"]}");
    Ok(answer)
}
