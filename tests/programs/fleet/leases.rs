//! What a worker is given, and what becomes of a run that it does not finish.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use shippy_api::http::{ExecResponse, LOOKUP};
use shippy_api::work::{HEARTBEAT, LEASE, LeasedRun};
use shippy_unit::{Blob, BlobId, Digest, ImageId, Value};

use super::fake_worker::FakeWorker;
use super::{box_and_alice, verdict, worker};
use crate::harness::http::{Client, Response};
use crate::harness::unit::Unit;
use crate::harness::{TestBox, eventually};
use crate::store::metrics::Metrics;

pub const UNAUDITED: &str = "pools.default.audit_percent = 0\n";

pub fn copying(data: &str) -> Unit {
    Unit::script("copy", "cat data > $OUT_DIR/file").reads("source/data", data).makes("file", data)
}

/// Returns the path of the blob's file, which keeps its inode and its owner.
fn damage_in_place(test_box: &TestBox, content: &str) -> std::path::PathBuf {
    let stored = test_box.blob_file(content);
    std::fs::set_permissions(&stored, PermissionsExt::from_mode(0o644)).unwrap();
    std::fs::write(&stored, "rotten").unwrap();
    stored
}

#[test]
fn a_worker_sees_only_the_inputs_of_its_own_leases_while_they_last() {
    let (test_box, alice) = box_and_alice(UNAUDITED);
    let [one, other] = ["one", "other"].map(|name| FakeWorker::add(&test_box, name, "default"));
    alice.upload(b"unrelated");
    copying("input").send(&alice);
    let order = one.lease();
    assert!(!json!(order).to_string().contains("alice"));

    assert_eq!(one.file("GET", &order, "input").expect(200), b"input");
    one.file("GET", &order, "unrelated").refusal(404);
    other.file("GET", &order, "input").refusal(404);
    other.file("PUT", &order, "planted").refusal(404);
    other.only_say(&order, &copying("input")).refusal(404);
    one.client.download(BlobId::of_bytes(b"input")).refusal(403);
    one.client.post(LOOKUP, &json!({ "recipe": order.lease })).refusal(403);
    alice.post(LEASE, &json!(one.ask)).refusal(403);

    one.finish(&order, &copying("input"));
    one.file("GET", &order, "input").refusal(404);
    assert!(verdict(&test_box).contains("matched"));
    assert_eq!(test_box.rows(&["result", "list", "--by-worker", "one"]).len(), 1);
}

#[test]
fn a_worker_cannot_publish_a_blob_by_naming_it() {
    let (test_box, alice) = box_and_alice(UNAUDITED);
    let thief = FakeWorker::add(&test_box, "thief", "default");
    alice.upload(b"private");
    copying("input").send(&alice);
    for _ in 0..3 {
        thief.only_say(&thief.lease(), &copying("input").makes("file", "private")).expect(204);
    }
    assert!(verdict(&test_box).contains("did not send an output"));
    assert_eq!(test_box.status()["public_results"], 0);
}

#[test]
fn a_worker_need_not_send_what_the_claim_came_with_and_is_not_told_its_digest() {
    let (test_box, alice) = box_and_alice(UNAUDITED);
    let worker = FakeWorker::add(&test_box, "worker", "default");
    let claimed = copying("input").makes("same", "as claimed").makes("other", "a lie");
    claimed.send(&alice);
    let (order, digest) = (worker.lease(), BlobId::of_bytes(b"as claimed"));
    assert!(order.held_outputs.contains(&LeasedRun::hint_of(&digest)));
    assert!(!json!(order).to_string().contains(&digest.to_string()));
    worker.file("GET", &order, "as claimed").refusal(404);

    worker.file("PUT", &order, "the truth").expect(204);
    let made = claimed.makes("other", "the truth");
    worker.only_say(&order, &made).expect(204);
    assert!(verdict(&test_box).contains("differed"));
    let served = made.find(&Client::new(&test_box, &test_box.untrusted("bob"))).unwrap();
    assert_eq!([served.text("same"), served.text("other")], ["as claimed", "the truth"]);
    assert_eq!(test_box.dir().join("store/incoming").read_dir().unwrap().count(), 0);
}

#[test]
fn a_worker_gets_no_hint_of_an_output_that_may_hold_what_it_is_not_given() {
    let (test_box, alice) = box_and_alice(UNAUDITED);
    let worker = FakeWorker::add(&test_box, "worker", "default");
    let opaque = Value::Opaque(Digest::of_bytes(b""));
    let header = Value::File(Blob { digest: BlobId::of_bytes(b""), executable: false });
    for (read, value) in [
        ("circumstances:", opaque.clone()),
        ("location:source", opaque),
        ("path:machine/usr/local/include/own.h", header),
    ] {
        copying(read).finds(read, value).send(&alice);
        let order = worker.lease();
        assert!(order.held_outputs.is_empty(), "{read}");
        worker.finish(&order, &copying(read));
    }

    copying("input").reads_variable("PIN", "4711").send(&alice);
    let given = worker.lease();
    worker.finish(&given, &copying("input"));
    let dropped = worker.lease();
    assert_eq!([given, dropped].map(|it| it.held_outputs.len()), [1, 0]);
}

#[test]
fn publishing_does_not_put_a_damaged_copy_back_over_a_mended_one() {
    let (test_box, alice) = box_and_alice(UNAUDITED);
    let worker = FakeWorker::add(&test_box, "worker", "default");
    let claimed = copying("input").makes("made", "sound");
    claimed.send(&alice);
    let order = worker.lease();
    let stored = damage_in_place(&test_box, "sound");
    alice.upload(b"sound");

    worker.only_say(&order, &claimed).expect(204);
    assert!(verdict(&test_box).contains("matched"));
    assert_eq!(std::fs::read(stored).unwrap(), b"sound");
}

