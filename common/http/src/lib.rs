//! The HTTP client for the box: reqwest, with a bearer token, limits on a response's size, repeats and a
//! stall detector.
//!
//! It follows no redirect and uses only the proxy that its caller names, so the token goes to one address
//! alone.

mod address;
mod coding;
mod obstacle;
mod progress;
mod proxy;
mod retry;
mod socket;
mod tls;

use std::cell::OnceCell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use reqwest::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use reqwest::{Body, Client, Method, RequestBuilder, Response};
use serde::{Serialize, de::DeserializeOwned};
use shippy_api::http::{ErrorBody, MAX_JSON_BYTES};
use shippy_wire::{ijson, tokens};
use tower::util::MapResponseLayer;

pub use address::Address;
pub use coding::BodyReader;
pub use obstacle::{Obstacle, obstacle_of};
pub use progress::{Progress, Stalled};
use proxy::Proxy;
pub use proxy::ProxySetting;
pub use reqwest::StatusCode;
use retry::Retries;
use socket::AckCounter;
pub use tls::{configuration as tls_configuration, crypto_provider};

const UPLOAD_CHUNK_BYTES: usize = 256 << 10;
/// How much of its body a probe sends, for a proxy that counts bytes and not the declared length.
const MAX_PROBE_BYTES: u64 = 2 << 20;
const MAX_ERROR_BYTES: u64 = 16 << 10;
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const BEARER: &str = "Bearer ";
/// A shorter token is not redacted, because it could be an ordinary word of a message.
const MIN_REDACTED_BYTES: usize = 8;

/// A client for one box. Each request's `timeout` is how long the box may make no progress, on that
/// request or any other, and how long the request waits if the box asks for that.
pub struct Connection {
    address: Address,
    authorization: Option<HeaderValue>,
    ca_file: Option<PathBuf>,
    proxy: Option<Proxy>,
    /// Made when it is first needed, because reading the system's roots takes milliseconds.
    client: OnceCell<Client>,
    /// Has connections of its own. Over HTTP/2, a poll would queue behind the upload that it asks about.
    polling_client: OnceCell<Client>,
    progress: Progress,
}

/// A response whose status is not 2xx.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub status: StatusCode,
    /// Set if the server is only busy.
    pub retry_after: Option<Duration>,
    message: String,
    obstacle: Option<Obstacle>,
}

pub fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.status)
}

/// Whether the box did not understand a request, or this program the response, as between releases.
pub fn is_version_mismatch(error: &anyhow::Error) -> bool {
    match status_of(error) {
        _ if obstacle_of(error).is_some() => false,
        Some(status) => matches!(status.as_u16(), 400 | 404 | 405 | 410 | 426 | 501),
        None => error.is::<ijson::Error>(),
    }
}

/// A successful response, with its body still to be read.
pub struct Answer<'a> {
    response: Response,
    connection: &'a Connection,
    /// For another try if the body breaks off. `None` if the request's own body was streamed.
    request: Option<RequestBuilder>,
    retries: Retries,
    /// Bytes of the body that have arrived and not been read.
    unread: Bytes,
    /// When the caller began to wait for the body.
    since: Instant,
    progress: &'a Progress,
    timeout: Duration,
}

/// What a request whose response broke off passes on to the one that asks for the rest.
pub struct Break {
    retries: Retries,
    since: Instant,
}

impl Connection {
    /// `ca_file` takes the place of the system's roots. `allow_plain_http` lets the token go unencrypted
    /// to another host.
    pub fn new(
        url: &str,
        token: Option<&str>,
        ca_file: Option<PathBuf>,
        allow_plain_http: bool,
    ) -> Result<Self> {
        let address: Address = url.parse().map_err(|form| anyhow!("the box's address {form}"))?;
        let token = token.map(|it| HeaderValue::try_from(format!("{BEARER}{it}")));
        let mut authorization = token.transpose().context("the token is not one line of text")?;
        authorization.iter_mut().for_each(|header| header.set_sensitive(true));
        ensure!(
            authorization.is_none() || address.is_private() || allow_plain_http,
            "the token would go unencrypted to {url}; use https, or set allow_plain_http in your \
             own configuration if that is safe"
        );
        Ok(Self {
            address,
            authorization,
            ca_file,
            proxy: None,
            client: OnceCell::new(),
            polling_client: OnceCell::new(),
            progress: Progress::default(),
        })
    }

    /// Uses the `configured` proxy, or else the one in the variables, unless the box is exempt. A token
    /// is as private as without one: the proxy only relays TLS, and never serves loopback.
    pub fn with_proxy(
        self,
        configured: Option<ProxySetting>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        Ok(Self { proxy: Proxy::choose(&self.address, configured, variable)?, ..self })
    }

