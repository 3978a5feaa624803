//! Runs that a client waits for.

use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use shippy_api::http::ExecResponse;
use shippy_unit::BlobId;

use super::{RUNS_NOTHING, claims, untrusted};
use crate::harness::http::{Client, Response};
use crate::harness::unit::Unit;
use crate::harness::{TestBox, eventually};

/// The time limit only turns a hang into a failure.
const ONE_SLOT: &str = "exec.slots = 1\nlimits.run_seconds = 100\n";

fn answer(asked: TcpStream) -> ExecResponse {
    serde_json::from_slice(&Response::read(asked).expect(200)).unwrap()
}

/// Asks for a run, and returns once the box has queued it.
fn queue(test_box: &TestBox, client: &Client, unit: &Unit) -> TcpStream {
    let under_way = || claims(test_box, "pending") + claims(test_box, "running");
    let (before, asked) = (under_way(), unit.upload(client).ask(client));
    eventually("it is queued", || under_way() > before && claims(test_box, "running") == 1);
    asked
}

fn endless() -> Unit {
    Unit::script("endless", "sleep 1000")
}

#[test]
fn a_run_that_a_client_waits_for_is_published_under_what_it_read() {
    let test_box = TestBox::start();
    let [alice, bob] = untrusted(&test_box, ["alice", "bob"]);
    let unit = Unit::script("one", "cat data > $OUT_DIR/file").reads("source/data", "true");
    let padded = unit.clone().reads("source/unread", "padding");
    assert!(
        matches!(answer(padded.ask(&alice)), ExecResponse::Missing { blobs } if blobs.len() == 3)
    );

    let ExecResponse::Finished { manifest, .. } = answer(padded.upload(&alice).ask(&alice)) else {
        panic!("it did not finish");
    };
    let has = |read: &str| manifest.0.contains(&read.parse().unwrap());
    assert!(has("path:source/data") && !has("path:source/unread"));
    assert_eq!(unit.find(&bob).unwrap().text("file"), "true");
}

#[test]
fn a_run_that_fails_or_cannot_start_says_why_and_publishes_nothing() {
    for (config, reason) in [("", "oops"), (RUNS_NOTHING, "exec.local is false")] {
        let test_box = TestBox::start_with(config);
        let [alice] = untrusted(&test_box, ["alice"]);
        let answer =
            answer(Unit::script("one", "echo oops >&2; exit 3").upload(&alice).ask(&alice));
        assert!(
            matches!(&answer, ExecResponse::Failed { reason: it } if it.contains(reason)),
            "{answer:?}"
        );
        assert_eq!(test_box.status()["public_results"], 0);
    }
}

#[test]
fn a_run_cannot_be_given_a_blob_that_only_another_holds() {
    let test_box = TestBox::start();
    let [alice, mallory] = untrusted(&test_box, ["alice", "mallory"]);
    let copy = Unit::script("one", "cat data > $OUT_DIR/file");
    copy.upload(&mallory);
    let ask = || Response::read(copy.clone().reads("source/data", "secret").ask(&mallory));
    let while_nobody_holds_it = ask();
    alice.upload(b"secret");
    assert_eq!(ask(), while_nobody_holds_it);
    assert!(String::from_utf8(while_nobody_holds_it.body).unwrap().contains("missing"));
}

#[test]
fn a_right_that_lapses_while_a_run_waits_is_missed_at_staging() {
    let test_box = TestBox::start_with(&format!("{ONE_SLOT}limits.unused_seconds = 5"));
    let [alice, bob, carol] = untrusted(&test_box, ["alice", "bob", "carol"]);
    let unit = Unit::script("one", "cat data > $OUT_DIR/file").reads("source/data", "input");
    let in_the_way = queue(&test_box, &carol, &endless());
    let asked = queue(&test_box, &alice, &unit);
    // His pending claim keeps the blobs in the store.
    unit.send(&bob);
    eventually("her uploads have gone", || {
        test_box.rows(&["share", "list"]).iter().all(|share| share["holder"] != "alice")
    });
    drop(in_the_way);
    let input = BlobId::of_bytes(b"input");
    assert!(matches!(answer(asked), ExecResponse::Missing { blobs } if blobs.contains(&input)));
}

