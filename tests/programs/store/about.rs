//! What the box tells a caller about itself, and about the caller's uploads.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::json;
use shippy_api::about::{ABOUT, ARRIVING, About, UploadProgress};
use shippy_unit::{BlobId, ImageId};

use super::{RUNS_NOTHING, guest, trusted, untrusted};
use crate::harness::http::{Client, Response, blob_path};
use crate::harness::unit::{SYSROOT, Unit};
use crate::harness::{TestBox, eventually};

fn about(client: &Client) -> About {
    serde_json::from_slice(&client.request("GET", ABOUT, b"").expect(200)).unwrap()
}

fn arriving(client: &Client) -> u64 {
    let body = client.request("GET", ARRIVING, b"").expect(200);
    serde_json::from_slice::<UploadProgress>(&body).unwrap().bytes
}

/// An upload that lacks its last byte.
fn unfinished(client: &Client, content: &[u8]) -> TcpStream {
    let (path, length) = (blob_path(BlobId::of_bytes(content)), content.len());
    client.begin("PUT", &path, &format!("Content-Length: {length}"), &content[..length - 1])
}

#[test]
fn the_box_tells_its_toolchains_its_system_and_whether_it_runs_recipes() {
    let mut test_box = TestBox::start();
    let [alice] = untrusted(&test_box, ["alice"]);
    let told = about(&alice);
    let [toolchain] = &told.toolchains[..] else { panic!("{told:?}") };
    assert_eq!(toolchain.digest, Unit::script("one", "").recipe.toolchain);
    assert!(toolchain.version.starts_with("rustc 1."));
    assert_eq!(toolchain.has_sources, SYSROOT.join("lib/rustlib/src").exists());
    assert_eq!(json!(told.image), test_box.status()["image"]);
    let glibc = Command::new("getconf").arg("GNU_LIBC_VERSION").output().unwrap().stdout;
    assert_eq!(format!("glibc {}\n", told.c_library.unwrap()).as_bytes(), glibc);
    assert!(told.runs && told.version == env!("CARGO_PKG_VERSION"));

    let foreign = ImageId::of_bytes(b"another image");
    test_box.configure(&format!("{RUNS_NOTHING}exec.image = '{foreign}'"));
    test_box.restart();
    let told = about(&alice);
    assert_eq!((told.image, told.c_library, told.runs), (foreign, None, false));
}

#[test]
fn a_caller_is_told_its_own_standing_and_nothing_of_anothers() {
    let config = "limits.share_bytes = 100000\naccess = { anonymous_reads = true, guests = true }";
    let test_box = TestBox::without_toolchain(config);
    let ([alice, bob], main) = (untrusted(&test_box, ["alice", "bob"]), trusted(&test_box, "main"));
    let reader = Client::new(&test_box, &test_box.ctl(&["token", "new", "bob", "--read-only"]));
    let others = [bob, reader, main, Client::anonymous(&test_box), guest(&test_box)];
    let all_told = || others.each_ref().map(|client| json!(about(client)));
    let before = all_told();
    for (told, (principal, trusted, may_write, room_bytes)) in before.iter().zip([
        (Some("bob"), false, true, Some(100_000)),
        (Some("bob"), false, false, Some(100_000)),
        (Some("main"), true, true, None),
        (None, false, false, None),
    ]) {
        let expected = json!({
            "principal": principal, "trusted": trusted, "may_write": may_write, "room_bytes": room_bytes,
        });
        assert_eq!(told["caller"], expected);
    }

    alice.upload(&[1; 30_000]);
    guest(&test_box).upload(&[2; 30_000]);
    assert!((60_000..=70_000).contains(&about(&alice).caller.room_bytes.unwrap()));
    assert_eq!(all_told(), before);
    Client::new(&test_box, "wrong").request("GET", ABOUT, b"").refusal(401);
    others[1].request("GET", ARRIVING, b"").refusal(403);
    others[3].request("GET", ARRIVING, b"").refusal(401);
}

#[test]
fn a_sender_sees_each_byte_of_its_own_uploads_arrive_and_none_of_anothers() {
    let test_box = TestBox::without_toolchain("access.guests = true");
    // They have one share.
    let [sender, other] = [(); 2].map(|()| guest(&test_box));
    let (mut small, large) = (unfinished(&sender, b"abc"), unfinished(&sender, &[7; 300_001]));
    eventually("both have arrived so far", || arriving(&sender) == 300_002);
    assert_eq!(arriving(&other), 0);

    small.write_all(b"c").unwrap();
    Response::read(small).expect(204);
    assert_eq!(arriving(&sender), 300_000);
    drop(large);
    eventually("the one that was broken off counts no more", || arriving(&sender) == 0);
}

#[test]
fn a_principal_at_its_cap_on_bodies_is_still_told_what_has_arrived() {
    let test_box = TestBox::without_toolchain("");
    let [alice] = untrusted(&test_box, ["alice"]);
    let headers = format!("Content-Length: {}\r\nExpect: 100-continue", 32 << 20);
    let _flood = [(); 4].map(|()| {
        let mut stream = alice.begin("POST", "/v1/offer", &headers, b"");
        stream.read_exact(&mut [0; 12]).unwrap();
        stream
    });
    Response::read(unfinished(&alice, b"abc")).refusal(429);
    assert_eq!(arriving(&alice), 0);
}
