//! A token goes only to its own box, and no message shows one.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Output;
use std::sync::{Arc, Mutex};

use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, TestBox, has_ssh_keygen};

/// It has a token's form, and no box knows it.
const TOKEN: &str = "shippy_0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

/// A server that is no box. It keeps the head of each request.
struct Elsewhere {
    url: String,
    heard: Arc<Mutex<String>>,
}

impl Elsewhere {
    /// `headers` are whole lines.
    fn answering(status: u16, headers: &str, body: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let heard = Arc::new(Mutex::new(String::new()));
        let (log, length) = (heard.clone(), body.len());
        let answer = format!(
            "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n{body}"
        );
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut reader = BufReader::new(&client);
                let lines = (&mut reader).lines().map_while(Result::ok);
                let head: String = lines.take_while(|line| !line.is_empty()).collect();
                log.lock().unwrap().push_str(&head);
                let _ = (&client).write_all(answer.as_bytes());
                let _ = std::io::copy(&mut reader, &mut std::io::sink());
            }
        });
        Self { url, heard }
    }

    fn start() -> Self {
        Self::answering(404, "", "")
    }

    fn heard(&self) -> String {
        std::mem::take(&mut self.heard.lock().unwrap())
    }

    /// A build and `doctor` both ask this server, without a token, and say why.
    #[track_caller]
    fn gets_no_token_from(&self, w: &Checkout, why: &str) {
        let w = w.with("SHIPPY_SERVER", &self.url);
        let (build, doctor) = (w.build(), w.attempt("doctor"));
        let heard = self.heard();
        assert!(heard.contains("/v1/") && !heard.contains("authorization"), "{heard}");
        build.assert_warns_once(why);
        assert!(doctor.stdout().contains(why), "{}", doctor.stdout());
    }
}

fn app() -> Checkout {
    let w = Checkout::new();
    w.prints("1");
    w
}

fn text_of(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into()
}

#[track_caller]
fn assert_hides(token: &str, output: &Output, words: &str) {
    let text = text_of(output);
    assert!(!text.contains(&token[token.len() - 20..]) && text.contains(words), "{text}");
}

#[track_caller]
fn assert_is_let_in(w: &Checkout, who: &str) {
    let told = w.attempt("doctor").stdout();
    assert!(told.contains(&format!("ok    token      {who}")), "{told}");
}

#[test]
fn saved_token_goes_only_to_its_own_box() {
    let (test_box, elsewhere) =
        (TestBox::without_toolchain("access.guests = true"), Elsewhere::start());
    let usual = app();
    for w in [usual.clone(), usual.with("SHIPPY_TOKEN_FILE", usual.scratch("mine"))] {
        w.with("SHIPPY_SERVER", test_box.url()).shippy("auth --guest");
        elsewhere.gets_no_token_from(&w, &format!("the saved token is from {}", test_box.url()));
        assert_is_let_in(&w.with("SHIPPY_SERVER", format!(" {}/\r", test_box.url())), "guest:");
    }
    // Nor does the configuration make it another box's.
    usual
        .write(usual.scratch("config/shippy/config.toml"), format!("server = '{}'", elsewhere.url));
    elsewhere.gets_no_token_from(&usual, "the saved token is from");
    usual.write(usual.scratch("config/shippy/token.issuer"), "[{");
    usual.build().assert_warns_once("token.issuer, which names the token's box, is damaged");
    assert_eq!(elsewhere.heard(), "");
}

#[test]
fn a_token_that_names_no_box_goes_only_to_the_configured_one() {
    let (w, test_box, elsewhere) = (app(), TestBox::without_toolchain(""), Elsewhere::start());
    let (token, url) = (test_box.untrusted("laptop"), test_box.url());
    w.write(w.scratch("config/shippy/token"), format!("{token} \r\n\r\n"));
    elsewhere.gets_no_token_from(&w, "nothing says which box the token");
    for more in [String::new(), "token_file = 'token'".into(), format!("token = '{token}'")] {
        w.write(w.scratch("config/shippy/config.toml"), format!("server = '{url}'\n{more}"));
        elsewhere.gets_no_token_from(&w, "goes only to `server` in your configuration");
        assert_is_let_in(&w.with("SHIPPY_SERVER", &url), "laptop");
    }
}

