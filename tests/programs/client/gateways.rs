//! A box behind nginx: what nginx does by itself, and what an administrator or a network makes it do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use shippy_api::http::{BUNDLE, LOOKUP, OFFER};

use super::doctor::finds;
use super::tls::{program, self_sign};
use crate::harness::http::Client;
use crate::harness::link::slow_link_from;
use crate::harness::proxies::Proxy;
use crate::harness::stand_in::{Exchange, StandIn};
use crate::harness::{Checkout, TestBox, has_tool};

/// A box with a certificate for nginx, and a trusted token.
fn box_and_token() -> Option<(TestBox, String)> {
    (has_tool("openssl") && has_tool("nginx")).then(|| {
        let test_box = TestBox::without_toolchain("");
        self_sign(&test_box.scratch(""), "IP:127.0.0.1");
        let token = test_box.trusted("main");
        (test_box, token)
    })
}

fn behind(nginx: &Proxy, w: &Checkout, test_box: &TestBox, token: &str) -> Checkout {
    w.using(test_box, token)
        .with("SHIPPY_SERVER", format!("https://{}/cache", nginx.address))
        .with("SHIPPY_CA_FILE", test_box.scratch("box.pem"))
}

#[test]
fn a_build_outlasts_the_thousand_requests_after_which_nginx_ends_a_connection() {
    let Some((test_box, token)) = box_and_token() else { return };
    let nginx = Proxy::nginx(&test_box, "ssl http2", |example| example);
    // Requests queue on this link, so some are under way when nginx ends the connection.
    let link = slow_link_from("127.0.0.1", &nginx.address.to_string(), 800_000);
    let w = Checkout::new().doing("check");
    w.script(
        r#"let mut noise = 1u64;
        for n in 0..1100 {
            let mut byte = |_| { noise = noise.wrapping_mul(6364136223846793005); (noise >> 56) as u8 };
            fs::write(format!("{out}/{n}"), Vec::from_iter((0..4000).map(byte))).unwrap()
        }"#,
    );
    w.prints("1");
    let writer = behind(&nginx, &w, &test_box, &token);
    let build = writer.with("SHIPPY_SERVER", format!("https://{link}/cache")).build();
    assert_eq!(build.warnings(), [""; 0]);
    let requests = nginx.take_log().matches("HTTP/2.0\" 20").count();
    assert!(requests > 1100, "{requests}");
    behind(&nginx, &w, &test_box, &token).build().assert_all("box");
}

#[test]
fn a_proxys_limit_on_bodies_is_named_by_a_build_and_found_by_doctor() {
    let Some((test_box, token)) = box_and_token() else { return };
    let limited = |listen, size: &str| {
        Proxy::nginx(&test_box, listen, |it| it.replace("size 0", &format!("size {size}")))
    };
    let w = program();
    // A program with debug info is well over this, compressed or not.
    for nginx in ["ssl http2", "ssl"].map(|listen| limited(listen, "200k")) {
        let w = behind(&nginx, &w, &test_box, &token);
        w.build().assert_warns_once("413 Payload Too Large: a proxy limits the size of uploads");
        finds(&w, "uploads", "2.0 MiB is refused", "client_max_body_size 0");
        assert_eq!(test_box.status()["public_results"], 1);
    }
    let doctor = |size| {
        let nginx = limited("ssl http2", size);
        behind(&nginx, &w, &test_box, &token).attempt("doctor").stdout()
    };
    assert!(doctor("10m").contains("FAULT uploads    a file of 64.0 MiB"));
    assert!(doctor("100m").contains("note  uploads    a file of 1.0 GiB"));
    let unlimited = doctor("0");
    assert!(unlimited.contains("main, trusted") && !unlimited.contains("uploads  "), "{unlimited}");
}

#[test]
fn what_answers_in_place_of_the_box_is_named_with_its_fix() {
    let Some((test_box, token)) = box_and_token() else { return };
    let w = Checkout::new().doing("check");
    w.prints("1");
    for (directives, cause, fix) in [
        ("return 308 https://localhost:1$uri;", "to https://localhost:1/cache,", "SHIPPY_SERVER"),
        ("return 302 http://me:hush@localhost:1/in?hush;", "to http://localhost:1,", "sign in"),
        ("default_type text/html; return 200 '<html>';", "captive portal", "sign in"),
        ("return 511;", "captive portal", "sign in"),
        ("return 403;", "web page", "gateway"),
        ("return 404;", "web page", "the box's address"),
        ("return 502;", "cannot reach the box", "shippyctl status"),
    ] {
        let nginx =
            Proxy::nginx(&test_box, "ssl http2", |_| format!("location / {{ {directives} }}"));
        let w = behind(&nginx, &w, &test_box, &token);
        let build = w.build();
        build.assert_warns_once(cause);
        let told = build.stderr();
        assert!(
            told.contains(fix) && !told.contains("hush") && !told.contains("version"),
            "{told}"
        );
        finds(&w, "box", cause, fix);
        let refused = w.attempt("auth --guest --print").stderr();
        assert!(refused.contains(cause) && refused.contains(fix), "{refused}");
    }
}

