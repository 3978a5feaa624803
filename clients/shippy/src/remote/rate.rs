//! How fast downloads are, and giving up one that takes longer than making its files would.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use shippy_api::http::{FetchMany, UnitKey};
use shippy_unit::Blob;
use tokio::time::sleep;

use super::protocol::{Download, Downloaded};
use super::{Backpressure, Remote, Traffic};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// A shorter download shows the link's delay and its buffers, and not its rate.
const MIN_WINDOW: Duration = Duration::from_millis(600);
const MAX_WINDOW: Duration = Duration::from_secs(2);
/// Less than this is a stall, which is for the stall detector to judge.
const MIN_WINDOW_BYTES: u64 = 16 << 10;
/// Below this many bytes a second, a round trip to learn a download's size is worth its time.
const SLOW_RATE: f64 = 4e6;
/// A download that is under way is given up only to save this much.
const MIN_SAVING: Duration = Duration::from_secs(1);

/// Measures the link while a download is under way.
pub struct RateMeter<'a> {
    traffic: &'a Traffic,
    samples: VecDeque<(Instant, u64)>,
}

impl<'a> RateMeter<'a> {
    pub fn new(traffic: &'a Traffic) -> Self {
        Self { traffic, samples: [(Instant::now(), traffic.received.get())].into() }
    }

    /// Waits a moment. Gives the bytes a second of all downloads together, once that is known.
    pub async fn sample(&mut self) -> Option<f64> {
        sleep(SAMPLE_INTERVAL).await;
        let (now, received) = (Instant::now(), self.traffic.received.get());
        self.samples.push_back((now, received));
        while self.samples.get(1).is_some_and(|(time, _)| now - *time >= MAX_WINDOW) {
            self.samples.pop_front();
        }
        let (start, before) = *self.samples.front()?;
        (now - start >= MIN_WINDOW && received - before >= MIN_WINDOW_BYTES).then_some(())?;
        self.traffic.rate.set(Some((received - before) as f64 / (now - start).as_secs_f64()));
        self.traffic.rate.get()
    }
}

struct NoBackpressure;

impl Backpressure for NoBackpressure {
    fn has_room(&self, _: u64) -> bool {
        true
    }

    async fn wait_for_room(&self, _: u64) -> bool {
        true
    }

    fn blob_done(&mut self, _: u64) {}
}

impl Remote {
    /// About how many bytes these take to download. A blob of unknown size counts as empty.
    pub fn transfer_bytes(&self, blobs: &[Blob]) -> u64 {
        let sizes = self.transfer_bytes.borrow();
        blobs
            .iter()
            .filter_map(|it| sizes.get(&it.digest))
            .fold(0, |sum, it| sum.saturating_add(*it))
    }

    /// Brings blobs into the local store, unless that would take too long.
    pub async fn download_in_time(
        &self,
        Download { units, mut blobs, time_limit }: Download,
    ) -> Downloaded {
        let mut listed = std::collections::HashSet::new();
        blobs.retain(|blob| listed.insert(*blob) && !self.store.holds_intact(*blob));
        if blobs.is_empty() {
            return Downloaded::Complete;
        }
        let traffic = &self.traffic;
        let _counted = traffic.downloads.add(1);
        let lacks_sizes =
            || blobs.iter().any(|it| !self.transfer_bytes.borrow().contains_key(&it.digest));
        let mut has_asked = traffic.rate.get().is_some_and(|it| it < SLOW_RATE) && lacks_sizes();
        // Fetching a result gives the right to its blobs.
        let unfetched =
            units.iter().filter(|it| has_asked || !self.fetched.borrow().contains(&it.key));
        self.fetch_again(&Vec::from_iter(unfetched.copied())).await;

        let received_before = traffic.received.get();
        let takes_over = |rate: f64, limit: Duration| {
            let sharing = traffic.downloads.get() as f64;
            let own = (traffic.received.get() - received_before) as f64 / sharing;
            (self.transfer_bytes(&blobs) as f64 - own) * sharing / rate > limit.as_secs_f64()
        };
        if traffic.rate.get().is_some_and(|rate| rate < SLOW_RATE && takes_over(rate, time_limit)) {
            return Downloaded::TooSlow;
        }
        let until_too_slow = async {
            let mut meter = RateMeter::new(traffic);
            loop {
                let Some(rate) = meter.sample().await else { continue };
                if !std::mem::replace(&mut has_asked, true) && lacks_sizes() {
                    self.fetch_again(&units).await;
                }
                if takes_over(rate, time_limit + MIN_SAVING) {
                    return;
                }
            }
        };
        let unlimited = &mut NoBackpressure;
        tokio::select! {
            () = until_too_slow => Downloaded::TooSlow,
            _ = self.download_many(&blobs, unlimited) => {
                match blobs.iter().all(|blob| self.store.holds_intact(*blob)) {
                    true => Downloaded::Complete,
                    false => Downloaded::Incomplete,
                }
            }
        }
    }

    /// For the rights to these results' blobs, and their sizes.
    async fn fetch_again(&self, units: &[UnitKey]) {
        for units in units.chunks(FetchMany::MAX_UNITS) {
            self.fetch_many(units.into()).await;
        }
    }
}
