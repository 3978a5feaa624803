//! Real workers, and real builds.

use std::process::Command;

use shippy_unit::{Unopened, Value};

use super::{box_and_alice, worker};
use crate::harness::network::{Machine, leave_the_machines};
use crate::harness::test_box::assert_does_not_start;
use crate::harness::unit::Unit;
use crate::harness::{Checkout, TestBox, eventually, has_tool, is_root};

/// A macro, C code, and three scripts that take a while.
fn project() -> Checkout {
    let w = Checkout::new();
    w.macro_gives("1");
    w.calls_c("int value(void) { return 2; }");
    w.package("app", &["mac", "a", "b", "c"], "");
    for name in ["a", "b", "c"] {
        w.package(name, &[], "");
        w.write(format!("{name}/src/lib.rs"), r#"include!(concat!(env!("OUT_DIR"), "/made.rs"));"#);
        let made = r#"fs::write(format!("{out}/made.rs"), "pub const N: u8 = 3;").unwrap();"#;
        w.script_in(
            name,
            &format!("std::thread::sleep(std::time::Duration::from_secs(1)); {made}"),
        );
    }
    w.prints_with(
        "extern \"C\" { fn value() -> i32; }",
        "(mac::text!(), unsafe { value() }, a::N + b::N + c::N)",
    );
    w
}

#[test]
fn three_workers_verify_a_build_though_one_is_killed_and_another_cut_off() {
    if !is_root() || !has_tool("ip") {
        return;
    }
    leave_the_machines();
    let (w, test_box) =
        (project(), TestBox::on_every_address("exec.local = false\nexec.lease_seconds = 4"));
    w.using(&test_box, &test_box.untrusted("fork")).build().assert_all("ran");
    assert_eq!(test_box.status()["public_results"], 0);
    assert!(test_box.daemons().iter().all(|(name, _)| name != "shippy-sandbox"));

    let machines = [0, 1, 2].map(Machine::new);
    let start = |number: usize, name| {
        let (machine, token) = (&machines[number], test_box.ctl(&["worker", "add", name]));
        let url = test_box.url().replace("127.0.0.1", &machine.gateway());
        let started = TestBox::worker(
            &url,
            &token,
            "exec.slots = 1\nworker.allow_plain_http = true",
            &machine.launcher(),
        );
        eventually("it has a run", || worker(&test_box, name)["running"] == 1);
        started
    };
    let (mut killed, _cut_off, _steady) =
        (start(0, "killed"), start(1, "cut-off"), start(2, "steady"));
    eventually("it has a run", || worker(&test_box, "killed")["running"] == 1);
    machines[1].set_cable("down");
    killed.kill();
    test_box.wait();

    let lost = ["killed", "cut-off"]
        .map(|name| worker(&test_box, name)["record"]["lost"].as_u64().unwrap());
    assert!(lost[0] + lost[1] > 0 && test_box.status()["claims"]["failed"] == 0);
    w.copy().using(&test_box, &test_box.untrusted("laptop")).same().assert_all("box");
    machines[1].set_cable("up");
    eventually("it is back", || worker(&test_box, "cut-off")["state"] == "connected");
}

#[test]
fn a_run_that_a_client_waits_for_goes_to_a_worker_and_without_one_stays_with_the_client() {
    let (test_box, _) = box_and_alice("");
    let w = Checkout::new()
        .using(&test_box, &test_box.untrusted("laptop"))
        .with("SHIPPY_EXEC", "always");
    w.prints_with("mod inner;", "inner::N");
    let build_with = |number: u8| {
        w.write("src/inner.rs", format!("pub const N: u8 = {number};"));
        let build = w.build();
        assert_eq!((w.app_prints(), build.warnings().len()), (format!("{number}\n"), 0));
        build
    };
    build_with(1);
    build_with(2).assert_reason("app", "binary", "No worker is connected");
    // By name, so that the confined worker has to look it up.
    let url = test_box.url().replace("127.0.0.1", "localhost");
    let _worker = TestBox::worker(&url, &test_box.ctl(&["worker", "add", "one"]), "", &[]);
    build_with(3).assert_all("remote");
}

#[test]
fn a_worker_stages_a_file_that_was_never_opened() {
    let (test_box, alice) = box_and_alice("");
    let _worker = super::real_worker(&test_box, "one", "default");
    let unopened = Value::Unopened(Unopened { bytes: 3, executable: false });
    Unit::script("ask", "test -s data").finds("status:source/data", unopened).send(&alice);
    assert!(super::verdict(&test_box).contains("matched"));
}

#[test]
fn a_workers_cache_stays_within_its_bound_and_it_outlasts_a_restart_of_the_box() {
    let (mut test_box, alice) = box_and_alice("");
    let token = test_box.ctl(&["worker", "add", "one"]);
    let one = TestBox::worker(&test_box.url(), &token, "worker.cache_bytes = '300 KiB'", &[]);
    test_box.restart();
    for digit in 0..8 {
        let data = digit.to_string().repeat(100_000);
        Unit::script("copy", "cat data > $OUT_DIR/file")
            .reads("source/data", &data)
            .makes("file", &data)
            .send(&alice);
    }
    test_box.wait();
    assert_eq!(test_box.status()["claims"]["matched"], 8);
    let files = one.dir().join("worker").read_dir().unwrap();
    let bytes: u64 = files.map(|it| it.unwrap().metadata().unwrap().len()).sum();
    assert!((100_000..300 << 10).contains(&bytes), "{bytes}");
    assert!(!one.log().contains(&token));
}

#[test]
fn a_worker_does_not_start_with_the_wrong_token_or_over_plain_http() {
    let (test_box, unused) = (TestBox::without_toolchain(""), TestBox::stopped());
    let principals = test_box.untrusted("bob");
    for (url, token, why) in [
        (&*test_box.url(), "", "set SHIPPY_TOKEN"),
        (&test_box.url(), "wrong", "refuses the token"),
        (&test_box.url(), &principals, "not a worker's"),
        ("http://box.invalid", "any", "would go unencrypted"),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shippy-box"));
        command.arg(unused.dir()).args(["--worker-of", url]).env("SHIPPY_TOKEN", token);
        assert_does_not_start(command, why);
    }
}
