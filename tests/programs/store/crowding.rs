//! The frontend's connections: one principal's flood of them, and a stop.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use shippy_unit::BlobId;

use super::untrusted;
use crate::harness::http::{Client, Response, blob_path};
use crate::harness::{TestBox, eventually};

/// Begins an upload of `xy`, and returns once the box waits for the second byte.
fn half_sent(client: &Client) -> TcpStream {
    let headers = "Content-Length: 2\r\nExpect: 100-continue";
    let mut stream = client.begin("PUT", &blob_path(BlobId::of_bytes(b"xy")), headers, b"");
    let mut leave = [0; 25];
    stream.read_exact(&mut leave).unwrap();
    assert_eq!(&leave, b"HTTP/1.1 100 Continue\r\n\r\n");
    stream.write_all(b"x").unwrap();
    stream
}

#[test]
fn a_flood_of_connections_pushes_out_only_its_senders_own() {
    let mut test_box = TestBox::stopped();
    // So few descriptors leave room for 50 connections.
    let (plain, mut command) = (test_box.command(), Command::new("/bin/sh"));
    command.args(["-c", r#"ulimit -n 300; exec "$0" "$@""#]).env("PATH", "/nonexistent");
    command.arg(plain.get_program()).args(plain.get_args());
    test_box.start_by(command);
    let [greedy, modest] = untrusted(&test_box, ["greedy", "modest"]);
    let mut oldest = half_sent(&modest);
    let mut with_a_token = Vec::from_iter((0..80).map(|_| half_sent(&greedy)));
    let mut silent =
        Vec::from_iter((0..80).map(|_| TcpStream::connect(test_box.address()).unwrap()));

    modest.upload(b"a new connection");
    oldest.write_all(b"y").unwrap();
    Response::read(oldest).expect(204);
    for flood in [&mut with_a_token, &mut silent] {
        flood[0].set_nonblocking(true).unwrap();
        eventually("the oldest of the flood is closed", || {
            !flood[0].read(&mut [0]).is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock)
        });
    }
}

#[test]
fn a_principal_can_have_only_so_many_bytes_of_bodies_under_way() {
    let test_box = TestBox::without_toolchain("");
    let [greedy, modest] = untrusted(&test_box, ["greedy", "modest"]);
    let begin = |client: &Client| {
        let headers = format!("Content-Length: {}\r\nExpect: 100-continue", 32 << 20);
        let (mut stream, mut start) = (client.begin("POST", "/v1/offer", &headers, b""), [0; 12]);
        stream.read_exact(&mut start).unwrap();
        (String::from_utf8_lossy(&start[9..]).into_owned(), stream)
    };
    let flood = [(); 5].map(|()| begin(&greedy));
    assert_eq!(flood.each_ref().map(|(status, _)| status), ["100", "100", "100", "100", "429"]);
    assert_eq!(begin(&modest).0, "100");
}

#[test]
fn a_share_can_have_only_so_many_uploads_under_way() {
    let test_box = TestBox::without_toolchain("");
    let [greedy, modest] = untrusted(&test_box, ["greedy", "modest"]);
    let mut flood = Vec::from_iter((0..256).map(|_| half_sent(&greedy)));
    eventually("the store has begun them all", || {
        let arriving = greedy.request("GET", "/v1/arriving", b"").expect(200);
        serde_json::from_slice::<serde_json::Value>(&arriving).unwrap()["bytes"] == 256
    });
    let one_more = || greedy.request("PUT", &blob_path(BlobId::of_bytes(b"z")), b"z");
    let refused = one_more();
    assert!(refused.headers.iter().any(|header| header == "retry-after: 1"));
    assert!(refused.refusal(429).contains("too many uploads"));
    modest.upload(b"another share's");
    flood.pop();
    eventually("one that hung up has left its place", || one_more().status == 204);
}

#[test]
fn a_stop_waits_for_a_request_that_is_under_way() {
    let mut test_box = TestBox::without_toolchain("");
    let [alice] = untrusted(&test_box, ["alice"]);
    let (mut upload, mut idle) =
        (half_sent(&alice), TcpStream::connect(test_box.address()).unwrap());
    idle.write_all(b"GET /v1/health HTTP/1.1\r\nHost: box\r\n\r\n").unwrap();
    idle.peek(&mut [0]).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| test_box.stop());
        // The frontend closes an idle connection as soon as it begins to stop.
        Response::read(idle).expect(200);
        upload.write_all(b"y").unwrap();
        Response::read(upload).expect(204);
    });
    test_box.restart();
    alice.download(BlobId::of_bytes(b"xy")).expect(200);
}
