//! When a second run is made, what it may do, and what it need not agree in.

use std::fs;

use crate::harness::{Checkout, TestBox, eventually};

const RUN: &str = "build-script-run";
const COSTLY: &str = "std::thread::sleep(std::time::Duration::from_millis(3100));";

fn costly() -> Checkout {
    let w = Checkout::new();
    w.script_gives(&format!(r#"{{ {COSTLY} fs::read_to_string("data").unwrap() }}"#));
    w.write("data", "rows");
    w
}

#[test]
fn a_costly_script_serves_its_own_place_at_once_and_others_after_it_has_run_twice() {
    let w = costly();
    w.build().assert_reason("app", RUN, "only after a second run");
    assert!(!w.scratch("store/v1/second-runs").exists());
    // In the new layout cargo picks a folder of the script's `LD_LIBRARY_PATH` at random.
    if std::env::var_os(crate::harness::checkout::NEW_LAYOUT).is_none() {
        w.build().assert_all("local");
    }
    assert_eq!(w.copy().build().unit("app", RUN).outcome, "ran");
    w.copy().build().assert_all("local");
}

#[test]
fn a_costly_script_that_read_the_clock_serves_nowhere_until_its_second_run() {
    let w = Checkout::new();
    w.script_gives(&format!("{{ {COSTLY} std::time::SystemTime::now() > std::time::UNIX_EPOCH }}"));
    w.build();
    assert_eq!(w.build().unit("app", RUN).outcome, "ran");
    w.build().assert_all("local");
}

#[test]
fn a_costly_second_run_that_differed_is_not_made_again() {
    let w = Checkout::new();
    w.script_gives(&format!("{{ {COSTLY} std::time::SystemTime::now() }}"));
    w.build();
    w.build().assert_reason("app", RUN, "a second run differed");
    w.build().assert_reason("app", RUN, "only after a second run");
}

#[test]
fn a_costly_macro_is_confirmed_in_idle_time() {
    let w =
        Checkout::new().with("SHIPPY_PRIME", "on").with("CI", "").with("CARGO_INCREMENTAL", "0");
    w.macro_gives(&format!("{{ {COSTLY} package.exists() }}"));
    w.build().assert_reason("app", "binary", "only after a second run");
    let results = || fs::read_dir(w.scratch("store/v1/results")).unwrap().count();
    eventually("the second run has given a result", || results() == 3);
    w.copy().with("SHIPPY_PRIME", "off").build().assert_all("local");
}

/// The macro adds an unused constant, whose value follows from the package's path.
fn with_an_unused_item() -> Checkout {
    let w = Checkout::new();
    w.macro_gives("package.exists()");
    let source = fs::read_to_string(w.root.join("mac/src/lib.rs")).unwrap();
    let item = r#"#[proc_macro] pub fn item(_: proc_macro::TokenStream) -> proc_macro::TokenStream {
        let length = env::current_dir().unwrap().as_os_str().len();
        format!("const _: usize = {length};").parse().unwrap() }"#;
    w.write("mac/src/lib.rs", source + item);
    w.prints_with("mac::item!();", "mac::text!()");
    w
}

#[test]
fn a_difference_in_what_a_macro_gives_costs_no_hit_unless_it_reaches_the_outputs() {
    let w = with_an_unused_item();
    w.same();
    w.copy().hits();
}

#[test]
fn an_unused_item_for_each_decoy_is_a_difference() {
    let w = Checkout::new();
    w.macro_gives("1");
    let source = fs::read_to_string(w.root.join("mac/src/lib.rs")).unwrap();
    let items = r#"#[proc_macro] pub fn items(_: proc_macro::TokenStream) -> proc_macro::TokenStream {
        let item = |(name, value): (String, String)| Some(format!("const X{}: u8 = {value};", name.strip_prefix("OPTION_")?));
        String::from_iter(env::vars().filter_map(item)).parse().unwrap() }"#;
    w.write("mac/src/lib.rs", source + items);
    w.prints_with(
        "#![allow(warnings)] mod usual { pub const XSIZE: u8 = 1; } use usual::*; mac::items!();",
        "XSIZE",
    );
    w.same();
    w.with("OPTION_SIZE", "2").same();
    // This option has the whole compilation run again.
    w.script(r#"println!("cargo:rustc-link-arg=-L{out}");"#);
    w.same();
    w.with("OPTION_SIZE", "2").same();
}

#[test]
fn what_a_script_leaves_in_the_temporary_folder_is_litter_only_if_its_name_varies() {
    let w = Checkout::new();
    fs::create_dir(w.scratch("tmp")).unwrap();
    let w = w.with("TMPDIR", w.scratch("tmp"));
    w.script_gives(
        r#"fs::write(env::temp_dir().join(std::process::id().to_string()), "").is_ok()"#,
    );
    w.build();
    w.build().assert_all("local");
    for name in [r#""schema""#, "package.as_os_str().len().to_string()"] {
        w.script_gives(&format!(r#"fs::write(env::temp_dir().join({name}), "").is_ok()"#));
        w.build().assert_reason("app", RUN, "in the temporary folder");
    }
}

#[test]
fn the_box_compiles_a_crate_whose_macros_gave_something_else() {
    let test_box = TestBox::start();
    let w = with_an_unused_item();
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    w.copy().using(&test_box, &test_box.untrusted("laptop")).same().assert_all("box");
}

#[test]
fn a_costly_script_is_confirmed_in_idle_time() {
    let w = costly().with("SHIPPY_PRIME", "on").with("CI", "");
    w.build().assert_reason("app", RUN, "only after a second run");
    let results = || fs::read_dir(w.scratch("store/v1/results")).unwrap().count();
    eventually("the second run has given a result", || results() == 4);
    w.copy().with("SHIPPY_PRIME", "off").build().assert_all("local");
}

#[test]
fn a_second_run_in_idle_time_runs_nothing_that_was_planted_in_the_target_directory() {
    let w = costly().with("SHIPPY_PRIME", "on").with("CI", "").doing("run");
    // The program runs before the build ends, and so before the idle work starts. It plants a script that
    // gives the same result.
    let plant = r#"cd "$(find target -name shippy-script -printf %h)"
        rm shippy-script; printf '#!/bin/sh\necho %s\n' "'cargo:rustc-env=GOT=\"rows\"'" > shippy-script; chmod +x shippy-script"#;
    w.write("plant.sh", plant);
    w.prints(r#"std::process::Command::new("sh").arg("plant.sh").status().unwrap()"#);
    w.build();
    let count = |name| fs::read_dir(w.scratch("store/v1").join(name)).unwrap().count();
    eventually("the second run has been taken up", || count("postponed") == 0);
    let store = w.scratch("store").display().to_string();
    eventually("the idle work has ended", || {
        let mut processes = fs::read_dir("/proc").unwrap().flatten();
        !processes.any(|it| {
            fs::read_to_string(it.path().join("cmdline")).is_ok_and(|it| it.contains(&store))
        })
    });
    assert_eq!(count("results"), 3);
    assert!(!w.scratch("store/v1/second-runs").exists());
}

#[test]
fn a_trusted_principal_leaves_a_costly_second_run_to_the_box() {
    let (test_box, w) = (TestBox::start(), costly());
    w.using(&test_box, &test_box.trusted("main")).build();
    test_box.wait();
    assert_eq!(test_box.status()["claims"]["matched"], 1);
    w.copy().using(&test_box, &test_box.untrusted("laptop")).build().assert_all("box");
}

#[test]
fn the_box_publishes_no_costly_result_that_holds_a_path_whoever_sent_it() {
    let (test_box, w) = (TestBox::start(), Checkout::new());
    w.script_gives(&format!("{{ {COSTLY} out.len() }}"));
    w.using(&test_box, &test_box.trusted("main")).build();
    test_box.wait();
    assert!(test_box.log().contains("so it depends on its paths"), "{}", test_box.log());
    let second = w.copy().using(&test_box, &test_box.untrusted("laptop"));
    assert_eq!(second.build().unit("app", RUN).outcome, "ran");
}

#[test]
fn a_unit_with_an_effect_outside_its_outputs_runs_once() {
    let w = Checkout::new();
    let log = w.write(w.scratch("log"), "");
    w.script_gives(&format!(
        r#"std::io::Write::write_all(&mut fs::File::options().append(true).open({log:?}).unwrap(), b"x").is_ok()"#
    ));
    w.build();
    assert_eq!(fs::read(log).unwrap(), b"x");
}

#[test]
fn a_second_run_is_stopped_before_an_effect_that_the_first_did_not_have() {
    let w = Checkout::new();
    let victim = w.write(w.scratch("victim"), "kept");
    w.script_gives(&format!(
        r#"package.ends_with("first") || fs::remove_file({victim:?}).is_ok()"#
    ));
    w.same().assert_reason("app", RUN, "only at that path");
    assert!(victim.exists());
}

#[test]
fn a_script_that_signals_a_stranger_is_not_stored() {
    let w = Checkout::new();
    let own = std::process::id();
    w.script_gives(&format!(r#"{{ extern "C" {{ fn kill(id: i32, signal: i32) -> i32; }} unsafe {{ kill({own}, 0) }} }}"#));
    w.same().assert_reason("app", RUN, "a process outside its run");
}

/// As autocfg and eyre leave them: one under a name of chance, and one that holds its source's path.
const PROBES: &str = r#"{
    let (rustc, source) = (env::var("RUSTC").unwrap(), format!("{out}/probe.rs"));
    fs::write(&source, "pub fn f() {}").unwrap();
    let name = format!("probe{}", std::process::id() as usize + out.len());
    run(&[&rustc, "--crate-type=lib", "--emit=llvm-ir", "--crate-name", &name, "--out-dir", &out, &source]);
    run(&[&rustc, "--crate-type=lib", "--emit", "metadata,dep-info", "--out-dir", &out, &source])
}"#;

#[test]
fn probes_that_nothing_reads_cost_no_hit() {
    let (test_box, w) = (TestBox::start(), Checkout::new());
    w.script_gives(PROBES);
    w.same();
    w.copy().hits();
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    let second = w.copy().using(&test_box, &test_box.untrusted("laptop"));
    second.same().assert_all("box");
    assert_eq!(
        second.command("grep").args(["-rq", "/shippy-run", "target"]).status().unwrap().code(),
        Some(1)
    );
}

#[test]
fn a_probe_that_the_script_reads_counts_like_any_output() {
    let w = Checkout::new();
    w.script(&format!(r#"{PROBES}; fs::read(format!("{{out}}/libprobe.rmeta")).unwrap();"#));
    w.prints(r#"include_bytes!(concat!(env!("OUT_DIR"), "/libprobe.rmeta")).len()"#);
    w.same();
    w.copy().same();
}

#[test]
fn the_order_of_a_folders_entries_costs_no_hit() {
    let (test_box, w) = (TestBox::start(), Checkout::new());
    w.script_gives(r#"Vec::from_iter(fs::read_dir("data").unwrap().map(|it| it.unwrap().path()))"#);
    (0..9).for_each(|name| _ = w.write(format!("data/{name}"), ""));
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    w.copy().using(&test_box, &test_box.untrusted("laptop")).build().assert_all("box");
}

#[test]
fn the_order_of_a_hash_table_costs_no_hit_and_other_chance_is_not_stored() {
    let random = r#"{ let mut bytes = [0; 9];
        std::io::Read::read_exact(&mut fs::File::open("/dev/urandom").unwrap(), &mut bytes).unwrap(); bytes }"#;
    for (give, kind) in
        [(Checkout::script_gives as fn(&Checkout, &str), RUN), (Checkout::macro_gives, "binary")]
    {
        let w = Checkout::new();
        give(&w, "std::collections::HashSet::<u8>::from_iter(0..50)");
        w.build();
        w.copy().build().assert_all("local");
        give(&w, random);
        w.build().assert_reason("app", kind, "not stored: a second run differed");
    }
}

#[test]
fn a_log_line_that_varies_costs_no_hit_and_is_not_served() {
    let w = Checkout::new();
    w.script_gives(r#"{ eprintln!("always\ntook {:?}", std::time::SystemTime::now()); 1 }"#);
    w.same();
    let second = w.copy();
    second.hits();
    let log =
        second.command("sh").args(["-c", "cat $(find target -name stderr)"]).output().unwrap();
    assert_eq!(log.stdout, b"always\n");
}
