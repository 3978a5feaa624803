//! An issuer's public keys, found by OpenID Connect discovery and kept up to date.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey};
use serde::{Deserialize, de::DeserializeOwned};
use shippy_http::Connection;
use tokio::sync::Mutex;
use url::{Position, Url};

const DISCOVERY: &str = "/.well-known/openid-configuration";
const MAX_DOCUMENT_BYTES: u64 = 1 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// Keys are fetched again after this long, so that one which the issuer has dropped stops working.
const FRESH_FOR: Duration = Duration::from_secs(5 * 60);
/// While the issuer cannot be reached, the last keys serve for this long.
const USABLE_FOR: Duration = Duration::from_secs(60 * 60);
/// Anyone can send a token with an unknown key. That causes this many fetches at once, and then one in each
/// interval.
const BURST: u32 = 3;
const INTERVAL: Duration = Duration::from_secs(10);

pub struct Keys {
    issuer: String,
    connection: Connection,
    known: std::sync::Mutex<Option<(Instant, Vec<Jwk>)>>,
    fetches: Mutex<Fetches>,
}

struct Fetches {
    /// Each fetch moves this an interval ahead, and none starts while it is a burst ahead.
    paid_until: Instant,
    /// When the last one ended, and why it failed.
    last: Option<(Instant, Option<String>)>,
}

fn connect(url: &str) -> Result<Connection> {
    let connection = Connection::new(url, None, None, false)?;
    ensure!(connection.address().is_private(), "{url} is neither https nor on loopback");
    connection.with_proxy(None, |name| std::env::var(name).ok())
}

async fn get<T: DeserializeOwned>(connection: &Connection, route: &str) -> Result<T> {
    let body = connection.get(route, FETCH_TIMEOUT).await?.bytes(MAX_DOCUMENT_BYTES).await?;
    Ok(serde_json::from_slice(&body)?)
}

impl Keys {
    pub fn new(issuer: &str) -> Result<Self> {
        let fetches = Mutex::new(Fetches { paid_until: Instant::now(), last: None });
        Ok(Self {
            issuer: issuer.into(),
            connection: connect(issuer)?,
            known: Default::default(),
            fetches,
        })
    }

    pub fn port(&self) -> u16 {
        self.connection.port()
    }

    /// An error means that the issuer may have such a key, and cannot be asked.
    pub async fn find(
        &self,
        id: Option<&str>,
        algorithm: Algorithm,
    ) -> Result<Option<DecodingKey>, String> {
        if let Some(key) = self.known_within(FRESH_FOR, id, algorithm) {
            return Ok(Some(key));
        }
        let failure = self.refresh().await;
        match (self.known_within(USABLE_FOR, id, algorithm), failure) {
            (None, Some(why)) => Err(why),
            (found, _) => Ok(found),
        }
    }

    /// A token may leave the id out only if there is one key.
    fn known_within(
        &self,
        age: Duration,
        id: Option<&str>,
        algorithm: Algorithm,
    ) -> Option<DecodingKey> {
        let known = self.known.lock().ok()?;
        let (_, keys) = known.as_ref().filter(|(fetched, _)| fetched.elapsed() < age)?;
        let fits = |Jwk { common, .. }: &&Jwk| {
            (common.key_id.as_deref() == id || id.is_none() && keys.len() == 1)
                && common.public_key_use.as_ref().is_none_or(|it| *it == PublicKeyUse::Signature)
                && common
                    .key_algorithm
                    .as_ref()
                    .is_none_or(|it| it.to_string() == format!("{algorithm:?}"))
        };
        keys.iter().filter(fits).find_map(|it| DecodingKey::from_jwk(it).ok())
    }

    /// Returns why the last fetch failed, if it did. Callers that waited for a fetch share it.
    async fn refresh(&self) -> Option<String> {
        let asked = Instant::now();
        let mut fetches = self.fetches.lock().await;
        let (now, is_done) = (Instant::now(), fetches.last.as_ref().is_some_and(|it| it.0 > asked));
        if !is_done && fetches.paid_until <= now + INTERVAL * (BURST - 1) {
            fetches.paid_until = fetches.paid_until.max(now) + INTERVAL;
            let fetched = tokio::time::timeout(FETCH_TIMEOUT, self.fetch()).await;
            let failure = match fetched.context("it does not answer").flatten() {
                Ok(keys) => self
                    .known
                    .lock()
                    .map(|mut it| *it = Some((now, keys)))
                    .err()
                    .map(|it| it.to_string()),
                Err(error) => Some(format!("{error:#}")),
            };
            failure
                .iter()
                .for_each(|why| log::warn!("cannot get the keys of {}: {why}", self.issuer));
            fetches.last = Some((Instant::now(), failure));
        }
        fetches.last.clone()?.1
    }

    async fn fetch(&self) -> Result<Vec<Jwk>> {
        #[derive(Deserialize)]
        struct Discovery {
            issuer: String,
            jwks_uri: String,
        }
        #[derive(Deserialize)]
        struct KeySet {
            keys: Vec<serde_json::Value>,
        }
        let Discovery { issuer, jwks_uri } = get(&self.connection, DISCOVERY).await?;
        ensure!(issuer == self.issuer, "it calls itself {issuer:.200?}");
        let location = Url::parse(&jwks_uri).context("its jwks_uri is not a URL")?;
        let server = connect(&location[..Position::BeforePath])?;
        let is_as_safe = server.address().is_encrypted || !self.connection.address().is_encrypted;
        ensure!(is_as_safe, "its jwks_uri is not https");
        let KeySet { keys } =
            get(&server, &location[Position::BeforePath..Position::AfterQuery]).await?;
        // A key of an unknown kind must not hide the others.
        Ok(keys.into_iter().filter_map(|it| serde_json::from_value(it).ok()).collect())
    }
}
