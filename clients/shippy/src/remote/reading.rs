//! Finding results on the box, and downloading their files.

use anyhow::Result;
use serde_json::value::RawValue;
use shippy_api::http::{self, Fetch, Lookup, Recheck};
use shippy_blobs::BlobWriter;
use shippy_http::{Answer, StatusCode, status_of};
use shippy_unit::{Blob, Key, OutputArea, RecipeId, UnitResult};

use super::{LocalError, Remote, STALL_TIMEOUT, local};
use crate::{logging::OrLog, report::Fault};

impl Remote {
    /// The box's `Candidates`, still as JSON.
    pub async fn lookup(&self, recipe: RecipeId) -> Option<Box<RawValue>> {
        let found = self.while_up(self.ask(http::LOOKUP, &Lookup { recipe })).await;
        found.inspect_err(|error| self.disable(error)).ok()
    }

    /// A result, without its blobs.
    pub async fn fetch(&self, key: Key, area: &OutputArea) -> Option<UnitResult> {
        let fetched = self.read(async {
            let result: UnitResult = self.ask(http::FETCH, &Fetch { key }).await?;
            result.fits(area)?;
            self.fetched.borrow_mut().insert(key);
            Ok(result)
        });
        fetched.await
    }

    /// Runs requests that read from the box. An error becomes a warning, and a 404 is only a miss.
    pub(super) async fn read<T>(&self, requests: impl Future<Output = Result<T>>) -> Option<T> {
        match self.while_up(requests).await {
            Ok(value) => return Some(value),
            Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => {
                log::debug!("the box lacks it: {error:#}")
            }
            Err(error) if error.is::<LocalError>() => self.report.warn(Fault::LocalStore, error),
            Err(error) => self.disable(&error),
        }
        None
    }

    /// A bad blob costs the units that hold it. The box drops its copy, and takes the next upload.
    pub(super) async fn report_mismatch(&self, Blob { digest, .. }: Blob) {
        let text = format!(
            "the box at {} sent a blob that does not match its digest; its unit is built here \
             (the box's administrator can run shippyctl check)",
            self.connection.url()
        );
        self.report.warn(Fault::Box, text);
        // If the box does not hear it, the next client tells it again.
        let request = Recheck { blob: digest };
        let sent = self.connection.post(http::RECHECK, &request, STALL_TIMEOUT).await;
        sent.or_log("cannot report a bad blob");
    }

    /// Stores the next `length` bytes of an answer. False if they are not this blob.
    pub(super) async fn receive(
        &self,
        answer: &mut Answer<'_>,
        blob: Blob,
        length: u64,
    ) -> Result<bool> {
        if length > self.max_blob_bytes {
            return Err(local(anyhow::anyhow!("a file of {length} bytes exceeds the local store")));
        }
        let mut writer = BlobWriter::new(self.store.temporary(blob.executable).map_err(local)?);
        let keep = |bytes: &[u8]| {
            self.traffic.received.update(|received| received + bytes.len() as u64);
            writer.append(bytes).map_err(local)
        };
        answer.exactly(length, keep).await?;
        let Some(file) = writer.finish(blob.digest) else { return Ok(false) };
        self.store.put_blob(file, blob).map(|()| true).map_err(local)
    }
}
