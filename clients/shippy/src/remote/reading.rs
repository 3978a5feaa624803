//! Finding results on the box, and downloading their files.

use anyhow::Result;
use serde_json::value::RawValue;
use shippy_api::http::{self, Fetch, Lookup, Recheck};
use shippy_http::{StatusCode, status_of};
use shippy_unit::{Blob, Key, OutputArea, RecipeId, UnitResult};

use super::{LocalError, Remote, STALL_TIMEOUT};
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
            self.related.borrow_mut().note(&result, |_| 0);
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
}
