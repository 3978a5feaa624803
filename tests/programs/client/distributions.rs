//! Macros and build scripts from a system with other tools. `tests/distributions` does it with a real one.

use std::fs;
use std::path::PathBuf;

use crate::harness::build::Build;
use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, TestBox};

/// Where the linker finds this file.
fn linkers(w: &Checkout, name: &str) -> PathBuf {
    let said = w.command("cc").arg(format!("-print-file-name={name}")).output().unwrap().stdout;
    fs::canonicalize(String::from_utf8(said).unwrap().trim()).unwrap()
}

/// Runs shippy on a system where one of the linker's files has been changed.
fn elsewhere(w: &Checkout, name: &str, change: fn(&mut Vec<u8>), arguments: &str) -> Build {
    let (file, mut unshare) = (linkers(w, name), w.command("unshare"));
    let mut bytes = fs::read(&file).unwrap();
    change(&mut bytes);
    let other = w.write(w.scratch(name), bytes);
    let script = r#"mount --bind "$0" "$1" && shift && exec "$@""#;
    unshare
        .args(["--map-root-user", "--mount", "sh", "-c", script])
        .args([other, file])
        .arg(SHIPPY);
    w.clean();
    let build = w.attempt_by(unshare, arguments);
    assert!(build.output.status.success(), "{}", build.stderr());
    build
}

fn with_other_start_files(w: &Checkout, arguments: &str) -> Build {
    elsewhere(w, "crti.o", |bytes| bytes.push(0), arguments)
}

fn outcomes<const N: usize>(build: &Build, units: [(&str, &str); N]) -> [String; N] {
    units.map(|(package, kind)| build.unit(package, kind).outcome.clone())
}

#[test]
fn another_system_uses_the_boxs_macros_and_scripts_and_links_its_own_program() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.macro_gives("1 + 1");
    w.package("app", &["dep"], "");
    w.package("dep", &["mac"], "");
    w.script_in("dep", r#"println!("cargo:rustc-env=GOT=3");"#);
    w.write("dep/src/lib.rs", r#"pub const BOTH: [&str; 2] = [mac::text!(), env!("GOT")];"#);
    w.prints("dep::BOTH");
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();

    let laptop = w.copy().using(&test_box, &test_box.untrusted("laptop"));
    let build = with_other_start_files(&laptop, "run");
    assert_eq!(build.stdout(), "[\"2\", \"3\"]\n");
    let shared = [
        ("mac", "macro"),
        ("dep", "build-script"),
        ("dep", "build-script-run"),
        ("dep", "library"),
    ];
    assert_eq!(outcomes(&build, shared), ["box"; 4]);
    assert_eq!(build.unit("app", "binary").outcome, "ran");

    // What it builds on the box's macro, the box can verify.
    laptop.write("dep/src/lib.rs", r#"pub const BOTH: [&str; 2] = [mac::text!(), "4"];"#);
    with_other_start_files(&laptop, "build");
    test_box.wait();
    let third = laptop.copy().using(&test_box, &test_box.untrusted("third"));
    third.same().assert_all("box");

    let checks = elsewhere(&laptop, "libm.so.6", |bytes| bytes.push(0), "doctor").stdout();
    assert!(checks.contains("note  linker") && checks.contains("C code and programs"), "{checks}");
}

#[test]
fn a_script_is_linked_again_where_the_c_runtime_lacks_a_version_that_it_needs() {
    let w = Checkout::new();
    w.script_gives(r#"extern "C" { fn lgamma(x: f64) -> f64; } unsafe { lgamma(1.0) }"#);
    w.build();
    let older = |bytes: &mut Vec<u8>| {
        let at = bytes.windows(11).position(|it| it == b"GLIBC_2.23\0").unwrap();
        bytes[at + 9] = b'x';
    };
    let build = elsewhere(&w, "libm.so.6", older, "run");
    assert_eq!(
        (&*build.unit("app", "build-script").outcome, &*build.stdout()),
        ("ran", "\"0.0\"\n")
    );
    assert!(w.shippy("explain").stdout().contains("lacks libm.so.6/GLIBC_2.23"));
}

#[test]
fn a_script_that_takes_more_from_its_system_than_the_c_runtime_stays_keyed_on_it() {
    let w = Checkout::new();
    let start_file = linkers(&w, "crti.o");
    for (body, outcome) in [
        (String::new(), "local"),
        (r#"#[link(name = "resolv")] extern "C" {}"#.into(), "ran"),
        (format!("assert!(!include_bytes!({start_file:?}).is_empty());"), "ran"),
    ] {
        w.script(&body);
        w.prints("1");
        w.build();
        assert_eq!(
            with_other_start_files(&w, "check").unit("app", "build-script").outcome,
            outcome,
            "{body}"
        );
    }
}

#[test]
fn a_linker_that_is_not_the_systems_links_its_own_macros() {
    let w = Checkout::new();
    w.macro_gives("1");
    w.build();
    w.write_program(w.scratch("bin/cc"), "#!/bin/sh\nexit 1\n");
    let build = w.with_path_first(&w.scratch("bin")).doing("check");
    build.clean();
    assert!(!build.attempt("check").output.status.success());
}

#[test]
fn verifying_leaves_a_macro_from_another_system_unproven_and_proves_what_is_built_on_it() {
    let w = Checkout::new().doing("check");
    w.macro_gives("1");
    w.build();
    let other_code = |bytes: &mut Vec<u8>| {
        let at = bytes.windows(6).position(|it| it == b"_fini\0").unwrap();
        bytes[at + 1] = b'g';
    };
    let told =
        elsewhere(&w.with("SHIPPY_VERIFY", "strict"), "crti.o", other_code, "check").stderr();
    assert!(told.contains("1 hit verified, 0 differed, 1 could not be compared"), "{told}");
}