    /// The TCP port that it connects to, which is the proxy's if there is one.
    pub fn port(&self) -> u16 {
        self.proxy.as_ref().map_or(self.address.port, Proxy::port)
    }

    /// Reads the certificates now, and not at the first request.
    pub fn prepared(self) -> Result<Self> {
        self.client()?;
        Ok(self)
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn url(&self) -> &str {
        &self.address.url
    }

    pub fn has_token(&self) -> bool {
        self.authorization.is_some()
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Gets JSON without counting the response as progress, for polling the state of another request.
    pub async fn poll_json<T: DeserializeOwned>(
        &self,
        route: &str,
        timeout: Duration,
    ) -> Result<T> {
        let client = self.client_in(&self.polling_client)?;
        let request = || Ok(self.request_by(client, Method::GET, route));
        let answer = self.send(request, timeout).await?;
        Answer { progress: &Progress::default(), ..answer }.json().await
    }

    pub async fn get(&self, route: &str, timeout: Duration) -> Result<Answer<'_>> {
        self.send(|| self.request(Method::GET, route).map(coding::accepting), timeout).await
    }

    pub async fn post(
        &self,
        route: &str,
        body: &impl Serialize,
        timeout: Duration,
    ) -> Result<Answer<'_>> {
        self.send(|| self.json_request(route, body), timeout).await
    }

