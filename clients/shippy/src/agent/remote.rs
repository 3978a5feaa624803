//! The box, over HTTP. Its first fault is a warning, after which the build goes on without it.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::{self, Write};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{path::Path, rc::Rc};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use serde::Serialize;
use shippy_messages::http::{self, Answer, Failure, Fetch, Lookup, MOST_JSON};
use shippy_unit::{Blob, Digest, Key, UnitResult};
use shippy_wire::ijson;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use super::report::Report;
use crate::protocol::{Fault, Upload};
use crate::{settings::Settings, store::Store};

/// How long a request that the build waits for may make no progress.
const READ_PATIENCE: Duration = Duration::from_millis(2500);
/// The same for an upload, which the box answers only once it is on disk.
const WRITE_PATIENCE: Duration = Duration::from_secs(30);
/// No blob that is larger is downloaded.
const MOST_BLOB_BYTES: u64 = 8 << 30;
const BLOBS_AT_ONCE: usize = 8;
const CHUNK: usize = 256 << 10;

type Body = UnsyncBoxBody<Bytes, io::Error>;

pub struct Remote {
    url: String,
    authorization: Option<HeaderValue>,
    client: Client<HttpConnector, Body>,
    store: Rc<Store>,
    report: Rc<Report>,
    down: Cell<bool>,
    /// Set when the box serves this caller and takes nothing from it.
    refuses_writes: Cell<bool>,
    uploading: Semaphore,
}

/// An answer whose status is not a success.
#[derive(Debug, thiserror::Error)]
#[error("it answered {status}{detail}")]
struct Refusal {
    status: StatusCode,
    detail: String,
}

/// A failure on this machine, which says nothing about the box.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Local(anyhow::Error);

fn local(error: impl Into<anyhow::Error>) -> anyhow::Error {
    Local(error.into()).into()
}

pub fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.status)
}

fn is_loopback(host: &str) -> bool {
    host == "localhost"
        || host
            .trim_matches(['[', ']'])
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}

