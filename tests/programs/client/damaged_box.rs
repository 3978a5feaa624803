//! Builds against a box whose index or blobs are damaged.

use std::fs;

use shippy_api::http::FIND_PLAN;

use crate::harness::damage::{Damage, flip_each};
use crate::harness::http::Client;
use crate::harness::stand_in::StandIn;
use crate::harness::{Checkout, TestBox};

#[test]
fn a_damaged_index_gives_no_wrong_result() {
    let (w, mut test_box) = (Checkout::new(), TestBox::without_toolchain(""));
    w.script_gives("1000");
    w.using(&test_box, &test_box.trusted("main")).build();
    test_box.stop();
    flip_each(&test_box.index_file(), b"GOT=1000");
    test_box.restart();
    w.copy().using(&test_box, &test_box.untrusted("laptop")).same().assert_all("box");
}

/// `follows_plan` decides whether the blob comes in a bundle, or alone.
fn one_bad_blob_costs_one_unit(follows_plan: bool) {
    let (w, test_box) = (Checkout::new(), TestBox::without_toolchain(""));
    w.package("app", &["one", "two", "three"], "");
    for name in ["one", "two", "three"] {
        w.package(name, &[], "");
        w.write(format!("{name}/src/lib.rs"), "pub fn f() -> u8 { 1 }");
    }
    // With this much code, the middle of the library is not its metadata, which would not be downloaded.
    let code = "pub fn f() -> u8 { std::collections::HashSet::from([1]).len() as u8 }";
    w.write("one/src/lib.rs", code);
    w.prints("one::f() + two::f() + three::f()");
    let (token, reader) = (test_box.trusted("main"), test_box.untrusted("reader"));
    w.using(&test_box, &token).build();
    let mut files =
        w.root.join("target/debug/deps").read_dir().unwrap().map(|it| it.unwrap().path());
    let library = files
        .find(|it| it.to_str().unwrap().contains("libone-") && it.extension().unwrap() == "rlib");
    let blob_of = |ending| fs::read(library.as_ref().unwrap().with_extension(ending)).unwrap();
    let [library, metadata] = ["rlib", "rmeta"].map(|ending| test_box.blob_file(blob_of(ending)));
    let stand_in = StandIn::start(Client::new(&test_box, &token), FIND_PLAN, move |it| {
        if follows_plan { it.pass_on() } else { it.answer(404, b"") }
    });

    let cases = Damage::ALL.map(|damage| (damage, &library));
    for (damage, blob) in cases.into_iter().chain([(Damage::Flipped, &metadata)]) {
        damage.apply_to(blob);
        let second = w.copy().using(&test_box, "any").with("SHIPPY_SERVER", &stand_in.url);
        let build = second.build();
        let ran = build.units.iter().filter(|unit| unit.outcome != "box").map(|unit| &unit.package);
        assert_eq!(Vec::from_iter(ran), ["one"], "{damage:?}: {}", build.stderr());
        assert_eq!(second.app_prints(), "3\n");
        w.copy().using(&test_box, &reader).build().assert_all("box");
    }
}

#[test]
fn one_bad_blob_in_a_bundle_costs_one_unit_and_is_replaced() {
    one_bad_blob_costs_one_unit(true);
}

#[test]
fn one_bad_blob_that_is_fetched_alone_costs_one_unit_and_is_replaced() {
    one_bad_blob_costs_one_unit(false);
}
