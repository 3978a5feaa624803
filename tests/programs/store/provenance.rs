//! Who or what made each public result, and when it stops being served.

use serde_json::{Value, json};
use shippy_api::http::{WITHDRAWALS, Withdrawals};

use super::{trusted, untrusted};
use crate::harness::unit::Unit;
use crate::harness::{TestBox, eventually, is_root};

#[test]
fn results_are_withdrawn_by_maker_and_time_with_all_that_was_built_on_them() {
    let test_box = TestBox::start();
    let [leaked, sound] = ["leaked", "sound"].map(|name| trusted(&test_box, name));
    let [alice] = untrusted(&test_box, ["alice"]);
    let poisoned = Unit::script("poisoned", "").makes("a", "poison");
    let built_on =
        Unit::script("built_on", "").reads("target/poisoned/out/a", "poison").makes("b", "");
    let (other, verified) = (Unit::script("other", ""), Unit::script("verified", ""));
    poisoned.send(&leaked);
    built_on.send(&sound);
    other.send(&sound);
    verified.send(&alice);
    test_box.wait();

    let makers = |conditions: &[&str]| {
        let rows = test_box.rows(&[&["result", "list"], conditions].concat());
        Vec::from_iter(rows.iter().map(|row| json!([row["maker"], row["asked_by"]])))
    };
    assert_eq!(
        makers(&["--by", "leaked"]),
        [json!([{"kind": "principal", "name": "leaked"}, null])]
    );
    assert_eq!(makers(&["--by-box"]), [json!([{"kind": "box"}, "alice"])]);
    let withdraw = |conditions: &[&str]| -> [Value; 2] {
        let answer = test_box.ctl_json(&[&["result", "withdraw"], conditions].concat());
        ["results", "dependents"].map(|count| answer[count].clone())
    };
    assert_eq!(withdraw(&["--by", "leaked", "--until", "1h"]), [0, 0]);
    assert_eq!(withdraw(&["--by", "leaked", "--since", "2200-01-01"]), [0, 0]);
    assert_eq!(withdraw(&["--by", "leaked", "--since", "1h"]), [1, 1]);

    let is_served =
        [&poisoned, &built_on, &other, &verified].map(|unit| unit.find(&sound).is_some());
    assert_eq!(is_served, [false, false, true, true]);
    let since = |after: u64| -> Withdrawals {
        serde_json::from_slice(&alice.post(WITHDRAWALS, &json!({ "after": after })).expect(200))
            .unwrap()
    };
    assert_eq!(since(0).withdrawn, [poisoned.key().hint(), built_on.key().hint()]);
    assert_eq!(since(since(0).next).withdrawn, []);
}

#[test]
fn what_the_box_made_is_not_served_once_its_system_files_differ() {
    if !is_root() {
        return;
    }
    let mut test_box = TestBox::stopped();
    test_box.start_by(test_box.command_after("mount -t tmpfs -o mode=755 none /usr/local/sbin"));
    let (main, [alice, bob]) = (trusted(&test_box, "main"), untrusted(&test_box, ["alice", "bob"]));
    let (made_here, uploaded) = (Unit::script("made", ""), Unit::script("uploaded", ""));
    made_here.send(&alice);
    uploaded.send(&main);
    test_box.wait();
    let is_served = |unit: &Unit| {
        let hints = bob.lookup(unit.recipe_digest()).into_iter().flat_map(|it| it.hints).count();
        assert_eq!(hints, 1);
        unit.find(&bob).is_some()
    };
    assert!(is_served(&made_here));

    let (image, store) = (test_box.status()["image"].clone(), test_box.daemon("shippy-store"));
    std::fs::write(format!("/proc/{store}/root/usr/local/sbin/ld"), "a new linker").unwrap();
    eventually("the box notices", || test_box.status()["image"] != image);
    assert!(!is_served(&made_here) && is_served(&uploaded));
    made_here.send(&alice);
    test_box.wait();
    assert!(is_served(&made_here));
}
