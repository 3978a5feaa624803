//! What a procedural macro reads without declaring it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::harness::Checkout;

#[test]
fn a_macro_reads_a_variable() {
    // rustc reads the second one too, and its own read does not count.
    for name in ["MODE", "RUST_BACKTRACE"] {
        let w = Checkout::new();
        w.macro_gives(&format!("env::var({name:?})"));
        w.same();
        w.with(name, "a").same();
        w.with(name, "b").same();
        w.with(name, "a").hits();
    }
}

#[test]
fn a_macro_keeps_a_variable_that_otherwise_counts_by_its_effect() {
    let w = Checkout::new();
    w.macro_gives(r#"env::var("TMPDIR")"#);
    w.same();
    for name in ["one", "two"] {
        fs::create_dir(w.scratch(name)).unwrap();
        w.with("TMPDIR", w.scratch(name)).same();
    }
}

#[test]
fn a_macro_reads_a_file_in_any_of_several_ways() {
    let raw = r#"extern "C" { fn syscall(number: i64, ...) -> i64; }
        let openat = if cfg!(target_arch = "x86_64") { 257 } else { 56 };
        let descriptor = unsafe { syscall(openat, -100i64, c"page.html".as_ptr(), 0i64) } as i32;
        std::io::read_to_string(unsafe { <fs::File as std::os::fd::FromRawFd>::from_raw_fd(descriptor) })"#;
    for expression in [
        r#"fs::read_to_string(package.join("page.html"))"#,
        r#"fs::read_to_string("/proc/self/cwd/src/../page.html")"#,
        r#"fs::metadata("page.html").unwrap().len()"#,
        r#"run(&["cat", "page.html"])"#,
        r#"std::thread::spawn(|| fs::read("page.html")).join()"#,
        raw,
    ] {
        let w = Checkout::new();
        w.macro_gives(expression);
        for text in ["one", "three"] {
            w.write("page.html", text);
            w.same();
        }
        w.copy().hits();
    }
}

#[test]
fn a_macro_lists_a_folder() {
    let w = Checkout::new();
    w.macro_gives(r#"fs::read_dir(package.join("migrations")).unwrap().count()"#);
    for name in ["1.sql", "2.sql"] {
        w.write(format!("migrations/{name}"), "select 1;");
        w.same();
    }
    w.hits();
}

#[test]
fn a_macro_finds_an_optional_file() {
    let w = Checkout::new();
    w.macro_gives(r#"let path = package.join("extra/more.toml"); (path.is_file(), path.is_dir())"#);
    w.same();
    let file = w.write("extra/more.toml", "");
    w.same();
    w.hits();
    fs::remove_file(&file).unwrap();
    fs::create_dir(&file).unwrap();
    w.same();
}

#[test]
fn a_macro_reads_an_executable_bit() {
    let w = Checkout::new();
    w.macro_gives(
        r#"std::os::unix::fs::MetadataExt::mode(&fs::metadata("tool").unwrap()) & 0o100"#,
    );
    for mode in [0o644, 0o755] {
        fs::set_permissions(w.write("tool", ""), Permissions::from_mode(mode)).unwrap();
        w.same();
    }
}

#[test]
fn a_macro_reads_its_whole_environment_from_proc() {
    let w = Checkout::new();
    w.macro_gives(
        r#"String::from_utf8_lossy(&fs::read("/proc/self/environ").unwrap()).contains("MODE=a")"#,
    );
    w.with("MODE", "a").same().assert_reason("app", "binary", "environ");
    w.with("MODE", "b").same();
}

#[test]
fn a_macro_writes_a_file_in_the_checkout() {
    let w = Checkout::new();
    w.macro_gives(r#"fs::write("bindings.ts", "made").is_ok()"#);
    w.build().assert_reason("app", "binary", "outside its outputs");
    fs::remove_file(w.root.join("bindings.ts")).unwrap();
    w.build();
    assert!(w.root.join("bindings.ts").exists());
}
