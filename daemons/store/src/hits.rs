//! Giving out plans, results and blobs. None of it writes to the disk.

use std::fs::File;
use std::io::ErrorKind;

use anyhow::Context;
use shippy_messages::http::FetchMany;
use shippy_messages::principal::PrincipalId;
use shippy_messages::store::Cause;
use shippy_unit::{Digest, Key};

use crate::index::eviction::Holding;
use crate::index::{View, listings, plans, results};
use crate::requests::Fault;
use crate::{Store, blobs, lock};

/// Once an answer is this long, the results that are left count as missing.
const FULL_ANSWER: usize = 8 << 20;

pub fn download(store: &Store, caller: PrincipalId, digest: Digest) -> Result<File, Fault> {
    let missing = || Err(Cause::Missing.because("no such blob, or it is not yours").into());
    if !store.lacking(&store.index.read()?, caller, &[digest])?.is_empty() {
        return missing();
    }
    store.index.touch(Holding::Right(caller, digest));
    match blobs::open(digest) {
        // It has just been evicted.
        Err(error) if error.kind() == ErrorKind::NotFound => missing(),
        file => Ok(file.with_context(|| format!("cannot open the blob {digest}"))?),
    }
}

/// The result's JSON. The caller gains the right to its files.
fn grant(
    store: &Store,
    view: &impl View,
    caller: PrincipalId,
    key: Key,
) -> anyhow::Result<Option<Vec<u8>>> {
    Ok(results::fetch(view, caller, key, store.image.current())?.map(|found| {
        store.index.touch(found.holding);
        lock(&store.grants).add(caller, &found.files);
        found.json
    }))
}

pub fn fetch(store: &Store, caller: PrincipalId, key: Key) -> Result<Vec<u8>, Fault> {
    let found = grant(store, &store.index.read()?, caller, key)?;
    Ok(found.ok_or_else(|| Cause::Missing.because("no result has this key"))?)
}

/// The JSON of `Founds`.
pub async fn fetch_many(
    store: &Store,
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
        match manifest.zip(result.flatten()) {
            Some((manifest, result)) => answer.extend(
                [br#"{"manifest":"#, &manifest[..], br#","result":"#, &result, b"}"].concat(),
            ),
            None => answer.extend(b"null"),
        }
    }
    answer.extend(b"]}");
    Ok(answer)
}

pub fn find_plan(store: &Store, caller: PrincipalId, name: Digest) -> Result<Vec<u8>, Fault> {
    let found = plans::find(&store.index.read()?, caller, name)?;
    let (holding, json) = found.ok_or_else(|| Cause::Missing.because("no plan has this name"))?;
    store.index.touch(holding);
    Ok(json)
}
