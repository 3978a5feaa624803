//! TLS, in the frontend and in a proxy before it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use super::doctor::finds;
use crate::harness::network::Running;
use crate::harness::proxies::Proxy;
use crate::harness::{Checkout, TestBox, eventually, has_tool};

pub const TLS: &str = "tls = { certificate = 'box.pem', key = 'box.key' }";

/// Makes the CA `NAME.pem`, and has it certify 127.0.0.1 in `box.pem` and `box.key`.
fn certify(folder: &Path, name: &str) {
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc";
    let script = format!(
        "{new} -subj /CN={name} -keyout {name}.key -out {name}.pem
         {new} -subj /CN=box -keyout box.key -out box.pem -CA {name}.pem -CAkey {name}.key \\
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    );
    run_in(folder, &script);
}

/// Makes `box.pem` and `box.key` as most people would, which marks the certificate as a CA's.
pub fn self_sign(folder: &Path, names: &str) {
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=box";
    run_in(folder, &format!("{new} -keyout box.key -out box.pem -addext subjectAltName={names}"));
}

fn run_in(folder: &Path, script: &str) {
    let made = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(made.status.success(), "{made:?}");
}

fn encrypted_box() -> TestBox {
    let mut test_box = TestBox::stopped();
    certify(&test_box.scratch(""), "first");
    test_box.configure(TLS);
    test_box.restart();
    test_box
}

pub fn program() -> Checkout {
    let w = Checkout::new();
    w.library("pub fn get() -> u8 { 1 }");
    w.prints("dep::get()");
    w
}

#[test]
fn the_client_trusts_a_named_ca_or_the_systems_roots_and_nothing_else() {
    if !has_tool("openssl") {
        return;
    }
    let (w, test_box) = (program(), encrypted_box());
    let (token, ca) = (test_box.trusted("main"), test_box.scratch("first.pem"));
    assert!(test_box.url().starts_with("https://"));
    let fresh = || w.using(&test_box, &token);
    fresh().with("SHIPPY_CA_FILE", &ca).build().assert_all("ran");
    fresh().with("SSL_CERT_FILE", &ca).build().assert_all("box");

    fs::create_dir(w.scratch("other")).unwrap();
    certify(&w.scratch("other"), "other");
    let misled =
        fresh().with("SSL_CERT_FILE", &ca).with("SHIPPY_CA_FILE", w.scratch("other/other.pem"));
    misled.build().assert_warns_once("certificate");
    fresh().with("SHIPPY_CA_FILE", w.scratch("absent")).build().assert_warns_once("cannot read");
    let by_name = test_box.url().replace("127.0.0.1", "localhost");
    let misnamed = fresh().with("SHIPPY_CA_FILE", &ca).with("SHIPPY_SERVER", by_name);
    misnamed.build().assert_warns_once("not valid for name");
}

#[test]
fn a_self_signed_certificate_serves_only_if_it_is_trusted_names_the_box_and_is_in_date() {
    if !has_tool("openssl") {
        return;
    }
    let (w, mut test_box) = (program().doing("check"), TestBox::stopped());
    let (folder, certificate) = (test_box.scratch(""), test_box.scratch("box.pem"));
    self_sign(&folder, "IP:127.0.0.1");
    fs::rename(&certificate, folder.join("other.pem")).unwrap();
    self_sign(&folder, "IP:127.0.0.1");
    test_box.configure(TLS);
    test_box.restart();
    let w = w.using(&test_box, &test_box.trusted("main")).with("SHIPPY_CA_FILE", &certificate);
    assert_eq!(w.build().warnings(), [""; 0]);
    assert_eq!(test_box.status()["public_results"], 2);

    let refuses = |w: Checkout, cause: &str, fix: &str| {
        w.build().assert_warns_once(fix);
        finds(&w, "box", cause, fix);
    };
    refuses(w.with("SHIPPY_CA_FILE", folder.join("other.pem")), "self-signed", "SHIPPY_CA_FILE");
    let by_name = test_box.url().replace("127.0.0.1", "localhost");
    refuses(w.with("SHIPPY_SERVER", by_name), "not valid for name", "subjectAltName");
    test_box.stop();
    run_in(&folder, "openssl x509 -in box.pem -signkey box.key -days 0 -out box.pem; sleep 2");
    test_box.restart();
    refuses(w.clone(), "expired", "renew");
    test_box.stop();
    test_box.configure("");
    test_box.restart();
    refuses(w, "does not speak TLS", "scheme");
}

#[test]
fn the_frontend_speaks_http_2_and_takes_up_a_new_certificate_without_dropping_connections() {
    if !has_tool("openssl") || !has_tool("curl") {
        return;
    }
    let test_box = encrypted_box();
    let is_served_under = |ca: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "--http2", "-w", " %{http_version}", "--cacert"]);
        let output = curl.arg(test_box.scratch(ca)).arg(test_box.url() + "/v1/health").output();
        output.unwrap().stdout == br#"{"status":"ok"} 2"#
    };
    assert!(is_served_under("first.pem"));
    let mut openssl = Command::new("openssl");
    openssl.args(["s_client", "-quiet", "-connect", test_box.address()]).stderr(Stdio::null());
    let mut open = Running(openssl.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let mut answers = BufReader::new(open.0.stdout.take().unwrap()).split(b'}');
    let mut is_open = || {
        let request = b"GET /v1/health HTTP/1.1\r\nHost: box\r\n\r\n";
        open.0.stdin.as_ref().unwrap().write_all(request).unwrap();
        answers.next().is_some_and(|answer| answer.unwrap().starts_with(b"HTTP/1.1 200"))
    };
    assert!(is_open());

    fs::write(test_box.scratch("box.pem"), "half written").unwrap();
    eventually("it is noticed", || test_box.log().contains("keeping the old certificate"));
    assert!(is_served_under("first.pem"));
    certify(&test_box.scratch(""), "second");
    eventually("the new certificate is served", || is_served_under("second.pem"));
    assert!(!is_served_under("first.pem") && is_open());
}

#[test]
fn a_box_serves_behind_nginx_with_the_manuals_configuration() {
    if !has_tool("openssl") || !has_tool("nginx") {
        return;
    }
    let (w, test_box) = (program(), TestBox::start());
    let folder = test_box.scratch("");
    certify(&folder, "ca");
    let nginx = Proxy::nginx(&test_box, "ssl http2", |example| example);
    let address = nginx.address;

    let behind = |name| {
        let w = w.using(&test_box, &test_box.untrusted(name)).with("SHIPPY_EXEC", "always");
        w.with("SHIPPY_SERVER", format!("https://{address}/cache"))
            .with("SHIPPY_CA_FILE", folder.join("ca.pem"))
    };
    w.prints_with("mod inner;", "dep::get()");
    w.write("src/inner.rs", "");
    let fork = behind("fork");
    assert_eq!(fork.build().warnings(), [""; 0]);
    test_box.wait();
    behind("laptop").same().assert_all("box");
    w.write("src/inner.rs", "// edited");
    assert_eq!(fork.build().unit("app", "binary").outcome, "remote");
}
