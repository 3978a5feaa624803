//! The relay, by which a hit starts no large program.

use std::fs;

use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, has_tool};

#[test]
fn a_restored_build_starts_neither_the_compiler_nor_a_second_shippy() {
    if !has_tool("strace") {
        return;
    }
    let w = Checkout::new();
    w.script_gives("1");
    w.build();
    let (second, log) = (w.copy(), w.scratch("started"));
    let mut strace = second.command("strace");
    strace.args(["-fz", "-etrace=execve", "-o"]).arg(&log).arg(SHIPPY);
    second.attempt_by(strace, "build").assert_all("local");
    let log = fs::read_to_string(log).unwrap();
    let started = Vec::from_iter(log.lines().filter_map(|line| line.split('"').nth(1)));
    let count = |ending| started.iter().filter(|path| path.ends_with(ending)).count();
    assert_eq!((count("/rustc"), count("/shippy") - count("fast/shippy")), (0, 1), "{log}");
}

#[test]
fn the_compilers_remembered_answers_follow_the_flags() {
    let w = Checkout::new();
    w.script_gives(r#"env::var("CARGO_CFG_COLOUR")"#);
    for colour in ["red", "blue", "red"] {
        w.with("RUSTFLAGS", format!("--cfg=colour=\"{colour}\"")).same();
        assert!(w.app_prints().contains(colour));
    }
}

#[test]
fn a_relay_that_is_damaged_misdirected_or_has_no_place_costs_only_time() {
    let w = Checkout::new();
    let (w, folder) = (w.with("CARGO_HOME", w.scratch("cargo")), w.scratch("cargo/shippy"));
    w.script_gives("1");
    w.build();
    fs::write(folder.read_dir().unwrap().next().unwrap().unwrap().path().join("fast/shippy"), "")
        .unwrap();
    w.hits();
    w.write(".cargo/config.toml", "[env]\nSHIPPY_AGENT = { value = 'nobody', force = true }");
    w.hits();
    fs::remove_dir_all(&folder).and_then(|()| fs::write(&folder, "")).unwrap();
    w.hits();
}
