//! A compilation that holds its own path serves the next job at that path.

use serde_json::json;
use shippy_api::http::OFFER;
use shippy_unit::{Locations, Rooted, Value};

use super::stranger;
use crate::harness::http::Client;
use crate::harness::unit::Unit;
use crate::harness::{Checkout, TestBox};

#[test]
fn a_test_that_knows_its_path_serves_the_next_job_there_and_nobody_else() {
    let (w, test_box) = (Checkout::new().doing("test -q"), TestBox::start());
    w.prints("1");
    let checks = r#"std::process::Command::new(env!("CARGO_BIN_EXE_app")).status().unwrap();
        std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")).unwrap();"#;
    w.write("tests/program.rs", format!("#[test] fn runs() {{ {checks} }}"));
    stranger(&w, &test_box).build();
    test_box.wait();
    stranger(&w, &test_box).same().assert_all("box");
    let elsewhere = stranger(&w.copy(), &test_box);
    w.clean();
    assert!(elsewhere.same().units.iter().any(|it| it.outcome == "ran"));
}

#[test]
fn a_path_that_a_sender_chooses_is_in_the_key_even_if_the_run_does_not_show_it() {
    let test_box = TestBox::start();
    let [sender, reader] =
        ["sender", "reader"].map(|it| Client::new(&test_box, &test_box.untrusted(it)));
    let locations: Locations = serde_json::from_value(json!({ "source": "home/me/app" })).unwrap();
    let plain = Unit::compilation("dep", "--crate-type lib", "pub fn f() {}");
    let (read, value) = locations.readings().next().unwrap();
    let offer = |unit: &Unit| {
        let mut offer = json!(unit.upload(&sender).offer());
        offer["locations"] = json!(locations);
        sender.post(OFFER, &offer)
    };
    assert!(offer(&plain).refusal(400).contains("cannot be run at those paths"));
    let linked = plain.clone().finds("path:source/link", Value::Link(Rooted("<~target~>".into())));
    for unit in [linked, Unit::script("script", "")] {
        offer(&unit.finds(&read.to_string(), value.clone())).refusal(400);
    }
    offer(&plain.clone().finds(&read.to_string(), value)).expect(200);
    test_box.wait();
    let candidates = reader.lookup(plain.recipe_digest());
    assert!(matches!(&candidates[..], [only] if only.manifest.0.contains(&read)), "{candidates:?}");
}
