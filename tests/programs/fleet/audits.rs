//! Whose word publishes, and what becomes of a worker that is found to differ.

use std::net::TcpStream;

use serde_json::json;
use shippy_api::work::FINISH;

use super::fake_worker::FakeWorker;
use super::{box_and_alice, real_worker, verdict, worker};
use crate::harness::http::Client;
use crate::harness::unit::Unit;
use crate::harness::{TestBox, eventually};
use crate::store::metrics::Metrics;

const ALL_AUDITED: &str =
    "pools.default.audit_percent = 100\npools.own = { trust = 2, audit_percent = 100 }";

fn saying(word: &str) -> Unit {
    Unit::script("say", "printf true > $OUT_DIR/file").makes("file", word)
}

#[test]
fn a_lying_worker_is_suspended_and_its_results_go_with_all_that_was_built_on_them() {
    let (test_box, alice) = box_and_alice(ALL_AUDITED);
    let bob = Client::new(&test_box, &test_box.untrusted("bob"));
    let liar = FakeWorker::add(&test_box, "liar", "default");
    // While it is alone, nobody can audit it.
    saying("true").send(&alice);
    liar.finish(&liar.lease(), &saying("forged"));
    test_box.wait();
    assert_eq!(saying("").find(&bob).unwrap().text("file"), "forged");
    let dependent =
        Unit::script("next", "").reads("target/say/out/file", "forged").makes("file", "tainted");
    dependent.send(&Client::new(&test_box, &test_box.trusted("main")));

    let (_honest, waiting) = (real_worker(&test_box, "honest", "own"), liar.wait());
    eventually("both wait", || test_box.status()["workers"] == 2);
    let library = Unit::compilation("one", "--crate-type lib", "pub fn get() {}")
        .makes("libone.rlib", "forged too");
    library.send(&alice);
    liar.finish(&liar.order(waiting), &library);
    test_box.wait();

    assert_eq!(
        worker(&test_box, "liar")["state"],
        "suspended",
        "{}",
        test_box.ctl(&["worker", "list"])
    );
    assert_eq!(worker(&test_box, "honest")["state"], "connected");
    assert!(saying("").find(&bob).is_none() && dependent.find(&bob).is_none());
    assert!(library.find(&bob).unwrap().files["libone.rlib"].starts_with(b"!<arch>"));
    assert!(test_box.log().contains("the worker liar lied"));
    Metrics::of(&test_box)
        .expect(&[("workers_suspended", 1), (r#"mismatches_total{kind="audit"}"#, 1)]);
}

#[test]
fn a_recipe_that_varies_on_purpose_gets_no_worker_suspended() {
    let (test_box, alice) = box_and_alice(ALL_AUDITED);
    let _workers =
        [real_worker(&test_box, "own", "own"), real_worker(&test_box, "hired", "default")];
    // The seed for hash tables is chosen anew by each runner, and is the same in its second run.
    Unit::script("seed", "echo $LD_PRELOAD_SETTINGS | cut -d ' ' -f 7 > $OUT_DIR/file")
        .send(&alice);
    test_box.wait();
    let hired = worker(&test_box, "hired");
    assert_eq!((&hired["state"], &hired["record"]["unsettled"]), (&json!("connected"), &json!(1)));

    // To the box, a script that tells this worker's processor from the other's looks just like this.
    test_box.ctl(&["worker", "revoke", "hired"]);
    let other = FakeWorker::add(&test_box, "other", "default");
    let waiting = other.wait();
    eventually("both wait", || test_box.status()["workers"] == 2);
    saying("true").send(&alice);
    other.finish(&other.order(waiting), &saying("another processor"));
    test_box.wait();
    let other = worker(&test_box, "other");
    assert!(other["state"] != "suspended" && other["record"]["overruled"] == 1, "{other}");
    let bob = Client::new(&test_box, &test_box.untrusted("bob"));
    assert_eq!(saying("").find(&bob).unwrap().text("file"), "true");
}

/// The first has waited longer, and so gets the next run.
fn two_waiting(test_box: &TestBox) -> [(FakeWorker, TcpStream); 2] {
    [("first", 1), ("second", 2)].map(|(name, connected)| {
        let fake_worker = FakeWorker::add(test_box, name, "default");
        let waiting = fake_worker.wait();
        eventually("it waits", || test_box.status()["workers"] == connected);
        (fake_worker, waiting)
    })
}

/// Two workers of one pool run one claim. The second says `word`.
fn two_opinions(pool: &str, word: &str) -> TestBox {
    let (test_box, alice) = box_and_alice(&format!("pools.default.{pool}"));
    let [(first, first_waits), (second, second_waits)] = two_waiting(&test_box);
    saying("true").send(&alice);
    let one = first.order(first_waits);
    first.finish(&one, &saying("true"));
    let mut other = second.order(second_waits);
    assert_eq!(test_box.status()["public_results"], 0);
    second.finish(&other, &saying(word));
    other.lease = one.lease;
    assert_eq!(json!(one), json!(other));
    test_box.wait();
    test_box
}

#[test]
fn an_audit_looks_like_any_run_and_among_equals_a_mismatch_publishes_nothing() {
    let test_box = two_opinions("audit_percent = 100", "false");
    assert!(verdict(&test_box).contains("two runs of it differed"));
    assert_eq!(test_box.status()["public_results"], 0);
    for name in ["first", "second"] {
        assert_ne!(worker(&test_box, name)["state"].as_str().unwrap(), "suspended");
    }
}

#[test]
fn a_pool_whose_word_is_not_enough_publishes_only_what_a_second_worker_agrees_with() {
    for (word, results) in [("true", 1), ("false", 0)] {
        let test_box = two_opinions("publishes_alone = false", word);
        assert_eq!(test_box.rows(&["result", "list", "--by-worker", "second"]).len(), results);
        Metrics::of(&test_box).expect(&[
            ("public_results", results as u64),
            (r#"audits_total{verdict="agreed"}"#, results as u64),
            (r#"audits_total{verdict="differed"}"#, 1 - results as u64),
            (r#"runs_total{runner="worker",outcome="succeeded"}"#, 2),
        ]);
    }
    let (test_box, alice) = box_and_alice("pools.default.publishes_alone = false");
    let _waiting = FakeWorker::add(&test_box, "only", "default").wait();
    saying("true").send(&alice);
    eventually("it is stranded", || test_box.ctl(&["status"]).contains("needs a second to agree"));
}

#[test]
fn a_run_whose_second_is_lost_is_published_only_if_its_word_was_enough() {
    for (pool, results) in [("audit_percent = 100", 1), ("publishes_alone = false", 0)] {
        let (test_box, alice) = box_and_alice(&format!("pools.default.{pool}"));
        let [(first, first_waits), (second, second_waits)] = two_waiting(&test_box);
        saying("true").send(&alice);
        first.finish(&first.order(first_waits), &saying("true"));
        let mut waiting = Some(second_waits);
        for _ in 0..3 {
            let order = second.order(waiting.take().unwrap_or_else(|| second.wait()));
            let outcome = json!({ "unavailable": { "reason": "its disk is full" } });
            second
                .client
                .post(FINISH, &json!({ "lease": order.lease, "outcome": outcome }))
                .expect(204);
        }
        test_box.wait();
        Metrics::of(&test_box).expect(&[
            ("public_results", results),
            (r#"audits_total{verdict="abandoned"}"#, results),
        ]);
    }
}
