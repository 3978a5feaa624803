//! Runs that a client waits for.

use std::net::TcpStream;

use shippy_messages::http::ExecAnswer;
use shippy_unit::Digest;

use super::unit::Unit;
use super::{RUNS_NOTHING, claims, untrusted};
use crate::harness::http::{Client, Response};
use crate::harness::{TestBox, eventually};

/// The time limit only turns a hang into a failure.
const ONE_SLOT: &str = "exec.slots = 1\nlimits.run_seconds = 100\n";

fn answer(asked: TcpStream) -> ExecAnswer {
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
        matches!(answer(padded.ask(&alice)), ExecAnswer::Missing { blobs } if blobs.len() == 3)
    );

    let ExecAnswer::Finished { manifest, .. } = answer(padded.upload(&alice).ask(&alice)) else {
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
            matches!(&answer, ExecAnswer::Failed { reason: it } if it.contains(reason)),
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
    let input = Digest::of_bytes(b"input");
    assert!(matches!(answer(asked), ExecAnswer::Missing { blobs } if blobs.contains(&input)));
}

#[test]
fn principals_take_slots_in_turns_and_one_that_hangs_up_frees_its_slot() {
    let test_box = TestBox::start_with(ONE_SLOT);
    let [greedy, modest] = untrusted(&test_box, ["greedy", "modest"]);
    let mut flood = Vec::from_iter((0..4).map(|_| queue(&test_box, &greedy, &endless())));
    let asked = queue(&test_box, &modest, &Unit::script("one", ""));
    drop(flood.remove(0));
    assert!(matches!(answer(asked), ExecAnswer::Finished { .. }));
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
    assert!(matches!(answer(asked), ExecAnswer::Finished { .. }));
    test_box.wait();
    assert!(matches!(answer(quick.ask(&greedy)), ExecAnswer::Finished { .. }));
}