#[test]
fn principals_take_slots_in_turns_and_one_that_hangs_up_frees_its_slot() {
    let test_box = TestBox::start_with(ONE_SLOT);
    let [greedy, modest] = untrusted(&test_box, ["greedy", "modest"]);
    let mut flood = Vec::from_iter((0..4).map(|_| queue(&test_box, &greedy, &endless())));
    let asked = queue(&test_box, &modest, &Unit::script("one", ""));
    drop(flood.remove(0));
    assert!(matches!(answer(asked), ExecResponse::Finished { .. }));
    eventually("only her run has ended", || {
        (claims(&test_box, "running"), claims(&test_box, "pending")) == (1, 2)
    });
    drop(flood);
    test_box.wait();
}

#[test]
fn past_its_cap_on_runs_a_principal_is_told_when_to_ask_again() {
    let test_box = TestBox::start_with(&format!("{ONE_SLOT}limits.exec_requests = 2"));
    let [greedy, modest] = untrusted(&test_box, ["greedy", "modest"]);
    let flood = [(); 2].map(|()| queue(&test_box, &greedy, &endless()));
    let quick = Unit::script("one", "");
    let refused = Response::read(quick.upload(&greedy).ask(&greedy));
    assert!(refused.headers.contains(&"retry-after: 1".into()));
    assert!(refused.refusal(429).contains("2 runs"));

    let asked = queue(&test_box, &modest, &quick);
    drop(flood);
    assert!(matches!(answer(asked), ExecResponse::Finished { .. }));
    test_box.wait();
    assert!(matches!(answer(quick.ask(&greedy)), ExecResponse::Finished { .. }));
}

/// Reads the answer up to its next space. False if there is none within `timeout`.
fn hears_a_space(asked: &mut TcpStream, timeout: Duration) -> bool {
    asked.set_read_timeout(Some(timeout)).unwrap();
    let (mut heard, mut byte) = (Vec::new(), [0]);
    while !heard.ends_with(b"1\r\n \r\n") {
        if asked.read_exact(&mut byte).is_err() {
            return false;
        }
        heard.extend(byte);
    }
    true
}

/// It only turns a hang into a failure.
const LONG: Duration = Duration::from_secs(50);

#[test]
fn the_spaces_stop_while_a_daemon_that_the_run_needs_is_frozen() {
    let test_box = TestBox::start_with(ONE_SLOT);
    let [alice] = untrusted(&test_box, ["alice"]);
    let mut asked = queue(&test_box, &alice, &endless());
    for name in ["shippy-store", "shippy-broker", "shippy-sandbox"] {
        assert!((0..2).all(|_| hears_a_space(&mut asked, LONG)));
        let daemon = test_box.daemon(name);
        test_box.freeze(daemon);
        while hears_a_space(&mut asked, Duration::from_millis(1)) {}
        // One may have been on its way.
        let goes_on = (0..2).all(|_| hears_a_space(&mut asked, Duration::from_millis(1500)));
        kill(daemon, Signal::SIGCONT).unwrap();
        assert!(!goes_on, "the spaces go on without {name}");
    }
    assert!(hears_a_space(&mut asked, LONG));
}

#[test]
fn a_caller_hears_spaces_while_its_run_waits_in_the_queue_and_also_before_it_gets_there() {
    let test_box = TestBox::start_with(ONE_SLOT);
    let [alice, bob] = untrusted(&test_box, ["alice", "bob"]);
    let (in_the_way, unit) = (queue(&test_box, &bob, &endless()), Unit::script("one", ""));
    unit.upload(&alice);
    // It holds the request up, as a line of large ones to be parsed would.
    let helper = test_box.daemon("shippy-sandbox");
    test_box.freeze(helper);
    let mut asked = unit.ask(&alice);
    let is_heard = hears_a_space(&mut asked, LONG);
    kill(helper, Signal::SIGCONT).unwrap();
    assert!(is_heard && (0..3).all(|_| hears_a_space(&mut asked, LONG)));

    drop(in_the_way);
    let mut rest = String::new();
    asked.read_to_string(&mut rest).unwrap();
    assert!(rest.contains(r#""type":"finished""#), "{rest}");
}
