//! HTTP's `zstd` content coding, for JSON in both directions.

use std::io::ErrorKind;

use axum::http::HeaderMap;
use axum::http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use shippy_api::http::{MAX_JSON_BYTES, ZSTD};
use shippy_ipc::store::{Answer, Cause, Json, Refusal};
use shippy_wire::{Received, document};
use tokio::sync::Semaphore;

use crate::response::{self, HttpResult};
use crate::store::unavailable;

/// A longer message is compressed or decompressed off the thread that serves all connections.
pub const MAX_INLINE_BYTES: u64 = 256 << 10;

/// Bounds the threads and the memory that compressing takes.
static THREADS: Semaphore = Semaphore::const_new(4);

pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Refusal> {
    let permit = THREADS.acquire().await;
    tokio::task::spawn_blocking(move || (work(), permit).0).await.map_err(unavailable)
}

pub fn is_accepted(headers: &HeaderMap) -> bool {
    let lists = headers.get_all(ACCEPT_ENCODING).iter().filter_map(|list| list.to_str().ok());
    lists.flat_map(|list| list.split(',')).any(|item| {
        let (name, weight) = item.split_once(';').unwrap_or((item, "q=1"));
        let weight = weight.split_once('=').and_then(|(_, it)| it.trim().parse::<f32>().ok());
        name.trim().eq_ignore_ascii_case(ZSTD) && weight > Some(0.0)
    })
}

pub fn is_compressed(headers: &HeaderMap) -> Result<bool, Refusal> {
    match headers.get(CONTENT_ENCODING).map(|name| name.as_bytes()) {
        Some(name) if name.eq_ignore_ascii_case(ZSTD.as_bytes()) => Ok(true),
        Some(name) if !name.eq_ignore_ascii_case(b"identity") => {
            Err(Cause::Malformed.because("the box takes no Content-Encoding but zstd"))
        }
        _ => Ok(false),
    }
}

/// A request's body, which may have `size` bytes.
pub async fn decompress(body: Vec<u8>, size: u64) -> Result<Vec<u8>, Refusal> {
    let is_short = size.max(body.len() as u64) <= MAX_INLINE_BYTES;
    let work = move || shippy_blobs::decompress(&body, size);
    let content = if is_short { work() } else { off_thread(work).await? };
    content.map_err(|error| match error.kind() {
        ErrorKind::FileTooLarge => {
            Cause::TooLarge.because(format!("the body is over {size} bytes"))
        }
        _ => Cause::Malformed.because(format!("cannot decompress the body: {error}")),
    })
}

/// The store's answer, compressed if it is long JSON.
pub async fn relay(mut answered: Received<Answer>) -> HttpResult {
    let frame = match &answered.0 {
        Answer::Json(Json::Inline(text)) => shippy_blobs::compress(text.as_bytes()),
        Answer::Json(Json::Attached) => {
            let frame;
            let compress =
                |file| shippy_blobs::compress(&document::read_bytes(file, MAX_JSON_BYTES).ok()?);
            let work = move || {
                let file = answered.1.first().and_then(|file| file.try_clone().ok());
                (file.and_then(compress), answered)
            };
            (frame, answered) = off_thread(work).await?;
            frame
        }
        _ => None,
    };
    match frame {
        Some(frame) => Ok(response::compressed(response::json(frame))),
        None => response::relay(answered),
    }
}
