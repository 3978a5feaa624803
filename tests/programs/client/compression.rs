//! What a build sends and receives is compressed, and a box that abuses that costs a warning.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{io::Write, thread};

use shippy_api::http::{BLOBS, BUNDLE, LOOKUP};

use crate::harness::checkout::SHIPPY;
use crate::harness::http::Client;
use crate::harness::packed::{bomb, capped, forged, skippable};
use crate::harness::stand_in::{Exchange, StandIn};
use crate::harness::{Checkout, TestBox};

fn through(w: &Checkout, test_box: &TestBox, stand_in: &StandIn) -> Checkout {
    w.copy().using(test_box, "any").with("SHIPPY_SERVER", &stand_in.url)
}

#[test]
fn metadata_travels_once_and_over_a_slow_link_so_does_what_build_scripts_share() {
    let (w, test_box) = (Checkout::new().doing("check"), TestBox::without_toolchain(""));
    let names = ["one", "two", "three", "four"];
    w.package("app", &names, "[build-dependencies]\nhelper.path = 'helper'");
    for name in names.into_iter().chain(["helper"]) {
        w.package(name, &[], "");
        w.write(format!("{name}/src/lib.rs"), "pub fn f() {}");
    }
    names.iter().for_each(|name| w.script_in(name, ""));
    w.script("helper::f();");
    w.prints("1");
    let real = Client::new(&test_box, &test_box.trusted("main"));
    let received = Arc::new(AtomicUsize::new(0));
    let count = received.clone();
    let stand_in = StandIn::start(real, BUNDLE, move |it| {
        count.fetch_add(it.honest.body.len(), Ordering::Relaxed);
        it.head(200, &format!("Content-Length: {}\r\n", it.honest.body.len()))?;
        thread::sleep(Duration::from_millis(200));
        it.client.write_all(&it.honest.body)
    });
    through(&w, &test_box, &stand_in).build().assert_all("ran");
    let is_spliced = |path: &str| path.starts_with(BLOBS) && path.contains("?insert=");
    assert_eq!(stand_in.heard().iter().filter(|it| is_spliced(&it.path)).count(), 1);

    let build = through(&w, &test_box, &stand_in).build();
    build.assert_all("box");
    assert_eq!(build.warnings(), [""; 0]);
    let bundles = Vec::from_iter(stand_in.heard().into_iter().filter(|it| it.path == BUNDLE));
    assert!(bundles.iter().any(|it| it.json()["held"][0].is_string()));
    assert!(bundles.iter().all(|it| it.json()["packed"] == true));
    let files = test_box.dir().join("store/blobs").read_dir().unwrap();
    let stored: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    let received = received.load(Ordering::Relaxed) as u64;
    assert!(received < stored / 2, "{received} of {stored}");
}

#[test]
fn a_bomb_costs_the_client_no_memory_no_disk_and_one_warning() {
    let (w, test_box) = (Checkout::new().doing("check"), TestBox::without_toolchain(""));
    w.prints("1");
    let token = test_box.trusted("main");
    w.using(&test_box, &token).build();
    let warns = |route, answer: fn(&mut Exchange) -> std::io::Result<()>, about| {
        let stand_in = StandIn::start(Client::new(&test_box, &token), route, answer);
        let w = through(&w, &test_box, &stand_in);
        let mut command = w.command("env");
        command.args(capped(900)).arg(SHIPPY);
        let build = w.attempt_by(command, "check");
        assert!(build.output.status.success(), "{}", build.stderr());
        build.assert_warns_once(about);
    };
    fn entry(it: &mut Exchange, size: u64, frames: &[u8]) -> std::io::Result<()> {
        let digest = serde_json::from_value(it.request.json()["blobs"][0].clone()).unwrap();
        let packed = forged(digest, size, frames);
        it.answer(200, &[&(packed.len() as u64).to_be_bytes()[..], &packed].concat())
    }
    warns(BUNDLE, |it| entry(it, 1 << 20, &bomb()), "does not match its digest");
    warns(BUNDLE, |it| entry(it, 1 << 50, &bomb()), "exceeds the local store");
    warns(BUNDLE, |it| entry(it, 1 << 30, &skippable(b"").repeat(1 << 20)), "does not match");
    let json = |it: &mut Exchange| {
        it.head(200, "Content-Encoding: zstd\r\n").and(it.client.write_all(&bomb()))
    };
    warns(LOOKUP, json, "expands past its limit");
}

#[test]
fn decompressing_adds_no_more_to_the_disk_than_the_local_stores_bound() {
    let (w, test_box) = (Checkout::new().doing("check"), TestBox::without_toolchain(""));
    w.script(r#"for n in 0..4 { fs::write(format!("{out}/{n}"), vec![n; 4 << 20]).unwrap() }"#);
    w.prints("1");
    let (w, token) = (w.with("SHIPPY_MAX_SIZE", "12 MiB"), test_box.trusted("main"));
    w.using(&test_box, &token).build();
    let real = Client::new(&test_box, &token);

    // An honest box sends the rest raw.
    let honest = StandIn::start(real.clone(), BUNDLE, |it| it.pass_on());
    through(&w, &test_box, &honest).build().assert_all("box");
    assert!(honest.heard().iter().any(|it| it.path == BUNDLE && it.json()["packed"] == false));

    let insistent = StandIn::start(real.clone(), BUNDLE, move |it| {
        let mut asked = it.request.json();
        asked["packed"] = true.into();
        it.answer(200, &real.post(BUNDLE, &asked).body)
    });
    through(&w, &test_box, &insistent).build().assert_warns_once("asked for raw");
}
