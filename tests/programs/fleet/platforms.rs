//! One box with workers of several system images and architectures, which fetch their toolchains from it.

use serde_json::json;
use shippy_api::work::TOOLCHAIN;
use shippy_unit::{ImageId, Platform, ToolchainId};

use super::fake_worker::FakeWorker;
use super::leases::{UNAUDITED, assert_stranded, copying};
use super::{box_and_alice, verdict, worker};
use crate::harness::http::Client;
use crate::harness::unit::{SYSROOT, Unit};
use crate::harness::{Checkout, TestBox, eventually};

fn platform(architecture: &str, system: &str) -> Platform {
    let name = format!("{architecture} {system}");
    Platform { image: ImageId::of_bytes(name.as_bytes()), name: name.try_into().unwrap() }
}

fn other() -> Platform {
    platform(std::env::consts::ARCH, "other 1")
}

fn worker_on(
    test_box: &TestBox,
    name: &str,
    Platform { name: called, image }: Platform,
) -> FakeWorker {
    let mut added = FakeWorker::add(test_box, name, "default");
    (added.ask.platform, added.ask.image) = (Some(called), image);
    added
}

fn from(platform: Platform, data: &str) -> Unit {
    Unit { platform: Some(platform), ..copying(data) }
}

#[test]
fn a_claim_goes_to_its_senders_platform_whose_results_last_while_a_worker_has_it() {
    let (mut test_box, alice) = box_and_alice(UNAUDITED);
    let (native, mut foreign) =
        (FakeWorker::add(&test_box, "native", "default"), worker_on(&test_box, "foreign", other()));
    let (_first_in_line, waiting) = (native.wait(), foreign.wait());
    eventually("both are there", || test_box.status()["workers"] == 2);
    let unit = from(other(), "one");
    unit.send(&alice);
    foreign.finish(&foreign.order(waiting), &unit);
    assert!(verdict(&test_box).contains("matched"));

    test_box.restart();
    let bob = Client::new(&test_box, &test_box.untrusted("bob"));
    assert!(unit.find(&bob).is_some());
    let _idle = native.wait();
    from(other(), "two").send(&alice);
    assert_stranded(&test_box, "sender's platform");

    foreign.ask.image = ImageId::of_bytes(b"after an upgrade");
    let _upgraded = foreign.wait();
    eventually("the old image's result goes", || unit.find(&bob).is_none());
}

#[test]
fn a_platform_with_no_worker_is_named_and_is_served_by_another_of_its_architecture() {
    let (test_box, alice) = box_and_alice(UNAUDITED);
    let native = FakeWorker::add(&test_box, "native", "default");
    let mut far = from(platform("sparc", "one"), "far");
    far.recipe.toolchain = add_sparc_toolchain(&test_box);
    far.send(&alice);
    from(other(), "near").send(&alice);
    native.file("GET", &native.lease(), "near").expect(200);
    assert_stranded(&test_box, "its architecture");
    let status = test_box.ctl(&["status"]);
    let unserved =
        Vec::from_iter(status.lines().filter(|it| it.contains("platform with no worker")));
    assert!(unserved[0].contains("sparc one") && unserved[1].contains("other 1"), "{status}");
    let sparc = worker_on(&test_box, "sparc", platform("sparc", "two"));
    sparc.file("GET", &sparc.lease(), "far").expect(200);
}

#[test]
fn a_worker_cannot_escape_audits_by_naming_a_platform_of_its_own() {
    let (test_box, alice) = box_and_alice("pools.default.audit_percent = 100\npools.own.trust = 9");
    let (equal, lone) =
        (FakeWorker::add(&test_box, "equal", "default"), worker_on(&test_box, "lone", other()));
    let among_equals = [equal.wait(), lone.wait()];
    eventually("neither may run", || {
        ["equal", "lone"]
            .iter()
            .all(|it| worker(&test_box, it)["why"].to_string().contains("to audit it"))
    });
    drop(among_equals);
    test_box.ctl(&["worker", "revoke", "equal"]);
    eventually("it has gone", || test_box.status()["workers"] == 0);

    let native = FakeWorker::add(&test_box, "native", "own");
    let (waiting, other_waiting) = (lone.wait(), native.wait());
    eventually("it is told", || {
        worker(&test_box, "lone")["why"].to_string().contains("to audit it")
    });
    from(other(), "one").send(&alice);
    native.file("GET", &native.order(other_waiting), "one").expect(200);

    let second = worker_on(&test_box, "second", other());
    let (_passed_over, seconding) = (native.wait(), second.wait());
    eventually("it is there", || test_box.status()["workers"] == 3);
    let unit = from(other(), "two");
    unit.send(&alice);
    lone.finish(&lone.order(waiting), &unit);
    second.finish(&second.order(seconding), &unit);
    eventually("they agree", || worker(&test_box, "lone")["record"]["agreed"] == 1);
}

