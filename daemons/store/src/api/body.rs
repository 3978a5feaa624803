//! The JSON of requests and answers. It is inline if it is short, and otherwise an attached file.

use std::os::fd::OwnedFd;

use anyhow::Context;
use serde::Serialize;
use serde::de::DeserializeOwned;
use shippy_api::http::MAX_JSON_BYTES;
use shippy_ipc::store::{Answer, Cause, Json, Refusal};
use shippy_wire::{document, ijson};

use crate::error::RequestError;

/// An answer, with the file that goes with it.
pub type Response = Result<(Answer, Option<OwnedFd>), RequestError>;

/// A request's JSON, with the descriptor that came with the request.
pub struct Body(pub Json, pub Option<OwnedFd>);

impl Body {
    pub fn parse<T: DeserializeOwned>(self) -> Result<T, Refusal> {
        match self {
            Self(Json::Inline(text), _) => ijson::from_slice(text.as_bytes()).map_err(Into::into),
            Self(Json::Attached, Some(attached)) => document::read(attached, MAX_JSON_BYTES),
            Self(Json::Attached, None) => Err(shippy_wire::Error::Empty),
        }
        .map_err(|error| Cause::Malformed.because(format!("the body is refused: {error}")))
    }
}

pub fn json_of(value: &impl Serialize) -> Response {
    json(&ijson::to_vec(value).context("cannot write an answer")?)
}

pub fn json(body: &[u8]) -> Response {
    let json = Json::for_body(body);
    let attached = matches!(json, Json::Attached).then(|| document::seal_bytes(body));
    Ok((Answer::Json(json), attached.transpose().context("cannot attach an answer")?))
}
