//! Honest recipes run, and the store gets what they made.

use shippy_ipc::sandbox::{FILES_PER_MESSAGE, Reply, Request};
use shippy_unit::{BlobId, ToolchainId};
use shippy_wire::document;
use std::os::fd::AsFd;

use crate::harness::sandbox::{Helper, OUT, write};

#[test]
fn a_scripts_files_come_back_in_the_records_order() {
    let count = 2 * FILES_PER_MESSAGE + 1;
    let mut acts = vec![format!("mkdir {OUT}/inner"), "read data".into()];
    acts.extend((0..count).map(|file| format!("write {OUT}/inner/{file} {file}")));
    let helper = Helper::start();
    let made = helper.script(&acts).input("source/data", "staged").finishes();

    assert_eq!(made.files.len(), count);
    assert_eq!(made.files["inner/32"], b"32");
    assert!(made.record.result.stderr.0.starts_with("ok\nstaged\n"));
    assert!(made.record.readings.0.contains_key(&"path:source/data".parse().unwrap()));
}

#[test]
fn rustc_compiles_a_library_and_links_a_program_against_it() {
    let helper = Helper::start();
    let toolchain = helper.install_rustc();
    let library = helper
        .compilation(toolchain, "--crate-name answer --crate-type lib lib.rs")
        .input("source/lib.rs", "pub fn get() -> u8 { 42 }")
        .finishes();
    let program = helper
        .compilation(
            toolchain,
            "--crate-name ask --extern answer=<~target~>/out/libanswer.rlib main.rs",
        )
        .input("source/main.rs", r#"fn main() { print!("{}", answer::get()) }"#)
        .input("target/out/libanswer.rlib", &library.files["libanswer.rlib"])
        .finishes();

    assert_eq!(Vec::from_iter(program.files.keys()), ["ask"]);
    assert_eq!(program.record.readings.private_reason(), None);
    write(&helper.state, "ask", &program.files["ask"], 0o755);
    let output = std::process::Command::new(helper.state.join("ask")).output().unwrap();
    assert_eq!(output.stdout, b"42");
}

#[test]
fn a_script_can_use_the_systems_c_compiler_and_usual_tools() {
    let script = r#"#!/bin/sh -e
        cd "$OUT_DIR"
        cp -p "$OLDPWD/a.c" .
        cc -O2 -c a.c
        ar crs liba.a a.o
        nm liba.a | awk '/ T / { print $3 }' | sort > symbols
        timeout 60 cat /dev/null"#;
    let helper = Helper::start();
    let mut run =
        helper.script(&[""]).input("source/a.c", "#include <stdio.h>\nint one(void) { return 1; }");
    write(&run.stage, "target/probe", script.as_bytes(), 0o755);
    let digest = BlobId::of_bytes(script.as_bytes());
    run.recipe.inputs.values_mut().for_each(|program| program.digest = digest);
    assert_eq!(run.finishes().files["symbols"], b"one\n");
}

#[test]
fn a_recipe_that_fails_is_reported_with_its_complaint() {
    let helper = Helper::start();
    assert_eq!(
        helper.script(&["read data", "fail"]).input("source/data", "why").complains(),
        ["why"]
    );
}

#[test]
fn a_recipe_cannot_name_a_toolchain_that_the_box_lacks() {
    let helper = Helper::start();
    let mut run = helper.script(&["pid"]);
    run.recipe.toolchain = ToolchainId::of_bytes(b"another");
    assert_eq!(run.fails(), "the box does not have its toolchain");
}

#[test]
fn a_missing_stage_is_not_blamed_on_the_recipe() {
    let helper = Helper::start();
    let run = helper.script(&["pid"]);
    std::fs::remove_dir_all(&run.stage).unwrap();
    assert!(matches!(run.reply(), Reply::Unavailable { reason } if reason.contains("the stage")));
}

#[test]
fn a_request_without_a_proper_job_is_refused_and_the_helper_carries_on() {
    let helper = Helper::start();
    let reply = helper.connect().call(&Request::Run {}, &[]).unwrap().0;
    assert!(matches!(reply, Reply::Unavailable { .. }), "{reply:?}");
    let job = document::seal(&serde_json::json!({ "stage": "../store" })).unwrap();
    let reply = helper.connect().call(&Request::Run {}, &[job.as_fd()]).unwrap().0;
    assert!(matches!(reply, Reply::Failed { .. }), "{reply:?}");
    helper.script(&["pid"]).finishes();
}
