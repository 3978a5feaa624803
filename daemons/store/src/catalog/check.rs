//! Checking the index and every blob, and dropping what is damaged. The store serves meanwhile.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use shippy_ipc::records::{CheckReport, IndexHealth};
use shippy_unit::BlobId;

use super::Catalog;
use super::index::eviction::Item;
use super::index::{View, results, rights};
use crate::blobs;
use crate::sync::blocking;

const MAX_EXAMPLES: usize = 10;

pub async fn all(catalog: &Arc<Catalog>, repair: bool) -> Result<CheckReport> {
    let shared = catalog.clone();
    let index = blocking(move || shared.index.scrub(repair)).await;
    if index == IndexHealth::Damaged {
        return Ok(CheckReport { index, ..CheckReport::default() });
    }
    let shared = catalog.clone();
    let (blobs, mut damaged, mut strays) = blocking(move || scan(&shared)).await?;
    let report = catalog.index.write(move |change| {
        damaged.retain(|&digest| change.is_damaged(digest));
        strays.retain(|&digest| is_unknown(change, digest) && blobs::open(digest).is_ok());
        let holders = match damaged.is_empty() {
            true => Vec::new(),
            false => results::holders_of(change, |digest| damaged.contains(&digest))?,
        };
        let checked = CheckReport {
            index,
            blobs,
            damaged: damaged.len() as u64,
            examples: damaged.into_iter().take(MAX_EXAMPLES).collect(),
            results: holders.iter().filter(|it| !matches!(it, Item::Right(..))).count() as u64,
            strays: strays.len() as u64,
            repaired: repair,
        };
        if repair {
            holders.into_iter().try_for_each(|item| change.remove(item))?;
            change.remove_strays(strays);
        }
        Ok(checked)
    });
    report.await
}

/// How many blobs there are, those that seem damaged, and the files that seem to be no blob's.
fn scan(catalog: &Catalog) -> Result<(u64, BTreeSet<BlobId>, Vec<BlobId>)> {
    let (mut count, mut damaged, mut last) = (0, BTreeSet::new(), None);
    loop {
        // Blobs are listed in batches, because a snapshot that is held for long makes the index grow.
        let some = rights::blobs_after(&catalog.index.read()?, last)?;
        let Some(&end) = some.last() else { break };
        count += some.len() as u64;
        damaged.extend(blobs::damaged(some, blobs::is_intact)?);
        last = Some(end);
    }
    let snapshot = catalog.index.read()?;
    let strays = blobs::all()?.filter(|&digest| is_unknown(&snapshot, digest));
    Ok((count, damaged, strays.collect()))
}

fn is_unknown(view: &impl View, digest: BlobId) -> bool {
    matches!(rights::size(view, digest), Ok(None))
}
