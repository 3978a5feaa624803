//! What an offer becomes, before any run.

use serde_json::json;
use shippy_api::http::{LOOKUP, OFFER, OfferResponse};
use shippy_unit::{BlobId, Rooted, Value};

use super::{RUNS_NOTHING, claims, trusted, untrusted};
use crate::harness::TestBox;
use crate::harness::unit::Unit;

#[test]
fn a_claim_is_returned_to_its_sender_alone() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let [alice, bob] = untrusted(&test_box, ["alice", "bob"]);
    let unit = Unit::script("one", "").makes("file", "alice's");
    assert_eq!(unit.send(&alice), OfferResponse::Claimed);

    assert_eq!(unit.find(&alice).unwrap().text("file"), "alice's");
    for other in [bob, trusted(&test_box, "main")] {
        assert!(other.lookup(unit.recipe_digest()).is_empty());
        assert_eq!(other.fetch(unit.key()), None);
        other.download(BlobId::of_bytes(b"alice's")).refusal(404);
    }
}

#[test]
fn a_claim_does_not_block_its_key_and_its_sender_keeps_it() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let [mallory, bob] = untrusted(&test_box, ["mallory", "bob"]);
    let unit = Unit::script("one", "");
    unit.clone().makes("file", "forged").send(&mallory);
    unit.clone().makes("file", "true").send(&trusted(&test_box, "main"));

    assert_eq!(unit.find(&bob).unwrap().text("file"), "true");
    assert_eq!(unit.find(&mallory).unwrap().text("file"), "forged");
}

#[test]
fn a_trusted_result_is_public_as_sent_without_its_inputs_and_the_first_one_stays() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let (main, [bob]) = (trusted(&test_box, "main"), untrusted(&test_box, ["bob"]));
    let mut first = Unit::script("one", "").reads("source/file", "input").makes("file", "first");
    // Too long for one message between the daemons, and not ASCII.
    first.result.stderr = Rooted("é\n".repeat(50_000));
    let blobs = vec![BlobId::of_bytes(b"first")];
    assert_eq!(main.offer(&first.offer()), OfferResponse::Missing { blobs });
    assert_eq!(bob.fetch(first.key()), None);
    assert_eq!(first.send(&main), OfferResponse::Published);
    first.clone().makes("file", "second").send(&trusted(&test_box, "release"));

    assert_eq!(first.find(&bob).unwrap().result, first.result);
    assert!(first.reads("source/file", "edited").find(&bob).is_none());
    assert_eq!(
        (claims(&test_box, "pending"), &test_box.status()["public_results"]),
        (0, &json!(1))
    );
}

#[test]
fn a_look_up_shows_names_and_hints_but_no_value_or_key() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let (main, [bob]) = (trusted(&test_box, "main"), untrusted(&test_box, ["bob"]));
    let unit = Unit::script("one", "").reads_variable("FLAVOUR", "mint");
    unit.send(&main);

    let answer = bob.post(LOOKUP, &json!({ "recipe": unit.recipe_digest() })).expect(200);
    let candidate =
        json!({ "manifest": ["variable:FLAVOUR", "preloads:"], "hints": [unit.key().hint()] });
    let answer: serde_json::Value = serde_json::from_slice(&answer).unwrap();
    assert_eq!(answer, json!({ "candidates": [candidate] }));
}

#[test]
fn the_same_claim_twice_is_kept_once_and_another_result_replaces_it() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let [alice] = untrusted(&test_box, ["alice"]);
    let unit = Unit::script("one", "").makes("file", "first");
    assert_eq!(
        [unit.send(&alice), unit.send(&alice)],
        [OfferResponse::Claimed, OfferResponse::Claimed]
    );
    assert_eq!(claims(&test_box, "pending"), 1);

    unit.clone().makes("file", "second").send(&alice);
    assert_eq!(unit.find(&alice).unwrap().text("file"), "second");
    assert_eq!(alice.lookup(unit.recipe_digest())[0].hints.len(), 1);
}

