//! A run that its client waits for. It takes its turn in the same queue as claims.

use shippy_api::Token;
use shippy_api::http::{Exec, ExecResponse};
use shippy_ipc::principal::Caller;
use shippy_ipc::store::{Access, Cause};
use shippy_unit::{BlobId, Inputs, Invalid, Platform, Recipe};
use shippy_wire::Channel;

use super::body::Body;
use super::{Api, keepalive};
use crate::catalog::Catalog;
use crate::catalog::index::eviction::Item;
use crate::catalog::index::shares;
use crate::error::{RequestError, RunError};
use crate::runners::RunSpec;
use crate::verify;

const NO_RUNNER: &str = "the runners that could take it have gone";
const CLIENT_GONE: &str = "you have gone";

pub async fn serve(
    api: &Api,
    frontend: &Channel,
    caller: Caller,
    token: &Option<Token>,
    body: Body,
) -> Result<ExecResponse, RequestError> {
    let limits = &api.config.limits;
    let _permit = api.execs.try_take(caller.share, 1).ok_or_else(|| {
        let max = limits.exec_requests;
        Cause::TooMany.because(format!("you have {max} runs under way or waiting already"))
    })?;
    if let Some(refusal) = shares::refusal(&api.catalog.index.read()?, limits, &caller, 1)? {
        return Err(refusal.into());
    }
    tokio::select! {
        answer = run(api, frontend, &caller, token, body) => answer,
        () = keepalive::forward(api, frontend, caller.share) => Ok(failed(CLIENT_GONE)),
        _ = frontend.closed() => Ok(failed(CLIENT_GONE)),
    }
}

async fn run(
    api: &Api,
    frontend: &Channel,
    caller: &Caller,
    token: &Option<Token>,
    body: Body,
) -> Result<ExecResponse, RequestError> {
    let (recipe, inputs, platform) = api.parsers.run(caller.share, || parse(body)).await?;
    if let Err(Invalid(reason)) = verify::check_runnable(&recipe) {
        return Ok(failed(reason));
    }
    platform.iter().for_each(|it| api.runners.note_client(it));
    let (capacity, class) =
        (api.runners.probe_sandbox().await, verify::job_class(caller, recipe.toolchain, &platform));
    if let Some(why) = api.runners.why_stranded(&class) {
        return Ok(failed([capacity.lacks, vec![why.into()]].concat().join(" ")));
    }
    let blobs = inputs.blobs();
    if let Some(missing) = missing(&api.catalog, caller, &blobs)? {
        return Ok(missing);
    }

    // From here on, whatever goes wrong is a failed run and no HTTP status.
    if !keepalive::send(frontend, caller.share).await {
        return Ok(failed(CLIENT_GONE));
    }
    let Some((_queued, job)) = api.runners.queue_exec(caller, &class).await else {
        return Ok(failed(NO_RUNNER));
    };
    // The token and the rights may both have lapsed during the wait.
    let caller = api.auth.admit(token, Access::Write).await?;
    if let Some(missing) = missing(&api.catalog, &caller, &blobs)? {
        return Ok(missing);
    }
    let spec = RunSpec { asked_by: &caller, recipe: &recipe, inputs, claimed: Vec::new() };
    match api.verifier.run_and_publish(job, spec).await {
        Ok((key, manifest)) => Ok(ExecResponse::Finished { manifest, hint: key.hint() }),
        Err(RunError::Failed(reason)) => Ok(failed(reason)),
        Err(RunError::NoRunner) => Ok(failed(NO_RUNNER)),
        Err(RunError::Unavailable(error)) => Err(error.into()),
    }
}

fn failed(reason: impl Into<String>) -> ExecResponse {
    ExecResponse::Failed { reason: reason.into() }
}

fn parse(body: Body) -> Result<(Recipe, Inputs, Option<Platform>), RequestError> {
    let Exec { recipe, readings, platform } = body.parse()?;
    let inputs = Inputs::new(&recipe, &readings);
    Ok((
        recipe,
        inputs.map_err(|why| Cause::Malformed.because(format!("it cannot run: {why}")))?,
        platform,
    ))
}

/// The answer that names the inputs to which the caller has no right, if there are any.
fn missing(
    catalog: &Catalog,
    caller: &Caller,
    blobs: &[BlobId],
) -> Result<Option<ExecResponse>, RequestError> {
    blobs.iter().for_each(|digest| catalog.index.touch(Item::Right(caller.id, *digest)));
    let blobs = catalog.missing(&catalog.index.read()?, caller.id, blobs)?;
    Ok((!blobs.is_empty()).then_some(ExecResponse::Missing { blobs }))
}
