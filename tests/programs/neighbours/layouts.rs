//! Newer cargo's build directory, and others that are not the usual one.

use std::process::Command;

use nix::libc;
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

use crate::harness::checkout::{BUILD_C, NEW_LAYOUT};
use crate::harness::{Checkout, TestBox, has_nightly, refusing};

const RUN: &str = "build-script-run";

fn on_nightly() -> Checkout {
    Checkout::new().with("RUSTUP_TOOLCHAIN", "nightly").with(NEW_LAYOUT, "true")
}

fn nightly_box() -> TestBox {
    let mut test_box = TestBox::stopped();
    let mut command = test_box.command();
    command.env("RUSTUP_TOOLCHAIN", "nightly");
    test_box.start_by(command);
    test_box
}

/// One principal builds `w`, and another gets all of it from the box.
fn assert_served(w: &Checkout, test_box: &TestBox) {
    w.using(test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    let second = w.copy().using(test_box, &test_box.untrusted("laptop"));
    let build = second.same();
    let is_served = !build.units.is_empty() && build.units.iter().all(|unit| unit.outcome == "box");
    assert!(is_served, "{:#?}\n{}", build.units, test_box.log());
    second.settles();
}

#[test]
fn the_new_layout_is_served_also_without_embedded_metadata() {
    if !has_nightly() {
        return;
    }
    // The flag has had both these spellings.
    let w = on_nightly()
        .with("CARGO_UNSTABLE_NO_EMBED_METADATA", "true")
        .with("CARGO_UNSTABLE_EMBED_METADATA", "false");
    w.macro_gives(r#"fs::read_to_string(package.join("Cargo.toml")).unwrap().len()"#);
    w.package("inner", &[], "");
    w.script_in("inner", BUILD_C);
    w.write("inner/value.c", "int value(void) { return 2; }");
    w.write("inner/src/lib.rs", r#"extern "C" { pub fn value() -> i32; }"#);
    w.library("pub use {inner::value, mac::text}; pub const N: &str = text!();");
    w.package("dep", &["inner", "mac"], "");
    w.prints("(dep::text!(), dep::N, unsafe { dep::value() })");
    assert_served(&w, &nightly_box());
}

#[test]
fn a_program_with_thousands_of_library_folders_is_served() {
    let w = Checkout::new();
    // That many real packages would take minutes to compile, and give rustc the same arguments.
    w.script(
        r#"for number in 0..2500 {
            fs::create_dir(format!("{out}/{number}")).unwrap();
            println!("cargo:rustc-link-search=dependency={out}/{number}");
        }"#,
    );
    w.prints("1");
    assert_served(&w, &TestBox::start());
}

/// Has `statfs` tell cargo, and not its children, that every file is on NFS, where it makes no lock file.
const SEEMS_NFS: &str = r#"
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
__attribute__((constructor)) static void spare_its_children(void) {
    char program[4096] = "";
    if (readlink("/proc/self/exe", program, 4095) > 0 && strstr(program, "nightly")) unsetenv("LD_PRELOAD");
}
int statfs(const char *path, long *found) {
    int outcome = syscall(SYS_statfs, path, found);
    found[0] = 0x6969;
    return outcome;
}
int statfs64(const char *path, long *found) { return statfs(path, found); }"#;

#[test]
fn the_new_layout_is_cached_where_cargo_makes_no_lock_file() {
    if !has_nightly() {
        return;
    }
    let w = on_nightly();
    let (source, library) = (w.write(w.scratch("nfs.c"), SEEMS_NFS), w.scratch("nfs.so"));
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).arg(&library).arg(source);
    assert!(compiler.status().unwrap().success());
    w.script_gives("1");
    let platform = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    for verb in ["run".into(), format!("run --target {platform}")] {
        let w = w.with("LD_PRELOAD", &library).doing(&verb);
        w.build();
        let locks = w.command("find").args(["target", "-name", ".cargo-*lock"]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&locks.stdout), "", "the case is wrong");
        w.copy().hits();
    }
}

#[test]
fn a_local_store_on_a_file_system_without_locks_still_stores() {
    let w = Checkout::new();
    w.script_gives("1");
    let (word, equal) = (SeccompCmpArgLen::Dword, SeccompCmpOp::Eq);
    let locks = SeccompCondition::new(1, word, equal, libc::F_OFD_SETLK as u64).unwrap();
    refusing(libc::SYS_fcntl, vec![SeccompRule::new(vec![locks]).unwrap()], || w.build());
    w.copy().hits();
}

/// Makes `app`'s script print what `dep`'s, which has no `links` name, tells it.
fn hears_from_a_dependency(told: &str) -> Checkout {
    let w = on_nightly().with("CARGO_UNSTABLE_ANY_BUILD_SCRIPT_METADATA", "true");
    w.library("");
    w.script_in("dep", &format!(r#"println!("cargo::metadata=the-word={{}}", {told});"#));
    w.script_gives(r#"env::var("CARGO_DEP_DEP_THE_WORD").unwrap()"#);
    w
}

#[test]
fn metadata_from_any_script_is_shared_only_if_that_script_is() {
    if !has_nightly() {
        return;
    }
    let test_box = nightly_box();
    assert_served(&hears_from_a_dependency("7"), &test_box);
    let w =
        hears_from_a_dependency(r#"env::var("API_TOKEN").unwrap()"#).with("API_TOKEN", "hunter2");
    let build = w.using(&test_box, &test_box.trusted("main")).build();
    build.assert_reason("app", RUN, "it stays on this machine");
    assert!(!test_box.holds("hunter2"));
}
