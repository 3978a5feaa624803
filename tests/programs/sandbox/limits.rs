//! A run that meets a limit fails, though each script here would exit with 0.

use crate::harness::sandbox::{Helper, OUT};

/// Runs one script that stays within `limit` and others that go past it.
#[track_caller]
fn holds(limit: &str, on: &str, within: &str, past: &[&str]) {
    let helper = Helper::with(&format!("limits.{limit}"));
    helper.script(&[within]).finishes();
    for acts in past {
        let reason = helper.script(&[acts]).fails();
        assert_eq!(reason, format!("the run met its limit on {on}"), "{acts}");
    }
}

#[test]
fn a_run_is_held_to_its_memory_alone_or_over_several_processes() {
    let together = "leave touch-memory 60\nleave touch-memory 60\nwait";
    let past = ["touch-memory 110", "child touch-memory 110", together];
    holds(r#"run_memory_bytes = "100 MiB""#, "memory", "touch-memory 60", &past);
}

#[test]
fn a_run_is_held_to_its_processor_time() {
    holds("run_cpu_seconds = 3", "processor time", "pid", &["child spin"]);
}

#[test]
fn a_run_is_held_to_its_elapsed_time() {
    let reason = Helper::with("limits.run_seconds = 3").script(&["wait"]).fails();
    assert_eq!(reason, "the run met its limit on elapsed time");
}

#[test]
fn a_run_is_held_to_its_number_of_processes() {
    holds("run_processes = 20", "processes", "threads 15", &["threads 1000\nwait"]);
}

#[test]
fn a_run_is_held_to_its_number_of_descriptors() {
    holds("run_descriptors = 64", "descriptors", "descriptors 40", &["descriptors 1000\nwait"]);
}

#[test]
fn a_run_is_held_to_what_it_may_write_in_all_folders_together() {
    let together = format!("fill /tmp/a 5\nfill {OUT}/b 5");
    let past = ["fill /tmp/a 9", &format!("child fill {OUT}/a 100"), &together];
    // The limit covers the second run too.
    holds(r#"run_write_bytes = "8 MiB""#, "bytes written", &format!("fill {OUT}/a 3"), &past);
}

#[test]
fn a_huge_request_for_memory_that_is_refused_fails_the_run() {
    let helper = Helper::with("[limits]\nrun_memory_bytes = 200_000_000");
    assert_eq!(helper.script(&["reserve-memory 100"]).finishes().record.result.stderr.0, "ok\n");
    assert!(helper.script(&["reserve-memory 400"]).fails().contains("memory"));
}

#[test]
fn holes_and_hard_links_count_at_the_size_that_the_store_would_copy() {
    let holes = format!("hole {OUT}/a 5\nhole {OUT}/b 5");
    let links = format!("fill {OUT}/a 5\nlink {OUT}/a {OUT}/b");
    holds(
        r#"run_write_bytes = "8 MiB""#,
        "bytes written",
        &format!("hole {OUT}/a 5"),
        &[&holes, &links],
    );
}

#[test]
fn the_kernel_holds_a_ceiling_above_each_limit() {
    let helper = Helper::with(
        "[limits]
        run_memory_bytes = 200_000_000
        run_write_bytes = 8_000_000
        run_cpu_seconds = 100
        run_processes = 20
        run_descriptors = 64",
    );
    let ceilings = [
        ("data", "size 300000001 300000001 bytes"),
        ("file", "size 12000001 12000001 bytes"),
        ("cpu", "time 151 151 seconds"),
        ("processes", "39 39 processes"),
        ("open", "files 97 97 files"),
        ("core", "file size 0 0 bytes"),
    ];
    let limits = helper.script(&["read /proc/self/limits", "fail"]).complains();
    let limits: Vec<_> =
        limits.iter().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect();
    for (name, rest) in ceilings {
        assert!(limits.contains(&format!("Max {name} {rest}")), "{name} in {limits:#?}");
    }
    let acts = ["reserve-memory 400", "find /proc/self/mounts none /tmp", "fail"];
    let [memory, tmp] = helper.script(&acts).complains().try_into().unwrap();
    assert_eq!(memory, "refused");
    assert!(tmp.contains(",size=117"), "{tmp}");
}
