//! When a request is made again. Every request of the protocol is safe to repeat.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};
use reqwest::StatusCode;
use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};
use tokio::time::sleep;

/// The pause before each repeat of a request whose connection broke. Servers close connections as a
/// matter of course, as nginx does after 1,000 requests, so the first repeat is immediate.
const BACKOFF_MILLISECONDS: [u64; 4] = [0, 25, 100, 400];
/// The shortest pause when a server asks for one.
const MIN_PAUSE: Duration = Duration::from_millis(100);

/// What one request has used up of its repeats.
#[derive(Default)]
pub struct Retries {
    breaks: usize,
    first_refused: Option<Instant>,
    /// Set if the caller would rather have a refusal than wait.
    never_waits: bool,
}

impl Retries {
    pub fn without_waiting() -> Self {
        Self { never_waits: true, ..Self::default() }
    }

    /// Pauses if the request is to be repeated after this error, and otherwise returns the error.
    pub async fn after_error(&mut self, error: reqwest::Error) -> Result<()> {
        // A connection that cannot be made is a box that is down, and no build waits for that.
        let is_break = !error.is_connect() && !error.is_builder();
        // A route can hold a lease's id, which is not for logs.
        let error = anyhow::Error::from(error.without_url());
        let pause = match BACKOFF_MILLISECONDS.get(self.breaks) {
            _ if !is_break => return Err(error),
            Some(&pause) => Duration::from_millis(pause),
            None => bail!("the connection broke {} times: {}", self.breaks + 1, error.root_cause()),
        };
        self.breaks += 1;
        if !pause.is_zero() {
            sleep(pause).await;
        }
        Ok(())
    }

    /// Makes a pause that the server asked for, if it ends within `limit` of the first refusal.
    pub async fn after_refusal(&mut self, pause: Duration, limit: Duration) -> bool {
        let waited = self.first_refused.get_or_insert_with(Instant::now).elapsed();
        let fits = !self.never_waits && waited.saturating_add(pause) < limit;
        if fits {
            sleep(pause).await;
        }
        fits
    }
}

/// How long a response asks to be left alone. A 503 that does not say is a failure.
pub fn requested_pause(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let seconds = text(RETRY_AFTER).and_then(|it| it.parse::<u32>().ok());
    let pause = seconds.map(|it| Duration::from_secs(it.into())).or_else(|| {
        // The server's own date, since the two clocks may differ.
        let now = date(DATE).unwrap_or_else(SystemTime::now);
        Some(date(RETRY_AFTER)?.duration_since(now).unwrap_or_default())
    });
    match status {
        StatusCode::TOO_MANY_REQUESTS => Some(pause.unwrap_or_default().max(MIN_PAUSE)),
        StatusCode::SERVICE_UNAVAILABLE => Some(pause?.max(MIN_PAUSE)),
        _ => None,
    }
}
