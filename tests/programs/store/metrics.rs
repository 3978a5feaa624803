//! The figures that an operator watches, and who may read them.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;
use shippy_api::about::METRICS;
use shippy_api::http::FETCH_MANY;
use shippy_unit::BlobId;

use super::{RUNS_NOTHING, guest, trusted, untrusted};
use crate::harness::http::{Client, blob_path};
use crate::harness::unit::Unit;
use crate::harness::{TestBox, has_tool};

/// What `shippyctl metrics` printed.
pub struct Metrics(String);

impl Metrics {
    pub fn of(test_box: &TestBox) -> Self {
        Self(test_box.ctl(&["metrics"]))
    }

    /// Each series, without `shippy_`, and its value.
    fn series(&self) -> impl Iterator<Item = (&str, f64)> {
        let samples = self.0.lines().filter_map(|it| it.strip_prefix("shippy_")?.rsplit_once(' '));
        samples.map(|(series, value)| (series, value.parse().unwrap()))
    }

    #[track_caller]
    fn value(&self, series: &str) -> f64 {
        self.series().find(|it| it.0 == series).unwrap_or_else(|| panic!("{series}: {}", self.0)).1
    }

    #[track_caller]
    pub fn expect(&self, values: &[(&str, u64)]) {
        for &(series, value) in values {
            assert_eq!(self.value(series), value as f64, "{series}");
        }
    }
}

#[track_caller]
fn assert_shown(test_box: &TestBox, lines: &[&str]) {
    let shown = Vec::from_iter(test_box.ctl(&["status"]).split_whitespace()).join(" ");
    lines.iter().for_each(|line| assert!(shown.contains(line), "{shown:?} lacks {line:?}"));
}

#[test]
fn the_metrics_are_refused_to_all_but_the_principals_that_the_configuration_names() {
    const OPEN: &str = "access.anonymous_reads = true\naccess.guests = true\n";
    let mut test_box = TestBox::without_toolchain(OPEN);
    let ([alice, monitor], main) =
        (untrusted(&test_box, ["alice", "monitor"]), trusted(&test_box, "main"));
    let worker = Client::new(&test_box, &test_box.ctl(&["worker", "add", "one"]));
    let strangers = [Client::anonymous(&test_box), Client::new(&test_box, "wrong")];
    let others = [alice, main, worker, guest(&test_box)];
    let scrape = |client: &Client| client.request("GET", METRICS, b"");
    let assert_refused = || {
        strangers.iter().for_each(|client| drop(scrape(client).refusal(401)));
        others.iter().for_each(|client| drop(scrape(client).refusal(403)));
    };
    assert_refused();
    assert!(scrape(&monitor).refusal(403).contains("access.metrics_readers"));

    test_box.configure(&format!("{OPEN}access.metrics_readers = ['monitor', 'anonymous:', 'one']"));
    test_box.restart();
    assert_refused();
    let scraped = scrape(&monitor);
    assert!(
        scraped.headers.iter().any(|it| it.starts_with("content-type: text/plain; version=0.0.4"))
    );
    assert_eq!(String::from_utf8(scraped.expect(200)).unwrap(), Metrics::of(&test_box).0 + "\n");
}

