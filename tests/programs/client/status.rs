//! `shippy status`, `shippy gc`, and the job summary.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use crate::harness::Checkout;
use crate::harness::checkout::SHIPPY;

fn two_units() -> Checkout {
    let w = Checkout::new();
    w.library("pub const N: u8 = 1;");
    w.prints("dep::N");
    w
}

#[test]
fn the_status_counts_hits_and_the_time_that_their_runs_took() {
    let w = Checkout::new();
    assert!(w.json("status")["all_builds"]["hit_rate"].is_null());
    w.script_gives("std::thread::sleep(std::time::Duration::from_secs(3))");
    w.build();
    w.build();
    w.clean();
    assert!(w.with("RUSTC_WRAPPER", SHIPPY).cargo("build").status.success());
    let status = w.json("status");
    let (all, last) = (&status["all_builds"], &status["last_build"]);
    assert_eq!(
        [&all["ran"], &all["local"], &last["local"], &status["store"]["results"]],
        [3, 6, 3, 3]
    );
    assert!(all["seconds_saved"].as_f64() > last["seconds_saved"].as_f64());
    assert!(last["seconds_saved"].as_f64() > Some(0.0));
    assert!(
        status["store"]["bytes"].as_u64().unwrap()
            > w.root.join("target/debug/app").metadata().unwrap().len()
    );
    assert!(w.shippy("status").stdout().contains("67% hits"));
    assert_eq!(w.json("status --reset")["all_builds"]["units"], 0);
}

#[test]
fn gc_goes_by_size_or_by_age_and_a_dry_run_removes_nothing() {
    let w = two_units();
    w.build();
    let foreseen = w.json("gc --max-size 100KiB --dry-run");
    assert_eq!([&foreseen["removed"]["results"], &foreseen["kept"]["results"]], [1, 1]);
    w.build().assert_all("local");
    assert_eq!(w.json("gc --max-size 100KiB")["kept"], foreseen["kept"]);
    assert_eq!(w.json("status")["store"]["bytes"], foreseen["kept"]["bytes"]);
    let build = w.build();
    assert_eq!(
        [&*build.unit("dep", "library").outcome, &build.unit("app", "binary").outcome],
        ["local", "ran"]
    );

    for entry in w.scratch("store/v1/results").read_dir().unwrap() {
        let long_ago = SystemTime::now() - Duration::from_secs(40 * 86_400);
        File::open(entry.unwrap().path()).unwrap().set_modified(long_ago).unwrap();
    }
    assert_eq!(w.json("gc --max-age 50d")["removed"]["results"], 0);
    w.clean();
    w.shippy("build -p dep").assert_all("local");
    assert!(w.shippy("gc --max-age 30d").stdout().starts_with("Removed 1 result ("));
    assert_eq!(w.json("gc --max-size 0")["kept"]["bytes"], 0);
    w.same().assert_all("ran");
    assert!(w.attempt("gc --max-size plenty").stderr().contains("not a size"));
}

#[test]
fn the_closing_line_is_added_to_the_job_summary_even_when_quiet() {
    let w = two_units();
    let summary = w.write(w.scratch("summary.md"), "# Earlier\n");
    let build = w.with("GITHUB_STEP_SUMMARY", &summary).with("CARGO_TERM_QUIET", "true").build();
    assert_eq!(build.stderr(), "");
    let expected = "# Earlier\nshippy: 2 units: 0 local, 0 from the box, 2 ran\n\n";
    assert_eq!(fs::read_to_string(summary).unwrap(), expected);
}
