//! The routes under `/v1/`.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::routing::{MethodRouter, get, post};
use shippy_api::Token;
use shippy_api::http::{self, Insert, MAX_JSON_BYTES, MAX_PLAN_BYTES};
use shippy_api::{about, sign_in, work};
use shippy_daemon::{QuotaPermit, Quotas, Socket};
use shippy_ipc::principal::ShareId;
use shippy_ipc::store::{Access, Action, Answer, Cause, Json, Refusal};
use shippy_unit::{BlobId, LeaseId};
use shippy_wire::Pool;

use crate::body::LimitedBody;
use crate::response::{self, HttpResult, Refused};
use crate::store::StoreClient;
use crate::{bundle, coding};

/// The largest body of a request that holds one digest or number.
const MAX_QUERY_BYTES: usize = 4 << 10;
/// The largest body of a request that holds a list of digests.
const MAX_LIST_BYTES: usize = 96 << 10;
/// A bundle has more than one such list.
const MAX_BUNDLE_BYTES: usize = 256 << 10;
const MAX_AUTHORIZATION_BYTES: usize = 1024;
/// The memory that one share's unfinished request bodies may take together.
const BODY_QUOTA_BYTES: u32 = 128 << 20;
/// What a short or streamed body counts as against that quota.
const MIN_BODY_CHARGE_BYTES: u32 = 256 << 10;

struct Frontend {
    store: Arc<Pool>,
    max_blob_bytes: u64,
    bodies: Quotas<Option<ShareId>>,
}

type Shared = State<Arc<Frontend>>;

pub fn all(max_blob_bytes: u64) -> Router {
    let refuse = |cause: Cause, msg: &'static str| async move || Refused::from(cause.because(msg));
    let (store, bodies) =
        (Arc::new(Pool::new(Socket::Store.path())), Quotas::new(BODY_QUOTA_BYTES));
    Router::new()
        .route(http::HEALTH, get(health))
        .route(about::ABOUT, get_answer(|| Action::About))
        .route(about::ARRIVING, get_answer(|| Action::Arriving))
        .route(about::METRICS, get_answer(|| Action::Metrics))
        .route(&format!("{}/{{digest}}", http::BLOBS), get(download).put(upload))
        .route(http::LOOKUP, post_json(Action::Lookup, Access::Read, MAX_QUERY_BYTES))
        .route(http::FETCH, post_json(Action::Fetch, Access::Read, MAX_QUERY_BYTES))
        .route(http::FETCH_MANY, post_json(Action::FetchMany, Access::Read, MAX_LIST_BYTES))
        .route(http::BUNDLE, post(download_many))
        .route(http::FIND_PLAN, post_json(Action::FindPlan, Access::Read, MAX_QUERY_BYTES))
        .route(http::KEEP_PLAN, post_json(Action::KeepPlan, Access::Write, MAX_PLAN_BYTES))
        .route(http::WITHDRAWALS, post_json(Action::Withdrawals, Access::Read, MAX_QUERY_BYTES))
        .route(http::RECHECK, post_json(Action::Recheck, Access::Read, MAX_QUERY_BYTES))
        .route(http::FIND_LOST, post_json(Action::FindLost, Access::Write, MAX_LIST_BYTES))
        .route(http::OFFER, post_json(Action::Offer, Access::Write, MAX_JSON_BYTES))
        .route(http::EXEC, post(exec))
        .route(work::LEASE, post_json(Action::Lease, Access::Work, MAX_LIST_BYTES))
        .route(work::HEARTBEAT, post_json(Action::Heartbeat, Access::Work, MAX_QUERY_BYTES))
        .route(work::TOOLCHAIN, post_json(Action::ListToolchain, Access::Work, MAX_QUERY_BYTES))
        .route(work::FINISH, post_json(Action::Finish, Access::Work, MAX_JSON_BYTES))
        .route(&format!("{}/{{lease}}/{{digest}}", work::FILES), get(download).put(upload))
        .route(sign_in::CHALLENGE_PATH, post_without_token(|_| Action::Challenge))
        .route(sign_in::SSH_PATH, post_without_token(Action::SignIn))
        .route(sign_in::OIDC_PATH, post_without_token(Action::SignInJob))
        .route(sign_in::GUEST_PATH, post_without_token(|_| Action::Guest))
        .fallback(refuse(Cause::Missing, "this box has no such route"))
        .method_not_allowed_fallback(refuse(Cause::WrongMethod, "the route has no such method"))
        .with_state(Arc::new(Frontend { store, max_blob_bytes, bodies }))
}

