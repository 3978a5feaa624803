//! The routes under `/v1/`.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use shippy_messages::http::{BLOBS, FETCH, HEALTH, LOOKUP, MOST_JSON, OFFER};
use shippy_messages::principal::Token;
use shippy_messages::sign_in;
use shippy_messages::store::{Access, Action, Cause, Json, Refusal};
use shippy_unit::Digest;

use crate::body::LimitedBody;
use crate::response::{self, Refused};
use crate::store::Store;

/// The largest body of a look-up or a fetch, each of which holds one digest.
const MOST_QUESTION: usize = 4 << 10;
const MOST_AUTHORIZATION: usize = 1024;

struct Frontend {
    store: Store,
    most_blob_bytes: u64,
}

type Shared = State<Arc<Frontend>>;
type Answered = Result<Response, Refused>;

pub fn all(most_blob_bytes: u64) -> Router {
    let refuse = |cause: Cause, msg: &'static str| async move || Refused::from(cause.because(msg));
    Router::new()
        .route(HEALTH, get(health))
        .route(&format!("{BLOBS}/{{digest}}"), get(download).put(upload))
        .route(LOOKUP, post_json(Action::Lookup, Access::Read, MOST_QUESTION))
        .route(FETCH, post_json(Action::Fetch, Access::Read, MOST_QUESTION))
        .route(OFFER, post_json(Action::Offer, Access::Write, MOST_JSON))
        .route(sign_in::CHALLENGE_PATH, post_without_token(|_| Action::Challenge))
        .route(sign_in::SSH_PATH, post_without_token(Action::SignIn))
        .route(sign_in::GUEST_PATH, post_without_token(|_| Action::Guest))
        .fallback(refuse(Cause::Missing, "this box has no such route"))
        .method_not_allowed_fallback(refuse(Cause::WrongMethod, "the route has no such method"))
        .with_state(Arc::new(Frontend { store: Store::new(), most_blob_bytes }))
}

async fn health(State(frontend): Shared) -> Answered {
    frontend.store.ask(None, Action::Health).await?;
    Ok(response::json(r#"{"status":"ok"}"#))
}

async fn download(State(frontend): Shared, request: Request) -> Answered {
    let (token, digest) = (token_of(&request)?, digest_of(&request)?);
    response::relay(frontend.store.ask(token, Action::Download(digest)).await?)
}

async fn upload(State(frontend): Shared, request: Request) -> Answered {
    let digest = digest_of(&request)?;
    let (token, body) = frontend.admit(request, Access::Write, frontend.most_blob_bytes).await?;
    response::relay(frontend.store.upload(token, digest, body).await?)
}

fn post_json(
    action: fn(Json) -> Action,
    access: Access,
    limit: usize,
) -> MethodRouter<Arc<Frontend>> {
    post(async move |State(frontend): Shared, request: Request| -> Answered {
        let (token, body) = frontend.admit(request, access, limit as u64).await?;
        response::relay(frontend.store.post(token, action, body.whole().await?).await?)
    })
}

fn post_without_token(action: fn(Json) -> Action) -> MethodRouter<Arc<Frontend>> {
    post(async move |State(frontend): Shared, request: Request| -> Answered {
        let body = LimitedBody::new(request, sign_in::MAX_BODY_BYTES)?;
        body.check_size()?;
        response::relay(frontend.store.post(None, action, body.whole().await?).await?)
    })
}

impl Frontend {
    /// Waits for no body until the store has seen the token. One that came with its head costs
    /// nothing more to pass on, which saves the common request a round trip.
    async fn admit(
        &self,
        request: Request,
        access: Access,
        limit: u64,
    ) -> Result<(Option<Token>, LimitedBody), Refusal> {
        let token = token_of(&request)?;
        let body = LimitedBody::new(request, limit)?;
        if !body.is_at_hand() {
            self.store.ask(token.clone(), Action::Admit(access)).await?;
            body.check_size()?;
        }
        Ok((token, body))
    }
}

fn token_of(request: &Request) -> Result<Option<Token>, Refusal> {
    let Some(header) = request.headers().get(AUTHORIZATION) else { return Ok(None) };
    let text = header.to_str().ok().filter(|text| text.len() <= MOST_AUTHORIZATION);
    match text.and_then(|text| text.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
            Ok(Some(Token::new(token.trim())))
        }
        _ => Err(Cause::BadToken.because("the Authorization header is not \"Bearer\" and a token")),
    }
}

fn digest_of(request: &Request) -> Result<Digest, Refusal> {
    let name = request.uri().path().rsplit('/').next().unwrap_or_default();
    name.parse().map_err(|error| Cause::Malformed.because(error))
}
