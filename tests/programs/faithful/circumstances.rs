//! Where, when and as whom a unit ran.

use std::fs::File;
use std::time::{Duration, SystemTime};

use crate::harness::{Checkout, TestBox, is_root};

const RUN: &str = "build-script-run";
/// Of `text`, in a form in which no search finds it.
const HASH: &str =
    "text.bytes().fold(7_u64, |sum, it| sum.wrapping_mul(31).wrapping_add(it.into()))";
const DAY: &str = "std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 86400";

fn hash_of(text: &str) -> String {
    format!("{{ let text: String = {text}; {HASH} }}")
}

fn set_modified(w: &Checkout, name: &str, seconds: u64) {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    File::open(w.write(name, "")).unwrap().set_modified(time).unwrap();
}

#[test]
fn what_a_script_computes_from_a_path_serves_only_at_that_path() {
    for text in ["out.clone()", "env::current_dir().unwrap().display().to_string()"] {
        let w = Checkout::new();
        w.script_gives(&hash_of(text));
        w.same().assert_reason("app", RUN, "only at that path");
        w.hits();
        w.copy().same();
    }
}

#[test]
fn what_a_macro_computes_from_a_path_serves_only_at_that_path() {
    for text in [
        "env::var(\"CARGO_MANIFEST_DIR\").unwrap()",
        "env::current_dir().unwrap().display().to_string()",
        "fs::canonicalize(\".\").unwrap().display().to_string()",
        "env::args().skip_while(|it| it != \"--out-dir\").nth(1).unwrap_or_default()",
    ] {
        let w = Checkout::new();
        w.macro_gives("0");
        w.write("mac/src/lib.rs", format!(
            "use std::{{env, fs}}; use proc_macro::*;\n#[proc_macro] pub fn text(_: TokenStream) -> TokenStream {{\n\
             let _ = (fs::read::<&str>, env::args); TokenTree::from(Literal::u64_suffixed({})).into() }}",
            hash_of(text)
        ));
        w.same();
        w.copy().same();
    }
}

#[test]
fn a_macro_that_takes_its_path_from_a_span_is_run_again_also_if_it_is_stripped() {
    for strip in ["none", "symbols"] {
        let w = Checkout::new().with("CARGO_PROFILE_DEV_STRIP", strip);
        w.package("app", &["mac"], "");
        w.package("mac", &[], "[lib]\nproc-macro = true");
        let path = hash_of("Span::call_site().local_file().unwrap().display().to_string()");
        w.write(
            "mac/src/lib.rs",
            format!(
                "use proc_macro::*;\n#[proc_macro] pub fn here(_: TokenStream) -> TokenStream {{\n\
             TokenTree::from(Literal::u64_suffixed({path})).into() }}"
            ),
        );
        w.script(r#"fs::write(format!("{out}/made.rs"), "mac::here!()").unwrap();"#);
        w.prints(r#"include!(concat!(env!("OUT_DIR"), "/made.rs"))"#);
        w.same();
        w.copy().same();
    }
}

#[test]
fn a_macro_that_asks_nothing_is_not_run_again() {
    let w = Checkout::new();
    w.package("app", &["mac"], "");
    w.package("mac", &[], "[lib]\nproc-macro = true");
    w.write(
        "mac/src/lib.rs",
        "use proc_macro::*;\n#[proc_macro] pub fn same(it: TokenStream) -> TokenStream { it }",
    );
    w.prints("mac::same!(1)");
    w.same();
    assert!(!w.scratch("store/v1/second-runs").exists());
    w.copy().hits();
}

#[test]
fn the_boxs_path_reaches_no_client_in_bitcode() {
    let (test_box, w) = (TestBox::start(), Checkout::new().doing("run --release"));
    w.macro_gives("&package");
    w.package("app", &["dep"], "[profile.release]\nlto = 'thin'");
    w.package("dep", &["mac"], "");
    w.write("dep/src/lib.rs", "#[inline(never)] pub fn folder() -> &'static str { mac::text!() }");
    w.prints("dep::folder()");
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    let second = w.copy().using(&test_box, &test_box.untrusted("laptop")).same();
    assert_eq!(second.unit("mac", "macro").outcome, "box");
}

#[test]
fn a_time_stamp_is_never_reused_however_coarse_it_is() {
    let of_a_new_file = r#"{ let file = format!("{out}/new"); fs::write(&file, "").unwrap();
        fs::metadata(file).unwrap().modified().unwrap().duration_since(std::time::UNIX_EPOCH).unwrap().as_secs() / 86400 }"#;
    let by_a_raw_call = r#"{ extern "C" { fn syscall(number: i64, ...) -> i64; } let mut now = [0_i64; 2];
        unsafe { syscall(if cfg!(target_arch = "x86_64") { 228 } else { 113 }, 0_i64, now.as_mut_ptr()) }; now[0] / 86400 }"#;
    for stamp in [DAY, r#"run(&["date", "+%Y"])"#, of_a_new_file, by_a_raw_call] {
        let w = Checkout::new();
        w.script_gives(stamp);
        for _ in 0..2 {
            w.build().assert_reason("app", RUN, "not stored: a second run differed");
        }
    }
}

#[test]
fn a_date_from_a_macro_or_the_c_compiler_is_never_reused() {
    let w = Checkout::new();
    w.macro_gives(DAY);
    w.build().assert_reason(
        "app",
        "binary",
        "not stored: a second run differed in what its macros gave",
    );
    let w = Checkout::new();
    w.calls_c("int value(void) { volatile const char *date = __DATE__; return date[10]; }");
    w.build().assert_reason("app", RUN, "not stored: a second run differed");
}

