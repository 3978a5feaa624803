//! Checking the index and every blob, and dropping what is damaged. The store serves meanwhile.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use shippy_messages::records::{Checked, IndexHealth};
use shippy_unit::Digest;

use crate::index::eviction::Holding;
use crate::index::{results, rights};
use crate::{Store, blobs, blocking};

const MOST_EXAMPLES: usize = 10;

pub async fn all(store: &Arc<Store>, repair: bool) -> Result<Checked> {
    let shared = store.clone();
    let index = blocking(move || shared.index.scrub(repair)).await;
    if index == IndexHealth::Damaged {
        return Ok(Checked { index, ..Checked::default() });
    }
    let shared = store.clone();
    let (blobs, mut damaged, strays) = blocking(move || survey(&shared)).await?;
    let settle = store.index.write(move |change| {
        damaged.retain(|&digest| change.is_damaged(digest));
        let is_stray = |digest: &Digest| matches!(rights::size(change, *digest), Ok(None));
        let strays = strays.into_iter().filter(is_stray).filter(|it| blobs::open(*it).is_ok());
        let strays = Vec::from_iter(strays);
        let holders = match damaged.is_empty() {
            true => Vec::new(),
            false => results::holders_of(change, |digest| damaged.contains(&digest))?,
        };
        let checked = Checked {
            index,
            blobs,
            damaged: damaged.len() as u64,
            examples: damaged.into_iter().take(MOST_EXAMPLES).collect(),
            results: holders.iter().filter(|it| !matches!(it, Holding::Right(..))).count() as u64,
            strays: strays.len() as u64,
            repaired: repair,
        };
        if repair {
            holders.into_iter().try_for_each(|holding| change.remove(holding))?;
            change.remove_strays(strays);
        }
        Ok(checked)
    });
    settle.await
}

/// How many blobs there are, those that seem damaged, and the files that seem to be no blob's.
fn survey(store: &Store) -> Result<(u64, BTreeSet<Digest>, Vec<Digest>)> {
    let (mut count, mut damaged, mut last) = (0, BTreeSet::new(), None);
    loop {
        // A few at a time, because a snapshot that is held for long makes the index grow.
        let some = rights::blobs_after(&store.index.read()?, last)?;
        let Some(&end) = some.last() else { break };
        count += some.len() as u64;
        damaged.extend(blobs::failing(some)?);
        last = Some(end);
    }
    let snapshot = store.index.read()?;
    let strays =
        blobs::all()?.filter(|digest| matches!(rights::size(&snapshot, *digest), Ok(None)));
    Ok((count, damaged, strays.collect()))
}
