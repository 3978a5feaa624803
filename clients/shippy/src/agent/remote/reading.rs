//! Finding results on the box, and downloading their files.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::{Context, Result};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use shippy_http::{Answer, StatusCode, status_of};
use shippy_messages::http::{self, Fetch, Lookup, MOST_JSON, Recheck};
use shippy_unit::{Blob, Digest, Key, OutputArea, UnitResult};

use super::{BLOBS_AT_ONCE, Local, PATIENCE, Remote, local};
use crate::protocol::Fault;

impl Remote {
    /// The box's `Candidates`, still as JSON.
    pub async fn lookup(&self, recipe: Digest) -> Option<Vec<u8>> {
        if self.unknown.borrow_mut().remove(&recipe) {
            return None;
        }
        let found = self.while_up(async {
            let answer = self.connection.post(http::LOOKUP, &Lookup { recipe }, PATIENCE).await;
            answer?.bytes(MOST_JSON as u64).await
        });
        let found = found.await.inspect_err(|error| self.give_up(error)).ok()?;
        if found == br#"{"candidates":[]}"# {
            self.unknown.borrow_mut().insert(recipe);
        }
        Some(found)
    }

    /// The result, once all its blobs are in the local store.
    pub async fn fetch(&self, key: Key, area: &OutputArea) -> Option<UnitResult> {
        let fetched = self.while_up(async {
            let answer = self.connection.post(http::FETCH, &Fetch { key }, PATIENCE).await?;
            let result: UnitResult = answer.json().await?;
            result.fits(area)?;
            let mut wanted = BTreeSet::from_iter(result.files.values().copied());
            wanted.retain(|blob| !self.store.holds(*blob).unwrap_or(false));
            let wanted = Vec::from_iter(
                wanted.into_iter().map(|blob| (blob, self.traffic.files_coming.add(1))),
            );
            let downloads =
                stream::iter(wanted).map(async |(blob, _coming)| self.download(blob).await);
            // A bad blob stops no other download, so that the box finds all of this result's at once.
            let stored: Vec<_> = downloads.buffer_unordered(BLOBS_AT_ONCE).try_collect().await?;
            Ok((!stored.contains(&false)).then_some(result))
        });
        self.unless_failed(fetched.await)?
    }

    /// What is missing is no fault.
    pub(super) fn unless_failed<T>(&self, outcome: Result<T>) -> Option<T> {
        match outcome {
            Ok(value) => return Some(value),
            Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => {}
            Err(error) if error.is::<Local>() => self.report.warn(Fault::LocalStore, error),
            Err(error) => self.give_up(&error),
        }
        None
    }

    /// False if the box lacks the blob, or sent other content.
    async fn download(&self, blob: Blob) -> Result<bool> {
        let route = format!("{}/{}", http::BLOBS, blob.digest);
        let mut answer = match self.connection.get(&route, PATIENCE).await {
            Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => return Ok(false),
            answer => answer?,
        };
        let length = answer.length().context("it sent a blob without its length")?;
        let is_stored = self.receive(&mut answer, blob, length).await?;
        answer.bytes(0).await?;
        if !is_stored {
            self.report_mismatch(blob).await;
        }
        Ok(is_stored)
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
        let _ = self.connection.post(http::RECHECK, &Recheck { blob: digest }, PATIENCE).await;
    }

    /// Stores the next `length` bytes of an answer. False if they are not this blob.
    pub(super) async fn receive(
        &self,
        answer: &mut Answer<'_>,
        blob: Blob,
        length: u64,
    ) -> Result<bool> {
        if length > self.most_blob_bytes {
            return Err(local(anyhow::anyhow!("a file of {length} bytes exceeds the local store")));
        }
        let mut file = self.store.temporary(blob.executable).map_err(local)?;
        let mut hasher = blake3::Hasher::new();
        let keep = |bytes: &[u8]| {
            hasher.update(bytes);
            self.traffic.received.update(|received| received + bytes.len() as u64);
            file.write_all(bytes).map_err(local)
        };
        answer.exactly(length, keep).await?;
        if Digest::from(hasher.finalize()) != blob.digest {
            return Ok(false);
        }
        self.store.put_blob(file, blob).map(|()| true).map_err(local)
    }
}
