//! Jobs that have no secret: reads without a token, and guests.

use serde_json::json;
use shippy_api::sign_in::{GUEST_PATH, SSH_PATH};

use super::caller::{Caller, assert_exit};
use super::sign_in::{auth, with_saved_token};
use super::web::Web;
use crate::harness::{TestBox, eventually};

/// Its name, and a client with its token.
fn guest(test_box: &TestBox) -> (String, Web) {
    let (status, issued) = Web::anonymous(test_box).post(GUEST_PATH, &json!({}));
    assert_eq!(status, 200, "{issued}");
    let text = |field: &str| issued[field].as_str().unwrap();
    (text("principal").to_owned(), Web::with(test_box, text("token")))
}

#[test]
fn by_default_a_caller_without_a_token_can_neither_read_nor_become_a_guest() {
    let test_box = TestBox::without_toolchain("");
    assert!(!Web::anonymous(&test_box).is_let_in());
    assert_exit(&auth(&test_box, &["--guest"]).output().unwrap(), 1, "admits no guests");
}

#[test]
fn a_setting_allows_reads_without_a_token_and_nothing_more() {
    let test_box = TestBox::without_toolchain("access.anonymous_reads = true");
    assert_eq!(Web::with(&test_box, &test_box.untrusted("ci")).put("private"), 204);
    let anyone = Web::anonymous(&test_box);
    let lookup = json!({"recipe": shippy_unit::RecipeId::of_bytes(b"a recipe")});
    assert_eq!(anyone.post("/v1/lookup", &lookup).0, 200);
    assert_eq!((anyone.get("private"), anyone.put("anything")), (404, 401));
    assert_eq!(anyone.post(GUEST_PATH, &json!({})).0, 401);
    assert!(!Web::with(&test_box, "a wrong token").is_let_in());
}

#[test]
fn guests_are_untrusted_and_isolated_from_one_another() {
    let mut test_box = TestBox::without_toolchain("access.guests = true");
    assert_exit(&auth(&test_box, &["--guest"]).output().unwrap(), 0, "signed in as guest:");
    let (name, other) = guest(&test_box);
    assert_eq!(with_saved_token(&test_box).put("private"), 204);
    assert_eq!(other.get("private"), 404);
    assert!(!Web::anonymous(&test_box).is_let_in());

    let listed = test_box.ctl_json(&["principal", "list"]);
    let trusted = listed["principals"].as_array().unwrap().iter().map(|each| &each["trusted"]);
    assert_eq!(Vec::from_iter(trusted), [false, false]);
    let trust = json!({"type": "change_principal", "principal": name, "trusted": true});
    Caller::of(&test_box).fail(trust, "a guest");
    test_box.restart();
    assert_eq!(with_saved_token(&test_box).get("private"), 200);
}

#[test]
fn an_expired_guest_is_removed_with_its_blobs_and_makes_room() {
    let config = "[access]\nguests = true\nguest_seconds = 1\nmax_guests = 1";
    let test_box = TestBox::without_toolchain(config);
    let is_empty = || test_box.ctl_json(&["principal", "list"])["principals"] == json!([]);
    // On a busy machine a guest may expire before it has uploaded.
    eventually("a guest has uploaded", || is_empty() && guest(&test_box).1.put("private") == 204);
    eventually("the guest and its blob are gone", || is_empty() && test_box.status()["blobs"] == 0);
    let (_, next) = guest(&test_box);
    eventually("the next has expired too", || !next.is_let_in());
}

#[test]
fn strangers_cannot_make_guests_or_send_bodies_without_limit() {
    let test_box = TestBox::without_toolchain("[access]\nguests = true\nmax_guests = 2");
    let stranger = Web::anonymous(&test_box);
    let statuses = [(); 3].map(|()| stranger.post(GUEST_PATH, &json!({})).0);
    assert_eq!(statuses, [200, 200, 429]);
    assert_eq!(stranger.post(SSH_PATH, &json!({"principal": "x"})).0, 400);
    assert_eq!(stranger.post(SSH_PATH, &json!("x".repeat(8 << 10))).0, 413);
}

#[test]
fn a_tokens_file_that_cannot_be_written_is_the_boxs_trouble_and_is_not_described_to_a_stranger() {
    let test_box = TestBox::without_toolchain("[access]\nguests = true");
    let folder = test_box.dir().join("broker");
    std::fs::remove_dir_all(&folder).unwrap();
    let (status, answer) = Web::anonymous(&test_box).post(GUEST_PATH, &json!({}));
    assert!(status == 503 && !answer.to_string().contains("No such file"), "{status} {answer}");
}
