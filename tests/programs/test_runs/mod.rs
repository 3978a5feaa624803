//! Test runs and doc tests as units.

mod choosing;
mod differential;
mod inputs;
mod sharing;
mod unchanged;

use crate::harness::{Checkout, build::Build};

/// A checkout that caches tests, and whose one integration test has this body.
fn testing(body: &str) -> Checkout {
    let w = Checkout::new().with("SHIPPY_TESTS", "cached");
    w.prints("1");
    write_test(&w, body);
    w
}

fn write_test(w: &Checkout, body: &str) {
    w.write("tests/one.rs", format!("#![allow(unused)] use std::{{env, fs, io::*, process::Command}};\n#[test] fn it() {{ {body} }}"));
}

const ONE: &str = "test --test one";

/// Runs the one test, which must pass, and gives its outcome.
#[track_caller]
fn outcome(w: &Checkout) -> String {
    outcome_in(&w.shippy(ONE))
}

#[track_caller]
fn outcome_in(build: &Build) -> String {
    build.unit("app", "test-run").outcome.clone()
}

#[track_caller]
fn assert_fails(w: &Checkout) {
    let build = w.attempt(ONE);
    assert!(!build.output.status.success(), "{:#?}", build.units);
    assert!(build.stdout().contains("test it ... FAILED"), "{}{}", build.stdout(), build.stderr());
}

/// The test passes twice, and runs both times for this reason.
#[track_caller]
fn assert_always_runs(w: &Checkout, reason: &str) {
    for _ in 0..2 {
        let build = w.shippy(ONE);
        build.assert_reason("app", "test-run", reason);
        assert_eq!(build.stdout().matches("test result: ok").count(), 1, "{}", build.stdout());
    }
}
