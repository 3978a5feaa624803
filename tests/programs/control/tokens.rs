//! What a token can do, and when it stops.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::json;
use shippy_unit::{BlobId, Digest};

use super::caller::Caller;
use super::web::Web;
use crate::harness::http::blob_path;
use crate::harness::{TestBox, eventually};

#[test]
fn a_token_in_a_request_is_neither_kept_nor_quoted() {
    let test_box = TestBox::without_toolchain("");
    let (token, caller) = (test_box.untrusted("ci"), super::caller::Caller::of(&test_box));
    for request in [
        serde_json::json!({"type": "new_token", "label": token}),
        serde_json::json!({"type": "change", "name": token}),
        serde_json::json!({"type": "revoke_token", "id": token}),
        serde_json::json!({"type": "add_principal", "principal": token, "trusted": false}),
    ] {
        let answer = caller.ask(request);
        assert!(answer["type"] == "error" && !answer.to_string().contains(&token), "{answer}");
    }
    assert!(!test_box.log().contains(&token));
}

#[test]
fn a_revoked_token_stops_working_at_once_on_an_open_connection() {
    let test_box = TestBox::without_toolchain("");
    let kept = Web::with(&test_box, &test_box.untrusted("ci"));
    let made = test_box.ctl_json(&["token", "new", "ci"]);
    let (path, token) = (blob_path(BlobId::of_bytes(b"")), made["token"].as_str().unwrap());
    let mut connection = BufReader::new(TcpStream::connect(test_box.address()).unwrap());
    let mut next_status = || {
        let head = format!("HEAD {path} HTTP/1.1\r\nHost: box\r\nAuthorization: Bearer {token}");
        connection.get_mut().write_all(format!("{head}\r\n\r\n").as_bytes()).unwrap();
        let lines = (&mut connection).lines().map(Result::unwrap);
        lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().remove(0)
    };
    assert_eq!(next_status(), "HTTP/1.1 404 Not Found");
    test_box.ctl(&["token", "revoke", made["id"].as_str().unwrap()]);
    assert_eq!(next_status(), "HTTP/1.1 401 Unauthorized");
    assert!(kept.is_let_in());
}

#[test]
fn an_expired_token_stops_working() {
    let test_box = TestBox::without_toolchain("");
    let caller = Caller::of(&test_box);
    let lasting = Web::with(&test_box, &test_box.ctl(&["token", "new", "--expires", "1h 30m"]));
    let brief = test_box.ctl_json(&["token", "new", "--expires", "1s"]);
    let expires = brief["expires"].as_u64().unwrap();
    eventually("its time is up", || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() >= expires);
    assert!(!Web::with(&test_box, brief["token"].as_str().unwrap()).is_let_in());
    assert!(lasting.is_let_in());
    assert_eq!(caller.ask(json!({"type": "list_tokens"}))["tokens"].as_array().unwrap().len(), 1);
}

#[test]
fn a_removed_principal_stops_at_once_and_its_successor_inherits_nothing() {
    let test_box = TestBox::without_toolchain("");
    let id = || test_box.ctl_json(&["principal", "list"])["principals"][0]["id"].as_u64().unwrap();
    let (first, first_id) = (Web::with(&test_box, &test_box.untrusted("ci")), id());
    assert_eq!(first.put("private"), 204);
    test_box.ctl(&["principal", "remove", "ci"]);
    assert_eq!(first.get("private"), 401);

    let second = Web::with(&test_box, &test_box.untrusted("ci"));
    assert!(id() > first_id);
    assert_eq!((first.get("private"), second.get("private")), (401, 404));
}

#[test]
fn a_read_only_token_reads_and_cannot_upload() {
    let test_box = TestBox::without_toolchain("");
    assert_eq!(Web::with(&test_box, &test_box.trusted("ci")).put("built"), 204);
    let reader = Web::with(&test_box, &test_box.ctl(&["token", "new", "ci", "--read-only"]));
    assert_eq!((reader.get("built"), reader.put("more")), (200, 403));
}

#[test]
fn a_token_is_in_no_file_log_or_list_and_its_hash_is_no_token() {
    let test_box = TestBox::without_toolchain("");
    let token = test_box.untrusted("ci");
    assert_eq!(Web::with(&test_box, &token).put("something"), 204);
    let secret = token.strip_prefix("shippy_").unwrap();
    let holds = |text: &str| {
        let mut grep = Command::new("grep");
        grep.args(["-rqF", text]).arg(test_box.scratch("")).status().unwrap().success()
    };
    let hash = Digest::of_bytes(token.as_bytes()).to_string();
    assert!(holds(&hash) && !holds(secret));
    assert!(!test_box.ctl(&["--json", "token", "list", "ci"]).contains(secret));
    assert!(!Web::with(&test_box, &hash).is_let_in());
}

#[test]
fn a_principal_has_at_most_a_hundred_tokens_and_can_list_them_all() {
    let test_box = TestBox::without_toolchain("");
    let caller = Caller::of(&test_box);
    let request = json!({"type": "new_token", "label": "\"".repeat(128), "seconds": u32::MAX});
    for _ in 0..100 {
        assert_eq!(caller.ask(request.clone())["type"], "token");
    }
    caller.fail(request, "100 tokens");
    assert_eq!(test_box.ctl(&["token", "list"]).lines().count(), 1 + 100);
}
