//! The routes for fetching ahead give nobody more than the single ones do.

use serde_json::{Value, json};
use shippy_api::http::{BUNDLE, FETCH_MANY, FIND_PLAN, KEEP_PLAN};
use shippy_unit::{BlobId, PlanId};

use crate::harness::TestBox;
use crate::harness::http::Client;
use crate::harness::unit::Unit;

#[test]
fn batches_hold_only_what_their_caller_has_a_right_to() {
    let test_box = TestBox::without_toolchain("exec.local = false");
    let main = Client::new(&test_box, &test_box.trusted("main"));
    let [fork, other] = ["fork", "other"].map(|it| Client::new(&test_box, &test_box.untrusted(it)));
    let [public, claimed] = ["public", "claimed"].map(|it| Unit::script(it, "").makes("file", it));
    public.send(&main);
    claimed.send(&fork);
    let units =
        [&public, &claimed].map(|it| json!({ "recipe": it.recipe_digest(), "key": it.key() }));
    let found = |client: &Client| {
        let answer = client.post(FETCH_MANY, &json!({ "units": units })).expect(200);
        let answer: Value = serde_json::from_slice(&answer).unwrap();
        [0, 1].map(|at| !answer["found"][at].is_null())
    };
    let blobs = ["public", "claimed", "nobody's"].map(|it| BlobId::of_bytes(it.as_bytes()));
    let bundle = || other.post(BUNDLE, &json!({ "blobs": blobs })).expect(200);

    assert_eq!(bundle(), [0xff; 24]);
    assert_eq!((found(&fork), found(&other)), ([true, true], [true, false]));
    assert_eq!(bundle(), [&6u64.to_be_bytes()[..], b"public", &[0xff; 16]].concat());

    other.post(BUNDLE, &json!({ "blobs": vec![blobs[0]; 1025] })).refusal(413);
    other.post(FETCH_MANY, &json!({ "units": vec![&units[0]; 257] })).refusal(413);
    for route in [BUNDLE, FETCH_MANY, FIND_PLAN, KEEP_PLAN] {
        Client::anonymous(&test_box).post(route, &json!({ "blobs": [] })).refusal(401);
        other.post(route, &json!({ "blobs": 1 })).refusal(400);
    }
}

#[test]
fn an_index_that_is_larger_than_its_cache_serves_the_same() {
    const CACHE_BYTES: u64 = 96 << 20;
    let test_box = TestBox::without_toolchain("exec.local = false");
    let main = Client::new(&test_box, &test_box.trusted("main"));
    let [fork, other] = ["fork", "other"].map(|it| Client::new(&test_box, &test_box.untrusted(it)));
    let index = test_box.dir().join("store/index.redb");
    for number in (0..).take_while(|_| index.metadata().unwrap().len() <= CACHE_BYTES) {
        let mut large = Unit::script(&format!("large{number}"), "");
        large.result.stdout.0 = "x".repeat(4_000_000);
        large.send(&main);
    }
    let [public, claimed] = ["public", "claimed"].map(|it| Unit::script(it, "").makes("file", it));
    public.send(&main);
    claimed.send(&fork);

    let unit = json!({ "recipe": public.recipe_digest(), "key": public.key() });
    let ahead = other.post(FETCH_MANY, &json!({ "units": [unit] })).expect(200);
    assert!(serde_json::from_slice::<Value>(&ahead).unwrap()["found"][0].is_object());
    assert_eq!(public.find(&other).unwrap().text("file"), "public");
    assert_eq!(claimed.find(&fork).unwrap().text("file"), "claimed");
    assert!(claimed.find(&other).is_none());
    other.download(BlobId::of_bytes(b"claimed")).refusal(404);
}

#[test]
fn a_plan_counts_against_its_author_and_displaces_no_trusted_one() {
    let test_box = TestBox::without_toolchain("limits.share_bytes = '64 KiB'");
    let main = Client::new(&test_box, &test_box.trusted("main"));
    let [fork, other] = ["fork", "other"].map(|it| Client::new(&test_box, &test_box.untrusted(it)));
    let name = PlanId::of_bytes(b"");
    let plan = |text: &str| json!({ "reads": [format!("variable:{text}")], "steps": [] });
    let keep =
        |by: &Client, text: &str| by.post(KEEP_PLAN, &json!({ "name": name, "plan": plan(text) }));
    let find = |by: &Client| {
        serde_json::from_slice::<Value>(&by.post(FIND_PLAN, &json!({ "name": name })).body).unwrap()
    };

    keep(&fork, &"x".repeat(70_000)).refusal(507);
    (0..5).for_each(|_| drop(keep(&fork, &"x".repeat(25_000)).expect(204)));
    keep(&fork, "FORK").expect(204);
    assert_eq!(find(&other), plan("FORK"));
    keep(&main, "MAIN").expect(204);
    keep(&fork, "NEWER").expect(204);
    assert_eq!((find(&other), find(&fork)), (plan("MAIN"), plan("NEWER")));
    ["main", "fork"]
        .iter()
        .for_each(|it| drop(test_box.ctl(&["principal", "remove", it, "--yes"])));
    other.post(FIND_PLAN, &json!({ "name": name })).refusal(404);
    assert_eq!(test_box.rows(&["share", "list"]), [Value::Null; 0]);
}
