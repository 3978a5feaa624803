//! What a client does with results that the box no longer stands behind.

use std::fs;

use crate::harness::{Checkout, TestBox};

/// The script prints the seed of a hash table, so each first run's result can be told from every other.
fn poisonable() -> Checkout {
    let w = Checkout::new();
    w.script_gives("std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)");
    w
}

#[test]
fn a_client_stops_using_its_copies_of_withdrawn_results() {
    let (w, test_box) = (poisonable(), TestBox::without_toolchain(""));
    w.using(&test_box, &test_box.trusted("leaked")).build();
    let poisoned = w.app_prints();
    let laptop = w.using(&test_box, &test_box.untrusted("laptop"));
    laptop.build().assert_all("box");
    laptop.build().assert_all("local");
    assert_eq!(laptop.app_prints(), poisoned);

    test_box.ctl(&["result", "withdraw", "--by", "leaked"]);
    laptop.build().assert_all("ran");
    laptop.build().assert_all("local");
    assert_ne!(laptop.app_prints(), poisoned);
}

#[test]
fn a_result_from_one_box_is_never_offered_to_another() {
    let (w, [first, second]) = (poisonable(), [""; 2].map(TestBox::without_toolchain));
    w.using(&first, &first.trusted("main")).build();
    let laptop = w.using(&first, &first.untrusted("laptop"));
    laptop.build().assert_all("box");
    let moved =
        laptop.with("SHIPPY_SERVER", second.url()).with("SHIPPY_TOKEN", second.trusted("main"));
    moved.build().assert_all("local");
    assert_eq!(second.status()["public_results"], 0);
}

#[test]
fn a_box_that_was_emptied_is_filled_again_and_its_withdrawals_count_from_the_start() {
    let (w, mut test_box) = (poisonable(), TestBox::without_toolchain(""));
    let main = w.using(&test_box, &test_box.trusted("main"));
    for _ in 0..3 {
        main.build().assert_all("ran");
        test_box.ctl(&["result", "withdraw", "--all"]);
    }
    main.build();
    test_box.stop();
    fs::remove_dir_all(test_box.dir().join("store")).unwrap();
    test_box.restart();
    main.build().assert_all("local");
    assert_eq!(test_box.status()["public_results"], 3);
    test_box.ctl(&["result", "withdraw", "--all"]);
    main.build().assert_all("ran");
}