#[test]
fn a_redirect_is_not_followed() {
    let target = Elsewhere::start();
    let first = Elsewhere::answering(307, &format!("Location: {}/v1/about\r\n", target.url), "");
    let w = app().with("SHIPPY_SERVER", &first.url).with("SHIPPY_TOKEN", TOKEN);
    w.build().assert_warns_once("307");
    assert!(first.heard().contains(TOKEN));
    assert_eq!(target.heard(), "");
}

#[test]
fn a_proxy_in_the_environment_is_not_used_for_loopback() {
    let (server, proxy) = (Elsewhere::start(), Elsewhere::start());
    let w = app().with("SHIPPY_SERVER", &server.url).with("SHIPPY_TOKEN", TOKEN);
    w.with("ALL_PROXY", &proxy.url)
        .with("HTTP_PROXY", &proxy.url)
        .with("NO_PROXY", "other.invalid")
        .attempt("doctor");
    assert!(server.heard().contains(TOKEN));
    assert_eq!(proxy.heard(), "");
}

#[test]
fn a_guests_token_replaces_only_a_guests_unless_that_is_asked_for() {
    if !has_ssh_keygen() {
        return;
    }
    let test_box = TestBox::without_toolchain("access.guests = true");
    let w = app().with("SHIPPY_SERVER", test_box.url());
    let saved = || fs::read_to_string(w.scratch("config/shippy/token")).unwrap();
    let refuses = |whose: &str| {
        let (before, tried) = (saved(), w.attempt("auth --guest"));
        assert!(!tried.output.status.success() && saved() == before, "{}", tried.stderr());
        assert_hides(before.trim(), &tried.output, whose);
        w.shippy("auth --guest --print");
        assert!(saved() == before);
        assert!(w.shippy("auth --guest --replace").stderr().contains("it takes the place of"));
        assert_is_let_in(&w, "guest:");
    };
    w.shippy("auth --guest");
    let first = saved();
    w.shippy("auth --guest");
    assert!(saved() != first);

    w.write(w.scratch("config/shippy/token"), test_box.untrusted("laptop"));
    refuses("a token that may be a personal one");

    let made =
        w.command("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", "key"]).status();
    assert!(made.unwrap().success());
    test_box.ctl(&[
        "principal",
        "add",
        "alice",
        "--pubkeys",
        w.root.join("key.pub").to_str().unwrap(),
    ]);
    w.shippy("auth alice --key key");
    refuses("the token of alice at");
}

#[test]
fn token_in_the_place_of_its_file_is_not_shown() {
    let w = app().with("SHIPPY_SERVER", Elsewhere::start().url);
    let others = "a-token-of-some-proxy-in-front-of-the-box";
    for (token, words) in [(TOKEN, "holds a token"), (others, "does not exist")] {
        w.write(w.scratch("config/shippy/config.toml"), format!("token_file = '{token}'"));
        for verb in ["build", "doctor", "doctor --json"] {
            assert_hides(token, &w.attempt(verb).output, words);
            assert_hides(token, &w.with("SHIPPY_TOKEN_FILE", token).attempt(verb).output, words);
        }
    }
    let signed_in = w.with("SHIPPY_TOKEN_FILE", TOKEN).attempt("auth --guest");
    assert_hides(TOKEN, &signed_in.output, "holds a token");
}

