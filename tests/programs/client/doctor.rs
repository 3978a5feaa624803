//! `shippy doctor` finds each fault, and gives its fix.

use std::net::TcpListener;

use crate::harness::checkout::SHIPPY;
use crate::harness::http::Client;
use crate::harness::stand_in::StandIn;
use crate::harness::{Checkout, TestBox, refusing};

/// It fails, and this check is at fault.
#[track_caller]
pub fn finds(w: &Checkout, name: &str, found: &str, fix: &str) {
    let answer = w.attempt("doctor --json");
    let told: serde_json::Value = serde_json::from_str(&answer.stdout()).unwrap();
    let is_it = |check: &serde_json::Value| {
        let has = |field: &str, part| check[field].as_str().is_some_and(|it| it.contains(part));
        check["name"] == name && check["state"] == "fault" && has("found", found) && has("fix", fix)
    };
    assert!(told["checks"].as_array().unwrap().iter().any(is_it), "{told:#}");
    assert_eq!(answer.output.status.code(), Some(1));
}

#[test]
fn faults_of_this_machine_are_found() {
    let w = Checkout::new();
    assert_eq!(w.json("doctor")["faults"], 0);
    finds(
        &w.with("SHIPPY_MAX_SIZE", "plenty"),
        "settings",
        "SHIPPY_MAX_SIZE",
        "shippy-config.toml(5)",
    );
    finds(
        &w.with("SHIPPY_DIR", w.root.join("Cargo.toml/store")),
        "store",
        "cannot open",
        "SHIPPY_DIR",
    );
    finds(&w.with("RUSTC_WRAPPER", "sccache"), "cargo", "sccache", "remove");
    finds(&w.with("RUSTC", "/bin/true"), "toolchain", "/bin/true", "rustup");
    refusing(nix::libc::SYS_seccomp, Vec::new(), || {
        finds(&w, "observing", "nothing that runs", "seccomp")
    });
    w.write("shippy.toml", "[env");
    finds(&w, "project", "line 1", "shippy.toml(5)");
}

#[test]
fn faults_of_the_box_and_the_token_are_found() {
    let (w, mut test_box) = (Checkout::new(), TestBox::start());
    let token = test_box.untrusted("laptop");
    let w = w.using(&test_box, &token);
    let told = w.command(SHIPPY).arg("doctor").output().unwrap();
    let text = String::from_utf8(told.stdout).unwrap();
    assert!(told.status.success() && !text.contains(&token), "{text}");
    for part in ["laptop, untrusted", "as on the box", "are the box's", "0 faults."] {
        assert!(text.contains(part), "{text}");
    }
    finds(&w.with("SHIPPY_TOKEN", "wrong"), "token", "401", "shippy auth");
    finds(&w.with("SHIPPY_TOKEN", ""), "token", "none", "shippy auth");
    w.write_program(w.scratch("bin/cc"), "#!/bin/sh\n");
    finds(&w.with_path_first(&w.scratch("bin")), "linker", "not the system's", "PATH");

    let through = |change: fn(&mut serde_json::Value)| {
        let stand_in = StandIn::start(Client::new(&test_box, &token), "/", move |it| {
            it.pass_on_changed(change)
        });
        w.with("SHIPPY_SERVER", stand_in.url)
    };
    let newer = through(|about| {
        (about["image"], about["c_library"]) = ("0".repeat(64).into(), "2.100".into());
        about["platforms"] = vec![about["image"].clone()].into();
    });
    finds(&newer, "linker", "older", "oldest distribution");
    let mixed = through(|about| about["image"] = "0".repeat(64).into());
    assert!(mixed.json("doctor")["checks"].to_string().contains("has a worker for this platform"));
    let without_source = through(|about| about["toolchains"][0]["has_sources"] = false.into());
    let checks = without_source.with_rust_src().json("doctor")["checks"].to_string();
    assert!(checks.contains("has rust-src") && checks.contains("rustup component add"), "{checks}");
    finds(&through(|about| *about = "v9".into()), "box", "another version", "same release");

    test_box.ctl(&["share", "set", "laptop", "1KiB"]);
    finds(&w, "token", "share is full", "shippyctl share set");
    let listed = test_box.ctl(&["toolchain", "list"]);
    test_box.ctl(&["toolchain", "remove", &listed.lines().nth(1).unwrap()[..8]]);
    finds(&w, "toolchain", "the box lacks", "shippyctl toolchain add");
    finds(&w, "box", "can run nothing", "shippyctl status");
    test_box.stop();
    finds(&w, "box", "refused", "SHIPPY_SERVER");
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    finds(
        &w.with("SHIPPY_SERVER", format!("http://{}", silent.local_addr().unwrap())),
        "box",
        "no progress",
        "network",
    );
}