#[test]
fn a_build_rides_out_a_503_with_retry_after_or_a_broken_answer_on_any_route() {
    type Answer = fn(&mut Exchange) -> std::io::Result<()>;
    let busy: Answer = |it| it.head(503, "Retry-After: 1\r\n");
    let broken: Answer = |it| {
        let body = std::mem::take(&mut it.honest.body);
        it.head(200, &format!("Content-Length: {}\r\n", body.len()))?;
        std::io::Write::write_all(&mut it.client, &body[..body.len() / 2])
    };
    let (w, test_box) = (program(), TestBox::without_toolchain(""));
    let token = test_box.trusted("main");
    let through = |stand_in: StandIn| w.using(&test_box, "any").with("SHIPPY_SERVER", stand_in.url);
    let real = || Client::new(&test_box, &token);
    for (route, answer) in [(OFFER, busy), (BUNDLE, busy), (BUNDLE, broken)] {
        static HAS_FAILED: AtomicBool = AtomicBool::new(false);
        let once = move |it: &mut Exchange| match HAS_FAILED.swap(true, Ordering::Relaxed) {
            false => answer(it),
            true => it.pass_on(),
        };
        let build = through(StandIn::start(real(), route, once)).build();
        assert_eq!(build.warnings(), [""; 0]);
        match route {
            OFFER => build.assert_all("ran"),
            _ => build.assert_box_offered_all(),
        }
        assert!(HAS_FAILED.swap(false, Ordering::Relaxed) && w.app_prints() == "1\n");
    }

    w.library("pub fn get() -> u8 { 2 }");
    let closed = StandIn::start(real(), LOOKUP, |it| it.head(503, "Retry-After: 600\r\n"));
    through(closed).build().assert_warns_once("503 Service Unavailable (retry after 600s)");
}

#[test]
fn a_bundle_that_breaks_off_goes_on_with_the_blobs_that_are_left_while_it_makes_progress() {
    let (w, test_box) = (program(), TestBox::without_toolchain(""));
    let token = test_box.trusted("main");
    let real = || Client::new(&test_box, &token);
    let build = |url: &str| w.using(&test_box, "any").with("SHIPPY_SERVER", url).build();
    let break_after = |it: &mut Exchange, bytes: usize| {
        it.head(200, &format!("Content-Length: {}\r\n", it.honest.body.len() + 1))?;
        std::io::Write::write_all(&mut it.client, &it.honest.body[..bytes])
    };
    build(&StandIn::start(real(), BUNDLE, Exchange::pass_on).url).assert_all("ran");

    // Only the first blob of a bundle ever comes, and only at the third try.
    let firsts = Arc::new(Mutex::new(Vec::new()));
    let tries = |firsts: &[_], blob: &_| firsts.iter().filter(|it| *it == blob).count();
    let seen = firsts.clone();
    let flaky = StandIn::start(real(), BUNDLE, move |it| {
        let (mut seen, first) = (seen.lock().unwrap(), it.request.json()["blobs"][0].take());
        seen.push(first.clone());
        let length = u64::from_be_bytes(*it.honest.body.first_chunk().unwrap()) as usize;
        break_after(it, 8 + if tries(&seen, &first) < 3 { length / 2 } else { length })
    });
    let resumed = build(&flaky.url);
    assert_eq!(resumed.warnings(), [""; 0]);
    resumed.assert_box_offered_all();
    let firsts = firsts.lock().unwrap();
    assert!(firsts.len() >= 6 && firsts.iter().all(|blob| tries(&firsts, blob) == 3));
    assert_eq!(w.app_prints(), "1\n");

    let stuck = StandIn::start(real(), BUNDLE, move |it| break_after(it, 9));
    build(&stuck.url).assert_warns_once("broke 5 times");
}
