//! Compressed bodies, and blobs that are kept compressed.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use shippy_api::http::{
    BUNDLE, FETCH_MANY, FIND_PLAN, Insert, KEEP_PLAN, MAX_JSON_BYTES, OFFER, RECHECK,
};
use shippy_unit::{BlobId, PlanId};

use super::{RUNS_NOTHING, trusted, untrusted};
use crate::harness::damage::Damage;
use crate::harness::http::{Client, Response, blob_path};
use crate::harness::packed::{bomb, capped, noise, skippable};
use crate::harness::unit::Unit;
use crate::harness::{TestBox, eventually};

const COMPRESSED: &str = "Content-Encoding: zstd";
const ACCEPTS: &str = "Accept-Encoding: gzip, zstd;q=0.5";

fn text() -> Vec<u8> {
    (0..100_000).flat_map(|number| format!("line {}\n", number % 1000).into_bytes()).collect()
}

fn frames_of(content: &[u8]) -> Vec<u8> {
    zstd::encode_all(content, 1).unwrap()
}

fn put_frames(client: &Client, digest: BlobId, frames: &[u8]) -> Response {
    client.request_with("PUT", &blob_path(digest), COMPRESSED, frames)
}

fn get_frames(client: &Client, digest: BlobId) -> Response {
    client.request_with("GET", &blob_path(digest), ACCEPTS, b"")
}

#[test]
fn a_blob_is_kept_compressed_and_is_sent_so_only_to_a_caller_that_asks() {
    let test_box = TestBox::without_toolchain(RUNS_NOTHING);
    let ([alice], content) = (untrusted(&test_box, ["alice"]), text());
    let digest = alice.upload(&content);
    assert!(test_box.blob_file(&content).metadata().unwrap().len() < 10_000);

    let packed = get_frames(&alice, digest);
    assert!(packed.headers.contains(&COMPRESSED.to_lowercase()) && packed.body.len() < 10_000);
    assert!(zstd::decode_all(&packed.body[..]).unwrap() == content);
    for header in ["Accept: */*", "Accept-Encoding: gzip", "Accept-Encoding: zstd;q=0"] {
        assert!(alice.request_with("GET", &blob_path(digest), header, b"").expect(200) == content);
    }
    let asked = json!({ "blobs": [digest] }).to_string();
    let bundle = alice.request_with("POST", BUNDLE, ACCEPTS, asked.as_bytes()).expect(200);
    assert!(bundle == [&(content.len() as u64).to_be_bytes()[..], &content].concat());

    let unknown = alice.request_with("PUT", &blob_path(digest), "Content-Encoding: br", b"");
    assert!(unknown.refusal(400).contains("Content-Encoding"));
    assert!(put_frames(&alice, digest, b"plain").refusal(400).contains("cannot decompress"));
    assert!(put_frames(&alice, digest, &frames_of(b"other")).refusal(400).contains("digest"));
}

#[test]
fn what_a_reader_is_sent_shows_nothing_of_who_else_sent_the_blob_or_how() {
    let test_box = TestBox::without_toolchain(RUNS_NOTHING);
    let ([alice, mallory], content) = (untrusted(&test_box, ["alice", "mallory"]), text());
    let digest = alice.upload(&content);
    let alone = get_frames(&alice, digest);
    let padded = [skippable(&noise(0, 100_000)), frames_of(&content)].concat();
    for frames in [padded, zstd::encode_all(&content[..], 19).unwrap()] {
        put_frames(&mallory, digest, &frames).expect(204);
        assert!(get_frames(&alice, digest) == alone && get_frames(&mallory, digest) == alone);
    }
}

#[test]
fn a_librarys_metadata_travels_once_and_only_for_a_caller_with_a_right_to_it() {
    let test_box = TestBox::without_toolchain(RUNS_NOTHING);
    let (main, [mallory]) = (trusted(&test_box, "main"), untrusted(&test_box, ["mallory"]));
    let metadata = [b"rust\0\0\0", &noise(0, 100_000)[..], b"rust-end-file"].concat();
    let (start, code) = (b"!<arch>\nlib.rmeta", text());
    let library = [start, &metadata[..], &code].concat();
    let [part, whole] = [&metadata, &library].map(|content| BlobId::of_bytes(content));
    let route = format!("{}?{}", blob_path(whole), Insert { blob: part, at: 17 }.to_query());
    let rest = frames_of(&[start, &code[..]].concat());
    let put = |by: &Client| by.request_with("PUT", &route, COMPRESSED, &rest);

    let while_unheld = put(&mallory);
    main.upload(&metadata);
    assert_eq!((while_unheld.status, &while_unheld), (404, &put(&mallory)));
    put(&main).expect(204);
    assert!(main.download(whole).expect(200) == library);

    let bytes = |held: &[BlobId]| {
        main.post(BUNDLE, &json!({ "blobs": [whole], "packed": true, "held": held })).body.len() - 8
    };
    assert!(bytes(&[]) > 100_000 && bytes(&[part]) < 10_000);
    let unit = Unit::script("one", "").makes("library", &library).makes("metadata", &metadata);
    unit.send(&main);
    let units = json!({ "units": [{ "recipe": unit.recipe_digest(), "key": unit.key() }] });
    let answer: Value = serde_json::from_slice(&main.post(FETCH_MANY, &units).expect(200)).unwrap();
    assert_eq!(answer["found"][0]["transfer_bytes"][whole.to_string()], bytes(&[part]));
}