#[test]
fn the_figures_follow_claims_runs_and_hits() {
    let test_box = TestBox::start_with("exec.slots = 3");
    let [alice, bob] = untrusted(&test_box, ["alice", "bob"]);
    let saying = |name, word| Unit::script(name, "printf true > $OUT_DIR/file").makes("file", word);
    let honest = saying("honest", "true");
    assert!(honest.find(&bob).is_none());
    for unit in [&honest, &saying("forged", "false"), &Unit::script("broken", "exit 1")] {
        unit.send(&alice);
    }
    let uploaded = saying("uploaded", "true").reads("source/data", "one");
    uploaded.send(&trusted(&test_box, "main"));
    test_box.wait();
    assert!(honest.find(&bob).is_some());
    assert!(uploaded.clone().reads("source/data", "other").find(&bob).is_none());
    let keyed = |key| json!({ "recipe": uploaded.recipe_digest(), "key": key });
    bob.post(FETCH_MANY, &json!({ "units": [keyed(uploaded.key()), keyed(honest.key())] }))
        .expect(200);

    let metrics = Metrics::of(&test_box);
    metrics.expect(&[
        ("lookups_total", 3),
        ("empty_lookups_total", 1),
        (r#"hits_total{by="lookup"}"#, 1),
        (r#"hits_total{by="plan"}"#, 1),
        ("slots", 3),
        (r#"runs_total{runner="box",outcome="succeeded"}"#, 2),
        (r#"runs_total{runner="box",outcome="failed"}"#, 1),
        (r#"claims_total{verdict="matched"}"#, 1),
        (r#"mismatches_total{kind="claim"}"#, 1),
        ("public_results", 3),
    ]);
    assert!(metrics.value(r#"run_seconds_total{runner="box"}"#) > 0.0);
    assert_shown(&test_box, &["hits 2 served (50%)", "2 succeeded, 1 failed", "mismatches 1"]);
    assert_eq!(test_box.status()["activity"]["lookups"], 3);
}

#[test]
fn the_figures_follow_the_queue_shares_and_evictions() {
    let limits = "limits = { store_bytes = '350 kB', share_bytes = '100 kB' }";
    let test_box = TestBox::start_with(&format!("{RUNS_NOTHING}{limits}"));
    let ([alice], main) = (untrusted(&test_box, ["alice"]), trusted(&test_box, "main"));
    Unit::script("one", "").makes("file", [1; 90_000]).send(&alice);
    alice.request("PUT", &blob_path(BlobId::of_bytes(&[2; 20_000])), &[2; 20_000]).refusal(507);
    Metrics::of(&test_box).expect(&[("evictions_total", 0)]);
    (0..3).for_each(|fill| _ = main.upload(&[fill; 100_000]));

    let metrics = Metrics::of(&test_box);
    metrics.expect(&[
        (r#"queue_jobs{state="waiting"}"#, 1),
        ("queue_stranded_jobs", 1),
        ("sandbox_up", 0),
        ("shares_nearly_full", 1),
        (r#"share_limit_bytes{holder="alice"}"#, 100_000),
        ("no_room_refusals_total", 1),
        ("evictions_total", 1),
        ("store_limit_bytes", 350_000),
    ]);
    assert!(metrics.value(r#"share_used_bytes{holder="alice"}"#) > 90_000.0);
    assert!((290_000.0..350_000.0).contains(&metrics.value("store_used_bytes")));
    assert_shown(&test_box, &["queue 1 pending", "1 nearly full; alice 9", "evictions 1"]);
}

#[test]
fn only_the_ten_fullest_shares_are_named_and_each_holder_once() {
    let test_box = TestBox::start();
    // What the box made for her stays in her share, and then another principal has her name.
    let [alice] = untrusted(&test_box, ["alice"]);
    Unit::script("one", "head -c 50000 /dev/zero > $OUT_DIR/file").send(&alice);
    test_box.wait();
    test_box.ctl(&["principal", "remove", "alice"]);
    untrusted(&test_box, ["alice"])[0].upload(&[1; 40_000]);
    for number in 1..=12 {
        untrusted(&test_box, [&format!("user{number}")])[0].upload(&vec![2; 1000 * number]);
    }

    let metrics = Metrics::of(&test_box);
    metrics.expect(&[("shares", 14)]);
    let named =
        metrics.series().filter_map(|it| it.0.strip_prefix("share_used_bytes")?.split('"').nth(1));
    let fullest = ["alice".into()].into_iter().chain((4..=12).rev().map(|it| format!("user{it}")));
    assert_eq!(Vec::from_iter(named), Vec::from_iter(fullest));
}

/// With every metric that a box can have. It stays too empty to use its object storage.
fn all_metrics() -> Metrics {
    let mut test_box = TestBox::stopped();
    let credentials = "access_key_id = 'id'\nsecret_access_key = 'key'";
    std::fs::write(test_box.scratch("credentials"), credentials).unwrap();
    let storage = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    test_box.configure(&format!(
        "access.guests = true\n[overflow]\nendpoint = 'http://{}'\nbucket = 'none'\n\
         credentials_file = 'credentials'",
        storage.local_addr().unwrap()
    ));
    test_box.restart();
    guest(&test_box).upload(b"something");
    Metrics::of(&test_box)
}

#[test]
fn promtool_finds_the_metrics_clean() {
    if !has_tool("promtool") {
        return;
    }
    let mut promtool = Command::new("promtool");
    promtool.args(["check", "metrics"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut promtool = promtool.spawn().unwrap();
    writeln!(promtool.stdin.take().unwrap(), "{}", all_metrics().0).unwrap();
    let checked = promtool.wait_with_output().unwrap();
    assert!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stderr));
}

#[test]
fn the_manual_has_every_metric_and_no_other() {
    let (metrics, page) = (all_metrics(), include_str!("../../../man/shippy-box-metrics.7.md"));
    let served = metrics.series().filter_map(|(series, _)| series.split('{').next());
    let documented = page.split("`shippy_").skip(1).filter_map(|rest| rest.split('`').next());
    assert_eq!(BTreeSet::from_iter(served), BTreeSet::from_iter(documented));
}
