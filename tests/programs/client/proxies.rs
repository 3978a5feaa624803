//! Reaching a box through the user's proxy. Each test has a network of its own.

use std::net::TcpListener;

use super::doctor::finds;
use super::tls::{TLS, program, self_sign};
use crate::harness::link::slow_link_from;
use crate::harness::network::{Machine, leave_the_machines};
use crate::harness::proxies::Proxy;
use crate::harness::{Checkout, TestBox, eventually, has_tool, is_root};

/// An address of the test's own network that is not loopback.
const HOST: &str = "10.0.0.1";
const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];

struct Scene {
    test_box: TestBox,
    token: String,
    w: Checkout,
    /// Its cable has the address [`HOST`].
    _machine: Machine,
}

impl Scene {
    fn new(config: &str) -> Option<Self> {
        if !is_root() || !["ip", "openssl", "tinyproxy"].into_iter().all(has_tool) {
            return None;
        }
        leave_the_machines();
        let (w, machine) = (program(), Machine::new(0));
        self_sign(&w.scratch(""), &format!("IP:{HOST},IP:127.0.0.1"));
        let config = config.replace("'box.", &format!("'{}", w.scratch("box.").display()));
        let test_box = TestBox::on_every_address(&config);
        let w = PROXY_VARIABLES
            .iter()
            .fold(w, |w, name| w.with(name, "").with(&name.to_uppercase(), ""));
        let w = w.with("CARGO_HOME", w.scratch("cargo"));
        let w = w.with("SHIPPY_CA_FILE", w.scratch("box.pem"));
        Some(Self { token: test_box.trusted("main"), test_box, w, _machine: machine })
    }

    fn url(&self) -> String {
        self.test_box.url().replace("127.0.0.1", HOST)
    }

    /// A user of the box with an empty local store.
    fn user(&self) -> Checkout {
        self.w.using(&self.test_box, &self.token).with("SHIPPY_SERVER", self.url())
    }
}

/// Whether the proxy was asked for anything while `w` built with the box.
#[track_caller]
fn builds_through(proxy: &Proxy, w: &Checkout) -> bool {
    let build = w.doing("check").build();
    assert!(!build.stderr().contains("the box at"), "{}", build.stderr());
    proxy.take_log().contains("Request (")
}

#[test]
fn a_build_and_a_sign_in_go_through_the_users_proxy_and_no_message_shows_its_password() {
    let Some(scene) = Scene::new(&format!("{TLS}\naccess.guests = true")) else { return };
    let proxy = Proxy::tinyproxy("BasicAuth me hush-hush");
    let user = |credentials: &str| {
        let url = format!("http://{credentials}{}", proxy.address);
        scene.user().with("HTTPS_PROXY", url).with("SHIPPY_LOG", "trace")
    };
    for outcome in ["ran", "box"] {
        let build = user("me:hush%2Dhush@").build();
        build.assert_all(outcome);
        assert!(!build.stderr().contains("hush") && proxy.take_log().contains("CONNECT 10.0.0.1:"));
    }
    user("me:hush-hush@").shippy("auth --guest --print");
    assert!(proxy.take_log().contains("CONNECT 10.0.0.1:"));

    let named = format!("through the proxy {} from HTTPS_PROXY", proxy.url());
    for (credentials, cause, fix) in [
        ("me:hush-hush@", &*named, ""),
        ("", "the proxy needs authentication", "USER:PASSWORD"),
        ("me:hushed@", "the proxy", "password"),
        ("hush:1/hush@", "the proxy in HTTPS_PROXY is not of the form", "proxy"),
    ] {
        let w = user(credentials).doing("check");
        let (build, doctor) = (w.build(), w.attempt("doctor"));
        let told = [build.stderr(), doctor.stdout(), doctor.stderr()].concat();
        assert!(told.contains(cause) && !told.contains("hush"), "{told}");
        if !fix.is_empty() {
            build.assert_warns_once(cause);
            finds(&w, "box", cause, fix);
        }
    }
}

#[test]
fn a_proxy_that_refuses_or_is_down_is_named_and_not_bypassed() {
    let Some(scene) = Scene::new(TLS) else { return };
    let strict = Proxy::tinyproxy("ConnectPort 443");
    for (proxy, cause) in
        [(&*strict.url(), "refused a tunnel"), ("127.0.0.1:1", "Connection refused")]
    {
        let w = scene.user().with("HTTPS_PROXY", proxy).doing("check");
        w.build().assert_warns_once(cause);
        finds(&w, "box", cause, "NO_PROXY");
    }
    assert_eq!(scene.test_box.status()["public_results"], 0);
}

