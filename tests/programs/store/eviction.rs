//! A store or a disk that is full, and a store that is damaged.

use std::fs;
use std::io::Read;

use shippy_unit::BlobId;

use super::{RUNS_NOTHING, trusted, untrusted};
use crate::harness::http::{Response, blob_path};
use crate::harness::packed::noise;
use crate::harness::unit::Unit;
use crate::harness::{TestBox, eventually, is_root};

fn of_100_kb(number: u8) -> Unit {
    Unit::script(&format!("unit{number}"), "").makes("file", [number; 100_000])
}

fn files_on_disk(test_box: &TestBox) -> u64 {
    test_box.dir().join("store/blobs").read_dir().unwrap().count() as u64
}

#[test]
fn a_full_store_evicts_what_was_used_longest_ago_and_leaves_no_result_without_its_blobs() {
    let test_box = TestBox::without_toolchain("limits.store_bytes = '450 kB'");
    let (main, [bob]) = (trusted(&test_box, "main"), untrusted(&test_box, ["bob"]));
    let shares_a_blob = Unit::script("sharing", "").makes("same", [1; 100_000]);
    (0..4).for_each(|number| drop(of_100_kb(number).send(&main)));
    shares_a_blob.send(&main);
    of_100_kb(0).find(&bob).unwrap();
    of_100_kb(4).send(&main);

    // `find` downloads every file, and fails if one is gone.
    let is_kept = [0, 1, 2, 3, 4].map(|number| of_100_kb(number).find(&bob).is_some());
    assert_eq!(is_kept, [true, false, false, true, true]);
    assert!(shares_a_blob.find(&bob).is_some());
    assert_eq!((files_on_disk(&test_box), &test_box.status()["blobs"]), (4, &4.into()));
}

#[test]
fn a_pending_claims_blobs_are_never_evicted_and_a_download_outlasts_its_blob() {
    let test_box =
        TestBox::without_toolchain(&format!("{RUNS_NOTHING}limits.store_bytes = '31 MB'"));
    let (main, [alice]) = (trusted(&test_box, "main"), untrusted(&test_box, ["alice"]));
    let claim = of_100_kb(0).reads("source/input", "input");
    claim.send(&alice);
    let large = |fill| vec![fill; 30_000_000];
    let first = main.upload(&large(1));
    let download = main.begin("GET", &blob_path(first), "Accept: */*", b"");
    download.peek(&mut [0]).unwrap();
    main.upload(&large(2));

    main.download(first).refusal(404);
    assert!(Response::read(download).expect(200) == large(1));
    assert!(claim.find(&alice).is_some());
    alice.download(BlobId::of_bytes(b"input")).expect(200);
}

#[test]
fn a_full_disk_gives_an_error_and_loses_nothing_stored() {
    if !is_root() {
        return;
    }
    let mut test_box = TestBox::without_toolchain("");
    test_box.stop();
    let mount = format!("mount -t tmpfs -o size=32m none {}/store", test_box.dir().display());
    test_box.start_by(test_box.command_after(&mount));
    let main = trusted(&test_box, "main");
    of_100_kb(0).send(&main);
    let content = |seed: u8| noise(seed.into(), 3_000_000);
    let put =
        |fill| main.request("PUT", &blob_path(BlobId::of_bytes(&content(fill))), &content(fill));
    let stored = (0..20).take_while(|fill| put(*fill).status == 204).count() as u8;
    assert!(stored > 3 && put(stored).refusal(507).contains("disk is full"));

    // Something else takes the last of the room.
    let store = test_box.daemon("shippy-store");
    let filler = format!("/proc/{store}/cwd/store/filler");
    let mut file = fs::File::create(&filler).unwrap();
    std::io::copy(&mut std::io::repeat(0).take(40 << 20), &mut file).unwrap_err();
    put(100).refusal(507);
    test_box.kill_daemon("shippy-store");
    assert!(of_100_kb(0).find(&main).is_some());
    for fill in 0..stored {
        assert!(main.download(BlobId::of_bytes(&content(fill))).expect(200) == content(fill));
    }
    file.set_len(0).unwrap();
    main.upload(b"there is room again");

    // Too little is left for uploads, and enough to record that old ones have gone.
    std::io::copy(&mut std::io::repeat(0).take(40 << 20), &mut file).unwrap_err();
    file.set_len(file.metadata().unwrap().len() - (3 << 20)).unwrap();
    put(100).refusal(507);
    // The daemons' copy of the configuration: a restart of the whole box would lose the mount.
    fs::write(test_box.dir().join("run/config.toml"), "limits.store_bytes = '5 MB'").unwrap();
    test_box.kill_daemon("shippy-store");
    eventually("the store has made room", || put(100).status == 204);
}

#[test]
fn a_check_finds_what_is_damaged_and_a_repair_drops_only_that() {
    let test_box = TestBox::without_toolchain(RUNS_NOTHING);
    let (main, [alice]) = (trusted(&test_box, "main"), untrusted(&test_box, ["alice"]));
    (0..3).for_each(|number| drop(of_100_kb(number).send(&main)));
    let claim = Unit::script("claim", "").makes("file", [1; 100_000]);
    claim.send(&alice);
    assert_eq!(test_box.ctl_json(&["check"])["damaged"], 0);
    let path =
        |content: &[u8]| test_box.dir().join(format!("store/blobs/{}", BlobId::of_bytes(content)));
    for number in [1, 2] {
        fs::remove_file(path(&[number; 100_000])).unwrap();
    }
    fs::write(path(&[1; 100_000]), [7; 100_000]).unwrap();
    fs::write(path(b"stray"), "stray").unwrap();

    assert_eq!(test_box.ctl_command(&["check"]).output().unwrap().status.code(), Some(1));
    let found = test_box.ctl_json(&["check", "--repair"]);
    assert_eq!(["damaged", "results", "strays"].map(|it| found[it].as_u64().unwrap()), [2, 3, 1]);
    assert_eq!(
        [0, 1, 2].map(|number| of_100_kb(number).find(&main).is_some()),
        [true, false, false]
    );
    assert!(claim.find(&alice).is_none());
    assert_eq!(test_box.ctl_json(&["check"])["blobs"], files_on_disk(&test_box));
    of_100_kb(1).send(&main);
    assert!(of_100_kb(1).find(&alice).unwrap().files["file"] == [1; 100_000]);
}
