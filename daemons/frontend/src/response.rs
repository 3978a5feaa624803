//! The store's answers and refusals, as HTTP.

use std::fs::File;
use std::os::fd::OwnedFd;

use axum::body::Body;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use shippy_messages::http::Failure;
use shippy_messages::store::{Answer, Cause, Json, Refusal};
use shippy_wire::{Received, ijson};
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use crate::store::unavailable;

/// How much of a file is read at a time.
const PIECE: u64 = 256 << 10;
const JSON: HeaderValue = HeaderValue::from_static("application/json");
const BYTES: HeaderValue = HeaderValue::from_static("application/octet-stream");

/// A [`Refusal`] on its way to the caller.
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
            Cause::ReadOnly => StatusCode::FORBIDDEN,
            Cause::Missing => StatusCode::NOT_FOUND,
            Cause::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
            Cause::Stalled => StatusCode::REQUEST_TIMEOUT,
            Cause::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Cause::TooMany => StatusCode::TOO_MANY_REQUESTS,
            Cause::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        let body = ijson::to_vec(&Failure { msg }).unwrap_or_default();
        let mut response = (status, [(CONTENT_TYPE, JSON)], body).into_response();
        if cause == Cause::BadToken {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

pub fn json(text: impl Into<Body>) -> Response {
    ([(CONTENT_TYPE, JSON)], text.into()).into_response()
}

pub fn relay((answer, mut descriptors): Received<Answer>) -> Result<Response, Refused> {
    match (answer, descriptors.pop()) {
        (Answer::Done, _) => Ok(StatusCode::NO_CONTENT.into_response()),
        (Answer::Json(Json::Inline(text)), _) => Ok(json(text)),
        (Answer::Json(Json::Attached), Some(file)) => stream(file, JSON),
        (Answer::Blob, Some(file)) => stream(file, BYTES),
        (Answer::Refused(refusal), _) => Err(refusal.into()),
        (_, None) => Err(unavailable("its answer lacks a descriptor").into()),
    }
}

fn stream(file: OwnedFd, kind: HeaderValue) -> Result<Response, Refused> {
    let file = File::from(file);
    let length = file.metadata().map_err(unavailable)?.len();
    let content = tokio::fs::File::from_std(file).take(length);
    let pieces = ReaderStream::with_capacity(content, length.clamp(1, PIECE) as usize);
    let headers = [(CONTENT_TYPE, kind), (CONTENT_LENGTH, length.into())];
    Ok((headers, Body::from_stream(pieces)).into_response())
}