#[test]
fn a_worker_with_no_toolchain_fetches_the_boxs_and_follows_a_change_to_it() {
    let (test_box, alice) = box_and_alice("");
    let token = test_box.ctl(&["worker", "add", "one"]);
    let one = TestBox::worker(&test_box.url(), &token, "", &["PATH=/nonexistent".into()]);
    assert_eq!(one.dir().join("toolchains").read_dir().unwrap().count(), 0);
    let w = Checkout::new();
    w.prints("1");
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    w.copy().using(&test_box, &test_box.untrusted("laptop")).same().assert_all("box");

    let sysroot = w.scratch("sysroot");
    w.sh(&format!("mkdir {sysroot:?}; cp -rs {:?}/bin {0:?}/lib {sysroot:?}; echo new > {sysroot:?}/lib/added", *SYSROOT));
    test_box.ctl(&["toolchain", "add", sysroot.to_str().unwrap()]);
    copying("input").send(&alice);
    test_box.wait();
    let fetched = one.dir().join("toolchains").join(copying("").recipe.toolchain.to_string());
    assert_eq!(std::fs::read(fetched.join("lib/added")).unwrap(), b"new\n");
    assert_eq!(one.log().matches("fetched the toolchain").count(), 2);
}

#[test]
fn a_toolchain_is_listed_only_under_a_lease() {
    let (test_box, alice) = box_and_alice("");
    let [one, other] = ["one", "other"].map(|name| FakeWorker::add(&test_box, name, "default"));
    copying("input").send(&alice);
    let asked = json!({ "lease": one.lease().lease });
    other.client.post(TOOLCHAIN, &asked).refusal(404);
    assert!(
        String::from_utf8(one.client.post(TOOLCHAIN, &asked).expect(200))
            .unwrap()
            .contains("bin/rustc")
    );
}

fn add_sparc_toolchain(test_box: &TestBox) -> ToolchainId {
    let sysroot = test_box.scratch("foreign");
    for folder in ["bin", "lib/rustlib/sparc-unknown-linux-gnu/bin"] {
        std::fs::create_dir_all(sysroot.join(folder)).unwrap();
    }
    for program in ["bin/rustc", "lib/rustlib/sparc-unknown-linux-gnu/bin/rust-lld"] {
        std::fs::write(sysroot.join(program), "\x7fELF").unwrap();
    }
    test_box.ctl(&["toolchain", "add", sysroot.to_str().unwrap()]);
    assert!(test_box.ctl(&["toolchain", "list"]).contains("rustc for sparc-unknown-linux-gnu"));
    ToolchainId::of_bytes(b"\x7fELF")
}

#[test]
fn naming_the_boxs_image_or_another_architecture_escapes_no_audit_and_stops_no_queue() {
    let (test_box, alice) = box_and_alice("pools.default.audit_percent = 100");
    let (rogue, far) = (
        FakeWorker::add(&test_box, "rogue", "default"),
        worker_on(&test_box, "far", platform("sparc", "one")),
    );
    let honest = ["one", "two"].map(|name| worker_on(&test_box, name, other()));
    let _passed_over = [rogue.wait(), far.wait()];
    let waiting = honest.each_ref().map(FakeWorker::wait);
    eventually("all are there", || test_box.status()["workers"] == 4);
    from(platform("sparc", "one"), "input").send(&alice);
    eventually("an honest one has it", || {
        ["one", "two"].iter().any(|it| worker(&test_box, it)["running"] == 1)
    });
    assert!(worker(&test_box, "far")["why"].is_null());
    drop(waiting);
}
