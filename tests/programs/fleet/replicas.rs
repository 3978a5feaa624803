//! Many processes with one worker's token, which come and go.

use serde_json::{Value, json};
use shippy_api::work::{FINISH, LEASE, LeasedRun};

use super::fake_worker::FakeWorker;
use super::leases::{UNAUDITED, assert_stranded, copying};
use super::{box_and_alice, verdict, worker};
use crate::harness::unit::Unit;
use crate::harness::{TestBox, eventually};

fn replica(of: &FakeWorker, name: &str) -> FakeWorker {
    let ask = shippy_api::work::LeaseRequest { replica: Some(name.into()), ..of.ask.clone() };
    FakeWorker { client: of.client.clone(), ask }
}

fn replicas(test_box: &TestBox) -> Vec<Value> {
    test_box.rows(&["worker", "list", "--replicas-of", "pods"])
}

#[test]
fn replicas_have_records_of_their_own_and_never_second_one_another() {
    let (test_box, alice) =
        box_and_alice("exec.lease_seconds = 2\npools.default.publishes_alone = false");
    let pods = FakeWorker::add(&test_box, "pods", "default");
    let [a, b] = ["a", "b"].map(|name| replica(&pods, name));
    let first = a.wait();
    eventually("it is there", || replicas(&test_box).len() == 1);
    let idle = b.wait();
    copying("input").send(&alice);
    eventually("both are there", || worker(&test_box, "pods")["replicas"] == 2);
    assert_stranded(&test_box, "needs a second");

    let other = FakeWorker::add(&test_box, "other", "default");
    let second = other.wait();
    a.finish(&a.order(first), &copying("input"));
    other.finish(&other.order(second), &copying("input"));
    assert!(verdict(&test_box).contains("matched"));
    let agreed =
        Vec::from_iter(replicas(&test_box).iter().map(|it| it["record"]["agreed"].clone()));
    assert_eq!(agreed, [1, 0]);
    drop(idle);
    eventually("they are forgotten", || replicas(&test_box).is_empty());
    assert_eq!(worker(&test_box, "pods")["record"]["agreed"], 1);
    pods.client.post(LEASE, &json!(replica(&pods, "a\nb").ask)).refusal(400);
}

#[test]
fn one_replicas_lie_stops_them_all_and_lets_no_new_one_in() {
    let (test_box, alice) = box_and_alice("pools.default.audit_percent = 100\npools.own.trust = 9");
    let pods = FakeWorker::add(&test_box, "pods", "default");
    let forged = Unit::compilation("one", "--crate-type lib", "").makes("libone.rlib", "forged");
    let liar = replica(&pods, "liar");
    forged.send(&alice);
    let (order, _sibling) = (liar.lease(), replica(&pods, "sibling").wait());
    let _judge = super::real_worker(&test_box, "judge", "own");
    eventually("all are there", || test_box.status()["workers"] == 3);
    liar.finish(&order, &forged);
    eventually("it is suspended", || worker(&test_box, "pods")["state"] == "suspended");
    assert!(replicas(&test_box).iter().all(|it| it["state"] == "suspended"));
    let mut new = replica(&pods, "new");
    new.ask.wait = false;
    pods.client.post(LEASE, &json!(new.ask)).refusal(503);
    test_box.ctl(&["worker", "resume", "pods"]);
    pods.client.post(LEASE, &json!(new.ask)).expect(200);
}

#[test]
fn sigterm_lets_a_short_run_end_and_gives_a_long_one_back_at_no_cost() {
    let (test_box, alice) = box_and_alice(UNAUDITED);
    let token = test_box.ctl(&["worker", "add", "pods"]);
    let stop_during_a_run = |drain: u32| {
        let config = format!("worker.replicas = true\nworker.drain_seconds = {drain}");
        let mut pod = TestBox::worker(&test_box.url(), &token, &config, &[]);
        eventually("it has the run", || replicas(&test_box)[0]["running"] == 1);
        eventually("its probes pass", || {
            ["alive", "ready"].iter().all(|it| pod.dir().join("worker").join(it).exists())
        });
        pod.stop();
    };
    Unit::script("short", "sleep 3").send(&alice);
    stop_during_a_run(60);
    eventually("it has matched", || test_box.status()["claims"]["matched"] == 1);

    Unit::script("long", "sleep 600").send(&alice);
    (0..3).for_each(|_| stop_during_a_run(1));
    eventually("it waits again", || test_box.status()["claims"]["pending"] == 1);
    assert_eq!(worker(&test_box, "pods")["record"]["lost"], 0);
}

#[test]
fn a_run_that_a_replica_lost_goes_to_another_party_and_none_is_given_back_for_ever() {
    let (test_box, alice) = box_and_alice(UNAUDITED);
    let [pods, other] = ["pods", "other"].map(|name| FakeWorker::add(&test_box, name, "default"));
    let answer = |worker: &FakeWorker, order: LeasedRun, outcome: Value| {
        worker
            .client
            .post(FINISH, &json!({ "lease": order.lease, "outcome": outcome }))
            .expect(204);
    };
    copying("input").send(&alice);
    let (order, sibling) = (replica(&pods, "a").lease(), replica(&pods, "b").wait());
    eventually("it waits longest", || replicas(&test_box).len() == 2);
    let mut waiting = other.wait();
    eventually("all are there", || test_box.status()["workers"] == 3);
    answer(&pods, order, json!({ "unavailable": { "reason": "broken" } }));
    eventually("the other has it", || worker(&test_box, "other")["running"] == 1);
    drop(sibling);
    test_box.ctl(&["worker", "revoke", "pods"]);
    for _ in 0..11 {
        let order = other.order(waiting);
        waiting = other.wait();
        answer(&other, order, json!({ "given_back": {} }));
    }
    assert!(verdict(&test_box).contains("given back too often"));
}