#[test]
fn a_result_that_holds_its_host_or_its_user_is_not_reused() {
    for asked in [
        r#"run(&["uname", "-n"])"#,
        r#"run(&["uname", "-r"]).split('.').next().map(String::from)"#,
        r#"run(&["sh", "-c", "umask"])"#,
        r#"run(&["getconf", "_NPROCESSORS_ONLN"])"#,
        r#"run(&["id", "-u"])"#,
        r#"{ extern "C" { fn geteuid() -> u32; } unsafe { geteuid() == 0 } }"#,
        r#"std::os::unix::fs::MetadataExt::uid(&fs::metadata("build.rs").unwrap())"#,
        r#"std::thread::available_parallelism().unwrap().get() + env::var("NUM_JOBS").unwrap().len() * 100"#,
        &hash_of(r#"env::var("HOME").unwrap()"#),
    ] {
        let w = Checkout::new().with("CARGO_BUILD_JOBS", "10");
        w.script_gives(asked);
        w.same().assert_reason("app", RUN, "not stored: a second run differed");
    }
}

#[test]
fn a_script_that_only_asks_about_its_circumstances_hits_everywhere() {
    let w = Checkout::new();
    w.script_gives(&format!(
        r#"({DAY} > 0, run(&["uname", "-m"]), run(&["id", "-u"]).is_empty(), out.is_empty())"#
    ));
    w.same();
    w.copy().hits();
}

#[test]
fn a_files_time_and_the_order_of_two_are_not_served_stale() {
    let time = |name| format!("fs::metadata({name:?}).unwrap().modified().unwrap()");
    let test_box = TestBox::start();
    let token = test_box.untrusted("laptop");
    for expression in [
        time("a"),
        format!("{} > {}", time("a"), time("b")),
        format!("{} < {}", time("a"), time("b")),
    ] {
        let w = Checkout::new();
        w.script_gives(&expression);
        for (a, b) in [(1000, 2000), (4000, 3000), (5000, 6000)] {
            set_modified(&w, "a", a);
            set_modified(&w, "b", b);
            w.using(&test_box, &token).same();
            test_box.wait();
        }
    }
}

#[test]
fn files_of_one_age_are_tried_in_both_orders() {
    for (newer, other) in [("a", "b"), ("b", "a")] {
        let w = Checkout::new();
        let time = |name| format!("fs::metadata({name:?}).unwrap().modified().unwrap()");
        w.script_gives(&format!("{} > {}", time(newer), time(other)));
        ["a", "b"].iter().for_each(|name| set_modified(&w, name, 1000));
        w.same();
        set_modified(&w, newer, 2000);
        w.same();
    }
}

#[test]
fn a_file_that_is_stale_in_either_order_is_not_taken_to_be_always_so() {
    let w = Checkout::new();
    w.script_gives(
        r#"{ let time = |name| fs::metadata(name).unwrap().modified().unwrap();
        ["a.y", "b.y"].iter().any(|source| time(*source) > time("made.c")) }"#,
    );
    [("a.y", 1000), ("made.c", 2000), ("b.y", 3000)]
        .iter()
        .for_each(|(name, time)| set_modified(&w, name, *time));
    w.same();
    set_modified(&w, "made.c", 4000);
    w.same();
}

#[test]
fn an_edit_that_git_would_notice_is_not_served_stale() {
    let w = Checkout::new();
    w.script_gives(r#"run(&["git", "--no-optional-locks", "status", "--porcelain", "data"])"#);
    w.write("data", "one");
    set_modified(&w, "older", 1000);
    let commit = "touch -r older data && git init -q && git add data && git -c user.name=a -c user.email=a@invalid commit -qm all";
    assert!(w.command("sh").args(["-c", commit]).status().unwrap().success());
    w.same();
    w.write("data", "two");
    w.same();
}

#[test]
fn no_folder_of_a_senders_path_reaches_another_principal() {
    let test_box = TestBox::start();
    let (main, laptop) = (test_box.trusted("main"), test_box.untrusted("laptop"));
    let picked =
        r#"env::var("PATH").unwrap().split(':').find(|it| it.contains("cuda")).map(String::from)"#;
    for give in [Checkout::script_gives, Checkout::macro_gives] {
        let w = Checkout::new();
        give(&w, picked);
        w.with_path_first("/home/alice/cuda/bin".as_ref()).using(&test_box, &main).build();
        w.using(&test_box, &laptop).same();
    }
}

#[test]
fn a_trusted_upload_serves_elsewhere_only_if_a_second_run_agreed() {
    let (test_box, w) = (TestBox::start(), Checkout::new());
    w.script_gives("out.len()");
    w.using(&test_box, &test_box.trusted("main")).same();
    w.copy().using(&test_box, &test_box.untrusted("laptop")).same();
    w.using(&test_box, &test_box.untrusted("same-path")).same().assert_all("box");
}

#[test]
fn a_program_that_cannot_be_observed_keeps_its_unit_from_being_stored() {
    let w = Checkout::new();
    w.script_gives(r#"Command::new("/bin/date").arg("+%Y").env_clear().output().unwrap().stdout"#);
    w.same().assert_reason("app", RUN, "statically linked or without its variables");
}

#[test]
fn another_host_name_gets_no_result_that_awaits_its_second_run() {
    if !is_root() {
        return;
    }
    let w = Checkout::new();
    w.script_gives(
        r#"{ std::thread::sleep(std::time::Duration::from_millis(3100)); run(&["uname", "-n"]) }"#,
    );
    for host in ["one", "two"] {
        w.clean();
        let mut command = w.command("unshare");
        command.args(["--uts", "sh", "-c", &format!("hostname {host} && exec \"$0\" \"$@\"")]);
        command.arg(crate::harness::checkout::SHIPPY);
        assert!(w.attempt_by(command, "build").output.status.success());
        assert!(w.app_prints().contains(host), "{}", w.app_prints());
    }
}