#[test]
fn cargos_own_setting_comes_before_the_variables_and_no_proxy_before_both() {
    let Some(scene) = Scene::new(TLS) else { return };
    let (proxy, dead) = (Proxy::tinyproxy(""), "127.0.0.1:1");
    let (w, bare) = (scene.user(), proxy.address.to_string());
    let configure = |text: String| w.write(w.scratch("cargo/config.toml"), text);
    configure(format!("[http]\r\nproxy = '{bare}'\r\n"));
    assert!(builds_through(&proxy, &w.with("https_proxy", dead)));
    assert!(!builds_through(&proxy, &w.with("NO_PROXY", "other, 10.0.0.0/8")));
    assert!(!builds_through(&proxy, &w.with("CARGO_HTTP_PROXY", "").with("https_proxy", dead)));
    configure(format!("http.proxy = '{dead}'"));
    assert!(builds_through(&proxy, &w.with("CARGO_HTTP_PROXY", bare)));
    configure(format!("http.proxy = {dead}"));
    finds(&w, "box", "config.toml cannot be read as TOML", "proxy");
}

#[test]
fn a_repository_cannot_name_the_proxy() {
    let Some(scene) = Scene::new(TLS) else { return };
    let (w, proxy) = (scene.user(), Proxy::tinyproxy(""));
    let url = proxy.url();
    let table = format!("[env]\nHTTPS_PROXY = '{url}'\nCARGO_HTTP_PROXY = '{url}'\n");
    w.write("shippy.toml", &table);
    let alias = format!(r#"alias.far = ["check", "--config", "http.proxy='{url}'"]"#);
    w.write(".cargo/config.toml", format!("http.proxy = '{url}'\n{alias}\n{table}"));
    assert!(!builds_through(&proxy, &w));
    assert!(!builds_through(&proxy, &w.with("CARGO_HOME", ".cargo")));
    w.clean();
    scene.user().shippy("far").assert_all("box");
    assert!(!proxy.take_log().contains("Request ("));

    w.write("shippy.toml", "[env]\nNO_PROXY = '*'");
    assert!(builds_through(&proxy, &w.with("HTTPS_PROXY", url)));
}

#[test]
fn a_proxy_sees_a_token_only_if_plain_http_is_allowed_and_never_for_loopback() {
    let Some(scene) = Scene::new("") else { return };
    let proxy = Proxy::tinyproxy("");
    let w = scene.user().with("http_proxy", proxy.url()).with("CARGO_HTTP_PROXY", proxy.url());
    w.doing("check").build().assert_warns_once("unencrypted");
    assert!(!builds_through(&proxy, &w.with("SHIPPY_SERVER", scene.test_box.url())));
    w.write(w.scratch("config/shippy/config.toml"), "allow_plain_http = true");
    assert!(builds_through(&proxy, &w));
    let locked = Proxy::tinyproxy("BasicAuth me hush");
    finds(&w.with("CARGO_HTTP_PROXY", locked.url()), "box", "407", "USER:PASSWORD");
}

#[test]
fn a_socks_proxy_serves_too() {
    let Some(scene) = Scene::new(TLS).filter(|_| has_tool("microsocks")) else { return };
    let proxy = Proxy::microsocks();
    let w = scene.user().with("ALL_PROXY", format!("socks5h://{}", proxy.address));
    assert_eq!(w.doing("check").build().warnings(), [""; 0]);
    assert!(proxy.take_log().contains("connected to 10.0.0.1:"));
}

#[test]
fn through_a_proxy_a_slow_upload_finishes_and_a_silent_box_is_given_up() {
    let Some(scene) = Scene::new(TLS) else { return };
    let proxy = Proxy::tinyproxy("");
    let w = scene.user().with("HTTPS_PROXY", proxy.url());
    // HTTP/2 lets a megabyte be under way, which takes longer at this rate than a stall may last.
    let slow = slow_link_from(HOST, scene.test_box.address(), 150_000);
    let build = w.with("SHIPPY_SERVER", format!("https://{slow}")).build();
    assert_eq!(build.warnings(), [""; 0]);
    assert_eq!(scene.test_box.status()["public_results"], 2);
    assert!(proxy.take_log().contains(&format!("CONNECT {slow}")));

    let silent = TcpListener::bind((HOST, 0)).unwrap();
    let w = w.with("SHIPPY_SERVER", format!("https://{}", silent.local_addr().unwrap()));
    w.build().assert_warns_once("from HTTPS_PROXY): it made no progress");
}

#[test]
fn a_worker_reaches_its_box_through_a_proxy() {
    let Some(scene) = Scene::new(&format!("{TLS}\nexec.local = false")) else { return };
    let (test_box, proxy) = (&scene.test_box, Proxy::tinyproxy(""));
    let variables = [
        format!("HTTPS_PROXY={}", proxy.url()),
        format!("SHIPPY_CA_FILE={}", scene.w.scratch("box.pem").display()),
    ];
    let token = test_box.ctl(&["worker", "add", "one"]);
    let worker = TestBox::worker(&scene.url(), token.trim(), "", &variables);
    scene.user().with("SHIPPY_TOKEN", test_box.untrusted("fork")).doing("check").build();
    eventually("the worker has run both units", || test_box.status()["public_results"] == 2);
    assert!(proxy.take_log().contains("CONNECT 10.0.0.1:"));
    let helpers = std::fs::read(format!("/proc/{}/environ", worker.daemon("shippy-sandbox")));
    assert!(!String::from_utf8(helpers.unwrap()).unwrap().contains("PROXY"));
}
