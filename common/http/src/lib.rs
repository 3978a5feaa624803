//! HTTP to the box: the address, the token, TLS, and how long and how much an answer may be.
//!
//! A redirect is a refusal and is never followed, so the token goes to one address alone.

mod address;
mod progress;
mod socket;

use std::cell::OnceCell;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::stream::TryStreamExt;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::{Method, Request, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, RootCertStore};
use serde::{Serialize, de::DeserializeOwned};
use shippy_messages::http::{Failure, MOST_JSON};
use shippy_wire::{ijson, tokens};
use tokio_util::io::ReaderStream;
use tower::{ServiceExt, util::BoxCloneSyncService};

pub use address::Address;
pub use hyper::StatusCode;
pub use progress::{Progress, Stalled};
use socket::Socket;

const CHUNK: usize = 256 << 10;
const MOST_REFUSAL_BYTES: u64 = 16 << 10;
const BEARER: &str = "Bearer ";
/// Anything shorter could be an ordinary word of a message.
const LEAST_TOKEN: usize = 8;

type Body = UnsyncBoxBody<Bytes, io::Error>;
type Connector = HttpsConnector<BoxCloneSyncService<Uri, Socket, tower::BoxError>>;

pub struct Connection {
    address: Address,
    authorization: Option<HeaderValue>,
    ca_file: Option<PathBuf>,
    /// Made when it is first needed, because reading the system's roots takes milliseconds.
    client: OnceCell<Client<Connector, Body>>,
    progress: Progress,
}

/// An answer whose status is not a success.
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

/// Whether the box did not know a request, or gave an answer that is not known here.
pub fn is_of_another_version(error: &anyhow::Error) -> bool {
    match status_of(error) {
        Some(status) => matches!(status.as_u16(), 400 | 404 | 405 | 410 | 426 | 501),
        None => error.is::<ijson::Error>(),
    }
}

/// A successful answer, with its body still to come.
pub struct Answer<'a> {
    body: Incoming,
    /// What has come and not been asked for.
    unread: Bytes,
    /// Since when the caller has been waiting.
    since: Instant,
    progress: &'a Progress,
    patience: Duration,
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
            progress: Progress::new(),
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

    /// A question whose answer is no progress.
    pub async fn ask_aside<T: DeserializeOwned>(
        &self,
        route: &str,
        patience: Duration,
    ) -> Result<T> {
        let (aside, answer) = (Progress::new(), self.get(route, patience).await?);
        Answer { progress: &aside, ..answer }.json().await
    }

    /// `patience` is how long the box may make no progress, on this request or any other.
    pub async fn get(&self, route: &str, patience: Duration) -> Result<Answer<'_>> {
        self.send(self.request(Method::GET, route).body(Body::default())?, patience).await
    }

    pub async fn post(
        &self,
        route: &str,
        body: &impl Serialize,
        patience: Duration,
    ) -> Result<Answer<'_>> {
        let body = Full::from(ijson::to_vec(body)?).map_err(|never| match never {}).boxed_unsync();
        let request = self.request(Method::POST, route).header(CONTENT_TYPE, "application/json");
        self.send(request.body(body)?, patience).await
    }

    pub async fn put(&self, route: &str, file: std::fs::File, patience: Duration) -> Result<()> {
        let length = file.metadata()?.len();
        let chunks = ReaderStream::with_capacity(
            tokio::fs::File::from_std(file),
            CHUNK.min(length as usize + 1),
        );
        let body = StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync();
        let request = self.request(Method::PUT, route).header(CONTENT_LENGTH, length);
        self.send(request.body(body)?, patience).await?.bytes(MOST_REFUSAL_BYTES).await.map(drop)
    }

    fn request(&self, method: Method, route: &str) -> hyper::http::request::Builder {
        let request = Request::builder().method(method).uri(format!("{}{route}", self.url()));
        self.authorization.iter().fold(request, |it, token| it.header(AUTHORIZATION, token))
    }

    async fn send(&self, request: Request<Body>, patience: Duration) -> Result<Answer<'_>> {
        let (client, progress) = (self.client()?, &self.progress);
        let response = progress.watch(Instant::now(), patience, client.request(request)).await??;
        let (head, body) = response.into_parts();
        let answer =
            Answer { body, unread: Bytes::new(), since: Instant::now(), progress, patience };
        if head.status.is_success() {
            return Ok(answer);
        }
        // A refusal is no progress.
        let aside = Progress::new();
        let failure = Answer { progress: &aside, ..answer }.bytes(MOST_REFUSAL_BYTES).await.ok();
        let failure = failure.and_then(|json| ijson::from_slice::<Failure>(&json).ok());
        let detail =
            failure.map(|it| format!(": {:.300}", self.redacted(&it.msg))).unwrap_or_default();
        let seconds = head.headers.get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
        let retry_after = seconds.map(|seconds: u32| Duration::from_secs(seconds.into()));
        bail!(Refusal { status: head.status, retry_after, detail })
    }

    /// A server may quote the request. Behind a proxy, the token need not look like a box's own.
    fn redacted(&self, text: &str) -> String {
        let header = self.authorization.as_ref().and_then(|header| header.to_str().ok());
        let own =
            header.and_then(|it| it.strip_prefix(BEARER)).filter(|it| it.len() >= LEAST_TOKEN);
        let text = tokens::redact(text);
        own.map_or_else(|| text.to_string(), |own| text.replace(own, tokens::REDACTED))
    }

    fn client(&self) -> Result<&Client<Connector, Body>> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let roots =
            self.address.is_encrypted.then(|| roots(self.ca_file.as_deref())).transpose()?;
        let tls = ClientConfig::builder_with_provider(cryptography().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots.unwrap_or_else(RootCertStore::empty))
            .with_no_client_auth();
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.enforce_http(false);
        let progress = self.progress.clone();
        let tcp = BoxCloneSyncService::new(tcp.map_err(Into::into).map_response(move |stream| {
            let (socket, meter) = Socket::new(stream);
            progress.follow(meter);
            socket
        }));
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        let mut client = Client::builder(TokioExecutor::new());
        client.pool_idle_timeout(Duration::from_secs(10)).http2_adaptive_window(true);
        Ok(self
            .client
            .get_or_init(|| client.build(connector.enable_all_versions().wrap_connector(tcp))))
    }
}

