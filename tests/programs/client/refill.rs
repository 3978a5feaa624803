//! Warm clients, and a box that no longer has what they got from it or gave it.

use std::fs;
use std::sync::Mutex;

use shippy_api::http::{FIND_LOST, OFFER, WITHDRAWALS};

use crate::harness::http::Client;
use crate::harness::stand_in::StandIn;
use crate::harness::{Checkout, TestBox, eventually};

const FORGETFUL: &str = "limits.unused_seconds = 1";

/// Three units, each built on the one before.
fn chain() -> Checkout {
    let w = Checkout::new();
    w.library("pub use base::N;");
    w.package("dep", &["base"], "");
    w.package("base", &[], "");
    w.write("base/src/lib.rs", "pub const N: u8 = 1;");
    w.prints("dep::N");
    w
}

fn remove_blobs(test_box: &mut TestBox) {
    let blobs = test_box.dir().join("store/blobs").read_dir().unwrap();
    blobs.for_each(|blob| fs::remove_file(blob.unwrap().path()).unwrap());
}

fn remove_blobs_and_repair(test_box: &mut TestBox) {
    remove_blobs(test_box);
    test_box.ctl(&["check", "--repair"]);
}

fn evict_all(test_box: &mut TestBox) {
    test_box.configure(FORGETFUL);
    test_box.restart();
    eventually("all is evicted", || test_box.status()["blobs"] == 0);
    test_box.configure("");
    test_box.restart();
}

fn wipe(test_box: &mut TestBox) {
    test_box.while_stopped("rm -r store");
}

fn refills_after_every_loss(mut test_box: TestBox, token: &str) {
    test_box.back_up_store();
    let (w, reader) = (chain(), test_box.ctl(&["token", "new", "sender", "--read-only"]));
    let (sender, other) = (w.using(&test_box, token), test_box.untrusted("other"));
    sender.build();
    test_box.wait();
    for lose in [remove_blobs_and_repair, remove_blobs, TestBox::restore_store, evict_all, wipe] {
        lose(&mut test_box);
        // A token that cannot write tries nothing, and spoils nothing for the next build.
        assert_eq!(sender.with("SHIPPY_TOKEN", &reader).build().warnings(), [""; 0]);
        let build = sender.build();
        build.assert_all("local");
        assert_eq!(build.warnings(), [""; 0]);
        test_box.wait();
        w.copy().using(&test_box, &other).build().assert_all("box");
    }
}

#[test]
fn a_trusted_warm_client_refills_what_the_box_lost() {
    let test_box = TestBox::without_toolchain("");
    let token = test_box.trusted("sender");
    refills_after_every_loss(test_box, &token);
}

#[test]
fn an_untrusted_warm_client_refills_what_the_box_lost() {
    let test_box = TestBox::start();
    let token = test_box.untrusted("sender");
    refills_after_every_loss(test_box, &token);
}

#[test]
fn a_warm_build_asks_once_and_sends_what_was_lost_after_all_that_it_is_built_from() {
    let (w, mut test_box) = (chain(), TestBox::without_toolchain(""));
    let token = test_box.trusted("main");
    let stand_in = StandIn::start(Client::new(&test_box, &token), "/", |it| it.pass_on());
    let main = w.using(&test_box, "any").with("SHIPPY_SERVER", &stand_in.url);
    main.build();
    let overhear = || {
        let before = stand_in.heard().len();
        main.build().assert_all("local");
        stand_in.heard().split_off(before)
    };
    assert_eq!(Vec::from_iter(overhear().into_iter().map(|it| it.path)), [WITHDRAWALS, FIND_LOST]);

    remove_blobs_and_repair(&mut test_box);
    let offers = overhear().into_iter().filter(|it| it.path == OFFER);
    let packages = offers.map(|it| it.json()["recipe"]["variables"]["CARGO_PKG_NAME"].clone());
    assert_eq!(Vec::from_iter(packages), ["base", "base", "dep", "dep", "app", "app"]);
}

