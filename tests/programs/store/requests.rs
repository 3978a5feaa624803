//! Tokens, limits and malformed requests.

use std::io::{Read, Write};

use serde_json::json;
use shippy_api::http::{FETCH, HEALTH, LOOKUP, MAX_JSON_BYTES, OFFER};
use shippy_unit::BlobId;
use shippy_wire::blocking::Channel;

use super::{RUNS_NOTHING, untrusted};
use crate::harness::http::{Client, Response, blob_path};
use crate::harness::unit::Unit;
use crate::harness::{TestBox, skip};

fn routes_with_a_body() -> [(&'static str, String); 4] {
    let [lookup, fetch, offer] = [LOOKUP, FETCH, OFFER].map(|path| ("POST", path.to_owned()));
    [lookup, fetch, offer, ("PUT", blob_path(BlobId::of_bytes(b"{}")))]
}

#[test]
fn every_route_but_health_refuses_a_bad_token_without_waiting_for_the_body() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let wrong = ["shippy_not_a_token", "é", &"x".repeat(5000)];
    let strangers = wrong.iter().map(|token| Client::new(&test_box, token));
    for stranger in strangers.chain([Client::anonymous(&test_box)]) {
        assert_eq!(stranger.request("GET", HEALTH, b"").expect(200), br#"{"status":"ok"}"#);
        let response = stranger.download(BlobId::of_bytes(b""));
        assert!(response.headers.contains(&"www-authenticate: bearer".into()));
        response.refusal(401);
        for (method, path) in routes_with_a_body() {
            stranger.request(method, &path, b"{}").refusal(401);
            for promise in ["Content-Length: 100", "Content-Length: 99999999999999"] {
                Response::read(stranger.begin(method, &path, promise, b"")).refusal(401);
            }
        }
    }
    assert!(!test_box.log().contains(wrong[0]));
}

#[test]
fn a_refusal_reaches_a_caller_that_sends_its_whole_body_first() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    Client::new(&test_box, "wrong").request("POST", OFFER, &vec![b' '; 16 << 20]).refusal(401);
}

#[test]
fn a_read_only_token_or_none_can_only_read() {
    let test_box = TestBox::start_with(&format!("{RUNS_NOTHING}access.anonymous_reads = true"));
    let unit = Unit::script("one", "").makes("file", "public");
    unit.send(&super::trusted(&test_box, "main"));
    let reader = Client::new(&test_box, &test_box.ctl(&["token", "new", "main", "--read-only"]));
    for (client, status) in [(reader, 403), (Client::anonymous(&test_box), 401)] {
        assert_eq!(unit.find(&client).unwrap().text("file"), "public");
        client.request("PUT", &blob_path(BlobId::of_bytes(b"x")), b"x").refusal(status);
        client.post(OFFER, &json!(unit.offer())).refusal(status);
    }
}

#[test]
fn a_token_revoked_during_an_upload_stores_nothing() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let [alice] = untrusted(&test_box, ["alice"]);
    // More than the sockets and the pipe between here and the store hold, so that the store has
    // let the upload begin by the time it is all sent.
    let content = vec![7; 32 << 20];
    let (path, length) = (blob_path(BlobId::of_bytes(&content)), content.len());
    let mut upload = alice.begin("PUT", &path, &format!("Content-Length: {length}"), &content[1..]);
    let tokens = test_box.ctl_json(&["token", "list", "alice"]);
    test_box.ctl(&["token", "revoke", tokens["tokens"][0]["id"].as_str().unwrap()]);
    upload.write_all(&[7]).unwrap();

    Response::read(upload).refusal(401);
    assert_eq!(test_box.status()["blobs"], 0);
}

#[test]
fn a_body_over_its_limit_is_refused_whether_or_not_it_says_so() {
    let test_box = TestBox::start_with(&format!("{RUNS_NOTHING}limits.blob_bytes = 1000"));
    let [alice] = untrusted(&test_box, ["alice"]);
    alice.upload(&[0; 1000]);
    let path = blob_path(BlobId::of_bytes(&[b'0'; 1001]));
    assert!(alice.request("PUT", &path, &[b'0'; 1001]).refusal(413).contains("1000 bytes"));
    let chunks = format!("3e8\r\n{}\r\n1\r\n0\r\n0\r\n\r\n", "0".repeat(1000));
    let unannounced = alice.begin("PUT", &path, "Transfer-Encoding: chunked", chunks.as_bytes());
    Response::read(unannounced).refusal(413);

    let announced = format!("Content-Length: {}", MAX_JSON_BYTES + 1);
    Response::read(alice.begin("POST", OFFER, &announced, b"")).refusal(413);
    alice.request("POST", LOOKUP, &[b' '; 5000]).refusal(413);
}

#[test]
fn a_malformed_request_is_told_what_is_wrong() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let [alice] = untrusted(&test_box, ["alice"]);
    let digest = BlobId::of_bytes(b"");
    for (body, complaint) in [
        (Vec::new(), "not I-JSON"),
        (b"\"\xff\"".into(), "not I-JSON"),
        (format!(r#"{{"key":"{digest}","key":"{digest}"}}"#).into(), "not I-JSON"),
        ("[".repeat(3000).into(), "not I-JSON"),
        (format!(r#"{{"key":"{digest}","as":"root"}}"#).into(), "unknown field `as`"),
        (br#"{"key":"abc"}"#.into(), "64 lower-case"),
    ] {
        let msg = alice.request("POST", FETCH, &body).refusal(400);
        assert!(msg.contains(complaint), "{msg}");
    }
    assert!(alice.request("GET", "/v1/blobs/..%2Findex.redb", b"").refusal(400).contains("digest"));
    assert!(alice.request("GET", "/v2/health", b"").refusal(404).contains("route"));
    assert!(alice.request("DELETE", &blob_path(digest), b"").refusal(405).contains("method"));
}

#[test]
fn a_caller_that_asks_leave_to_send_its_body_gets_it_only_with_a_good_token() {
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let [alice] = untrusted(&test_box, ["alice"]);
    let path = blob_path(BlobId::of_bytes(b"abc"));
    let headers = "Content-Length: 3\r\nExpect: 100-continue";
    Response::read(Client::new(&test_box, "wrong").begin("PUT", &path, headers, b"")).refusal(401);

    let mut upload = alice.begin("PUT", &path, headers, b"");
    let mut leave = [0; 25];
    upload.read_exact(&mut leave).unwrap();
    assert_eq!(&leave, b"HTTP/1.1 100 Continue\r\n\r\n");
    upload.write_all(b"abc").unwrap();
    Response::read(upload).expect(204);
}

#[test]
fn the_store_hears_no_request_from_anyone_but_the_frontend() {
    if !nix::unistd::geteuid().is_root() {
        return skip("only root can give the frontend a uid of its own");
    }
    let test_box = TestBox::start_with(RUNS_NOTHING);
    let channel = Channel::connect(test_box.dir().join("run/store")).unwrap();
    let request = json!({ "token": null, "action": "health" });
    assert!(channel.call::<serde_json::Value>(&request, &[]).is_err());
    assert!(test_box.log().contains("shippy-store: refused uid 0"));
}
