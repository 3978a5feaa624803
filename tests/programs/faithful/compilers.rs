//! What rustc, its assembler and its linker read.

use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, SystemTime};

use crate::harness::Checkout;

#[test]
fn the_body_of_an_indirect_dependency_changes() {
    let w = Checkout::new();
    w.package("app", &["mid"], "");
    w.package("mid", &["low"], "");
    w.package("low", &[], "");
    w.prints("mid::get()");
    w.write("mid/src/lib.rs", "pub fn get() -> u32 { low::get() }");
    for value in [1, 2, 1] {
        w.write("low/src/lib.rs", format!("#[inline(never)] pub fn get() -> u32 {{ {value} }}"));
        w.same();
    }
    w.settles();
    w.copy().hits();
}

#[test]
fn a_variable_is_unset_empty_or_has_odd_characters() {
    let w = Checkout::new();
    w.prints(r#"option_env!("FLAVOUR")"#);
    w.same();
    for value in ["", "a", "a\nb\\n", "a=b\\\r", "<~source~>"] {
        w.with("FLAVOUR", value).same();
    }
    w.with("FLAVOUR", "a\nb\\n").hits();
}

#[test]
fn a_variable_that_tools_may_ignore_counts_when_the_crate_asks_for_it() {
    let w = Checkout::new();
    w.prints(r#"(env!("TERM"), env!("PATH"))"#);
    w.with("TERM", "one").same();
    w.with("TERM", "two").same();
    w.with("TERM", "two").with_path_first(&w.scratch("bin")).same();
}

#[test]
fn unread_variables_and_the_core_count_do_not_matter() {
    let w = Checkout::new();
    w.script(r#"env::var("NUM_JOBS").unwrap(); println!("cargo:rerun-if-changed=build.rs");"#);
    w.prints("1");
    w.doing("build -j1")
        .with("CARGO_REGISTRIES_X_TOKEN", "one")
        .with("JOB_ID", "1")
        .with("CI", "1")
        .same();
    let other = w
        .doing("build -j2")
        .with("CARGO_REGISTRIES_X_TOKEN", "two")
        .with("LANG", "C")
        .with("TERM", "vt100");
    other
        .with("NOT_TEXT", std::ffi::OsString::from_vec(vec![0xff]))
        .with_path_first(&w.scratch("bin"))
        .hits();
}

#[test]
fn the_assembler_includes_a_file() {
    let w = Checkout::new();
    let items = r#"core::arch::global_asm!(".section .rodata\n.globl BLOB\nBLOB: .incbin \"blob.bin\"\n.text");
        extern "C" { static BLOB: [u8; 3]; }"#;
    w.prints_with(items, "unsafe { BLOB }");
    for text in ["one", "two"] {
        w.write("blob.bin", text);
        w.same();
    }
    w.hits();
}

#[test]
fn the_linker_reads_a_script_from_the_checkout() {
    let w = Checkout::new().with("RUSTFLAGS", "-Clink-arg=symbols.ld -Crelocation-model=static");
    w.prints_with("extern \"C\" { static MARK: u8; }", "&raw const MARK");
    for address in ["0x1000", "0x2000"] {
        w.write("symbols.ld", format!("MARK = {address};"));
        w.same();
    }
    w.copy().hits();
}

#[test]
fn a_file_changes_but_keeps_its_size_and_time() {
    let w = Checkout::new();
    w.prints(r#"include_str!("data.txt")"#);
    for text in ["one", "two"] {
        let file = File::open(w.write("src/data.txt", text)).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1_600_000_000)).unwrap();
        w.same();
    }
}

#[test]
fn two_files_trade_contents() {
    let w = Checkout::new();
    w.prints_with("mod a; mod b;", "(a::N, b::N)");
    for (a, b) in [(1, 2), (2, 1)] {
        w.write("src/a.rs", format!("pub const N: u8 = {a};"));
        w.write("src/b.rs", format!("pub const N: u8 = {b};"));
        w.same();
    }
}

#[test]
fn a_second_file_for_a_module_appears() {
    let w = Checkout::new();
    w.prints_with("mod a;", "a::N");
    w.write("src/a.rs", "pub const N: u8 = 1;");
    w.same();
    w.write("src/a/mod.rs", "pub const N: u8 = 2;");
    w.fails_alike();
}

#[test]
fn a_link_is_pointed_elsewhere() {
    let w = Checkout::new();
    w.prints(r#"(include_str!("../chosen/data"), include_str!("../chosen/../beside"))"#);
    for name in ["one", "two"] {
        w.write(format!("{name}/inner/data"), name);
        w.write(format!("{name}/beside"), name);
    }
    for name in ["one", "two"] {
        w.link("chosen", format!("{name}/inner"));
        w.same();
    }
    w.copy().hits();
    fs::remove_file(w.root.join("chosen")).unwrap();
    w.write("chosen/data", "two");
    w.write("beside", "three");
    w.same();
}

#[test]
fn the_order_of_flags_matters() {
    let w = Checkout::new().with("RUST_BACKTRACE", "0");
    w.prints("std::panic::catch_unwind(|| std::hint::black_box(255u8) + 1).is_err()");
    for (first, last) in [("on", "off"), ("off", "on")] {
        w.with("RUSTFLAGS", format!("-Coverflow-checks={first} -Coverflow-checks={last}")).same();
    }
}

#[test]
fn flags_in_a_file_mean_a_plain_run() {
    let w = Checkout::new();
    let w = w.with("RUSTFLAGS", format!("@{}", w.scratch("flags").display()));
    w.prints("cfg!(debug_assertions)");
    for setting in ["on", "off"] {
        w.write(w.scratch("flags"), format!("-Cdebug-assertions={setting}\n"));
        let build = w.same();
        build.assert_all("bypassed");
        build.assert_reason("app", "binary", "is not understood");
    }
}

#[test]
fn a_lint_level_changes() {
    let w = Checkout::new();
    w.prints_with("fn unused() {}", "1");
    w.same();
    w.hits();
    w.package("app", &[], "[lints.rust]\ndead_code = 'deny'");
    w.fails_alike();
}

#[test]
fn unstable_features_were_allowed_once() {
    let w = Checkout::new();
    w.prints_with("#![feature(never_type)]", "1");
    w.with("RUSTC_BOOTSTRAP", "1").same();
    w.with("RUSTC_BOOTSTRAP", "-1").fails_alike();
}

#[test]
fn clippys_configuration_appears() {
    let w = Checkout::new().doing("clippy");
    w.prints_with("fn add(a: u8, b: u8, c: u8) -> u8 { a + b + c }", "add(1, 2, 3)");
    w.same();
    let deeper = w.copy_to("team/projects/app");
    deeper.hits();
    w.write(w.scratch("team/clippy.toml"), "too-many-arguments-threshold = 1\n");
    deeper.same();
    w.write("clippy.toml", "too-many-arguments-threshold = 2\n");
    w.same();
    w.hits();
    w.doing("clippy -- -Dwarnings").fails_alike();
}

#[test]
fn tests_with_and_without_a_harness_run() {
    let w = Checkout::new().doing("test");
    w.package("app", &[], "[[test]]\nname = 'bare'\nharness = false");
    w.write(
        "src/lib.rs",
        "/// ```\n/// assert_eq!(app::one(), 1);\n/// ```\npub fn one() -> u8 { 1 }",
    );
    w.write("tests/bare.rs", r#"fn main() { println!("bare {}", app::one()); }"#);
    w.same();
    w.hits();
}

#[test]
fn plain_cargo_takes_over_a_restored_target() {
    let w = Checkout::new();
    w.library("pub fn get() -> u8 { 1 }");
    w.script(r#"println!("cargo:rustc-env=GOT={}", fs::read_to_string("data").unwrap());"#);
    w.prints(r#"(dep::get(), env!("GOT"))"#);
    w.write("data", "a");
    w.same();
    w.hits();
    let fresh = w.cargo("build");
    assert!(
        fresh.status.success() && !String::from_utf8_lossy(&fresh.stderr).contains("Compiling")
    );
    w.write("dep/src/lib.rs", "pub fn get() -> u8 { 2 }");
    w.write("data", "b");
    assert!(w.cargo("build").status.success());
    assert_eq!(w.app_prints(), "(2, \"b\")\n");
    w.write("dep/src/lib.rs", "pub fn get() -> u8 { 1 }");
    w.write("data", "a");
    w.hits();
}

#[test]
fn a_compile_error_reads_as_it_does_under_cargo() {
    let w = Checkout::new();
    w.library("pub fn take<T: Copy>(_: T) {}");
    w.script(r#"fs::write(format!("{out}/made.rs"), "fn made() -> u8 { \"text\" }").unwrap();"#);
    w.prints_with(r#"include!(concat!(env!("OUT_DIR"), "/made.rs"));"#, "dep::take(String::new())");
    assert!(w.fails_alike().stderr().contains("pub fn take<T: Copy>"));
    w.copy().fails_alike();
}
