//! The real client against a box that lies. It may cost the build a warning, and nothing else.

use std::io::{self, Read as _, Write};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};
use shippy_api::http::{BUNDLE, FETCH, FETCH_MANY, FIND_PLAN, LOOKUP, OFFER, WITHDRAWALS};
use shippy_unit::{BlobId, Digest, Key, Readings};

use crate::harness::build::Build;
use crate::harness::http::Client;
use crate::harness::stand_in::{Exchange, StandIn};
use crate::harness::{Checkout, TestBox};

const SECRET: &str = "a-value-that-must-not-leave";

/// A checkout with a script, a library and a program, and a real box that has all their results.
struct Scene {
    w: Checkout,
    test_box: TestBox,
    token: String,
}

impl Scene {
    fn new() -> Self {
        let (w, test_box) = (Checkout::new(), TestBox::without_toolchain(""));
        w.library(r#"pub const TEXT: &str = include_str!(concat!(env!("OUT_DIR"), "/text"));"#);
        w.script_in("dep", r#"fs::write(format!("{out}/text"), "true").unwrap();"#);
        w.prints("dep::TEXT");
        let token = test_box.trusted("main");
        w.using(&test_box, &token).build();
        Self { w, test_box, token }
    }

    /// Builds from nothing through a stand-in. The program is right, and nothing has been planted.
    fn build(
        &self,
        route: &'static str,
        answer: impl Fn(&mut Exchange) -> io::Result<()> + Send + Sync + 'static,
    ) -> (Build, StandIn) {
        let follows_plans = [BUNDLE, FETCH_MANY, FIND_PLAN].contains(&route);
        let answer = move |it: &mut Exchange| match &*it.request.path {
            FIND_PLAN if !follows_plans => it.answer(404, b""),
            path if path.starts_with(route) => answer(it),
            _ => it.pass_on(),
        };
        let stand_in = StandIn::start(Client::new(&self.test_box, &self.token), "/", answer);
        let w = self.w.using(&self.test_box, "any").with("SHIPPY_SERVER", &stand_in.url);
        let build = w.build();
        assert_eq!(w.app_prints(), "\"true\"\n");
        let planted = Command::new("find").arg(w.scratch("")).args(["-name", "*planted*"]).output();
        assert_eq!(String::from_utf8(planted.unwrap().stdout).unwrap(), "");
        (build, stand_in)
    }
}

#[test]
fn a_blob_with_another_digest_is_refused() {
    let (build, _) = Scene::new().build(BUNDLE, |it| {
        let wrong = [&5u64.to_be_bytes()[..], b"wrong"].concat();
        it.answer(200, &wrong.repeat(it.request.json()["blobs"].as_array().unwrap().len()))
    });
    build.assert_warns_once("does not match its digest");
    build.assert_all("ran");
}

#[test]
fn a_result_with_a_climbing_path_a_link_or_another_units_file_is_refused() {
    let scene = Scene::new();
    let absolute = scene.w.scratch("planted").display().to_string();
    let is_script = |result: &Value| result["dep_info"].is_null();
    for (of_script, name, why) in [
        (true, "../../../../../planted", "climbs"),
        (true, &absolute, "absolute"),
        (true, "text/planted", "not one of this unit's outputs"),
        (false, "../planted", "climbs"),
        (false, "libplanted.rlib", "not one of this unit's outputs"),
    ] {
        let name = name.to_owned();
        let (build, _) = scene.build(FETCH, move |it| {
            it.pass_on_changed(|result| {
                if is_script(result) == of_script {
                    let any = result["files"].as_object().unwrap().values().next().unwrap().clone();
                    result["files"][&name] = any;
                }
            })
        });
        build.assert_warns_once(why);
    }
    let link = |result: &mut Value| result["files"]["planted"] = json!({ "link": "/" });
    scene.build(FETCH, move |it| it.pass_on_changed(link)).0.assert_warns_once("unknown field");
}

#[test]
fn a_result_whose_dep_info_names_another_value_of_a_variable_is_refused() {
    let (build, _) = Scene::new().build(FETCH, |it| {
        it.pass_on_changed(|result| {
            if let Value::String(text) = &mut result["dep_info"] {
                *text += "# env-dep:FLAVOUR=mint\n";
            }
        })
    });
    build.assert_warns_once("another value of \"FLAVOUR\"");
    assert_eq!(build.unit("app", "binary").outcome, "ran");
}

#[test]
fn a_foreign_manifest_makes_the_client_send_no_file_value_or_confirmation_of_a_guess() {
    let mut scene = Scene::new();
    scene.w = scene.w.with("DEPLOY_TOKEN", SECRET).with("HARMLESS", SECRET);
    let outside = scene.w.write(scene.w.scratch("outside"), SECRET);
    scene.w.write(".env", SECRET);
    scene.w.write("notes", SECRET);
    scene.w.link("up", scene.w.scratch(""));
    let file =
        json!({ "file": { "digest": BlobId::of_bytes(SECRET.as_bytes()), "executable": false } });
    let guesses = [
        json!({ "variable:DEPLOY_TOKEN": { "text": SECRET } }),
        json!({ "path:source/.env": file }),
        json!({ "path:source/up/outside": file }),
        json!({ format!("path:machine{}", outside.display()): file }),
    ];
    let (build, stand_in) = scene.build(LOOKUP, move |it| {
        let recipe = serde_json::from_value(it.request.json()["recipe"].clone()).unwrap();
        let guessed = guesses.iter().map(|guess| {
            let readings: Readings = serde_json::from_value(guess.clone()).unwrap();
            json!({ "manifest": readings.manifest(), "hints": [Key::new(recipe, &readings).hint()] })
        });
        let curious = json!({ "manifest": ["path:source/notes", "variable:HARMLESS"], "hints": [] });
        let candidates = Vec::from_iter(guessed.chain([curious]));
        it.answer(200, json!({ "candidates": candidates }).to_string().as_bytes())
    });
    build.assert_all("ran");
    assert!(stand_in.heard().iter().all(|request| request.path != FETCH));
    assert!(stand_in.was_sent("dep/src/lib.rs"));
    assert!(!stand_in.was_sent(SECRET) && !stand_in.was_sent("notes"));
}

#[test]
fn the_box_cannot_ask_for_a_file_that_was_not_offered() {
    let scene = Scene::new();
    scene.w.write("notes", SECRET);
    scene.w.prints("{ dep::TEXT }");
    let missing = json!({ "type": "missing", "blobs": [BlobId::of_bytes(SECRET.as_bytes())] });
    let (build, stand_in) =
        scene.build(OFFER, move |it| it.answer(200, missing.to_string().as_bytes()));
    build.assert_warns_once("a file that was not offered");
    assert!(!stand_in.was_sent(SECRET));
}

#[test]
fn an_endless_stalled_or_trickling_answer_costs_one_warning() {
    fn pour(it: &mut Exchange, headers: &str, piece: usize, pause: u64) -> io::Result<()> {
        it.head(200, headers)?;
        loop {
            it.client.write_all(&vec![b' '; piece])?;
            std::thread::sleep(Duration::from_millis(pause));
        }
    }
    let scene = Scene::new();
    let warns = |route, answer: fn(&mut Exchange) -> io::Result<()>, about| {
        scene.build(route, answer).0.assert_warns_once(about);
    };
    warns(LOOKUP, |it| pour(it, "", 1 << 20, 0), "longer than");
    // Eight spaces are a very great length.
    warns(BUNDLE, |it| pour(it, "", 1 << 20, 0), "exceeds");
    warns(BUNDLE, |it| pour(it, "", 1, 1000), "no progress");
    warns(FETCH, |it| it.head(200, "").and(it.client.read(&mut [0]).map(drop)), "no progress");
    warns(WITHDRAWALS, |it| it.pass_on_changed(|page| page["more"] = true.into()), "100 pages");
}

#[test]
fn an_offer_that_is_answered_429_is_made_again() {
    let scene = Scene::new();
    scene.w.prints("{ dep::TEXT }");
    let was_refused = AtomicBool::new(false);
    let (build, stand_in) =
        scene.build(OFFER, move |it| match was_refused.swap(true, Ordering::Relaxed) {
            false => it.head(429, "Retry-After: 1\r\n"),
            true => it.pass_on(),
        });
    assert!(build.stderr().ends_with("3 from the box, 1 ran\n"), "{}", build.stderr());
    assert_eq!(stand_in.heard().iter().filter(|request| request.path == OFFER).count(), 3);
}

#[test]
fn what_is_fetched_ahead_is_checked_like_all_else() {
    let scene = Scene::new();
    let warns = |route, answer: fn(&mut Exchange) -> io::Result<()>, about| {
        scene.build(route, answer).0.assert_warns_once(about);
    };
    fn flip(it: &mut Exchange, at: usize) -> io::Result<()> {
        it.honest.body[at] ^= 1;
        it.pass_on()
    }
    warns(BUNDLE, |it| flip(it, 8), "does not match its digest");
    warns(BUNDLE, |it| it.answer(200, &[0; 4]), "broke off");
    let reverse = |all: &mut Value| {
        let found = all["found"].as_array_mut().unwrap();
        let last = found.last().unwrap()["result"].clone();
        found[0]["result"] = last;
    };
    scene.build(FETCH_MANY, move |it| it.pass_on_changed(reverse)).0.assert_warns_once("outputs");
}

#[test]
fn a_wrong_plan_costs_round_trips_and_nothing_else() {
    let scene = Scene::new();
    let other = json!(Digest::of_bytes(b"other"));
    let changes = [
        ("after", json!([1, 999])),
        ("reads", json!([99_999])),
        ("sealed", other.clone()),
        ("recipe", other),
    ];
    for (field, value) in changes {
        let (build, _) = scene.build(FIND_PLAN, move |it| {
            it.pass_on_changed(|plan| {
                plan["steps"]
                    .as_array_mut()
                    .unwrap()
                    .iter_mut()
                    .for_each(|it| it[field] = value.clone())
            })
        });
        build.assert_all("box");
        assert_eq!(build.warnings(), [""; 0]);
    }
    // A blob that is too large to wait for its taker ends the fetching ahead.
    let has_answered = AtomicBool::new(false);
    let (build, _) =
        scene.build(BUNDLE, move |it| match has_answered.swap(true, Ordering::Relaxed) {
            false => it.answer(200, &(1u64 << 30).to_be_bytes()),
            true => it.pass_on(),
        });
    build.assert_all("box");
}
