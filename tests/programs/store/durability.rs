//! What outlasts a stop or a crash.

use shippy_unit::BlobId;

use super::{RUNS_NOTHING, claims, trusted, untrusted};
use crate::harness::unit::Unit;
use crate::harness::{TestBox, eventually};

#[test]
fn all_that_was_acknowledged_survives_a_crash_and_pending_claims_then_run() {
    let mut test_box = TestBox::start_with(RUNS_NOTHING);
    let [alice, bob] = untrusted(&test_box, ["alice", "bob"]);
    let public = Unit::script("public", "").makes("file", "public");
    public.send(&trusted(&test_box, "main"));
    let claim = Unit::script("claim", "printf true > $OUT_DIR/file").makes("file", "forged");
    claim.send(&alice);
    let contents: Vec<_> = (0..200).map(|number| format!("blob {number}").into_bytes()).collect();
    std::thread::scope(|scope| {
        for some in contents.chunks(25) {
            scope.spawn(|| some.iter().map(|content| alice.upload(content)).collect::<Vec<_>>());
        }
    });

    test_box.kill();
    test_box.configure("");
    test_box.restart();
    for content in contents {
        assert_eq!(alice.download(BlobId::of_bytes(&content)).expect(200), content);
    }
    assert_eq!(public.find(&bob).unwrap().text("file"), "public");
    test_box.wait();
    test_box.restart();
    assert_eq!(claim.find(&alice).unwrap().text("file"), "forged");
    assert_eq!(claim.find(&bob).unwrap().text("file"), "true");
    assert_eq!((claims(&test_box, "pending"), claims(&test_box, "differed")), (0, 1));
}

#[test]
fn a_run_that_a_crash_interrupts_runs_again() {
    let mut test_box = TestBox::start();
    Unit::script("endless", "sleep 1000").send(&untrusted(&test_box, ["alice"])[0]);
    let stages = test_box.dir().join("stage");
    eventually("it is staged", || stages.read_dir().unwrap().count() == 1);

    test_box.kill();
    test_box.configure(RUNS_NOTHING);
    test_box.restart();
    assert_eq!((claims(&test_box, "pending"), stages.read_dir().unwrap().count()), (1, 0));
    test_box.configure("");
    test_box.restart();
    eventually("it runs again", || claims(&test_box, "running") == 1);
}

#[test]
fn requests_carry_on_after_the_store_or_the_broker_restarts() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let [alice] = untrusted(&test_box, ["alice"]);
    let digest = alice.upload(b"kept");
    for daemon in ["shippy-store", "shippy-broker"] {
        test_box.kill_daemon(daemon);
        assert_eq!(alice.download(digest).expect(200), b"kept");
    }
}

#[test]
fn a_backup_restores_tokens_and_results_and_later_withdrawals_still_reach_clients() {
    let mut test_box = TestBox::without_toolchain("");
    let main = super::trusted(&test_box, "main");
    let unit = Unit::script("one", "").makes("file", "kept");
    let (dir, backup) = (test_box.dir(), test_box.scratch("backup.tar"));
    let while_stopped = |test_box: &mut TestBox, script: &str| {
        test_box.stop();
        let mut shell = std::process::Command::new("sh");
        assert!(
            shell.args(["-ec", script]).arg(&backup).current_dir(&dir).status().unwrap().success()
        );
        test_box.restart();
    };
    let withdraw = |test_box: &TestBox, after: u64| -> shippy_api::http::Withdrawals {
        test_box.ctl(&["result", "withdraw", "--all"]);
        let page = main.post("/v1/withdrawals", &serde_json::json!({ "after": after }));
        serde_json::from_slice(&page.expect(200)).unwrap()
    };
    unit.send(&main);
    while_stopped(&mut test_box, "tar -cf $0 broker store toolchains");
    let read_so_far = withdraw(&test_box, 0).next;
    while_stopped(&mut test_box, "rm -rf broker store toolchains; tar -xpf $0");

    assert_eq!(unit.find(&main).unwrap().text("file"), "kept");
    assert_eq!(withdraw(&test_box, read_so_far).withdrawn, [unit.key().hint()]);
}
