//! The store's answers and refusals, as HTTP.

use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;

use axum::body::Body;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER, VARY,
    WWW_AUTHENTICATE,
};
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::{self, Stream, StreamExt};
use shippy_api::http::{ErrorBody, ExecResponse, MAX_JSON_BYTES, ZSTD};
use shippy_ipc::store::{Answer, Cause, Json, Refusal, Reply};
use shippy_wire::{Channel, Received, document, ijson};

use crate::download::Download;
use crate::files::FileChunks;
use crate::store::{STORE_TIMEOUT, unavailable};

const JSON: HeaderValue = HeaderValue::from_static("application/json");
const BYTES: HeaderValue = HeaderValue::from_static("application/octet-stream");
const METRICS: HeaderValue = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");

/// Asks a proxy not to compress a response, which would make it hold back what must arrive at once.
const NO_TRANSFORM: (HeaderName, &str) = (CACHE_CONTROL, "no-transform");

pub type HttpResult = Result<Response, Refused>;

/// A [`Refusal`] that axum can turn into a response.
pub struct Refused(Refusal);

impl From<Refusal> for Refused {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        let Refusal { cause, msg } = self.0;
        let status = match cause {
            Cause::Malformed => StatusCode::BAD_REQUEST,
            Cause::BadToken => StatusCode::UNAUTHORIZED,
            Cause::Forbidden => StatusCode::FORBIDDEN,
            Cause::Missing => StatusCode::NOT_FOUND,
            Cause::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
            Cause::Stalled => StatusCode::REQUEST_TIMEOUT,
            Cause::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Cause::TooMany => StatusCode::TOO_MANY_REQUESTS,
            Cause::NoRoom => StatusCode::INSUFFICIENT_STORAGE,
            Cause::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        let body = ijson::to_vec(&ErrorBody { msg }).unwrap_or_default();
        let mut response = (status, [(CONTENT_TYPE, JSON)], body).into_response();
        response.headers_mut().extend(match cause {
            Cause::BadToken => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            Cause::TooMany => Some((RETRY_AFTER, HeaderValue::from_static("1"))),
            _ => None,
        });
        response
    }
}

pub fn json(text: impl Into<Body>) -> Response {
    ([(CONTENT_TYPE, JSON)], text.into()).into_response()
}

pub fn bytes(chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Response {
    ([(CONTENT_TYPE, BYTES)], [NO_TRANSFORM], Body::from_stream(chunks)).into_response()
}

pub fn blob(Download { length, chunks }: Download) -> Response {
    ([(CONTENT_LENGTH, length)], bytes(chunks)).into_response()
}

/// Says that the body is compressed.
pub fn compressed(response: Response) -> Response {
    ([(CONTENT_ENCODING, ZSTD), (VARY, "accept-encoding")], response).into_response()
}

pub fn relay((answer, mut descriptors): Received<Answer>) -> Result<Response, Refused> {
    match (answer, descriptors.pop()) {
        (Answer::Done, _) => Ok(StatusCode::NO_CONTENT.into_response()),
        (Answer::Json(Json::Inline(text)), _) => Ok(json(text)),
        (Answer::Json(Json::Attached), Some(file)) => stream(file, JSON),
        (Answer::Metrics, Some(file)) => stream(file, METRICS),
        (Answer::Refused(refusal), _) => Err(refusal.into()),
        (Answer::Waiting | Answer::Blob, _) | (_, None) => {
            Err(unavailable("its answer does not fit").into())
        }
    }
}

fn stream(file: OwnedFd, kind: HeaderValue) -> Result<Response, Refused> {
    let chunks = FileChunks::of(file).map_err(unavailable)?;
    let headers = [(CONTENT_TYPE, kind), (CONTENT_LENGTH, chunks.length().into())];
    Ok((headers, Body::from_stream(chunks.stream())).into_response())
}

/// The response to `/v1/exec`: a space for each keepalive from the store, which JSON allows, and then
/// the run's outcome. If the caller hangs up, the body is dropped. That closes `store`, which ends the run.
pub fn with_keepalives(store: Channel) -> Response {
    const SPACE: Bytes = Bytes::from_static(b" ");
    let rest = stream::unfold(Some(store), async |store| {
        let store = store?;
        let reply = tokio::time::timeout(STORE_TIMEOUT, store.recv()).await;
        Some(match reply.ok().and_then(Result::ok).flatten() {
            Some((Reply { answer: Answer::Waiting, .. }, _)) => (SPACE, Some(store)),
            reply => (final_answer(reply), None),
        })
    });
    let body = json(Body::from_stream(stream::iter([SPACE]).chain(rest).map(Ok::<_, Infallible>)));
    // Without this header, nginx would buffer the keepalives.
    ([("x-accel-buffering", "no")], [NO_TRANSFORM], body).into_response()
}

fn final_answer(reply: Option<Received<Reply>>) -> Bytes {
    let reason = match reply.map(|(reply, mut attached)| (reply.answer, attached.pop())) {
        Some((Answer::Json(Json::Inline(text)), _)) => return text.into(),
        Some((Answer::Json(Json::Attached), Some(file))) => {
            match document::read_bytes(file, MAX_JSON_BYTES) {
                Ok(json) => return json.into(),
                Err(error) => unavailable(error).msg,
            }
        }
        Some((Answer::Refused(refusal), _)) => refusal.msg,
        _ => unavailable("it broke off a run").msg,
    };
    ijson::to_vec(&ExecResponse::Failed { reason }).unwrap_or_default().into()
}