#[test]
fn a_worker_is_asked_for_an_output_whose_claimed_copy_is_damaged() {
    let (test_box, alice) = box_and_alice(UNAUDITED);
    let worker = FakeWorker::add(&test_box, "worker", "default");
    let (claimed, digest) = (copying("input").makes("made", "sound"), BlobId::of_bytes(b"sound"));
    claimed.send(&alice);
    let stored = damage_in_place(&test_box, "sound");

    let order = worker.lease();
    assert!(!order.held_outputs.contains(&LeasedRun::hint_of(&digest)));
    worker.finish(&order, &claimed);
    assert!(verdict(&test_box).contains("matched"));
    assert_eq!(std::fs::read(stored).unwrap(), b"sound");
}

#[test]
fn a_silent_worker_loses_its_run_and_its_late_answer_is_refused() {
    let (test_box, alice) = box_and_alice(&format!("exec.lease_seconds = 3\n{UNAUDITED}"));
    let [late, prompt] = ["late", "prompt"].map(|name| FakeWorker::add(&test_box, name, "default"));
    copying("true").send(&alice);
    let lost = late.lease();
    for _ in 0..20 {
        late.client.post(HEARTBEAT, &json!({ "lease": lost.lease })).expect(204);
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    late.file("PUT", &lost, "stale").expect(204);

    let again = prompt.lease();
    late.only_say(&lost, &copying("true").makes("file", "stale")).refusal(404);
    prompt.finish(&again, &copying("true"));
    assert!(verdict(&test_box).contains("matched") && !test_box.holds("stale"));
    assert_eq!(worker(&test_box, "late")["record"]["lost"], 1);
}

#[test]
fn a_run_that_keeps_killing_workers_is_given_up() {
    let (test_box, alice) = box_and_alice("exec.lease_seconds = 1");
    copying("poison").send(&alice);
    for name in ["one", "two", "three"] {
        FakeWorker::add(&test_box, name, "default").lease();
    }
    assert!(verdict(&test_box).contains("workers lost it 3 times"));
    Metrics::of(&test_box).expect(&[(r#"runs_total{runner="worker",outcome="lost"}"#, 3)]);
}

#[track_caller]
pub fn assert_stranded(test_box: &TestBox, why: &str) {
    let is_said =
        || test_box.status()["stranded"][0]["why"].as_str().is_some_and(|it| it.contains(why));
    eventually(why, is_said);
    assert!(test_box.ctl(&["status"]).contains("1 of alice"));
}

#[test]
fn a_run_waits_for_a_worker_that_may_see_it_and_matches_and_the_status_says_why() {
    let (test_box, alice) = {
        let image = TestBox::without_toolchain("").status()["image"].clone();
        box_and_alice(&format!("exec.image = {image}\npools.own.sees = ['bob']\n{UNAUDITED}"))
    };
    copying("true").send(&alice);
    assert_stranded(&test_box, "No worker is connected");
    let answer = serde_json::from_slice(&Response::read(copying("true").ask(&alice)).expect(200));
    assert!(
        matches!(answer.unwrap(), ExecResponse::Failed { reason } if reason.ends_with("recipes. No worker is connected."))
    );

    let [mut foreign, mut bare] =
        ["foreign", "bare"].map(|name| FakeWorker::add(&test_box, name, "default"));
    foreign.ask.image = ImageId::of_bytes(b"another image");
    bare.ask
        .toolchains
        .as_mut()
        .unwrap()
        .values_mut()
        .for_each(|components| *components = Digest([1; 32]));
    let _waiting = [foreign.wait(), bare.wait()];
    for (name, why) in [("foreign", "system image"), ("bare", "toolchains")] {
        eventually(why, || worker(&test_box, name)["why"].to_string().contains(why));
    }
    assert_stranded(&test_box, "No connected worker takes work");

    let private = FakeWorker::add(&test_box, "private", "own");
    let waiting = private.wait();
    assert_stranded(&test_box, "pool that may see");
    // Hers is older, and is passed over.
    copying("bob's").send(&Client::new(&test_box, &test_box.untrusted("bob")));
    private.file("GET", &private.order(waiting), "bob's").expect(200);
    FakeWorker::add(&test_box, "able", "default").lease();
}

#[test]
fn a_drained_worker_finishes_its_run_and_a_revoked_one_loses_it() {
    let (mut test_box, alice) = box_and_alice(UNAUDITED);
    let fake_worker = FakeWorker::add(&test_box, "one", "default");
    for data in ["first", "second"] {
        copying(data).send(&alice);
    }
    let order = fake_worker.lease();
    test_box.ctl(&["worker", "drain", "one"]);
    // At once, though it has not asked again.
    assert!(test_box.ctl(&["status"]).contains("No connected worker takes work"));
    fake_worker.finish(&order, &copying("first"));
    eventually("it is published", || test_box.status()["claims"]["matched"] == 1);
    test_box.restart();
    let waiting = fake_worker.wait();
    assert_stranded(&test_box, "No connected worker takes work");
    assert_eq!(worker(&test_box, "one")["state"], "drained");

    test_box.ctl(&["worker", "resume", "one"]);
    let order = fake_worker.order(waiting);
    test_box.ctl(&["worker", "revoke", "one"]);
    fake_worker.file("GET", &order, "second").refusal(401);
    assert_stranded(&test_box, "No worker is connected");
    for wrong in [&["worker", "revoke", "alice"][..], &["worker", "add", "two", "--pool", "none"]] {
        assert_eq!(test_box.ctl_command(wrong).output().unwrap().status.code(), Some(5));
    }
}