#[test]
fn a_result_that_came_from_the_box_does_not_refill_it() {
    let (w, mut test_box) = (chain(), TestBox::without_toolchain(""));
    w.using(&test_box, &test_box.trusted("first")).build();
    let second = w.using(&test_box, &test_box.trusted("second"));
    second.build().assert_all("box");
    remove_blobs_and_repair(&mut test_box);
    second.build().assert_all("local");
    assert_eq!(test_box.status()["public_results"], 0);
}

#[test]
fn a_withdrawal_during_a_warm_build_is_not_undone_by_it() {
    let (w, test_box) = (chain(), TestBox::without_toolchain(""));
    let token = test_box.trusted("leaked");
    let withdraw = Mutex::new(test_box.ctl_command(&["result", "withdraw", "--by", "leaked"]));
    // The build hears of withdrawals as they were just before this one.
    let stand_in = StandIn::start(Client::new(&test_box, &token), WITHDRAWALS, move |it| {
        assert!(withdraw.lock().unwrap().output()?.status.success());
        it.pass_on()
    });
    let leaked = w.using(&test_box, "any").with("SHIPPY_SERVER", &stand_in.url);
    leaked.build();
    assert_eq!(test_box.status()["public_results"], 3);
    leaked.build().assert_all("local");
    assert_eq!(test_box.status()["public_results"], 0);
}

/// Whatever became of the box's copy, a withdrawal makes the maker and a reader drop theirs.
fn withdrawal_reaches_clients_after(lose: fn(&mut TestBox)) {
    let (w, mut test_box) = (chain(), TestBox::without_toolchain(""));
    test_box.back_up_store();
    let leaked = w.using(&test_box, &test_box.trusted("leaked"));
    leaked.build();
    let laptop = w.using(&test_box, &test_box.untrusted("laptop"));
    laptop.build().assert_all("box");
    lose(&mut test_box);
    laptop.build().assert_all("local");

    test_box.ctl(&["result", "withdraw", "--by", "leaked"]);
    for client in [laptop, leaked] {
        let build = client.build();
        let dropped = build.units.iter().filter(|unit| unit.outcome != "local");
        assert_eq!(dropped.count(), 3, "{:#?}", build.units);
        // The next withdrawal is exact again.
        test_box.ctl(&["result", "withdraw", "--by", "nobody"]);
        client.build().assert_all("local");
    }
}

#[test]
fn a_withdrawal_reaches_clients_copies_of_results_that_the_box_has_evicted() {
    withdrawal_reaches_clients_after(evict_all);
}

#[test]
fn a_withdrawal_reaches_clients_copies_of_results_that_a_restored_or_wiped_box_does_not_know() {
    withdrawal_reaches_clients_after(TestBox::restore_store);
    withdrawal_reaches_clients_after(wipe);
}

#[test]
fn a_withdrawal_after_a_restart_leaves_other_results_with_their_clients() {
    let (w, mut test_box) = (chain(), TestBox::without_toolchain(""));
    let main = w.using(&test_box, &test_box.trusted("main"));
    main.build();
    evict_all(&mut test_box);
    test_box.ctl(&["result", "withdraw", "--by", "another"]);
    main.build().assert_all("local");
}

#[test]
fn a_client_drops_all_its_results_when_the_box_cannot_name_those_withdrawn() {
    let (w, test_box) = (chain(), TestBox::without_toolchain(""));
    let real = Client::new(&test_box, &test_box.trusted("main"));
    let stand_in = StandIn::start(real, WITHDRAWALS, |it| {
        let next = it.request.json()["after"].as_u64().unwrap() + 1;
        it.pass_on_changed(|page| {
            (page["reach"], page["next"]) = ("everything".into(), next.into())
        })
    });
    let main = w.using(&test_box, "any").with("SHIPPY_SERVER", &stand_in.url);
    main.build();
    main.build().assert_all("box");
}
