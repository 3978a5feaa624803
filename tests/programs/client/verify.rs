//! `SHIPPY_VERIFY` runs each hit again.

use crate::harness::{Checkout, TestBox};

#[test]
fn hits_from_both_stores_are_run_again_and_agree() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.macro_gives("1");
    w.calls_c("int value(void) { return 2; }");
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    let laptop =
        w.copy().using(&test_box, &test_box.untrusted("laptop")).with("SHIPPY_VERIFY", "strict");
    for outcome in ["box", "local"] {
        let build = laptop.same();
        build.assert_all(outcome);
        assert!(build.stderr().ends_with("; 4 hits verified, 0 differed\n"), "{}", build.stderr());
    }
    laptop.settles();
}

#[test]
fn a_hit_that_differs_is_named_and_replaced_and_can_fail_the_build() {
    let w = Checkout::new();
    // Each first run has another seed for its hash tables.
    w.script_gives("std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)");
    w.build();
    let stale = w.app_prints();
    let build = w.with("SHIPPY_VERIFY", "on").build();
    build.assert_warns_once(
        "app v0.1.0 (build-script-run): its hit differs from a new run, in its standard output",
    );
    let fresh = w.app_prints();
    assert_ne!(stale, fresh);
    w.build().assert_all("local");
    assert_eq!(w.app_prints(), fresh);

    w.clean();
    let strict = w.with("SHIPPY_VERIFY", "strict").attempt("build --quiet");
    assert_eq!(strict.output.status.code(), Some(101));
    strict.assert_warns_once("differs");
}
