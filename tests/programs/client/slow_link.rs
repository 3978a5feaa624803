//! On a slow link, a unit that is quicker to run than to download is run.

use crate::harness::link::slow_link;
use crate::harness::{Checkout, TestBox};

/// The program would take over a minute to download. The script is slow, and makes next to nothing.
fn filled() -> (Checkout, TestBox) {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.library(
        r#"pub static NOISE: &[u8] = include_bytes!("noise"); pub const SET: &str = env!("SET");"#,
    );
    let mut random = fastrand::Rng::with_seed(1);
    w.write("dep/src/noise", Vec::from_iter((0..8 << 20).map(|_| random.u8(..))));
    w.script_in("dep", r#"run(&["sleep", "2"]); println!("cargo:rustc-env=SET=set");"#);
    w.prints("(dep::NOISE.iter().max(), dep::SET)");
    w.using(&test_box, &test_box.trusted("main")).build();
    test_box.wait();
    (w, test_box)
}

#[test]
fn what_is_quicker_to_run_is_run_and_not_uploaded_with_a_plan_or_without() {
    let (w, test_box) = filled();
    let cases = [("build", "all"), ("build --bin app", "all"), ("build", "needed")];
    for (number, (verb, fetch)) in cases.into_iter().enumerate() {
        let reader = w.copy().using(&test_box, &test_box.untrusted(&format!("laptop{number}")));
        let reader = reader.with("SHIPPY_SERVER", slow_link(&test_box, 100_000));
        let build = reader.with("SHIPPY_FETCH", fetch).doing(verb).build();
        assert_eq!(reader.app_prints(), "(Some(255), \"set\")\n");
        build.assert_reason("dep", "library", "quicker to run than to download");
        assert!(!build.units.iter().any(|it| it.kind == "build-script-run" && it.outcome == "ran"));
        assert_eq!(test_box.rows(&["claim", "list", &format!("laptop{number}")]).len(), 0);
        reader.doing(verb).build().assert_all("local");
    }
}