#[test]
fn a_damaged_part_is_dropped_and_its_sender_is_not_blamed() {
    let test_box = TestBox::without_toolchain(RUNS_NOTHING);
    let [alice] = untrusted(&test_box, ["alice"]);
    for part in [text(), noise(0, 10_000)] {
        let insert = Insert { blob: alice.upload(&part), at: 0 }.to_query();
        let route =
            format!("{}?{insert}", blob_path(BlobId::of_bytes(&[&part[..], b"rest"].concat())));
        alice.request("PUT", &route, b"other").refusal(400);
        alice.request("PUT", &route, b"rest").expect(204);

        let path = test_box.blob_file(&part);
        let (mut bytes, time) =
            (fs::read(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
        bytes[500] ^= 1;
        fs::remove_file(&path).and_then(|()| fs::write(&path, bytes)).unwrap();
        fs::File::open(&path).unwrap().set_modified(time).unwrap();
        alice.request("PUT", &route, b"rest").refusal(404);
        alice.download(BlobId::of_bytes(&part)).refusal(404);
    }
}

#[test]
fn json_may_come_in_several_frames() {
    let test_box = TestBox::without_toolchain(RUNS_NOTHING);
    let [alice] = untrusted(&test_box, ["alice"]);
    let asked = json!({ "blobs": [alice.upload(b"blob")] }).to_string();
    let frames = asked.as_bytes().chunks(20).flat_map(|it| zstd::bulk::compress(it, 1).unwrap());
    let bundle = alice.request_with("POST", BUNDLE, COMPRESSED, &Vec::from_iter(frames));
    assert!(bundle.expect(200).ends_with(b"blob"));
}

#[test]
fn a_blob_is_compressed_only_against_one_that_its_caller_has_a_right_to() {
    let test_box = TestBox::without_toolchain(RUNS_NOTHING);
    let [alice, mallory] = untrusted(&test_box, ["alice", "mallory"]);
    let secret = [noise(0, 100_000), text()].concat();
    let guess = [&secret[..], b"?"].concat();
    let (base, blob) = (BlobId::of_bytes(&secret), mallory.upload(&guess));
    let asked = json!({ "blobs": [blob], "packed": true, "bases": { blob.to_string(): base } });
    let while_unheld = mallory.post(BUNDLE, &asked);
    alice.upload(&secret);
    assert!(mallory.post(BUNDLE, &asked) == while_unheld && while_unheld.body.len() > 100_000);
    mallory.upload(&secret);
    assert!(mallory.post(BUNDLE, &asked).expect(200).len() < 10_000);
}

#[test]
fn long_json_is_compressed_in_both_directions() {
    let test_box = TestBox::without_toolchain(RUNS_NOTHING);
    let (main, name) = (trusted(&test_box, "main"), PlanId::of_bytes(b""));
    for length in [10_000, 1_000_000] {
        let plan = json!({ "reads": [format!("variable:{}", "x".repeat(length))], "steps": [] });
        let kept = frames_of(json!({ "name": name, "plan": plan }).to_string().as_bytes());
        main.request_with("POST", KEEP_PLAN, COMPRESSED, &kept).expect(204);
        let asked = json!({ "name": name }).to_string();
        let frames = main.request_with("POST", FIND_PLAN, ACCEPTS, asked.as_bytes()).expect(200);
        let found: Value = serde_json::from_slice(&zstd::decode_all(&frames[..]).unwrap()).unwrap();
        assert!(frames.len() < 1000 && found == plan);
    }
}

#[test]
fn a_bomb_costs_the_box_no_memory_and_gains_its_sender_no_room() {
    let mut test_box = TestBox::stopped();
    test_box.configure("exec.local = false\n[limits]\nblob_bytes = '64 MiB'\nshare_bytes = '3 MB'");
    let (plain, mut command) = (test_box.command(), Command::new("env"));
    command.args(capped(200)).arg(plain.get_program()).args(plain.get_args());
    test_box.start_by(command);
    let (main, [mallory]) = (trusted(&test_box, "main"), untrusted(&test_box, ["mallory"]));
    let (bomb, any) = (bomb(), BlobId::of_bytes(b""));
    // The box may answer before it has read a long body, so this one is short.
    let bomb = &bomb[..bomb.len() / 16];

    assert!(put_frames(&main, any, bomb).refusal(413).contains("the blob is over"));
    assert!(put_frames(&mallory, any, bomb).refusal(507).contains("share"));
    assert!(main.request_with("POST", OFFER, COMPRESSED, bomb).refusal(413).contains("is over"));
    Client::anonymous(&test_box).request_with("POST", OFFER, COMPRESSED, bomb).refusal(401);
    let understated = [&zstd::bulk::compress(b"{}", 1).unwrap(), bomb].concat();
    let refusal = main.request_with("POST", OFFER, COMPRESSED, &understated).refusal(413);
    assert!(refusal.contains(&format!("over {MAX_JSON_BYTES} bytes")));
    let padding = skippable(&vec![0; 1 << 20]);
    assert!(put_frames(&main, any, &padding).refusal(400).contains("padding"));
    let mut wide = zstd::Encoder::new(Vec::new(), 1).unwrap();
    wide.window_log(27).and_then(|()| std::io::Write::write_all(&mut wide, b"x")).unwrap();
    let refusal = put_frames(&main, BlobId::of_bytes(b"x"), &wide.finish().unwrap()).refusal(400);
    assert!(refusal.contains("too much memory"));

    let statuses = [1, 2].map(|fill| {
        let content = vec![fill; 2_000_000];
        put_frames(&mallory, BlobId::of_bytes(&content), &frames_of(&content)).status
    });
    assert_eq!((statuses, &test_box.status()["bytes"]), ([204, 507], &2_000_000.into()));
    assert_eq!(test_box.dir().join("store/incoming").read_dir().unwrap().count(), 0);
}

#[test]
fn raw_blobs_of_an_earlier_release_are_served_whole_and_then_compressed() {
    let mut test_box = TestBox::without_toolchain(RUNS_NOTHING);
    let [alice] = untrusted(&test_box, ["alice"]);
    let packed = get_frames(&alice, alice.upload(&text())).body;
    let contents = [text(), frames_of(&text()), packed];
    for content in &contents {
        alice.upload(content);
        fs::remove_file(test_box.blob_file(content)).unwrap();
        fs::write(test_box.blob_file(content), content).unwrap();
    }
    let is_whole = |it: &Vec<u8>| alice.download(BlobId::of_bytes(it)).expect(200) == *it;
    assert!(contents.iter().all(is_whole) && test_box.passes_check());

    test_box.while_stopped("rm store/packed");
    eventually("they are compressed", || test_box.dir().join("store/packed").exists());
    assert!(test_box.blob_file(text()).metadata().unwrap().len() < 10_000);
    assert!(contents.iter().all(is_whole) && test_box.passes_check());
}

#[test]
fn damage_to_a_compressed_blob_is_found_by_a_check_a_reader_and_a_run() {
    let test_box = TestBox::start();
    let ([alice], content) = (untrusted(&test_box, ["alice"]), text());
    let unit = Unit::script("one", "wc -l < data > $OUT_DIR/file").reads("source/data", &content);
    let run = || String::from_utf8(Response::read(unit.ask(&alice)).expect(200)).unwrap();
    for damage in Damage::ALL {
        let digest = alice.upload(&content);
        damage.apply_to(&test_box.blob_file(&content));
        assert!(!test_box.passes_check() && alice.download(digest).body != content);
        alice.post(RECHECK, &json!({ "blob": digest }));
        alice.download(digest).refusal(404);

        unit.upload(&alice);
        damage.apply_to(&test_box.blob_file(&content));
        assert!(run().contains("failed") && run().contains("missing"), "{damage:?}");
    }
    unit.upload(&alice);
    assert!(run().contains("finished"));
    assert_eq!(unit.find(&alice).unwrap().text("file"), "100000\n");
    let copies = || test_box.dir().join("store/unpacked").read_dir().unwrap().count();
    eventually("the staged copy has gone", || copies() == 0);
}
