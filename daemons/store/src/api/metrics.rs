//! The status as Prometheus reads it, and who may have that over HTTP.

use std::fmt;

use anyhow::Context;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::TypedMetric;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use shippy_daemon::config::Access;
use shippy_ipc::principal::{Caller, PrincipalId};
use shippy_ipc::status::{Activity, Status};
use shippy_ipc::store::{Cause, Refusal};
use shippy_wire::text::Escaped;

pub fn admit(access: &Access, caller: &Caller) -> Result<(), Refusal> {
    if caller.id == PrincipalId::ANONYMOUS {
        return Err(Cause::BadToken.because("the metrics need a token"));
    }
    let why = "only the principals in the box's access.metrics_readers may read the metrics";
    let is_listed = access.metrics_readers.contains(&caller.name);
    is_listed.then_some(()).ok_or_else(|| Cause::Forbidden.because(why))
}

pub fn text(status: Status) -> anyhow::Result<String> {
    let mut registry = Registry::with_prefix("shippy");
    registry.register_collector(Box::new(StatusCollector(status)));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).context("cannot write the metrics")?;
    Ok(text)
}

#[derive(Debug)]
struct StatusCollector(Status);

impl Collector for StatusCollector {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut page = Page(encoder);
        [hits, queue, runs, mismatches, shares, storage]
            .iter()
            .try_for_each(|part| part(&mut page, &self.0))
    }
}

fn hits(page: &mut Page, Status { activity, .. }: &Status) -> fmt::Result {
    let Activity { lookups, empty_lookups, hits, hits_ahead, .. } = *activity;
    page.counter("lookups", "Recipes that clients looked up.", lookups)?;
    page.counter("empty_lookups", "Look-ups for which no result was listed.", empty_lookups)?;
    page.counters("hits", "Results served.", "by", &[("lookup", hits), ("plan", hits_ahead)])
}

fn queue(page: &mut Page, status: &Status) -> fmt::Result {
    let jobs = [("waiting", status.claims.pending), ("running", status.claims.running)];
    page.gauges("queue_jobs", "Claims, and runs that a client waits for.", "state", &jobs)?;
    page.gauge("queue_stranded_jobs", "Ready jobs that no runner can take.", status.stranded_runs)?;
    let named = status
        .platforms
        .iter()
        .map(|it| (it.platform.name.to_string(), it.platform.image.to_string(), it.jobs));
    let named = Vec::from_iter(named);
    let platforms = named
        .iter()
        .map(|(name, image, jobs)| ([("platform", &**name), ("image", image)], gauge(*jobs)));
    page.family("platform_jobs", "Ready jobs, by the platform of their senders.", platforms)?;
    page.gauge("slots", "Runs that the box and its workers take at once.", status.slots)?;
    page.gauge("sandbox_up", "Whether the box itself runs recipes.", status.sandbox_runs.into())?;
    page.gauge("workers_connected", "Workers that are connected.", status.workers)?;
    page.gauge("workers_suspended", "Workers that were caught in a lie.", status.suspended_workers)
}

fn runs(page: &mut Page, Status { activity, .. }: &Status) -> fmt::Result {
    let runners = [("box", activity.box_runs), ("worker", activity.worker_runs)];
    let ended = runners.into_iter().flat_map(|(runner, it)| {
        [("succeeded", it.succeeded), ("failed", it.failed), ("lost", it.lost)].map(
            |(outcome, runs)| ([("runner", runner), ("outcome", outcome)], ConstCounter::new(runs)),
        )
    });
    page.family("runs", "Runs that have ended.", ended)?;
    let seconds = runners.map(|(runner, it)| {
        ([("runner", runner)], ConstCounter::new(it.milliseconds as f64 / 1e3))
    });
    page.family("run_seconds", "The time that those runs took.", seconds)
}

