//! Compressing, once, the blobs that an earlier release stored raw.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use shippy_daemon::layout;
use shippy_unit::BlobId;

use super::Catalog;
use super::index::rights;
use crate::blobs::{self, IncomingBlob, ReceivedBlob};
use crate::sync::blocking;

/// It exists once every blob has been looked at.
fn marker() -> PathBuf {
    Path::new(layout::STORE).join("packed")
}

pub async fn run(catalog: Arc<Catalog>) {
    if !marker().exists()
        && let Err(error) = pack_all(&catalog).await
    {
        log::warn!("cannot compress older blobs, until the next start: {error:#}");
    }
}

async fn pack_all(catalog: &Catalog) -> Result<()> {
    let mut last = None;
    loop {
        let some = rights::blobs_after(&catalog.index.read()?, last)?;
        let Some(&end) = some.last() else { return Ok(std::fs::write(marker(), "")?) };
        for blob in some {
            if let Some(packed) = blocking(move || pack(blob)).await? {
                catalog.index.write(move |change| change.replace_file(blob, packed)).await?;
            }
        }
        last = Some(end);
    }
}

/// `None` if the blob is packed already, not on the disk, or damaged.
fn pack(blob: BlobId) -> io::Result<Option<ReceivedBlob>> {
    match blobs::open_with_form(blob) {
        Ok((file, form)) if !form.is_packed() => {
            IncomingBlob::read(file, |_| io::Result::Ok(()))?.finish(blob)
        }
        _ => Ok(None),
    }
}