#[test]
fn a_principal_pushes_out_only_its_own_older_manifests_and_hints() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let [modest, busy] = ["modest", "busy"].map(|name| trusted(&test_box, name));
    let [alice] = untrusted(&test_box, ["alice"]);
    let unit =
        |name: &str, value: usize| Unit::script("one", "").reads_variable(name, &value.to_string());
    unit("OWN", 0).send(&alice);
    unit("SHARED", 0).send(&modest);
    for number in 0..20 {
        unit(&format!("NAME{number}"), 0).send(&busy);
    }
    for number in 1..=70 {
        unit("SHARED", number).send(&busy);
    }

    let found = alice.lookup(unit("OWN", 0).recipe_digest());
    let names = found.iter().map(|candidate| candidate.manifest.0.first().unwrap().to_string());
    let newest_first = (5..20).rev().map(|number| format!("NAME{number}"));
    let expected = ["OWN".into(), "SHARED".into()].into_iter().chain(newest_first);
    assert_eq!(Vec::from_iter(names), Vec::from_iter(expected.map(|it| format!("variable:{it}"))));
    let hints = (7..=70).rev().chain([0]).map(|number| unit("SHARED", number).key().hint());
    assert_eq!(found[1].hints, Vec::from_iter(hints));
}

#[test]
fn a_crowd_of_principals_shares_a_bounded_answer_equally() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let unit = |sender, number| {
        Unit::script("one", "").finds(&format!("variable:S{sender}_{number}"), Value::Absent)
    };
    let senders: Vec<_> = (0..9).map(|sender| trusted(&test_box, &format!("ci{sender}"))).collect();
    for (sender, client) in senders.iter().enumerate() {
        (0..16).for_each(|number| drop(unit(sender, number).send(client)));
    }
    let found = senders[0].lookup(unit(0, 0).recipe_digest());
    assert_eq!(found.len(), 128 / 9 * 9);
    for sender in 0..9 {
        assert!(found.iter().any(|it| it.hints == [unit(sender, 15).key().hint()]));
    }
}

#[test]
fn an_offer_whose_paths_climb_or_leave_the_target_directory_is_refused() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let unit = Unit::script("one", "").reads("source/input", "input").makes("made", "output");
    let honest = json!(unit.offer()).to_string();
    let [alice] = untrusted(&test_box, ["alice"]);
    for sender in [alice, trusted(&test_box, "main")] {
        for (from, to, complaint) in [
            (r#""made""#, r#""../made""#, "climbs"),
            (r#""made""#, r#""/made""#, "absolute"),
            ("source/input", "source/../input", "climbs"),
            ("<~target~>/one/out", "<~target~>/../out", "outside the target directory"),
            ("<~target~>/one/out", "<~source~>/out", "outside the target directory"),
            ("source/input", "home/input", "outside the checkout"),
            ("path:source/input", "variable:SHIPPY_TOKEN", "cannot be in a manifest"),
        ] {
            let forged = honest.replace(from, to);
            let msg = sender.request("POST", OFFER, forged.as_bytes()).refusal(400);
            assert!(msg.contains(complaint), "{to}: {msg}");
        }
    }
}

#[test]
fn an_offer_that_no_run_could_be_given_is_refused() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let (script, library) = (Unit::script("one", ""), Unit::compilation("one", "", ""));
    let link = Value::Link(Rooted("<~target~>".into()));
    let [alice] = untrusted(&test_box, ["alice"]);
    for sender in [alice, trusted(&test_box, "main")] {
        for (unit, complaint) in [
            (script.clone().reads("target/one/out/planted", ""), "where an output goes"),
            (library.clone().reads("target/deps/libone.rlib", ""), "where an output goes"),
            (library.clone().makes("libother.rlib", ""), "not one of this unit's outputs"),
            (script.clone().reads_variable("DEPLOY_TOKEN", "x"), "named like a secret"),
            (script.clone().reads("source/.env", "x"), "may hold secrets"),
            (script.clone().reads_variable("LD_PRELOAD", "x"), "LD_PRELOAD"),
            (
                script
                    .clone()
                    .finds("path:source/link", link.clone())
                    .reads("source/link/file", ""),
                "two different things",
            ),
        ] {
            let msg = sender.post(OFFER, &json!(unit.offer())).refusal(400);
            assert!(msg.contains(complaint), "{msg}");
        }
    }
}

#[test]
fn waiting_on_a_box_that_runs_nothing_says_so() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    test_box.wait();
    Unit::script("one", "").send(&untrusted(&test_box, ["alice"])[0]);
    let output = test_box.ctl_command(&["wait"]).output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("exec.local is false"));
}
