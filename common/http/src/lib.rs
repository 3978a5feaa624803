//! The HTTP client for the box: reqwest, with a bearer token, limits on a response's size and a stall
//! detector.
//!
//! It follows no redirect and takes no proxy from the environment, so the token goes to one address alone.

mod address;
mod coding;
mod progress;
mod socket;

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use reqwest::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use reqwest::{Body, Client, Method, RequestBuilder, Response};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, RootCertStore};
use serde::{Serialize, de::DeserializeOwned};
use shippy_api::http::{ErrorBody, MAX_JSON_BYTES};
use shippy_wire::{ijson, tokens};
use tokio_util::io::ReaderStream;
use tower::util::MapResponseLayer;

pub use address::Address;
pub use coding::BodyReader;
pub use progress::{Progress, Stalled};
pub use reqwest::StatusCode;
use socket::AckCounter;

const UPLOAD_CHUNK_BYTES: usize = 256 << 10;
const MAX_ERROR_BYTES: u64 = 16 << 10;
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const BEARER: &str = "Bearer ";
/// A shorter token is not redacted, because it could be an ordinary word of a message.
const MIN_REDACTED_BYTES: usize = 8;

/// A client for one box. Each request's `timeout` is how long the box may make no progress, on that
/// request or any other.
pub struct Connection {
    address: Address,
    authorization: Option<HeaderValue>,
    ca_file: Option<PathBuf>,
    /// Made when it is first needed, because reading the system's roots takes milliseconds.
    client: OnceCell<Client>,
    progress: Progress,
}

/// A response whose status is not 2xx.
#[derive(Debug, thiserror::Error)]
#[error("it answered {status}{detail}")]
pub struct Refusal {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    detail: String,
}

pub fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.status)
}

/// Whether the box did not understand a request, or this program the response, as between releases.
pub fn is_version_mismatch(error: &anyhow::Error) -> bool {
    match status_of(error) {
        Some(status) => matches!(status.as_u16(), 400 | 404 | 405 | 410 | 426 | 501),
        None => error.is::<ijson::Error>(),
    }
}

/// A successful response, with its body still to be read.
pub struct Answer<'a> {
    response: Response,
    /// Bytes of the body that have arrived and not been read.
    unread: Bytes,
    /// When the caller began to wait for the body.
    since: Instant,
    progress: &'a Progress,
    timeout: Duration,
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
            client: OnceCell::new(),
            progress: Progress::default(),
        })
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
        let answer = self.get(route, timeout).await?;
        Answer { progress: &Progress::default(), ..answer }.json().await
    }

    pub async fn get(&self, route: &str, timeout: Duration) -> Result<Answer<'_>> {
        self.send(coding::accepting(self.request(Method::GET, route)?), timeout).await
    }

    pub async fn post(
        &self,
        route: &str,
        body: &impl Serialize,
        timeout: Duration,
    ) -> Result<Answer<'_>> {
        let request = self.request(Method::POST, route)?.header(CONTENT_TYPE, "application/json");
        self.send(coding::with_json(request, ijson::to_vec(body)?), timeout).await
    }

    pub async fn put(
        &self,
        route: &str,
        file: std::fs::File,
        is_compressed: bool,
        timeout: Duration,
    ) -> Result<()> {
        let length = file.metadata()?.len();
        let capacity = UPLOAD_CHUNK_BYTES.min(length as usize + 1);
        let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), capacity);
        let request = self.request(Method::PUT, route)?.header(CONTENT_LENGTH, length);
        let request = coding::marked(request, is_compressed);
        let answer = self.send(request.body(Body::wrap_stream(chunks)), timeout).await?;
        answer.bytes(MAX_ERROR_BYTES).await.map(drop)
    }

    fn request(&self, method: Method, route: &str) -> Result<RequestBuilder> {
        let request = self.client()?.request(method, format!("{}{route}", self.url()));
        Ok(self.authorization.iter().fold(request, |it, token| it.header(AUTHORIZATION, token)))
    }

    async fn send(&self, request: RequestBuilder, timeout: Duration) -> Result<Answer<'_>> {
        let progress = &self.progress;
        let response = progress.watch(Instant::now(), timeout, request.send()).await?;
        // A route can hold a lease's id, which is not for logs.
        let response = response.map_err(reqwest::Error::without_url)?;
        let (status, header) = (response.status(), response.headers().get(RETRY_AFTER));
        let seconds = header.and_then(|it| it.to_str().ok()?.parse().ok());
        let retry_after = seconds.map(|seconds: u32| Duration::from_secs(seconds.into()));
        let answer =
            Answer { response, unread: Bytes::new(), since: Instant::now(), progress, timeout };
        if status.is_success() {
            return Ok(answer);
        }
        // An error's body does not count as progress, or a box could hold a build up by refusing.
        let body = Answer { progress: &Progress::default(), ..answer }.bytes(MAX_ERROR_BYTES).await;
        let failure = body.ok().and_then(|json| ijson::from_slice::<ErrorBody>(&json).ok());
        let detail =
            failure.map(|it| format!(": {:.300}", self.redacted(&it.msg))).unwrap_or_default();
        bail!(Refusal { status, retry_after, detail })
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
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let roots =
            self.address.is_encrypted.then(|| roots(self.ca_file.as_deref())).transpose()?;
        let mut tls = ClientConfig::builder_with_provider(crypto_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots.unwrap_or_else(RootCertStore::empty))
            .with_no_client_auth();
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let progress = self.progress.clone();
        let client = Client::builder()
            .tls_backend_preconfigured(tls)
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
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
        Ok(self.client.get_or_init(|| client))
    }
}

#[allow(deprecated, reason = "it has no post-quantum key exchange, as SECURITY.md says")]
pub fn crypto_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// The certificates to trust: those in `ca_file` alone, or else the system's.
fn roots(ca_file: Option<&Path>) -> Result<RootCertStore> {
    let certificates = match ca_file {
        Some(path) => CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    let source = ca_file.map_or("this system".into(), |path| path.display().to_string());
    ensure!(!roots.is_empty(), "{source} has no CA certificate in PEM");
    Ok(roots)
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

    pub async fn bytes(mut self, limit: u64) -> Result<Vec<u8>> {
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
        while let Some(chunk) = self.chunk().await? {
            body.extend(chunk);
            self.progress.advance();
            ensure!(
                body.len() <= MAX_JSON_BYTES,
                "its answer is longer than {MAX_JSON_BYTES} bytes"
            );
        }
        Ok(ijson::from_slice(&self.decoded(body, MAX_JSON_BYTES as u64)?)?)
    }
}
