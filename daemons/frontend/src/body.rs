//! Reading a request's body within its limits.

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header::EXPECT;
use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::BodyExt;
use shippy_ipc::store::{Cause, Refusal};

use crate::IDLE_TIMEOUT;

pub struct LimitedBody {
    /// The part of the body that arrived with the headers.
    first: Option<Bytes>,
    rest: Body,
    received: u64,
    limit: u64,
}

impl LimitedBody {
    pub fn new(request: Request, limit: u64) -> Result<Self, Refusal> {
        // Polling the body would make hyper send `100 Continue`, before the token has been checked.
        let expects_continue = request.headers().contains_key(EXPECT);
        let mut rest = request.into_body();
        let ready = if expects_continue { None } else { rest.frame().now_or_never().flatten() };
        let first = ready.transpose().map_err(read_error)?.and_then(|frame| frame.into_data().ok());
        let received = first.as_ref().map_or(0, |bytes| bytes.len() as u64);
        Ok(Self { first, rest, received, limit })
    }

    /// Whether the whole body arrived with the headers, and is within the limit.
    pub fn is_buffered(&self) -> bool {
        self.rest.is_end_stream() && self.received <= self.limit
    }

    /// An upper bound of the body's length.
    pub fn max_bytes(&self) -> u64 {
        self.rest.size_hint().upper().map_or(self.limit, |rest| self.received.saturating_add(rest))
    }

    /// Refuses a body that is, or says that it will be, over the limit.
    pub fn check_size(&self) -> Result<(), Refusal> {
        let limit = self.limit;
        if self.received.saturating_add(self.rest.size_hint().lower()) > limit {
            return Err(Cause::TooLarge.because(format!("the body is over {limit} bytes")));
        }
        Ok(())
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        if let Some(first) = self.first.take() {
            return Ok(Some(first));
        }
        let frame = tokio::time::timeout(IDLE_TIMEOUT, self.rest.frame()).await.map_err(|_| {
            Cause::Stalled
                .because(format!("the body paused for {} seconds", IDLE_TIMEOUT.as_secs()))
        })?;
        let Some(frame) = frame.transpose().map_err(read_error)? else { return Ok(None) };
        let bytes = frame.into_data().unwrap_or_default();
        self.received += bytes.len() as u64;
        self.check_size()?;
        Ok(Some(bytes))
    }

    pub async fn read_to_end(mut self) -> Result<Vec<u8>, Refusal> {
        let mut body = Vec::new();
        while let Some(bytes) = self.next().await? {
            body.extend_from_slice(&bytes);
        }
        Ok(body)
    }
}

fn read_error(error: axum::Error) -> Refusal {
    Cause::Malformed.because(format!("cannot read the body: {error}"))
}
