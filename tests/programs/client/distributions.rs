//! Macros and build scripts from a system with other tools. `tests/distributions` does it with a real one.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::build::Build;
use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, TestBox, skip};

/// Where the linker finds this file.
fn linkers(w: &Checkout, name: &str) -> PathBuf {
    let said = w.command("cc").arg(format!("-print-file-name={name}")).output().unwrap().stdout;
    fs::canonicalize(String::from_utf8(said).unwrap().trim()).unwrap()
}

/// Runs shippy on a system where `other` stands in the place of a file or a folder.
fn mounting(w: &Checkout, other: &Path, place: &Path, arguments: &str) -> Build {
    let (script, mut unshare) =
        (r#"mount --bind "$0" "$1" && shift && exec "$@""#, w.command("unshare"));
    unshare
        .args(["--map-root-user", "--mount", "sh", "-c", script])
        .args([other, place])
        .arg(SHIPPY);
    w.clean();
    let build = w.attempt_by(unshare, arguments);
    assert!(build.output.status.success(), "{}", build.stderr());
    build
}

/// The same where one of the linker's files has been changed.
fn elsewhere(w: &Checkout, name: &str, change: fn(&mut Vec<u8>), arguments: &str) -> Build {
    let file = linkers(w, name);
    let mut bytes = fs::read(&file).unwrap();
    change(&mut bytes);
    mounting(w, &w.write(w.scratch(name), bytes), &file, arguments)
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
    w.script_gives(r#"extern "C" { fn fts64_close(); } std::hint::black_box(fts64_close as *const ()).is_null()"#);
    w.build();
    let older = |bytes: &mut Vec<u8>| {
        let at = bytes.windows(11).position(|it| it == b"GLIBC_2.23\0").unwrap();
        bytes[at + 9] = b'x';
    };
    let build = elsewhere(&w, "libc.so.6", older, "run");
    assert_eq!(
        (&*build.unit("app", "build-script").outcome, &*build.stdout()),
        ("ran", "\"false\"\n")
    );
    assert!(w.shippy("explain").stdout().contains("lacks libc.so.6/GLIBC_2.23"));
}

#[test]
fn a_script_that_takes_more_from_its_system_than_the_c_runtime_stays_keyed_on_it() {
    let w = Checkout::new();
    let start_file = linkers(&w, "crti.o");
    for (body, outcome) in [
        (String::new(), "local"),
        (r#"#[link(name = "resolv")] extern "C" {}"#.into(), "ran"),
        ("assert!(std::hint::black_box(1f64).tanh() > 0.0);".into(), "ran"),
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
fn a_library_that_appears_or_changes_in_a_system_folder_is_linked_in() {
    for (folder, name) in [
        ("/usr/local/lib", "own"),
        ("/usr/local/lib", "util"),
        ("/usr/lib/systemd", "own"),
        ("/usr/lib/systemd", "util"),
    ] {
        if !Path::new(folder).is_dir() {
            return skip(&format!("it needs {folder}"));
        }
        let w = Checkout::new();
        let archive = |place: PathBuf, value: u8| {
            w.write(place.join("it.c"), format!("int value(void) {{ return {value}; }}"));
            let script = format!("cc -fPIC -c it.c && ar rcs lib{name}.a it.o");
            assert!(
                w.command("sh")
                    .args(["-c", &script])
                    .current_dir(place)
                    .status()
                    .unwrap()
                    .success()
            );
        };
        archive(w.root.join("vendored"), 1);
        let flags = format!("-L native={folder} -L native=vendored");
        let w = w.with("RUSTFLAGS", flags);
        w.script_gives(&format!(
            r#"#[link(name = "{name}")] extern "C" {{ fn value() -> i32; }} unsafe {{ value() }}"#
        ));
        fs::create_dir(w.scratch("installed")).unwrap();
        for value in 1..=3 {
            if value > 1 {
                archive(w.scratch("installed"), value);
            }
            let build = mounting(&w, &w.scratch("installed"), folder.as_ref(), "run");
            assert_eq!(build.stdout(), format!("\"{value}\"\n"), "{folder} {name}");
        }
    }
}

#[test]
fn a_script_or_a_macro_that_asks_for_the_c_librarys_release_runs_again_on_another() {
    let newer = |bytes: &mut Vec<u8>| {
        let at = bytes.windows(18).position(|it| it == b" release version 2").unwrap();
        bytes[at + 17] = b'3';
    };
    let ask = r#"extern "C" { fn gnu_get_libc_version() -> *const std::ffi::c_char; }
        let release = unsafe { std::ffi::CStr::from_ptr(gnu_get_libc_version()) };"#;
    let ask_otherwise = r#"extern "C" { fn confstr(name: i32, text: *mut u8, room: usize) -> usize; }
        unsafe { confstr(2, std::ptr::null_mut(), 0) };"#;
    let start = r#"std::process::Command::new("true").status().unwrap();"#;
    for (body, outcome) in [
        (start.to_owned(), "local"),
        (ask.into(), "ran"),
        (format!("{ask} {start}"), "ran"),
        (format!("{start} {ask_otherwise}"), "ran"),
    ] {
        let w = Checkout::new();
        w.script_gives(&format!("{body} 1"));
        w.build();
        let build = elsewhere(&w, "libc.so.6", newer, "check");
        assert_eq!(build.unit("app", "build-script-run").outcome, outcome, "{body}");
    }

    let w = Checkout::new();
    w.macro_gives(&format!("{ask} release"));
    w.package("app", &["dep"], "");
    w.package("dep", &["mac"], "");
    w.write("dep/src/lib.rs", "pub const RELEASE: &str = mac::text!();");
    w.prints("dep::RELEASE");
    w.same();
    assert_eq!(elsewhere(&w, "libc.so.6", newer, "build").unit("dep", "library").outcome, "ran");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_script_that_wants_a_newer_processor_stays_keyed_on_its_system() {
    for (level, outcome) in [("", "local"), ("-C link-arg=-Wl,-z,x86-64-v2", "ran")] {
        let flags = format!("-C linker-features=-lld {level}");
        let w = Checkout::new().with("RUSTFLAGS", flags);
        w.script_gives("1");
        w.build();
        let build = with_other_start_files(&w, "check");
        assert_eq!(build.unit("app", "build-script").outcome, outcome);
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