    /// Like `post`, with only the repeats and the time that an `earlier` request has left.
    pub async fn post_after(
        &self,
        earlier: Option<Break>,
        route: &str,
        body: &impl Serialize,
        timeout: Duration,
    ) -> Result<Answer<'_>> {
        let Some(Break { retries, since }) = earlier else {
            return self.post(route, body, timeout).await;
        };
        let answer =
            self.send_with(|| self.json_request(route, body), retries, since, timeout).await?;
        Ok(Answer { since, ..answer })
    }

    /// Like `post`, but fails at once if the box asks it to wait.
    pub async fn post_unless_busy(
        &self,
        route: &str,
        body: &impl Serialize,
        timeout: Duration,
    ) -> Result<Answer<'_>> {
        let request = || self.json_request(route, body);
        self.send_with(request, Retries::without_waiting(), Instant::now(), timeout).await
    }

    pub async fn put(
        &self,
        route: &str,
        file: File,
        is_compressed: bool,
        timeout: Duration,
    ) -> Result<()> {
        let (length, file) = (file.metadata()?.len(), Arc::new(file));
        let request = || {
            let request = self.request(Method::PUT, route)?.header(CONTENT_LENGTH, length);
            Ok(coding::marked(request, is_compressed).body(body_of(file.clone(), length)))
        };
        self.send(request, timeout).await?.bytes(MAX_ERROR_BYTES).await.map(drop)
    }

    /// Begins to upload `length` bytes, to learn whether a proxy refuses that many. It sends only the start.
    pub async fn probe_put(&self, route: &str, length: u64, timeout: Duration) -> Result<()> {
        let request = || {
            let start = io::Result::Ok(vec![0; length.min(MAX_PROBE_BYTES) as usize]);
            let body = Body::wrap_stream(stream::iter([start]).chain(stream::pending()));
            Ok(self.request(Method::PUT, route)?.header(CONTENT_LENGTH, length).body(body))
        };
        self.send(request, timeout).await.map(drop)
    }

    fn json_request(&self, route: &str, body: &impl Serialize) -> Result<RequestBuilder> {
        let request = self.request(Method::POST, route)?.header(CONTENT_TYPE, "application/json");
        Ok(coding::with_json(request, ijson::to_vec(body)?))
    }

    fn request(&self, method: Method, route: &str) -> Result<RequestBuilder> {
        Ok(self.request_by(self.client()?, method, route))
    }

    fn request_by(&self, client: &Client, method: Method, route: &str) -> RequestBuilder {
        let request = client.request(method, format!("{}{route}", self.url()));
        self.authorization.iter().fold(request, |it, token| it.header(AUTHORIZATION, token))
    }

    /// `request` is called for each try, and must start its body afresh.
    async fn send(
        &self,
        request: impl Fn() -> Result<RequestBuilder>,
        timeout: Duration,
    ) -> Result<Answer<'_>> {
        self.send_with(request, Retries::default(), Instant::now(), timeout).await
    }

    /// The timeout runs from `since`, and starts again only after a pause that the server asked for.
    async fn send_with(
        &self,
        request: impl Fn() -> Result<RequestBuilder>,
        mut retries: Retries,
        mut since: Instant,
        timeout: Duration,
    ) -> Result<Answer<'_>> {
        loop {
            let request = request()?;
            let copy = request.try_clone();
            let response = match self.progress.watch(since, timeout, request.send()).await? {
                Ok(response) => response,
                Err(error) => match Obstacle::in_error(&error, self.proxy.is_some()) {
                    Some(obstacle) => bail!(obstacle),
                    None => {
                        retries.after_error(error).await?;
                        continue;
                    }
                },
            };
            let obstacle = Obstacle::in_response(&response, &self.address)
                .map(|it| Obstacle { cause: self.redacted(&it.cause), ..it });
            if response.status().is_success() {
                obstacle.map_or(Ok(()), Err)?;
                return Ok(Answer { request: copy, retries, ..self.answer(response, timeout) });
            }
            let refusal = self.refusal(response, obstacle, timeout).await;
            let limit = self.progress.pause_limit(timeout);
            match refusal.retry_after {
                Some(pause) if retries.after_refusal(pause, limit).await => since = Instant::now(),
                _ => bail!(refusal),
            }
        }
    }

    fn answer(&self, response: Response, timeout: Duration) -> Answer<'_> {
        Answer {
            response,
            connection: self,
            request: None,
            retries: Retries::default(),
            unread: Bytes::new(),
            since: Instant::now(),
            progress: &self.progress,
            timeout,
        }
    }

    /// `obstacle` is the cause, unless the body shows that the box itself has refused.
    async fn refusal(
        &self,
        response: Response,
        obstacle: Option<Obstacle>,
        timeout: Duration,
    ) -> Refusal {
        let status = response.status();
        let retry_after = retry::requested_pause(status, response.headers());
        // An error's body does not count as progress, or a box could hold a build up by refusing.
        let mut answer =
            Answer { progress: &Progress::default(), ..self.answer(response, timeout) };
        let body = answer.rest(MAX_ERROR_BYTES).await;
        let failure = body.ok().and_then(|json| ijson::from_slice::<ErrorBody>(&json).ok());
        let obstacle = obstacle.filter(|_| failure.is_none() && retry_after.is_none());
        let detail = failure.map(|it| format!(": {:.300}", self.redacted(&it.msg)));
        let pause = retry_after.map(|it| format!(" (retry after {it:.0?})"));
        let (detail, pause) = (detail.unwrap_or_default(), pause.unwrap_or_default());
        let message = obstacle
            .as_ref()
            .map_or_else(|| format!("it answered {status}{detail}{pause}"), Obstacle::to_string);
        Refusal { status, retry_after, message, obstacle }
    }

    /// `text` without tokens. A server may quote the request, and a proxy's token need not have the
    /// form of a box's.
    fn redacted(&self, text: &str) -> String {
        let header = self.authorization.as_ref().and_then(|header| header.to_str().ok());
        let own = header
            .and_then(|it| it.strip_prefix(BEARER))
            .filter(|it| it.len() >= MIN_REDACTED_BYTES);
        let text = tokens::redact(text);
        own.map_or_else(|| text.to_string(), |own| text.replace(own, tokens::REDACTED))
    }

    fn client(&self) -> Result<&Client> {
        self.client_in(&self.client)
    }

    fn client_in<'a>(&self, cell: &'a OnceCell<Client>) -> Result<&'a Client> {
        if let Some(client) = cell.get() {
            return Ok(client);
        }
        let proxy = self.proxy.as_ref().map(|it| &it.url);
        let uses_tls = self.address.is_encrypted || proxy.is_some_and(|it| it.scheme() == "https");
        let tls = tls::configuration(uses_tls, self.ca_file.as_deref())?;
        let builder = match proxy {
            Some(url) => Client::builder().proxy(reqwest::Proxy::all(url.clone())?),
            None => Client::builder().no_proxy(),
        };
        let progress = self.progress.clone();
        let client = builder
            .tls_backend_preconfigured(tls)
            .redirect(reqwest::redirect::Policy::none())
            // The stall detector alone decides when the box is given up.
            .tcp_keepalive(None)
            .tcp_user_timeout(None)
            .pool_idle_timeout(POOL_IDLE_TIMEOUT)
            .http2_adaptive_window(true)
            .connector_layer(MapResponseLayer::new(move |connection| {
                progress.track(AckCounter::of(&connection));
                connection
            }))
            .build()?;
        Ok(cell.get_or_init(|| client))
    }
}

/// The box's URL, with the proxy if there is one.
impl fmt::Display for Connection {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        to.write_str(self.url())?;
        self.proxy.iter().try_for_each(|proxy| write!(to, " (through {proxy})"))
    }
}

