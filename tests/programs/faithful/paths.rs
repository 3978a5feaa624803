//! Results that depend on where the checkout is, and those that only seem to.

use crate::harness::Checkout;

#[test]
fn a_library_keeps_its_package_path() {
    let w = Checkout::new();
    w.library(r#"pub fn home() -> &'static str { env!("CARGO_MANIFEST_DIR") }"#);
    w.prints("dep::home()");
    w.same().assert_reason("dep", "library", "only at that path");
    w.copy().same();
    w.hits();
}

#[test]
fn a_program_keeps_only_the_length_of_a_path() {
    let w = Checkout::new();
    w.prints_with(r#"const LENGTH: usize = env!("CARGO_MANIFEST_DIR").len();"#, "LENGTH");
    w.same();
    w.copy().same();
}

#[test]
fn a_dependencys_macro_measures_the_path_that_the_crate_only_includes_through() {
    let w = Checkout::new();
    w.library(r#"#[macro_export] macro_rules! length { () => { env!("OUT_DIR").len() } }"#);
    w.script(r#"fs::write(format!("{out}/made.rs"), "const MADE: usize = 7;").unwrap();"#);
    let items =
        r#"include!(concat!(env!("OUT_DIR"), "/made.rs")); const LENGTH: usize = dep::length!();"#;
    w.prints_with(items, "MADE + LENGTH");
    w.same();
    w.copy().same();
}

#[test]
fn generated_code_is_shared_between_checkouts() {
    let w = Checkout::new();
    w.script(
        r#"fs::write(format!("{out}/made.rs"), "const MADE: u8 = 7; fn unused() {}").unwrap();
        println!("cargo:rustc-env=MADE_IN={out}/made.rs");"#,
    );
    let items = r#"include!(env!("MADE_IN")); const TEXT: &str = include_str!(concat!(env!("OUT_DIR"), "/made.rs"));"#;
    w.prints_with(items, "(MADE, TEXT)");
    w.same();
    let second = w.copy();
    second.hits();
    second.settles();
}

#[test]
fn a_program_reads_its_out_dir_when_it_runs() {
    let w = Checkout::new();
    w.script(r#"fs::write(format!("{out}/table"), "rows").unwrap();"#);
    w.prints(r#"std::fs::read_to_string(concat!(env!("OUT_DIR"), "/table")).ok()"#);
    w.same();
    let second = w.copy();
    w.clean();
    second.same();
}

#[test]
fn a_macro_or_a_script_keeps_a_path() {
    let (by_macro, by_script, by_file) = (Checkout::new(), Checkout::new(), Checkout::new());
    by_macro.macro_gives("env::current_dir()");
    by_script.script_gives("package");
    by_file.script(r#"fs::write(format!("{out}/made.rs"), format!("{package:?}")).unwrap();"#);
    by_file.prints(r#"include!(concat!(env!("OUT_DIR"), "/made.rs"))"#);
    for w in [by_macro, by_script, by_file] {
        w.same();
        w.copy().same();
    }
}

#[test]
fn a_path_that_is_written_out_does_not_move_with_the_checkout() {
    let (included, printed) = (Checkout::new(), Checkout::new());
    included.prints(&format!("include_str!({:?})", included.write("data", "one")));
    included.same();
    let second = included.copy();
    included.write("data", "two");
    second.same();

    printed.script_gives(&format!("{:?}", printed.root));
    printed.same();
    printed.copy().same();
}

#[test]
fn the_linker_is_given_a_path_to_keep() {
    let w = Checkout::new();
    w.script(r#"println!("cargo:rustc-link-arg=-Wl,-rpath,{out}");"#);
    let program =
        r#"String::from_utf8_lossy(&std::fs::read("/proc/self/exe").unwrap()).into_owned()"#;
    w.prints(&format!("{program}.contains(std::env::current_dir().unwrap().join(\"target/debug/build\").to_str().unwrap())"));
    w.same();
    w.copy().same();
}

#[test]
fn a_file_is_included_from_a_folder_above() {
    let w = Checkout::new();
    w.library(r#"pub const TEXT: &str = include_str!("../../README.md");"#);
    w.prints("dep::TEXT");
    for text in ["one", "two"] {
        w.write("README.md", text);
        w.same();
    }
    let second = w.copy();
    second.hits();
    second.settles();
}

#[test]
fn each_checkout_has_its_own_neighbours() {
    let (included, computed) = (Checkout::new(), Checkout::new());
    included.prints(r#"include_str!("../../beside")"#);
    computed.macro_gives(r#"fs::read_to_string(package.with_file_name("beside")).ok()"#);
    computed.same();
    for w in [included, computed] {
        for name in ["one", "two"] {
            w.write(w.scratch(&format!("{name}/beside")), name);
            w.copy_to(&format!("{name}/app")).same();
        }
    }
}

#[test]
fn a_long_path_has_spaces_and_accents() {
    let w = Checkout::new();
    w.write("src/dé ta.txt", "text");
    w.script(r#"fs::write(format!("{out}/made.rs"), "7").unwrap();"#);
    w.prints(r#"(include_str!("dé ta.txt"), include!(concat!(env!("OUT_DIR"), "/made.rs")))"#);
    let odd = w
        .copy_to(&format!("my projects/café #1/{}", "x".repeat(150)))
        .with("SHIPPY_DIR", w.scratch("my store"));
    odd.same();
    odd.hits();
    odd.settles();
    let other = odd.copy_to("a b=c");
    other.hits();
    other.settles();
}

#[test]
fn a_path_that_cannot_be_rooted_means_a_plain_run() {
    let w = Checkout::new();
    w.prints("1");
    w.copy_to("say \"hello\"").same().assert_all("bypassed");
}

#[test]
fn the_target_directory_is_a_link() {
    let w = Checkout::new();
    w.calls_c("int value(void) { return 1; }");
    w.same();
    let second = w.copy();
    std::fs::create_dir(w.scratch("big disk")).unwrap();
    second.link("target", w.scratch("big disk"));
    second.shippy("build").assert_all("local");
    assert_eq!(second.app_prints(), w.app_prints());
    second.settles();
}

#[test]
fn a_crate_with_a_script_and_a_large_included_file_hits_at_another_path() {
    let w = Checkout::new();
    w.script("");
    w.write("src/large", vec![0xff; 8 << 20]);
    w.prints(r#"include_bytes!("large").len()"#);
    w.build();
    w.copy().build().assert_all("local");
}
