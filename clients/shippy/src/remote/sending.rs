//! Uploading blobs, compressed and without what the box holds already.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use shippy_api::http::{self, Insert};
use shippy_blobs::Metadata;
use shippy_http::{StatusCode, status_of};
use shippy_unit::{Blob, BlobId};
use tokio::task::spawn_blocking;

use super::protocol::Paths;
use super::{MAX_PARALLEL_BLOBS, Remote, WRITE_STALL_TIMEOUT, local};

impl Remote {
    /// The box can ask only for what was declared to it.
    pub(super) async fn upload_all(&self, blobs: Vec<BlobId>, paths: &Paths) -> Result<()> {
        let upload = async |digest| {
            let path = paths.get(&digest).context("it asked for a file that was not offered")?;
            let _permit = self.uploading.acquire().await?;
            let outcome = match self.upload(digest, path, paths).await {
                // The box lacks the part that was left out.
                Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => {
                    self.upload(digest, path, &Paths::new()).await
                }
                outcome => outcome,
            };
            self.traffic.sent(&digest);
            outcome
        };
        self.count_pending(blobs.iter().copied(), paths);
        let is_library =
            |blob: &BlobId| paths.get(blob).and_then(|it| it.extension()) == Some("rlib".as_ref());
        // A library comes after its metadata, and can then leave that out.
        let (libraries, others): (BTreeSet<_>, _) = blobs.into_iter().partition(is_library);
        for blobs in [others, libraries] {
            stream::iter(blobs)
                .map(Ok)
                .try_for_each_concurrent(MAX_PARALLEL_BLOBS, &upload)
                .await?;
        }
        Ok(())
    }

    /// Leaves out a library's metadata, if that is among the blobs that were `declared`.
    async fn upload(&self, digest: BlobId, path: &Path, declared: &Paths) -> Result<()> {
        let raw = self.open(digest, path)?;
        let size = raw.metadata().map_err(local)?.len();
        let (metadata, raw) = spawn_blocking(move || (Metadata::find(&raw), raw)).await?;
        let metadata = metadata.map_err(local)?.filter(|it| declared.contains_key(&it.digest));
        let insert = metadata.as_ref().map(|it| Insert { blob: it.digest, at: it.range.start });
        let frames = self.compress(raw.try_clone().map_err(local)?, metadata).await?;
        let length = frames.metadata().map_err(local)?.len();
        let mut route = format!("{}/{digest}", http::BLOBS);
        let (body, is_compressed) = if length < size { (frames, true) } else { (raw, false) };
        route.extend(insert.filter(|_| is_compressed).map(|it| format!("?{}", it.to_query())));
        self.traffic.begin_upload(digest, length.min(size), size);
        self.connection.put(&route, body, is_compressed, WRITE_STALL_TIMEOUT).await
    }

    /// A nameless file with the frames.
    async fn compress(&self, raw: File, omitted: Option<Metadata>) -> Result<File> {
        let _permit = self.compressing.acquire().await?;
        let frames = self.store.temporary(false).map_err(local)?.file;
        // The time that this takes is not the box's fault. Dropping `_wanted` stops the thread.
        let (progress, _wanted) = (self.connection.progress().clone(), Arc::new(()));
        let wanted = Arc::downgrade(&_wanted);
        let step = move |bytes| {
            progress.add(bytes);
            wanted.upgrade().map(drop).ok_or(ErrorKind::BrokenPipe.into())
        };
        let compress = move || {
            shippy_blobs::compress_file(&raw, omitted.map(|it| it.range), &frames, step)
                .map(|()| frames)
        };
        spawn_blocking(compress).await?.map_err(local)
    }

    /// Opens a blob to upload it. Prefers the stored copy, since the file in the build may have been
    /// replaced by now.
    fn open(&self, digest: BlobId, path: &Path) -> Result<File> {
        let stored =
            [false, true].map(|executable| self.store.blob_path(Blob { digest, executable }));
        let is_intact = |path: &&Path| {
            let blob = path.metadata().and_then(|it| self.store.memo.blob(path, &it));
            blob.is_ok_and(|blob| blob.digest == digest)
        };
        let source = stored.iter().map(AsRef::as_ref).chain([path]).find(is_intact);
        File::open(source.ok_or_else(|| local(anyhow!("{path:?} has changed since")))?)
            .map_err(local)
    }
}