impl Remote {
    /// `None` if no box is configured.
    pub fn new(settings: &Settings, store: Rc<Store>, report: Rc<Report>) -> Result<Option<Self>> {
        let Some(url) = &settings.server else { return Ok(None) };
        let uri = url
            .parse::<Uri>()
            .ok()
            .filter(|uri| uri.scheme_str() == Some("http") && !url.contains(['@', '?', '#']));
        let uri = uri.context("the box's address is not of the form http://HOST:PORT")?;
        let token = settings.token.read()?;
        ensure!(
            token.is_none() || settings.allow_plain_http || uri.host().is_some_and(is_loopback),
            "the token would go unencrypted to {url}; set allow_plain_http in your own configuration if that is safe"
        );
        let authorization =
            token.map(|token| HeaderValue::try_from(format!("Bearer {token}"))).transpose();
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Ok(Some(Self {
            url: url.trim_end_matches('/').into(),
            authorization: authorization.context("the token is not one line of plain text")?,
            client: Client::builder(TokioExecutor::new())
                .pool_idle_timeout(Duration::from_secs(10))
                .build(connector),
            store,
            report,
            down: Cell::new(false),
            refuses_writes: Cell::new(false),
            uploading: Semaphore::new(BLOBS_AT_ONCE),
        }))
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Whether nobody on the way can read what is sent and answered.
    pub fn is_private(&self) -> bool {
        self.url.parse::<Uri>().is_ok_and(|uri| uri.host().is_some_and(is_loopback))
    }

    pub fn is_down(&self) -> bool {
        self.down.get() || self.refuses_writes.get()
    }

    /// The box's `Candidates`, still as JSON.
    pub async fn lookup(&self, recipe: Digest) -> Option<Vec<u8>> {
        let found = self.post(http::LOOKUP, &Lookup { recipe }, READ_PATIENCE).await;
        found.inspect_err(|error| self.give_up(error)).ok()
    }

    /// The result, once all its blobs are in the local store.
    pub async fn fetch(&self, key: Key) -> Option<UnitResult> {
        let fetched = async {
            let result: UnitResult =
                ijson::from_slice(&self.post(http::FETCH, &Fetch { key }, READ_PATIENCE).await?)?;
            ensure!(
                result.files.len() <= UnitResult::MOST_FILES,
                "it sent a result with too many files"
            );
            let wanted: BTreeSet<_> = result
                .files
                .values()
                .copied()
                .filter(|blob| !self.store.holds(*blob).unwrap_or(false))
                .collect();
            stream::iter(wanted)
                .map(Ok)
                .try_for_each_concurrent(BLOBS_AT_ONCE, |blob| self.download(blob))
                .await?;
            Ok(result)
        };
        match fetched.await {
            Ok(result) => return Some(result),
            Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => {}
            Err(error) if error.is::<Local>() => self.report.warn(Fault::LocalStore, error),
            Err(error) => self.give_up(&error),
        }
        None
    }

    pub async fn offer(&self, upload: &Upload) -> Result<()> {
        ensure!(!self.refuses_writes.get(), "the box takes no uploads from this token");
        let offered = self.offer_with_blobs(upload).await;
        if let Err(error) = &offered {
            match status_of(error) {
                // These concern this one unit.
                Some(
                    StatusCode::BAD_REQUEST
                    | StatusCode::PAYLOAD_TOO_LARGE
                    | StatusCode::UNPROCESSABLE_ENTITY,
                ) => {}
                None if error.is::<Local>() => {}
                // A read-only token, or none: that is how some jobs are meant to run.
                Some(StatusCode::FORBIDDEN) => self.refuses_writes.set(true),
                Some(StatusCode::UNAUTHORIZED) if self.authorization.is_none() => {
                    self.refuses_writes.set(true)
                }
                Some(StatusCode::INSUFFICIENT_STORAGE) => {
                    self.refuses_writes.set(true);
                    self.report.warn(
                        Fault::Box,
                        format_args!("the box at {} takes no more uploads: {error}", self.url),
                    );
                }
                _ => self.give_up(error),
            }
        }
        offered
    }

    async fn offer_with_blobs(&self, upload: &Upload) -> Result<()> {
        let ask = async || {
            anyhow::Ok(ijson::from_slice(
                &self.post(http::OFFER, &upload.offer, WRITE_PATIENCE).await?,
            )?)
        };
        let Answer::Missing { blobs } = ask().await? else { return Ok(()) };
        let sent = stream::iter(BTreeSet::from_iter(blobs)).map(Ok).try_for_each_concurrent(
            BLOBS_AT_ONCE,
            async |digest| {
                // The box can ask only for what the offer names.
                self.upload(
                    digest,
                    upload
                        .paths
                        .get(&digest)
                        .context("it asked for a file that was not offered")?,
                )
                .await
            },
        );
        sent.await?;
        ensure!(
            !matches!(ask().await?, Answer::Missing { .. }),
            "it lost blobs that it had just taken"
        );
        Ok(())
    }

    fn give_up(&self, error: &anyhow::Error) {
        if !self.down.replace(true) {
            let hint = if status_of(error) == Some(StatusCode::UNAUTHORIZED) {
                " (check SHIPPY_TOKEN)"
            } else {
                ""
            };
            let cause = error.root_cause();
            self.report.warn(
                Fault::Box,
                format_args!(
                    "cannot use the box at {}: {cause}{hint}; building without it",
                    self.url
                ),
            );
        }
    }

    async fn download(&self, blob: Blob) -> Result<()> {
        let request = self.request(Method::GET, &format!("{}/{}", http::BLOBS, blob.digest));
        let response =
            self.send(request.body(Body::default())?, READ_PATIENCE, &Progress::new()).await?;
        let (mut file, mut hasher) =
            (self.store.temporary(blob.executable).map_err(local)?, blake3::Hasher::new());
        let keep = |bytes: &[u8]| {
            hasher.update(bytes);
            file.write_all(bytes).map_err(local)
        };
        receive(response, MOST_BLOB_BYTES, keep).await?;
        ensure!(
            Digest::from(hasher.finalize()) == blob.digest,
            "it sent a blob that does not match its digest"
        );
        self.store.put_blob(file, blob).map_err(local)
    }

    /// Sends the stored copy if there is one, since the file in the build may have been replaced by now.
    async fn upload(&self, digest: Digest, path: &Path) -> Result<()> {
        let _turn = self.uploading.acquire().await?;
        let stored =
            [false, true].map(|executable| self.store.blob_path(Blob { digest, executable }));
        let is_intact = |path: &&Path| {
            path.metadata()
                .and_then(|it| self.store.memo.blob(path, &it))
                .is_ok_and(|blob| blob.digest == digest)
        };
        let source = stored.iter().map(AsRef::as_ref).chain([path]).find(is_intact);
        let file = std::fs::File::open(
            source.ok_or_else(|| local(anyhow!("{path:?} has changed since")))?,
        )
        .map_err(local)?;
        let (length, progress) = (file.metadata().map_err(local)?.len(), Progress::new());
        let ticking = progress.clone();
        let chunks = ReaderStream::with_capacity(
            tokio::fs::File::from_std(file),
            CHUNK.min(length as usize + 1),
        );
        let body = StreamBody::new(chunks.inspect(move |_| ticking.tick()).map_ok(Frame::data))
            .boxed_unsync();
        let request = self
            .request(Method::PUT, &format!("{}/{digest}", http::BLOBS))
            .header(CONTENT_LENGTH, length);
        json_in(self.send(request.body(body)?, WRITE_PATIENCE, &progress).await?).await.map(drop)
    }

    pub async fn post(
        &self,
        route: &str,
        body: &impl Serialize,
        patience: Duration,
    ) -> Result<Vec<u8>> {
        let body = Full::from(ijson::to_vec(body).map_err(local)?)
            .map_err(|never| match never {})
            .boxed_unsync();
        let request = self.request(Method::POST, route).header(CONTENT_TYPE, "application/json");
        json_in(self.send(request.body(body)?, patience, &Progress::new()).await?).await
    }

    fn request(&self, method: Method, route: &str) -> hyper::http::request::Builder {
        let request = Request::builder().method(method).uri(format!("{}{route}", self.url));
        self.authorization
            .iter()
            .fold(request, |request, token| request.header(AUTHORIZATION, token))
    }

    async fn send(
        &self,
        request: Request<Body>,
        patience: Duration,
        progress: &Progress,
    ) -> Result<Response<Incoming>> {
        let mut answer = std::pin::pin!(self.client.request(request));
        let response = loop {
            // Requests that are under way stop too when another finds the box at fault.
            ensure!(!self.down.get(), "the box cannot be used");
            ensure!(progress.idle() < patience, "it made no progress for {patience:?}");
            if let Ok(response) = timeout(Duration::from_millis(100), &mut answer).await {
                break response?;
            }
        };
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let failure =
            json_in(response).await.ok().and_then(|json| ijson::from_slice::<Failure>(&json).ok());
        let detail = failure
            .map(|it| format!(": {}", it.msg.chars().take(300).collect::<String>()))
            .unwrap_or_default();
        bail!(Refusal { status, detail })
    }
}

/// When a request last moved.
#[derive(Clone)]
struct Progress(Arc<Mutex<Instant>>);

impl Progress {
    fn new() -> Self {
        Self(Arc::new(Mutex::new(Instant::now())))
    }

    fn tick(&self) {
        self.0.lock().into_iter().for_each(|mut last| *last = Instant::now());
    }

    fn idle(&self) -> Duration {
        self.0.lock().map_or(Duration::MAX, |last| last.elapsed())
    }
}

async fn receive(
    response: Response<Incoming>,
    most: u64,
    mut keep: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let (mut body, mut length) = (response.into_body().into_data_stream(), 0);
    while let Some(bytes) = timeout(READ_PATIENCE, body.try_next())
        .await
        .map_err(|_| anyhow!("its answer stalled"))??
    {
        length += bytes.len() as u64;
        ensure!(length <= most, "its answer is longer than {most} bytes");
        keep(&bytes)?;
    }
    Ok(())
}

async fn json_in(response: Response<Incoming>) -> Result<Vec<u8>> {
    let mut json = Vec::new();
    receive(response, MOST_JSON as u64, |bytes| Ok(json.write_all(bytes)?)).await?;
    Ok(json)
}
