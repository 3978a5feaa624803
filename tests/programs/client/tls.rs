//! TLS, in the frontend and in a proxy before it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::harness::network::Running;
use crate::harness::{Checkout, TestBox, eventually, has_tool};

const TLS: &str = "tls = { certificate = 'box.pem', key = 'box.key' }";

/// Makes the CA `NAME.pem`, and has it certify 127.0.0.1 in `box.pem` and `box.key`.
fn certify(folder: &Path, name: &str) {
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc";
    let script = format!(
        "{new} -subj /CN={name} -keyout {name}.key -out {name}.pem
         {new} -subj /CN=box -keyout box.key -out box.pem -CA {name}.pem -CAkey {name}.key \\
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    );
    let made = Command::new("sh").args(["-ec", &script]).current_dir(folder).output().unwrap();
    assert!(made.status.success(), "{made:?}");
}

fn encrypted_box() -> TestBox {
    let mut test_box = TestBox::stopped();
    certify(&test_box.scratch(""), "first");
    test_box.configure(TLS);
    test_box.restart();
    test_box
}

fn program() -> Checkout {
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
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let manual = include_str!("../../../man/shippy-frontend.8.md");
    let location = manual.split("```nginx").nth(1).unwrap().split("```").next().unwrap();
    let location = location.replace("127.0.0.1:7447", test_box.address());
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path temporary;"));
    let config = format!(
        "daemon off; master_process off; pid pid; events {{}}
         http {{ access_log off; {}
            server {{ listen {address} ssl http2; ssl_certificate box.pem; ssl_certificate_key box.key; {location} }} }}",
        temporary.concat()
    );
    fs::write(folder.join("nginx.conf"), config).unwrap();
    let mut nginx = Command::new("nginx");
    let _nginx = Running(
        nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(&folder).spawn().unwrap(),
    );
    eventually("nginx listens", || TcpStream::connect(address).is_ok());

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
