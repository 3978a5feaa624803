//! Withdrawing results that have left the store, and asking which of one's own have.

use serde_json::{Value, json};
use shippy_api::http::{
    FIND_LOST, FindLost, FindLostResponse, WITHDRAWALS, WithdrawalScope, Withdrawals,
};
use shippy_unit::Key;

use super::{RUNS_NOTHING, trusted, untrusted};
use crate::harness::TestBox;
use crate::harness::http::Client;
use crate::harness::unit::Unit;

const SMALL: &str = "limits.store_bytes = '150 kB'";

/// Makes a [`SMALL`] store evict all that it can.
fn evict_all(test_box: &TestBox, client: &Client) {
    (0..2).for_each(|fill| _ = client.upload(&[fill; 149_000]));
    assert_eq!(test_box.status()["public_results"], 0);
}

fn withdraw(test_box: &TestBox, conditions: &[&str]) -> Value {
    let answer = test_box.ctl_json(&[&["result", "withdraw"], conditions].concat());
    Value::from_iter(
        ["results", "dependents", "evicted", "everything"].map(|it| answer[it].clone()),
    )
}

fn since(client: &Client, after: u64) -> Withdrawals {
    serde_json::from_slice(&client.post(WITHDRAWALS, &json!({ "after": after })).expect(200))
        .unwrap()
}

fn lost(client: &Client, units: &[&Unit], after: u64) -> Vec<Key> {
    let asked = FindLost { keys: units.iter().map(|unit| unit.key()).collect(), after };
    serde_json::from_slice::<FindLostResponse>(&client.post(FIND_LOST, &json!(asked)).expect(200))
        .unwrap()
        .keys
}

#[test]
fn a_withdrawal_follows_what_was_built_on_a_result_through_evicted_ones() {
    let mut test_box = TestBox::without_toolchain(SMALL);
    let [leaked, sound] = ["leaked", "sound"].map(|name| trusted(&test_box, name));
    let poisoned = Unit::script("first", "").makes("a", "poison");
    let middle =
        Unit::script("second", "").reads("target/first/out/a", "poison").makes("b", "tainted");
    let last = Unit::script("third", "").reads("target/second/out/b", "tainted");
    poisoned.send(&leaked);
    middle.send(&sound);
    Unit::script("other", "").makes("c", "clean").send(&sound);
    evict_all(&test_box, &sound);
    last.send(&sound);
    test_box.restart();

    assert_eq!(withdraw(&test_box, &["--by", "leaked", "--until", "1h"]), json!([0, 0, 0, false]));
    assert_eq!(withdraw(&test_box, &["--by", "leaked"]), json!([0, 1, 2, false]));
    assert_eq!(since(&sound, 0).withdrawn, [poisoned, middle, last].map(|it| it.key().hint()));
    assert_eq!(withdraw(&test_box, &["--by", "leaked"]), json!([0, 0, 0, false]));
}

#[test]
fn a_withdrawal_reaches_a_result_that_a_repair_dropped() {
    let test_box = TestBox::without_toolchain("");
    let (leaked, unit) =
        (trusted(&test_box, "leaked"), Unit::script("one", "").makes("a", "poison"));
    unit.send(&leaked);
    std::fs::remove_file(test_box.blob_file("poison")).unwrap();
    test_box.ctl(&["check", "--repair"]);
    withdraw(&test_box, &["--by", "leaked"]);
    assert_eq!(since(&leaked, 0).withdrawn, [unit.key().hint()]);
}

#[test]
fn a_result_that_was_evicted_and_sent_again_is_withdrawn_by_its_first_time() {
    let test_box = TestBox::without_toolchain(SMALL);
    let (leaked, unit) =
        (trusted(&test_box, "leaked"), Unit::script("one", "").makes("a", "poison"));
    unit.send(&leaked);
    evict_all(&test_box, &leaked);
    std::thread::sleep(std::time::Duration::from_secs(4));
    unit.send(&leaked);
    withdraw(&test_box, &["--by", "leaked", "--until", "3s"]);
    assert!(unit.find(&leaked).is_none());
}

#[test]
fn what_is_kept_of_evicted_results_is_bounded_and_beyond_it_clients_drop_everything() {
    let test_box = TestBox::without_toolchain("limits.store_bytes = '2 MB'");
    let [leaked, busy] = ["leaked", "busy"].map(|name| trusted(&test_box, name));
    Unit::script("first", "").send(&leaked);
    // What is kept of each takes 80 kB, of a budget of 1 MiB.
    let read =
        |unit: Unit, number: u32| unit.reads(&format!("target/{number}"), number.to_string());
    let wide = (0..10_000).fold(Unit::script("wide", ""), read);
    for number in 0..18 {
        wide.clone().reads_variable("NUMBER", &number.to_string()).send(&busy);
    }
    assert_eq!(withdraw(&test_box, &["--since", "2200-01-01"]), json!([0, 0, 0, false]));
    assert_eq!(since(&busy, 0).reach, Some(WithdrawalScope::Known));
    assert_eq!(withdraw(&test_box, &["--by", "leaked"]), json!([0, 0, 0, true]));
    assert_eq!(since(&busy, 0).reach, Some(WithdrawalScope::Everything));
    assert_eq!(withdraw(&test_box, &["--by", "busy"])[2], 13);
}

#[test]
fn nothing_is_lost_to_a_caller_that_has_yet_to_hear_of_a_withdrawal() {
    let test_box = TestBox::without_toolchain("");
    let (main, unit) = (trusted(&test_box, "main"), Unit::script("one", ""));
    unit.send(&main);
    withdraw(&test_box, &["--by", "main"]);
    assert_eq!(lost(&main, &[&unit], 0), []);
    assert_eq!(lost(&main, &[&unit], since(&main, 0).next), [unit.key()]);
}

#[test]
fn anothers_claim_counts_as_lost_like_a_result_that_nobody_has() {
    let test_box = TestBox::without_toolchain(RUNS_NOTHING);
    let (main, [alice, bob]) = (trusted(&test_box, "main"), untrusted(&test_box, ["alice", "bob"]));
    let [public, claim, unsent] = ["public", "claim", "unsent"].map(|it| Unit::script(it, ""));
    public.send(&main);
    claim.send(&alice);
    assert_eq!(lost(&alice, &[&public, &claim, &unsent], 0), [unsent.key()]);
    assert_eq!(lost(&bob, &[&public, &claim, &unsent], 0), [claim.key(), unsent.key()]);
    let too_many = FindLost { keys: vec![public.key(); FindLost::MAX_KEYS + 1], after: 0 };
    bob.post(FIND_LOST, &json!(too_many)).refusal(413);
}
