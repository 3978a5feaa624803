//! Blobs whose files have changed under the store.

use std::fs::{self, File};
use std::time::SystemTime;

use serde_json::json;
use shippy_api::http::{OfferResponse, RECHECK};
use shippy_unit::BlobId;

use super::{RUNS_NOTHING, claims, trusted, untrusted};
use crate::harness::TestBox;
use crate::harness::damage::Damage;
use crate::harness::http::Response;
use crate::harness::unit::Unit;

#[test]
fn a_damaged_blob_is_dropped_and_its_result_is_served_again_after_the_next_upload() {
    let test_box = TestBox::without_toolchain("");
    let (main, [bob]) = (trusted(&test_box, "main"), untrusted(&test_box, ["bob"]));
    for (count, damage) in (1..).zip(Damage::ALL) {
        let content = format!("what is {damage:?}");
        let (unit, blob) = (
            Unit::script(&format!("unit{count}"), "")
                .makes("file", &content)
                .makes("other", "sound"),
            BlobId::of_bytes(content.as_bytes()),
        );
        unit.send(&main);
        damage.apply_to(&test_box.blob_file(&content));
        bob.fetch(unit.key()).unwrap();
        if let Damage::Flipped = damage {
            bob.post(RECHECK, &json!({ "blob": blob })).expect(204);
        }
        bob.download(blob).refusal(404);
        assert!(bob.fetch(unit.key()).is_none() && test_box.passes_check());
        assert_eq!(test_box.status()["activity"]["damaged_blobs"], count);

        assert_eq!(main.offer(&unit.offer()), OfferResponse::Missing { blobs: vec![blob] });
        main.upload(content.as_bytes());
        assert_eq!(unit.find(&bob).unwrap().text("file"), content);
    }
}

#[test]
fn a_result_that_has_lost_a_file_gives_way_to_another_under_its_key() {
    let test_box = TestBox::without_toolchain("");
    let main = trusted(&test_box, "main");
    let [first, second] =
        ["first", "second"].map(|it| Unit::script("varies", "").makes("file", it));
    first.send(&main);
    Damage::CutShort.apply_to(&test_box.blob_file("first"));
    main.download(BlobId::of_bytes(b"first")).refusal(404);
    second.send(&main);
    assert_eq!(second.find(&main).unwrap().text("file"), "second");
}

#[test]
fn a_complaint_drops_no_sound_blob_and_shows_nothing_of_anothers() {
    let test_box = TestBox::without_toolchain("");
    let [alice, mallory] = untrusted(&test_box, ["alice", "mallory"]);
    let held = alice.upload(b"held");
    let [of_held, of_unheld] =
        [held, BlobId::of_bytes(b"none")].map(|it| mallory.post(RECHECK, &json!({ "blob": it })));
    assert_eq!((of_held.status, &of_held), (404, &of_unheld));
    alice.post(RECHECK, &json!({ "blob": held })).expect(204);
    // As after a restore that keeps no times.
    File::open(test_box.blob_file("held")).unwrap().set_modified(SystemTime::now()).unwrap();
    assert_eq!(alice.download(held).expect(200), b"held");
}

#[test]
fn an_empty_blob_that_is_missing_is_made_again() {
    let test_box = TestBox::without_toolchain("");
    let [alice] = untrusted(&test_box, ["alice"]);
    let empty = alice.upload(b"");
    fs::remove_file(test_box.blob_file("")).unwrap();
    assert_eq!(alice.download(empty).expect(200), b"");
}

fn copying(name: &str, input: &str) -> Unit {
    Unit::script(name, "cat data > $OUT_DIR/file")
        .reads("source/data", input)
        .makes("file", "claimed")
}

#[test]
fn no_claim_is_run_on_a_damaged_input_and_it_runs_once_it_is_sent_again() {
    let mut test_box = TestBox::start_with(RUNS_NOTHING);
    let [alice, bob] = untrusted(&test_box, ["alice", "bob"]);
    let inputs = Damage::ALL.map(|damage| format!("{damage:?}"));
    for (damage, input) in Damage::ALL.into_iter().zip(&inputs) {
        copying(input, input).send(&alice);
        damage.apply_to(&test_box.blob_file(input));
    }
    test_box.configure("");
    test_box.restart();
    test_box.wait();
    assert_eq!((&test_box.status()["public_results"], claims(&test_box, "failed")), (&0.into(), 0));
    assert_eq!(test_box.rows(&["claim", "list"]).len(), 0);

    for input in &inputs {
        copying(input, input).send(&alice);
        test_box.wait();
        assert_eq!(copying(input, input).find(&bob).unwrap().text("file"), input);
    }
}

#[test]
fn a_run_that_a_client_waits_for_gets_no_damaged_input_or_program() {
    let test_box = TestBox::start();
    let [alice] = untrusted(&test_box, ["alice"]);
    let run =
        |unit: &Unit| String::from_utf8(Response::read(unit.ask(&alice)).expect(200)).unwrap();
    let unit = copying("one", "sound");
    unit.upload(&alice);
    Damage::Flipped.apply_to(&test_box.blob_file("sound"));
    assert!(run(&unit).contains("failed") && run(&unit).contains("missing"));
    alice.upload(b"sound");
    assert!(run(&unit).contains("finished"));

    // A program is staged from an executable copy of its blob.
    let copy = test_box.dir().join("store/executables").read_dir().unwrap().next().unwrap();
    Damage::Flipped.apply_to(&copy.unwrap().path());
    let other = copying("one", "other");
    alice.upload(b"other");
    assert!(run(&other).contains("finished"));
    assert_eq!(other.find(&alice).unwrap().text("file"), "other");
}