#[allow(deprecated, reason = "it has no post-quantum key exchange, as SECURITY.md says")]
pub fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// The named CA alone, or else the system's.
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
    /// What `Content-Length` promises.
    pub fn length(&self) -> Option<u64> {
        self.body.size_hint().exact()
    }

    /// The next bytes, up to `most` and at least one; or `None` at the end.
    async fn piece(&mut self, most: u64) -> Result<Option<Bytes>> {
        while self.unread.is_empty() {
            let frame = self.progress.watch(self.since, self.patience, self.body.frame()).await?;
            let Some(frame) = frame else {
                self.progress.step();
                return Ok(None);
            };
            self.unread = frame?.into_data().unwrap_or_default();
            self.progress.add(self.unread.len() as u64);
        }
        Ok(Some(self.unread.split_to(most.min(self.unread.len() as u64) as usize)))
    }

    pub async fn exactly(
        &mut self,
        mut length: u64,
        mut keep: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        while length > 0 {
            let bytes = self.piece(length).await?.context("its answer broke off")?;
            length -= bytes.len() as u64;
            keep(&bytes)?;
        }
        Ok(())
    }

    /// The time for which the caller has not been reading does not count against the box.
    pub fn resume(&mut self) {
        self.since = Instant::now();
    }

    pub async fn bytes(mut self, most: u64) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        while let Some(bytes) = self.piece(u64::MAX).await? {
            ensure!(
                (all.len() + bytes.len()) as u64 <= most,
                "its answer is longer than {most} bytes"
            );
            all.extend(bytes);
        }
        Ok(all)
    }

    pub async fn json<T: DeserializeOwned>(self) -> Result<T> {
        Ok(ijson::from_slice(&self.bytes(MOST_JSON as u64).await?)?)
    }

    /// For an answer that the box fills with spaces until it knows it. Each of those is progress.
    pub async fn awaited_json<T: DeserializeOwned>(mut self) -> Result<T> {
        let mut all = Vec::new();
        while let Some(frame) =
            self.progress.watch(self.since, self.patience, self.body.frame()).await?
        {
            all.extend(frame?.into_data().unwrap_or_default());
            self.progress.step();
            ensure!(all.len() <= MOST_JSON, "its answer is longer than {MOST_JSON} bytes");
        }
        Ok(ijson::from_slice(&all)?)
    }
}
