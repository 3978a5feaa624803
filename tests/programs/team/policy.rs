//! What a user lets go to the box, whether a job needs one, and what shippy says of a miss or a mistake.

use super::{SECRET, chain, ci, stranger};
use crate::harness::http::Client;
use crate::harness::stand_in::{Exchange, StandIn};
use crate::harness::{Checkout, TestBox};

#[test]
fn the_upload_setting_keeps_private_crates_or_everything_home() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.write("packages/dependency-1.0.0/src/lib.rs", "pub fn f() {}");
    w.publish("dependency", "1.0.0", None, "");
    w.package("app", &[], "[dependencies]\ndependency = '1'");
    w.prints(&format!("(dependency::f(), {SECRET:?})"));
    let w = w.with_registry();
    for (upload, claims) in [("none", 0), ("dependencies", 1)] {
        for exec in ["off", "always"] {
            let build = stranger(&w, &test_box)
                .with("SHIPPY_UPLOAD", upload)
                .with("SHIPPY_EXEC", exec)
                .build();
            build.assert_reason("app", "binary", "stays on this machine");
            test_box.wait();
        }
        assert_eq!(test_box.rows(&["result", "list"]).len(), claims);
    }
    assert!(!test_box.holds(SECRET));
    w.with("SHIPPY_UPLOAD", "some")
        .attempt("build")
        .assert_warns_once("not all, dependencies or none");
}

#[test]
fn a_read_only_token_tries_no_upload() {
    let (w, test_box) = (chain(), TestBox::start());
    test_box.untrusted("reader");
    let token = test_box.ctl(&["token", "new", "reader", "--read-only"]);
    let relay = StandIn::start(Client::new(&test_box, &token), "/", Exchange::pass_on);
    w.using(&test_box, &token).with("SHIPPY_SERVER", &relay.url).build().assert_all("ran");
    let paths = Vec::from_iter(relay.heard().into_iter().map(|it| it.path));
    assert!(
        paths
            .iter()
            .all(|it| ["withdrawals", "lookup", "find-plan"].iter().any(|end| it.ends_with(end))),
        "{paths:?}"
    );
}

#[test]
fn a_job_that_requires_a_box_builds_and_then_fails_without_one() {
    let (w, mut test_box) = (chain(), TestBox::start());
    let job = ci(&w, &test_box).with("SHIPPY_REQUIRE_BOX", "on");
    let fails = |job: &Checkout| {
        let build = job.attempt("build");
        assert_eq!(build.output.status.code(), Some(101));
        assert!(build.stderr().contains("SHIPPY_REQUIRE_BOX is on"), "{}", build.stderr());
        assert_eq!(job.app_prints(), "1\n");
    };
    fails(&job.with("SHIPPY_TOKEN", "stale"));
    job.shippy("build");
    fails(&job.with("SHIPPY_SERVER", ""));
    fails(&job.with("SHIPPY_FETCH", "misspelt"));
    test_box.stop();
    // Cargo finds every unit fresh, so no unit asks the box.
    fails(&job);
    job.shippy("--version");
}

#[test]
fn explain_lists_the_inputs_that_may_differ_from_anothers_result_and_shows_no_value() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.prints(r#"(include_str!("../data.txt"), option_env!("FLAVOUR"))"#);
    w.write("data.txt", "one");
    ci(&w, &test_box).with("FLAVOUR", SECRET).build();
    let laptop = stranger(&w.copy(), &test_box);
    laptop.build();
    let said = laptop.shippy("explain").stdout();
    assert!(
        said.contains("data.txt") && said.contains("FLAVOUR") && !said.contains(SECRET),
        "{said}"
    );

    let laptop = stranger(&w.copy(), &test_box).with("RUSTFLAGS", "--cfg unusual");
    laptop.build();
    assert!(laptop.shippy("explain").stdout().contains("flags are set here by RUSTFLAGS"));
}

#[test]
fn explain_tells_apart_the_units_of_one_package() {
    let w = Checkout::new();
    w.prints("1");
    w.write("src/lib.rs", "");
    w.shippy("test --no-run");
    let said = w.shippy("explain").stdout();
    assert!(
        said.contains("(test) [src/lib.rs to ") && said.contains("(test) [src/main.rs to "),
        "{said}"
    );
}

#[test]
fn a_name_in_shippy_toml_that_matches_no_package_is_warned_of() {
    let w = chain();
    w.write("shippy.toml", "[packages]\nlow.cache = false\nlwo.cache = false\n");
    w.build().assert_warns_once(r#"no package in Cargo.lock is named "lwo""#);
}

#[test]
fn doctor_names_the_setting_that_holds_a_stale_token() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    let w = w.using(&test_box, &test_box.untrusted("gone")).with("CARGO_HOME", w.scratch("cargo"));
    w.shippy("setup --share .");
    test_box.ctl(&["principal", "remove", "gone"]);
    assert!(w.attempt("doctor").stdout().contains("or unset it, and run `shippy auth`"));
    let said = w.with("SHIPPY_SERVER", "").attempt("doctor").stdout();
    assert!(said.contains("then run `shippy setup --share"), "{said}");
}