fn mismatches(page: &mut Page, Status { claims, activity, .. }: &Status) -> fmt::Result {
    let audits = activity.audits;
    let verdicts =
        [("matched", claims.matched), ("differed", claims.differed), ("failed", claims.failed)];
    page.counters("claims", "Claims that were settled.", "verdict", &verdicts)?;
    let verdicts =
        [("agreed", audits.agreed), ("differed", audits.differed), ("abandoned", audits.abandoned)];
    page.counters("audits", "Runs that were given to a second runner.", "verdict", &verdicts)?;
    let differed = [("claim", claims.differed), ("audit", audits.differed)];
    page.counters("mismatches", "Claims and audits that differed.", "kind", &differed)
}

fn shares(page: &mut Page, Status { shares, .. }: &Status) -> fmt::Result {
    page.gauge("shares", "Shares that are in use or have been set.", shares.count)?;
    page.gauge("shares_nearly_full", "Shares that are nine tenths used.", shares.nearly_full)?;
    page.gauge("shares_used_bytes", "What all shares have used.", shares.used_bytes)?;
    // An account's name can hold anything, and the format has no escape for control characters.
    let named =
        Vec::from_iter(shares.fullest.iter().map(|it| (Escaped(&it.holder).to_string(), it)));
    let used = Vec::from_iter(named.iter().map(|(holder, it)| (&**holder, it.used_bytes)));
    page.gauges("share_used_bytes", "What each of the fullest shares has used.", "holder", &used)?;
    let limits = Vec::from_iter(named.iter().map(|(holder, it)| (&**holder, it.limit_bytes)));
    page.gauges("share_limit_bytes", "The size of each of the fullest shares.", "holder", &limits)
}

fn storage(page: &mut Page, status: &Status) -> fmt::Result {
    page.counter("evictions", "What went for room, or because it was unused.", status.evictions)?;
    page.counter("no_room_refusals", "Requests answered 507.", status.activity.no_room)?;
    page.gauge("store_used_bytes", "What the store has on the disk.", status.used_bytes)?;
    page.gauge("store_limit_bytes", "The size past which it evicts.", status.limit_bytes)?;
    page.gauge("blobs", "Files in the store.", status.blobs)?;
    let damaged = status.activity.damaged_blobs;
    page.counter("damaged_blobs", "Files that were found damaged as they were used.", damaged)?;
    page.gauge("public_results", "Results that are public.", status.public_results)?;
    let Some(overflow) = &status.overflow else { return Ok(()) };
    page.gauge("overflow_bytes", "What object storage holds.", overflow.bytes)?;
    page.gauge("overflow_up", "Whether its last use succeeded.", overflow.trouble.is_none().into())
}

/// Each value of a label, with its measurement.
type Series<'a> = &'a [(&'a str, u64)];

struct Page<'a>(DescriptorEncoder<'a>);

impl Page<'_> {
    fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.family(name, help, [([], ConstCounter::new(value))])
    }

    fn gauge(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.family(name, help, [([], gauge(value))])
    }

    /// One counter for each value of a label.
    fn counters(&mut self, name: &str, help: &str, label: &str, all: Series) -> fmt::Result {
        self.family(
            name,
            help,
            all.iter().map(|&(it, value)| ([(label, it)], ConstCounter::new(value))),
        )
    }

    /// One gauge for each value of a label.
    fn gauges(&mut self, name: &str, help: &str, label: &str, all: Series) -> fmt::Result {
        self.family(name, help, all.iter().map(|&(it, value)| ([(label, it)], gauge(value))))
    }

    fn family<'v, M: EncodeMetric + TypedMetric, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = ([(&'v str, &'v str); N], M)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, M::TYPE)?;
        series.into_iter().try_for_each(|(labels, it)| it.encode(family.encode_family(&labels)?))
    }
}

/// The encoder refuses a whole number past `i64::MAX`, which a configured size can be.
fn gauge(value: u64) -> ConstGauge {
    ConstGauge::new(value.try_into().unwrap_or(i64::MAX))
}