async fn health(State(frontend): Shared, request: Request) -> HttpResult {
    frontend.anonymous_client(&request).ask(Action::Health).await?;
    Ok(response::json(r#"{"status":"ok"}"#))
}

async fn download(State(frontend): Shared, request: Request) -> HttpResult {
    let (client, (lease, blob)) = (frontend.client(&request)?, blob_of(&request)?);
    let is_accepted = coding::is_accepted(request.headers());
    let action =
        lease.map_or(Action::Download(blob), |lease| Action::DownloadInput { lease, blob });
    let (blob, share) = client.open(action, blob).await?;
    Ok(match blob.form.is_packed() && is_accepted {
        true => response::compressed(response::blob(blob.into_stored(|_| false))),
        false => response::blob(blob.raw(share)),
    })
}

async fn download_many(State(frontend): Shared, request: Request) -> HttpResult {
    let (client, body, _reservation) =
        frontend.receive(request, Access::Read, MAX_BUNDLE_BYTES).await?;
    client.authorize(Access::Read).await?;
    Ok(response::bytes(bundle::stream(client, &body)?))
}

async fn upload(State(frontend): Shared, request: Request) -> HttpResult {
    let client = frontend.client(&request)?;
    let (compressed, insert) = (coding::is_compressed(request.headers())?, insert_of(&request)?);
    let (access, action) = match blob_of(&request)? {
        (None, blob) if !compressed && insert.is_none() => (Access::Write, Action::Upload(blob)),
        (None, blob) => (Access::Write, Action::UploadEncoded { blob, compressed, insert }),
        (Some(lease), blob) => (Access::Work, Action::UploadOutput { lease, blob, compressed }),
    };
    let body = LimitedBody::new(request, frontend.max_blob_bytes)?;
    let _reservation = frontend.admit(&client, access, &body, 0).await?;
    response::relay(client.upload(action, body).await?)
}

async fn exec(State(frontend): Shared, request: Request) -> HttpResult {
    let (client, body, _reservation) =
        frontend.receive(request, Access::Write, MAX_JSON_BYTES).await?;
    match client.exec(body).await? {
        ((Answer::Waiting, _), store) => Ok(response::with_keepalives(store)),
        (answered, _) => response::relay(answered),
    }
}

fn get_answer(action: fn() -> Action) -> MethodRouter<Arc<Frontend>> {
    get(async move |State(frontend): Shared, request: Request| -> HttpResult {
        let client = frontend.client(&request)?;
        response::relay(client.ask(action()).await?)
    })
}

fn post_json(
    action: fn(Json) -> Action,
    access: Access,
    limit: usize,
) -> MethodRouter<Arc<Frontend>> {
    post(async move |State(frontend): Shared, request: Request| -> HttpResult {
        let is_accepted = coding::is_accepted(request.headers());
        let (client, body, _reservation) = frontend.receive(request, access, limit).await?;
        let answered = client.post(action, body).await?;
        if is_accepted { coding::relay(answered).await } else { response::relay(answered) }
    })
}

fn post_without_token(action: fn(Json) -> Action) -> MethodRouter<Arc<Frontend>> {
    post(async move |State(frontend): Shared, request: Request| -> HttpResult {
        let client = frontend.anonymous_client(&request);
        let body = LimitedBody::new(request, sign_in::MAX_BODY_BYTES)?;
        body.check_size()?;
        response::relay(client.post(action, body.read_to_end().await?).await?)
    })
}

impl Frontend {
    fn anonymous_client(&self, request: &Request) -> StoreClient {
        let connection = request.extensions().get().cloned();
        StoreClient { store: self.store.clone(), token: None, connection }
    }

    fn client(&self, request: &Request) -> Result<StoreClient, Refusal> {
        Ok(StoreClient { token: token_of(request)?, ..self.anonymous_client(request) })
    }

    async fn receive(
        &self,
        request: Request,
        access: Access,
        limit: usize,
    ) -> Result<(StoreClient, Vec<u8>, Option<QuotaPermit>), Refusal> {
        let (is_compressed, limit) = (coding::is_compressed(request.headers())?, limit as u64);
        let (client, body) = (self.client(&request)?, LimitedBody::new(request, limit)?);
        let mut reservation = self.admit(&client, access, &body, body.max_bytes()).await?;
        let mut body = body.read_to_end().await?;
        if is_compressed {
            let size = shippy_blobs::declared_size(&body).map_or(limit, |size| size.min(limit));
            if size > coding::MAX_INLINE_BYTES {
                let share = client.authorize(access).await?;
                drop(reservation);
                reservation = Some(self.reserve(share, body.len() as u64 + size)?);
            }
            body = coding::decompress(body, size).await?;
        }
        Ok((client, body, reservation))
    }

    fn reserve(&self, share: Option<ShareId>, bytes: u64) -> Result<QuotaPermit, Refusal> {
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX).max(MIN_BODY_CHARGE_BYTES);
        let full = || Cause::TooMany.because("you are sending too many bodies at once");
        self.bodies.try_take(share, bytes).ok_or_else(full)
    }

    /// Has the store check the token, and reserves memory, before a body is waited for. A body that
    /// came with the headers needs neither, which saves the common request a round trip.
    fn admit(
        &self,
        client: &StoreClient,
        access: Access,
        body: &LimitedBody,
        held_bytes: u64,
    ) -> impl Future<Output = Result<Option<QuotaPermit>, Refusal>> {
        let (is_buffered, size) = (body.is_buffered(), body.check_size());
        async move {
            if is_buffered {
                return Ok(None);
            }
            let share = client.authorize(access).await?;
            size?;
            self.reserve(share, held_bytes).map(Some)
        }
    }
}

fn token_of(request: &Request) -> Result<Option<Token>, Refusal> {
    let Some(header) = request.headers().get(AUTHORIZATION) else { return Ok(None) };
    let text = header.to_str().ok().filter(|text| text.len() <= MAX_AUTHORIZATION_BYTES);
    match text.and_then(|text| text.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
            Ok(Some(Token::new(token.trim())))
        }
        _ => Err(Cause::BadToken.because("the Authorization header is not \"Bearer\" and a token")),
    }
}

fn insert_of(request: &Request) -> Result<Option<Insert>, Refusal> {
    let query = request.uri().query().filter(|query| query.starts_with("insert="));
    let malformed = || Cause::Malformed.because("the query is not insert=DIGEST&at=OFFSET");
    query.map(|query| Insert::from_query(query).ok_or_else(malformed)).transpose()
}

/// The blob that a path names, after its lease if the route is a worker's.
fn blob_of(request: &Request) -> Result<(Option<LeaseId>, BlobId), Refusal> {
    let path = request.uri().path();
    let mut names = path.rsplit('/');
    let malformed = |why| Cause::Malformed.because(why);
    let blob = names.next().unwrap_or_default().parse().map_err(malformed)?;
    let lease = names.next().filter(|_| path.starts_with(work::FILES));
    Ok((lease.map(str::parse).transpose().map_err(malformed)?, blob))
}