#[test]
fn a_token_in_any_other_setting_is_neither_shown_nor_sent() {
    let (elsewhere, w) = (Elsewhere::start(), app());
    let is_hidden = |w: &Checkout| {
        for verb in ["build", "doctor", "doctor --json"] {
            w.clean();
            assert_hides(TOKEN, &w.attempt(verb).output, "a token");
        }
        for verb in ["status", "status --json"] {
            let output = w.attempt(verb).output;
            assert_hides(TOKEN, &output, if output.status.success() { "store" } else { "a token" });
        }
    };
    for name in ["SERVER", "DIR", "REPORT", "MAX_SIZE", "EXEC"] {
        let mut doctor = w.with(&format!("SHIPPY_{name}"), TOKEN).command(SHIPPY);
        let words = if name == "SERVER" { "holds a token" } else { "settings" };
        assert_hides(TOKEN, &doctor.arg("doctor").output().unwrap(), words);
    }
    is_hidden(&w.with("SHIPPY_VERIFY", TOKEN));
    is_hidden(&w.with("SHIPPY_SERVER", format!("{}/{TOKEN}", elsewhere.url)));
    let with_tls = elsewhere.url.replace("http:", "https:");
    is_hidden(&w.with("SHIPPY_SERVER", with_tls).with("SHIPPY_CA_FILE", TOKEN));
    for line in [format!("{TOKEN} = 1"), format!("exec = '{TOKEN}'"), format!("prime = '{TOKEN}'")]
    {
        w.write(w.scratch("config/shippy/config.toml"), line);
        is_hidden(&w);
    }
    assert_eq!(elsewhere.heard(), "");
}

#[test]
fn a_token_that_a_server_quotes_is_not_shown() {
    for token in [TOKEN, "a-token-of-some-proxy-in-front-of-the-box"] {
        let server = Elsewhere::answering(401, "", &format!(r#"{{"msg":"who is {token}?"}}"#));
        let w = app().with("SHIPPY_SERVER", server.url).with("SHIPPY_TOKEN", token);
        for verb in ["build", "doctor", "doctor --json"] {
            assert_hides(token, &w.attempt(verb).output, "who is [a token]?");
        }
    }
}

#[test]
fn a_token_among_the_arguments_is_refused_and_not_shown() {
    let (w, test_box) = (app(), TestBox::without_toolchain(""));
    for line in ["@", "build @", "test --jobs=@", "auth @", "auth -i @", "gc --size @", "status @"]
    {
        assert_hides(TOKEN, &w.attempt(&line.replace('@', TOKEN)).output, "holds a token");
    }
    w.prints("std::env::args().nth(1).unwrap().len()");
    for line in ["run -q @", "run -q -- @"] {
        assert_eq!(w.shippy(&line.replace('@', TOKEN)).stdout(), format!("{}\n", TOKEN.len()));
    }
    for line in [&[TOKEN][..], &["token", "revoke", TOKEN], &["token", "new", "--label", TOKEN]] {
        assert_hides(TOKEN, &test_box.ctl_command(line).output().unwrap(), "holds a token");
    }
    for program in [env!("CARGO_BIN_EXE_shippy-box"), env!("CARGO_BIN_EXE_shippy-worker")] {
        let output = w.command(program).arg(format!("--check={TOKEN}")).output().unwrap();
        assert_hides(TOKEN, &output, "holds a token");
    }
    for (argument, words) in [("status", "cannot connect"), ("--help", "SHIPPY_SOCKET")] {
        let mut ctl = w.with("SHIPPY_SOCKET", TOKEN).command(env!("CARGO_BIN_EXE_shippyctl"));
        assert_hides(TOKEN, &ctl.arg(argument).output().unwrap(), words);
    }
}

#[test]
fn a_token_in_a_workers_configuration_is_not_shown() {
    let w = Checkout::new();
    for key in ["token_file", "allow_plain_http"] {
        w.write("worker.toml", format!("[worker]\nurl = 'http://127.0.0.1:1'\n{key} = '{TOKEN}'"));
        let mut worker = w.command(env!("CARGO_BIN_EXE_shippy-box"));
        worker.args(["--check", "--config", "worker.toml", "--worker-of", "http://127.0.0.1:1"]);
        assert_hides(TOKEN, &worker.output().unwrap(), "[a token]");
    }
}
