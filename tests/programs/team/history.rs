//! What a target directory has been through costs no hit.

use super::{chain, ci, stranger};
use crate::harness::{Checkout, TestBox};

#[test]
fn what_clippy_or_another_version_left_is_no_input() {
    let w = Checkout::new();
    w.macro_gives("1");
    w.package("app", &["mid"], "");
    w.package("mid", &["mac"], "");
    w.write("mid/src/lib.rs", "pub fn f() -> &'static str { mac::text!() }");
    w.prints("mid::f()");
    let laptop = w.copy();
    laptop.sh("sed -i s/0.1.0/0.0.9/ mac/Cargo.toml; cargo build -q; sed -i s/0.0.9/0.1.0/ mac/Cargo.toml");
    laptop.sh("rm -r target/debug/deps/app* target/debug/deps/*mid*");
    laptop.shippy("clippy --workspace");
    laptop.shippy("build");
    w.hits();

    // The macro that is used stays an input.
    w.write("mac/src/lib.rs", "use proc_macro::*; #[proc_macro] pub fn text(_: TokenStream) -> TokenStream { \"\\\"2\\\"\".parse().unwrap() }");
    w.same();
}

#[test]
fn pulling_main_hits_after_ones_own_change_was_merged() {
    for has_git in [true, false] {
        let (w, test_box) = (chain(), TestBox::start());
        let (runner, laptop) = (ci(&w, &test_box), stranger(&w.copy(), &test_box));
        let commit = || laptop.sh(if has_git { "git init -q; commit" } else { "" });
        commit();
        laptop.shippy("build");
        [&w, &laptop]
            .iter()
            .for_each(|it| _ = it.write("low/src/lib.rs", "pub fn f() -> u8 { 2 }"));
        laptop.shippy("build").assert_reason("low", "library", "it was edited");
        laptop.settles();
        [&w, &laptop]
            .iter()
            .for_each(|it| _ = it.write("mid/src/lib.rs", "pub fn f() -> u8 { low::f() + 1 }"));
        commit();
        runner.shippy("build");
        laptop.shippy("build").assert_all("box");
        assert_eq!(laptop.app_prints(), "3\n");
        laptop.settles();
    }
}

#[test]
fn going_back_to_a_branch_compiles_nothing() {
    let w = chain();
    w.sh("cargo generate-lockfile -q; git init -q -b main; commit; git checkout -qb topic");
    w.shippy("build");
    w.write("low/src/lib.rs", "pub fn f() -> u8 { 2 }");
    w.shippy("build").assert_all("ran");
    w.sh("commit");
    for (branch, printed) in [("main", "1\n"), ("topic", "2\n"), ("main", "1\n"), ("topic", "2\n")]
    {
        w.sh(&format!("git checkout -q {branch}"));
        w.shippy("build").assert_all("local");
        assert_eq!(w.app_prints(), printed);
        w.settles();
    }
    w.write("mid/src/lib.rs", "pub fn f() -> u8 { low::f() + 5 }");
    w.shippy("build");
    assert_eq!(w.app_prints(), "7\n");
}

#[test]
fn an_earlier_edit_serves_only_if_all_that_it_read_is_the_same_and_only_its_checkout() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    let w = w.using(&test_box, &test_box.trusted("main"));
    w.macro_gives(r#"env::var("UNDECLARED").unwrap().len()"#);
    // A macro that learns its package's path would have the sources' times keyed too.
    w.sh("sed -i '/let package/d' mac/src/lib.rs");
    let build = |number: u8, text: &str| {
        let w = w.with("UNDECLARED", text);
        w.prints(&format!("({number}, mac::text!())"));
        let outcome = w.shippy("build").unit("app", "binary").outcome.clone();
        assert!(
            w.app_prints().contains(&format!("({number}, "))
                && w.app_prints().contains(&format!("\"{}\"", text.len()))
        );
        outcome
    };
    let steps = [(0, "a"), (1, "a"), (2, "a"), (1, "a"), (2, "a"), (1, "bb")];
    assert_eq!(
        steps.map(|(number, text)| build(number, text)),
        ["ran", "ran", "ran", "local", "local", "ran"]
    );
    let elsewhere = stranger(&w.copy(), &test_box).with("UNDECLARED", "bb");
    assert_eq!(elsewhere.build().unit("app", "binary").outcome, "ran");
}

