//! Blobs, and who may have them.

use std::fs;

use shippy_api::http::OfferResponse;
use shippy_unit::BlobId;

use super::{RUNS_NOTHING, trusted, untrusted};
use crate::harness::TestBox;
use crate::harness::http::blob_path;
use crate::harness::unit::Unit;

fn files_in(test_box: &TestBox, folder: &str) -> usize {
    fs::read_dir(test_box.dir().join("store").join(folder)).unwrap().count()
}

#[test]
fn a_blob_of_any_size_comes_back_with_its_length_and_is_never_whole_in_memory() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let [alice] = untrusted(&test_box, ["alice"]);
    const LARGE: usize = 64 << 20;
    for size in [0, 1, (256 << 10) - 1, 256 << 10, (256 << 10) + 1, LARGE] {
        let mut content = b"a pattern".repeat(size / 9 + 1);
        content.truncate(size);
        let response = alice.download(alice.upload(&content));
        assert!(response.headers.contains(&format!("content-length: {size}")));
        assert!(response.expect(200) == content, "{size}");
    }
    for daemon in ["shippy-frontend", "shippy-store"] {
        let status =
            fs::read_to_string(format!("/proc/{}/status", test_box.daemon(daemon))).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        let kibibytes: usize = peak.trim_end_matches("kB").trim().parse().unwrap();
        assert!(kibibytes << 10 < LARGE, "{daemon} took {peak}");
    }
}

#[test]
fn an_upload_that_lacks_its_digest_is_refused_and_changes_nothing() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let [alice, mallory] = untrusted(&test_box, ["alice", "mallory"]);
    let digest = alice.upload(b"true");
    assert!(mallory.request("PUT", &blob_path(digest), b"false").refusal(400).contains("digest"));

    assert_eq!(alice.download(digest).expect(200), b"true");
    mallory.download(digest).refusal(404);
    assert_eq!((files_in(&test_box, "blobs"), files_in(&test_box, "incoming")), (1, 0));
}

#[test]
fn a_blob_that_another_holds_looks_like_one_that_nobody_does() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let [alice, mallory] = untrusted(&test_box, ["alice", "mallory"]);
    alice.upload(b"held");
    let [held, unheld] = ["held", "none"].map(|content| {
        let digest = BlobId::of_bytes(content.as_bytes());
        let unit = Unit::script("probe", "");
        Unit::script("probe", "").send(&mallory);
        for naming_it in [unit.clone().makes("file", content), unit.reads("source/file", content)] {
            assert_eq!(
                mallory.offer(&naming_it.offer()),
                OfferResponse::Missing { blobs: vec![digest] }
            );
        }
        [mallory.download(digest), mallory.request("PUT", &blob_path(digest), content.as_bytes())]
    });
    assert_eq!(held, unheld);
    assert_eq!(held.map(|response| response.status), [404, 204]);
}

#[test]
fn fetching_a_result_by_its_key_gives_the_right_to_its_files_and_no_others() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let (main, [alice, bob]) = (trusted(&test_box, "main"), untrusted(&test_box, ["alice", "bob"]));
    let (input, output) = (main.upload(b"input"), main.upload(b"output"));
    let unit = Unit::script("one", "").reads("source/file", "input").makes("file", "output");
    unit.send(&main);

    assert_eq!(alice.lookup(unit.recipe_digest()).len(), 1);
    alice.download(output).refusal(404);
    alice.fetch(unit.key()).unwrap();
    assert_eq!(alice.download(output).expect(200), b"output");
    alice.download(input).refusal(404);
    bob.download(output).refusal(404);
}

#[test]
fn a_fetched_file_can_be_a_claims_input_and_that_right_then_lasts() {
    let mut test_box = TestBox::start_with(RUNS_NOTHING);
    let [alice] = untrusted(&test_box, ["alice"]);
    let dependency = Unit::script("one", "").makes("used", "used").makes("unused", "unused");
    dependency.send(&trusted(&test_box, "main"));
    alice.fetch(dependency.key()).unwrap();
    Unit::script("two", "").send(&alice);
    let dependent = Unit::script("two", "").reads("target/one/out/used", "used");
    assert_eq!(alice.offer(&dependent.offer()), OfferResponse::Claimed);

    test_box.restart();
    alice.download(BlobId::of_bytes(b"used")).expect(200);
    alice.download(BlobId::of_bytes(b"unused")).refusal(404);
}

#[test]
fn removing_a_principal_drops_what_only_it_held() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let (main, [alice, bob]) = (trusted(&test_box, "main"), untrusted(&test_box, ["alice", "bob"]));
    let public = Unit::script("public", "").makes("file", "public");
    public.send(&main);
    main.upload(b"never offered");
    let claim = Unit::script("claim", "").makes("own", "own").makes("shared", "shared");
    claim.send(&alice);
    let shared = bob.upload(b"shared");

    for name in ["main", "alice"] {
        test_box.ctl(&["principal", "remove", name]);
    }
    alice.download(shared).refusal(401);
    assert_eq!(bob.download(shared).expect(200), b"shared");
    assert_eq!(public.find(&bob).unwrap().text("file"), "public");
    let status = test_box.status();
    assert_eq!([&status["blobs"], &status["bytes"], &status["claims"]["pending"]], [2, 12, 0]);
    assert_eq!(files_in(&test_box, "blobs"), 2);
}