/// The first `length` bytes of a file. It leaves the file's offset alone, since an earlier try may still
/// be reading.
fn body_of(file: Arc<File>, length: u64) -> Body {
    let chunks = stream::iter((0..length).step_by(UPLOAD_CHUNK_BYTES)).then(move |offset| {
        let (file, size) = (file.clone(), (length - offset).min(UPLOAD_CHUNK_BYTES as u64));
        let read = tokio::task::spawn_blocking(move || {
            let mut chunk = vec![0; size as usize];
            file.read_exact_at(&mut chunk, offset).map(|()| chunk)
        });
        async { read.await? }
    });
    Body::wrap_stream(chunks)
}

impl Answer<'_> {
    /// The body's `Content-Length`.
    pub fn length(&self) -> Option<u64> {
        self.response.content_length()
    }

    async fn chunk(&mut self) -> Result<Option<Bytes>> {
        let chunk = self.progress.watch(self.since, self.timeout, self.response.chunk()).await?;
        Ok(chunk.map_err(reqwest::Error::without_url)?)
    }

    /// Uses up a repeat if `error` is a break in the response, and otherwise returns the error.
    pub async fn after_break(&mut self, error: anyhow::Error) -> Result<Break> {
        let mut retries = std::mem::take(&mut self.retries);
        retries.after_error(error.downcast()?).await?;
        Ok(Break { retries, since: self.since })
    }

    /// Gives back the repeats that were used, because a part of the body need not be asked for again.
    pub fn reset_repeats(&mut self) {
        self.retries = Retries::default();
    }

    /// Makes the request again if `error` is a break in its response, and otherwise returns the error. The
    /// body is then read from its start.
    pub async fn restart(&mut self, error: anyhow::Error) -> Result<()> {
        let Some(request) = self.request.take() else { return Err(error) };
        let Break { retries, since } = self.after_break(error).await?;
        let request = || request.try_clone().context("its request cannot be repeated");
        let again = self.connection.send_with(request, retries, since, self.timeout).await?;
        (self.response, self.request, self.retries) =
            (again.response, again.request, again.retries);
        (self.unread, self.since) = (Bytes::new(), again.since);
        Ok(())
    }

    /// The next bytes, at least one and at most `limit`; or `None` at the end of the body.
    async fn read(&mut self, limit: u64) -> Result<Option<Bytes>> {
        while self.unread.is_empty() {
            let Some(chunk) = self.chunk().await? else {
                self.progress.advance();
                return Ok(None);
            };
            self.progress.add(chunk.len() as u64);
            self.unread = chunk;
        }
        Ok(Some(self.unread.split_to(limit.min(self.unread.len() as u64) as usize)))
    }

    /// Passes the next `length` bytes of the body to `sink`.
    pub async fn exactly(
        &mut self,
        mut length: u64,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        while length > 0 {
            let bytes = self.read(length).await?.context("its answer broke off")?;
            length -= bytes.len() as u64;
            sink(&bytes)?;
        }
        Ok(())
    }

    /// Restarts the timeout, so that a pause in the caller's reading does not count against the box.
    pub fn resume(&mut self) {
        self.since = Instant::now();
    }

    /// Checks that the body has no more. A break after its last byte loses nothing.
    pub async fn end(mut self) -> Result<()> {
        match self.rest(0).await {
            Err(error) if !error.is::<reqwest::Error>() => Err(error),
            _ => Ok(()),
        }
    }

    /// The whole body. After a break, it all comes from the later try.
    pub async fn bytes(mut self, limit: u64) -> Result<Vec<u8>> {
        let mut rest = self.rest(limit).await;
        while let Err(error) = rest {
            self.restart(error).await?;
            rest = self.rest(limit).await;
        }
        rest
    }

    async fn rest(&mut self, limit: u64) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(bytes) = self.read(u64::MAX).await? {
            let length = (body.len() + bytes.len()) as u64;
            ensure!(length <= limit, "its answer is longer than {limit} bytes");
            body.extend(bytes);
        }
        self.decoded(body, limit)
    }

    pub async fn json<T: DeserializeOwned>(self) -> Result<T> {
        Ok(ijson::from_slice(&self.bytes(MAX_JSON_BYTES as u64).await?)?)
    }

    /// Reads JSON that the box precedes with spaces as a keepalive. Each space counts as progress.
    pub async fn json_after_keepalives<T: DeserializeOwned>(mut self) -> Result<T> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk().await.transpose() {
            match chunk {
                Ok(chunk) => body.extend(chunk),
                Err(error) => self.restart(error).await.map(|()| body.clear())?,
            }
            self.progress.advance();
            ensure!(
                body.len() <= MAX_JSON_BYTES,
                "its answer is longer than {MAX_JSON_BYTES} bytes"
            );
        }
        Ok(ijson::from_slice(&self.decoded(body, MAX_JSON_BYTES as u64)?)?)
    }
}