/// `src/data.rs` defines `DATA` from the file `data`, for which `old` gives 65 and `new` gives 66.
fn assert_old_edit_gets_new_data(w: &Checkout, old: &str, new: &str) {
    let build = |number: u8| {
        w.prints_with(
            r#"mod data; extern "C" { static DATA: u8; }"#,
            &format!("({number}, unsafe {{ DATA }})"),
        );
        w.shippy("build");
    };
    w.write("data", old);
    (0..5).for_each(build);
    w.write("data", new);
    w.clean();
    [9, 3].into_iter().for_each(build);
    assert_eq!(w.app_prints(), "(3, 66)\n");
}

#[test]
fn an_edit_whose_assembly_includes_a_file_is_never_served() {
    let w = Checkout::new();
    w.write("src/data.rs", r#"std::arch::global_asm!(concat!(".pushsection .rodata; .globl DATA; DATA: .inc", include_str!("data.s")));"#);
    w.write("src/data.s", r#"bin "data"; .popsection"#);
    assert_old_edit_gets_new_data(&w, "A", "B");
}

#[test]
fn an_edit_whose_macro_has_a_file_assembled_is_never_served() {
    let w = Checkout::new();
    w.package("app", &["mac"], "");
    w.package("mac", &[], "[lib]\nproc-macro = true");
    w.write(
        "mac/src/lib.rs",
        r###"#[proc_macro]
        pub fn data(_: proc_macro::TokenStream) -> proc_macro::TokenStream {
            r##"std::arch::global_asm!(r#".pushsection .rodata; .globl DATA; DATA:
                .INCLUDE "data"
                .popsection"#);"##.parse().unwrap()
        }"###,
    );
    w.write("src/data.rs", "mac::data!();");
    assert_old_edit_gets_new_data(&w, ".byte 65\n", ".byte 66\n");
}

#[test]
fn an_edit_whose_assembly_is_outside_the_checkout_is_never_served() {
    let w = Checkout::new();
    let source = r#"std::arch::global_asm!(".pushsection .rodata; .globl DATA; DATA: .incbin \"data\"; .popsection");"#;
    w.write("src/data.rs", format!("include!({:?});", w.write(w.scratch("data.rs"), source)));
    assert_old_edit_gets_new_data(&w, "A", "B");
}

#[test]
fn an_edit_that_compiles_an_indirect_dependencys_assembly_is_never_served() {
    let w = Checkout::new();
    w.package("app", &["facade"], "");
    w.package("facade", &["inner"], "");
    w.package("inner", &[], "");
    w.write("facade/src/lib.rs", "pub use inner::define;");
    w.write("inner/src/lib.rs", r#"#[allow(named_asm_labels)] pub fn define<T>() {
        unsafe { std::arch::asm!(".pushsection .rodata; .globl DATA; DATA: .incbin \"data\"; .popsection") }
    }"#);
    w.write("src/data.rs", "#[used] static DEFINE: fn() = facade::define::<u8>;");
    assert_old_edit_gets_new_data(&w, "A", "B");
}

#[test]
fn going_back_to_an_edit_checks_nothing_again() {
    let w = Checkout::new();
    let outcomes = [0, 1, 2, 1].map(|number| {
        w.prints(&number.to_string());
        w.shippy("check").unit("app", "check").outcome.clone()
    });
    assert_eq!(outcomes, ["ran", "ran", "ran", "local"]);
}

#[test]
fn a_large_crates_edit_is_stored_if_it_was_the_first_since_head_moved() {
    let w = Checkout::new();
    let modules: String =
        (0..200).map(|it| format!("pub mod m{it} {{ pub fn f() -> u32 {{ {it} }} }}\n")).collect();
    let calls: String = (0..200).map(|it| format!("m{it}::f() + ")).collect();
    let build = |number: u32| {
        w.prints_with(&modules, &format!("{calls}{number}"));
        let outcome = w.shippy("build").unit("app", "binary").outcome.clone();
        assert_eq!(w.app_prints(), format!("{}\n", 19_900 + number));
        outcome
    };
    assert_eq!([0, 1, 2, 3, 1].map(build), ["ran", "ran", "ran", "ran", "local"]);
    // Whether this one was observed depends on the machine's speed. Its program must be right either way.
    build(3);
}
