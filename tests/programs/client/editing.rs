//! Working in a restored build: edits, warnings and the debugger.

use crate::harness::{Checkout, skip};

fn has_incremental_state(w: &Checkout) -> bool {
    w.root
        .join("target/debug/incremental")
        .read_dir()
        .is_ok_and(|mut entries| entries.next().is_some())
}

#[test]
fn an_edited_crate_is_compiled_incrementally_and_an_undone_edit_hits() {
    let w = Checkout::new();
    w.library("pub fn get() -> u8 { 1 }");
    w.prints("dep::get()");
    w.build();
    assert!(!has_incremental_state(&w));

    w.write("dep/src/lib.rs", "pub fn get() -> u8 { 2 }");
    let edited = w.shippy("run");
    edited.assert_reason("dep", "library", "incrementally");
    assert!(has_incremental_state(&w) && edited.stdout() == "2\n");
    w.settles();
    w.copy().build().assert_all("ran");

    w.write("dep/src/lib.rs", "pub fn get() -> u8 { 1 }");
    let undone = w.shippy("run");
    undone.assert_all("local");
    assert_eq!(undone.stdout(), "1\n");
}

#[test]
fn an_edited_build_script_still_runs_as_a_unit() {
    let w = Checkout::new();
    for value in [1, 2] {
        w.script_gives(&value.to_string());
        let build = w.shippy("run");
        assert_eq!((build.stdout(), build.units.len()), (format!("\"{value}\"\n"), 3));
    }
}

/// `app` calls `dep`, in the workspace, and `far`, from a git repository.
fn with_a_git_dependency() -> Checkout {
    let w = Checkout::new();
    w.library("pub fn near() -> u8 {\n    std::hint::black_box(1) // in dep\n}");
    let url = w.git_package(
        "far",
        "pub fn far<T: Copy>(_: T) -> u8 {\n    std::hint::black_box(2) // in far\n}",
    );
    w.package("app", &["dep"], &format!("[dependencies.far]\ngit = '{url}'"));
    w.with("CARGO_HOME", w.scratch("cargo"))
}

#[test]
fn errors_and_warnings_name_this_checkouts_files() {
    let w = with_a_git_dependency();
    w.script(r#"fs::write(format!("{out}/made.rs"), "fn unused() {}").unwrap();"#);
    w.prints_with(r#"include!(concat!(env!("OUT_DIR"), "/made.rs"));"#, "far::far(1)");
    w.same();
    let second = w.copy().with("CARGO_HOME", w.scratch("other cargo"));
    let restored = second.same();
    restored.assert_all("local");
    assert!(
        restored.stderr().contains(&format!("--> {}/target/", second.root.display())),
        "{}",
        restored.stderr()
    );

    second.prints("far::far(String::new())");
    let incremental = second.attempt("build").stderr();
    assert!(
        incremental.contains("other cargo/git/checkouts/far-")
            && incremental.contains("pub fn far<T: Copy>"),
        "{incremental}"
    );
    second.fails_alike();
}

#[test]
fn gdb_finds_workspace_dependency_generated_and_c_sources_in_a_restored_build() {
    let w = with_a_git_dependency();
    if w.command("gdb").arg("--version").output().is_err() {
        return skip("gdb is not installed");
    }
    w.calls_c("int value(void) {\n    return 3; // in C\n}");
    w.script_in("dep", r#"fs::write(format!("{out}/made.rs"), "pub fn made() -> u8 {\n    std::hint::black_box(4) // generated\n}").unwrap();"#);
    w.write("dep/src/lib.rs", "include!(concat!(env!(\"OUT_DIR\"), \"/made.rs\"));\npub fn near() -> u8 {\n    std::hint::black_box(1) // in dep\n}");
    w.prints_with(
        "extern \"C\" { fn value() -> i32; }",
        "(dep::near(), far::far(1), unsafe { value() }, dep::made())",
    );
    w.build();
    let second = w.copy().with("CARGO_HOME", w.scratch("other cargo"));
    [w.root.clone(), w.scratch("cargo")]
        .iter()
        .for_each(|gone| std::fs::remove_dir_all(gone).unwrap());
    second.build().assert_all("local");

    let in_full = format!("break {}/dep/src/lib.rs:3", second.root.display());
    let commands = [
        "break app::main",
        &in_full,
        "break far::far<i32>",
        "break value",
        "break made.rs:2",
        "run",
        "c",
        "c",
        "c",
        "c",
    ];
    let mut gdb = second.command("gdb");
    gdb.args(["-nx", "-batch"])
        .args(commands.iter().flat_map(|command| ["-ex", command]))
        .arg("target/debug/app");
    let shown = String::from_utf8(gdb.output().unwrap().stdout).unwrap();
    for line in ["fn main() { println!", "// in dep", "// in far", "// in C", "// generated"] {
        assert!(shown.contains(line), "{line} is not in {shown}");
    }
}
