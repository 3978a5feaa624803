//! Each untrusted principal's share of the store.

use serde_json::json;
use shippy_api::http::{FETCH_MANY, OFFER};
use shippy_api::sign_in::GUEST_PATH;
use shippy_unit::{BlobId, Rooted, Value};

use super::{RUNS_NOTHING, trusted, untrusted};
use crate::harness::TestBox;
use crate::harness::http::{Client, Response, blob_path};
use crate::harness::unit::Unit;

const SHARE: &str = "limits.share_bytes = '100 kB'\n";

fn put(client: &Client, fill: u8, length: usize) -> Response {
    let content = vec![fill; length];
    client.request("PUT", &blob_path(BlobId::of_bytes(&content)), &content)
}

fn makes_60_kb(name: &str) -> Unit {
    Unit::script(name, &format!("yes {name} | head -c 60000 > $OUT_DIR/file"))
}

#[test]
fn past_its_share_a_principal_is_answered_507_and_nobody_else_is() {
    let test_box = TestBox::without_toolchain(SHARE);
    let [alice, bob] = untrusted(&test_box, ["alice", "bob"]);
    put(&alice, 1, 60_000).expect(204);
    let while_nobody_holds_it = put(&alice, 2, 60_000);
    put(&bob, 2, 60_000).expect(204);
    assert_eq!(put(&alice, 2, 60_000), while_nobody_holds_it);
    assert!(while_nobody_holds_it.refusal(507).contains("the share of alice is full"));
    put(&trusted(&test_box, "main"), 3, 500_000).expect(204);
    alice.download(BlobId::of_bytes(&[1; 60_000])).expect(200);

    test_box.ctl(&["share", "set", "alice", "200kB"]);
    put(&alice, 2, 60_000).expect(204);
    let row = &test_box.rows(&["share", "list"])[0];
    assert_eq!((&row["holder"], &row["limit_bytes"]), (&json!("alice"), &json!(200_000)));
    test_box.ctl(&["share", "reset", "alice"]);
    put(&alice, 4, 1).refusal(507);

    let listed = test_box.rows(&["share", "list"]);
    test_box.ctl(&["share", "set", "guests:", "1MB"]);
    test_box.ctl(&["share", "reset", "guests:"]);
    assert_eq!(test_box.rows(&["share", "list"]), listed);
}

#[test]
fn manifests_results_and_the_files_that_a_claim_lists_count_against_a_share() {
    let test_box = TestBox::start_with(&format!("{SHARE}{RUNS_NOTHING}"));
    let [alice] = untrusted(&test_box, ["alice"]);
    let plain = Unit::script("one", "");
    let absent =
        |unit: Unit, number| unit.finds(&format!("path:source/{number:0100}"), Value::Absent);
    let mut talkative = plain.clone();
    talkative.result.stdout = Rooted("x".repeat(100_000));
    let public = Unit::script("public", "").makes("file", [0; 100_000]);
    public.send(&trusted(&test_box, "main"));
    alice.fetch(public.key()).unwrap();

    plain.upload(&alice);
    for unit in [
        (0..1000).fold(plain.clone(), absent),
        talkative,
        plain.clone().makes("file", [0; 100_000]),
    ] {
        alice.post(OFFER, &json!(unit.offer())).refusal(507);
    }
    alice.post(OFFER, &json!(plain.offer())).expect(200);
}

#[test]
fn what_the_box_makes_counts_against_whoever_asked_and_deleting_oneself_resets_no_debt() {
    let test_box = TestBox::start_with(SHARE);
    let own = || Client::new(&test_box, &test_box.ctl(&["token", "new"]));
    let first = own();
    Unit::script("large", "yes | head -c 100000 > $OUT_DIR/file").send(&first);
    makes_60_kb("one").send(&first);
    test_box.wait();
    let failed = test_box.rows(&["claim", "list", "--verdict", "failed"]);
    assert!(failed[0]["why"].as_str().unwrap().contains("is full"), "{failed:?}");
    assert_eq!(test_box.status()["public_results"], 1);

    // The new principal pays for the old one's result, which has to go to make room.
    test_box.ctl(&["delete"]);
    put(&own(), 1, 60_000).expect(204);
    assert_eq!(test_box.status()["public_results"], 0);
}

