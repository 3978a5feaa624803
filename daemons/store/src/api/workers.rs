//! A worker's requests: asking for a run, reading its inputs, and sending what it made.

use std::fs::File;
use std::os::fd::OwnedFd;

use anyhow::Context;
use shippy_api::Token;
use shippy_api::work::{FinishRequest, LeaseRequest, LeaseResponse};
use shippy_ipc::principal::Caller;
use shippy_ipc::store::Access;
use shippy_unit::{BlobId, LeaseId};
use shippy_wire::Channel;

use super::body::Body;
use super::{Api, hits};
use crate::catalog::uploads::{self, Encoding};
use crate::error::RequestError;

pub async fn lease(
    api: &Api,
    frontend: &Channel,
    worker: Caller,
    token: &Option<Token>,
    request: LeaseRequest,
) -> Result<LeaseResponse, RequestError> {
    let response = api.runners.poll(&worker, request, frontend.closed()).await?;
    if let LeaseResponse::Run(_) = response {
        // The token may have been revoked during the wait.
        api.auth.admit(token, Access::Work).await?;
    }
    Ok(response)
}

pub async fn input(
    api: &Api,
    worker: &Caller,
    lease: LeaseId,
    blob: BlobId,
) -> Result<File, RequestError> {
    if let Some(path) = api.runners.find_input(worker, lease, blob)? {
        return Ok(File::open(path).context("cannot open a toolchain's file")?);
    }
    api.catalog.open_blob(blob).await?.ok_or_else(hits::no_such_blob)
}

pub async fn output(
    api: &Api,
    worker: &Caller,
    lease: LeaseId,
    blob: BlobId,
    is_compressed: bool,
    pipe: Option<OwnedFd>,
) -> Result<(), RequestError> {
    // The payer's name is hidden, because a refusal for lack of room would show it to the worker.
    let payer = Caller { name: "whoever asked".into(), ..api.runners.payer(worker, lease)? };
    let encoding = Encoding { is_compressed, insert: None };
    let (output, _reservation) =
        uploads::receive(&api.catalog, worker, &payer, pipe, blob, encoding).await?;
    Ok(api.runners.keep_output(worker, lease, blob, output)?)
}

pub async fn finish(api: &Api, worker: &Caller, body: Body) -> Result<(), RequestError> {
    let FinishRequest { lease, outcome } = api.parsers.run(worker.share, || body.parse()).await?;
    Ok(api.runners.finish(worker, lease, outcome)?)
}
