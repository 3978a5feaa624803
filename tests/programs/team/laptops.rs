//! The ways in which CI's machines differ from laptops, none of which splits the cache.

use std::os::unix::fs::symlink;
use std::path::PathBuf;

use super::{chain, ci, stranger};
use crate::harness::{Checkout, TestBox};

#[test]
fn a_toolchain_that_is_reached_through_a_link_shares() {
    let (w, test_box) = (chain(), TestBox::start());
    let sysroot = w.command("rustc").arg("--print=sysroot").output().unwrap().stdout;
    let sysroot = PathBuf::from(String::from_utf8(sysroot).unwrap().trim());
    symlink(sysroot.parent().unwrap(), w.scratch("linked")).unwrap();
    let link = w.scratch("linked").join(sysroot.file_name().unwrap());
    let linked = w.with("RUSTC", link.join("bin/rustc")).with("LD_LIBRARY_PATH", link.join("lib"));
    ci(&linked, &test_box).build();
    stranger(&w.copy(), &test_box).same().assert_all("box");
}

#[test]
fn ci_without_incremental_state_serves_a_laptop_and_its_units_see_the_variable() {
    let (w, test_box) = (chain(), TestBox::start());
    let job = ci(&w, &test_box).with("CARGO_INCREMENTAL", "0");
    job.build();
    stranger(&w.copy(), &test_box).same().assert_all("box");

    let laptop = stranger(&w.copy(), &test_box).with("CARGO_INCREMENTAL", "0");
    laptop.shippy("build").assert_all("box");
    laptop.prints(r#"option_env!("CARGO_INCREMENTAL")"#);
    laptop.shippy("build");
    assert_eq!(laptop.app_prints(), "Some(\"0\")\n");
    assert_eq!(
        laptop.root.join("target/debug/incremental").read_dir().into_iter().flatten().count(),
        0
    );

    // Set after an ordinary build, it makes cargo build afresh.
    let ordinary = stranger(&laptop.copy(), &test_box);
    ordinary.shippy("build");
    ordinary.with("CARGO_INCREMENTAL", "0").shippy("build");
    assert_eq!(ordinary.app_prints(), "Some(\"0\")\n");
}

#[test]
fn a_runner_that_keeps_its_target_directory_publishes_each_commit() {
    let (w, test_box) = (chain(), TestBox::start());
    let runner = ci(&w, &test_box);
    for value in [1, 2] {
        w.script_in("low", &format!(r#"fs::write(out + "/n", "{value}").unwrap()"#));
        w.write(
            "low/src/lib.rs",
            r#"pub fn f() -> u8 { include!(concat!(env!("OUT_DIR"), "/n")) }"#,
        );
        runner.shippy("build");
    }
    stranger(&w.copy(), &test_box).same().assert_all("box");
}

#[test]
fn rust_src_splits_only_the_units_whose_messages_quote_it() {
    let (w, test_box) = (chain(), TestBox::start());
    w.write("low/src/lib.rs", "pub fn f() -> u8 { vec![1].into_iter().map(|it| it + 1).sum() }");
    w.script(r#"run(&[&env::var("RUSTC").unwrap(), "--print=cfg"]);"#);
    let laptop = w.copy().with_rust_src();
    stranger(&laptop, &test_box).build();
    test_box.wait();
    assert_eq!(test_box.status()["claims"]["differed"], 0);
    stranger(&w, &test_box).same().assert_all("box");
    stranger(&laptop, &test_box).same().assert_all("box");

    for it in [&w, &laptop] {
        it.prints(r#"{ return; format!("{}", 1) }"#);
    }
    ci(&w, &test_box).build();
    let build = stranger(&laptop, &test_box).same();
    assert_eq!(
        [&*build.unit("mid", "library").outcome, &*build.unit("app", "binary").outcome],
        ["box", "ran"]
    );
}

#[test]
fn a_box_verifies_with_rust_src_and_without_whichever_was_added_last() {
    let (plain, test_box) = (Checkout::new(), TestBox::without_toolchain(""));
    plain.script_gives(r#"{
        let cargo = std::path::PathBuf::from(env::var("CARGO").unwrap());
        cargo.ancestors().nth(2).unwrap().join("lib/rustlib/src/rust/library/std/src/lib.rs").exists()
    }"#);
    let variants = [plain.copy().with_rust_src(), plain];
    for w in &variants {
        let sysroot = w.command("rustc").arg("--print=sysroot").output().unwrap().stdout;
        test_box.ctl(&["toolchain", "add", str::from_utf8(&sysroot).unwrap().trim()]);
    }
    variants.iter().for_each(|w| _ = stranger(w, &test_box).build());
    test_box.wait();
    variants.iter().for_each(|w| stranger(w, &test_box).same().assert_all("box"));
}

#[test]
fn a_script_that_reads_a_probes_ir_is_keyed_on_rust_src() {
    for output in ["-o -", "-o $OUT_DIR/probe; cat $OUT_DIR/probe; rm $OUT_DIR/probe"] {
        let w = Checkout::new();
        w.write("probe.rs", "pub fn f() -> usize { vec![1].len() }");
        w.script_gives(&format!(
            r#"run(&["sh", "-c", "$RUSTC -g --crate-type=lib --emit=llvm-ir probe.rs {output}"]).contains("lib/rustlib/src")"#
        ));
        w.same();
        let laptop = w.copy().with_rust_src();
        laptop.same();
        assert!(laptop.app_prints().contains("true"));
    }
}

#[test]
fn another_mirror_of_the_registry_shares() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.write(
        "packages/dependency-1.0.0/src/lib.rs",
        "#[must_use] pub fn f<T>(it: Option<T>) -> T { it.unwrap() }",
    );
    w.script_in("packages/dependency-1.0.0", r#"fs::read(package.join("src/lib.rs")).unwrap();"#);
    w.publish("dependency", "1.0.0", None, "");
    w.package("app", &[], "[dependencies]\ndependency = '1'");
    w.prints("dependency::f(Some(1))");
    // Each copy has the registry at a path of its own, and so cargo unpacks it in another folder.
    stranger(&w.with_registry(), &test_box).build();
    test_box.wait();
    let other = stranger(&w.copy().with_registry(), &test_box);
    other.same().assert_all("box");
    other.settles();
    assert_eq!(w.scratch("cargo/registry/src").read_dir().unwrap().count(), 2);
    other.prints("dependency::f::<u8, u8>(None)");
    other.fails_alike();
}

#[test]
fn a_claim_waits_for_its_toolchain_and_its_sender_is_told() {
    let (w, mut test_box) = (chain(), TestBox::without_toolchain(""));
    let build = stranger(&w, &test_box).build();
    build.assert_warns_once("the box lacks this toolchain");
    build.assert_reason("low", "library", "once its toolchain is added");
    test_box.wait();
    test_box.restart();
    test_box.wait();
    assert_eq!(test_box.status()["claims"]["failed"], 3);

    let sysroot = w.command("rustc").arg("--print=sysroot").output().unwrap().stdout;
    test_box.ctl(&["toolchain", "add", String::from_utf8(sysroot).unwrap().trim()]);
    test_box.wait();
    stranger(&w.copy(), &test_box).same().assert_all("box");
}
