//! HTTP's `zstd` content coding, and reading a blob on a thread where it can be decompressed.

use std::io::{self, Read};

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};
use reqwest::RequestBuilder;
use reqwest::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use shippy_api::http::ZSTD;
use tokio::sync::mpsc;

use crate::Answer;

/// How many chunks of a body may wait for the thread that reads them.
const MAX_QUEUED_CHUNKS: usize = 4;

pub(crate) fn accepting(request: RequestBuilder) -> RequestBuilder {
    request.header(ACCEPT_ENCODING, ZSTD)
}

pub(crate) fn marked(request: RequestBuilder, is_compressed: bool) -> RequestBuilder {
    if is_compressed { request.header(CONTENT_ENCODING, ZSTD) } else { request }
}

/// Gives a request its JSON, compressed if it is long, and lets the answer be compressed too.
pub(crate) fn with_json(request: RequestBuilder, json: Vec<u8>) -> RequestBuilder {
    let frame = shippy_blobs::compress(&json);
    marked(accepting(request), frame.is_some()).body(frame.unwrap_or(json))
}

/// A part of a body, for another thread.
pub struct BodyReader {
    chunks: mpsc::Receiver<Bytes>,
    unread: Bytes,
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            self.unread = self.chunks.blocking_recv().unwrap_or_default();
        }
        (&mut self.unread).reader().read(buffer)
    }
}

impl Answer<'_> {
    /// The content of a whole body, which is at most `limit` bytes.
    pub(crate) fn decoded(&self, body: Vec<u8>, limit: u64) -> Result<Vec<u8>> {
        if self.response.headers().get(CONTENT_ENCODING).is_none_or(|name| name != ZSTD) {
            return Ok(body);
        }
        shippy_blobs::decompress(&body, limit)
            .map_err(|error| anyhow::anyhow!("cannot decompress its answer: {error}"))
    }

    /// The next `length` bytes of the body, which are few.
    pub async fn take(&mut self, length: u64) -> Result<Vec<u8>> {
        let mut taken = Vec::new();
        self.exactly(length, |bytes| Ok(io::Write::write_all(&mut taken, bytes)?)).await?;
        Ok(taken)
    }

    /// Has `consume` read the next `length` bytes of the body on another thread, and passes over what it
    /// leaves. `count` is told of them as they arrive. If this is dropped, the reader comes to an early end.
    pub async fn read_on_thread<T: Send + 'static>(
        &mut self,
        mut length: u64,
        count: impl Fn(u64),
        consume: impl FnOnce(BodyReader) -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, chunks) = mpsc::channel(MAX_QUEUED_CHUNKS);
        let reader = BodyReader { chunks, unread: Bytes::new() };
        let consumed = tokio::task::spawn_blocking(|| consume(reader));
        while length > 0 {
            let bytes = self.read(length).await?.context("its answer broke off")?;
            length -= bytes.len() as u64;
            count(bytes.len() as u64);
            let _ = sender.send(bytes).await;
        }
        drop(sender);
        Ok(consumed.await?)
    }
}