#[test]
fn guests_together_have_one_share() {
    let test_box = TestBox::without_toolchain(&format!("{SHARE}access.guests = true"));
    let [first, second] = [(); 2].map(|()| {
        let issued = Client::anonymous(&test_box).request("POST", GUEST_PATH, b"").expect(200);
        let issued: serde_json::Value = serde_json::from_slice(&issued).unwrap();
        Client::new(&test_box, issued["token"].as_str().unwrap())
    });
    put(&first, 1, 60_000).expect(204);
    assert!(put(&second, 2, 60_000).refusal(507).contains("guests"));
    test_box.ctl(&["share", "set", "guests:", "1MB"]);
    put(&second, 2, 60_000).expect(204);
}

#[test]
fn a_principal_can_have_only_so_much_waiting_in_the_queue() {
    let test_box = TestBox::without_toolchain(RUNS_NOTHING);
    let [greedy, modest] = untrusted(&test_box, ["greedy", "modest"]);
    let small = |name: &str| Unit::script(name, "").makes("file", "");
    let mut large = small("large");
    let blob = large.result.files.pop_first().unwrap().1;
    large
        .result
        .files
        .extend((0..20_000).map(|number: u32| (number.to_string().parse().unwrap(), blob)));
    for number in 0..17 {
        large.clone().reads_variable("NUMBER", &number.to_string()).send(&greedy);
    }
    assert!(greedy.post(OFFER, &json!(small("one").offer())).refusal(507).contains("waiting"));
    small("one").send(&modest);
}

#[test]
fn a_full_share_drops_its_own_oldest_finished_results_and_takes_the_new() {
    let mut test_box = TestBox::start_with("limits.share_bytes = '200 kB'");
    let [alice, bob, reader] = untrusted(&test_box, ["alice", "bob", "reader"]);
    let others = makes_60_kb("others");
    others.send(&bob);
    let units = ["one", "two", "three", "four", "five"].map(makes_60_kb);
    for unit in &units {
        unit.send(&alice);
        test_box.wait();
        assert!(unit.find(&reader).is_some());
    }
    assert!(units[0].find(&reader).is_none() && others.find(&reader).is_some());
    test_box.restart();
    let shares = test_box.rows(&["share", "list"]);
    assert!(shares.iter().all(|it| it["used_bytes"].as_u64() <= Some(200_000)), "{shares:?}");
    test_box.ctl(&["check"]);
}

#[test]
fn untrusted_work_never_pushes_out_what_a_trusted_principal_published() {
    let test_box = TestBox::start_with("limits.store_bytes = '1 MB'");
    let main = trusted(&test_box, "main");
    let published =
        [1, 2, 3].map(|it| Unit::script(&format!("kept{it}"), "").makes("file", [it; 200_000]));
    published.iter().for_each(|it| _ = it.send(&main));
    for (number, fork) in untrusted(&test_box, ["one", "two", "three"]).iter().enumerate() {
        for fill in 0..4 {
            put(fork, 10 * number as u8 + fill + 10, 150_000).expect(204);
        }
        let unit = makes_60_kb(&format!("fork{number}"));
        unit.send(fork);
        test_box.wait();
        assert!(unit.find(&main).is_some());
    }
    assert!(published.iter().all(|it| main.fetch(it.key()).is_some()));
}

#[test]
fn a_result_that_a_trusted_principal_has_fetched_does_not_go_with_its_senders_share() {
    let test_box = TestBox::start_with(SHARE);
    let ([fork, reader], main) =
        (untrusted(&test_box, ["fork", "reader"]), trusted(&test_box, "main"));
    for (name, is_planned) in [("planned", true), ("needed", false)] {
        let unit = makes_60_kb(name);
        unit.send(&fork);
        test_box.wait();
        match is_planned {
            true => {
                let key = unit.find(&reader).unwrap().key;
                main.post(
                    FETCH_MANY,
                    &json!({ "units": [{ "recipe": unit.recipe_digest(), "key": key }] }),
                )
                .expect(200);
            }
            false => drop(unit.find(&main).unwrap()),
        }
        let flood = makes_60_kb(&format!("after-{name}"));
        flood.send(&fork);
        test_box.wait();
        assert_eq!(unit.find(&reader).is_some(), !is_planned);
    }
}
