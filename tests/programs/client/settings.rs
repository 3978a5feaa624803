//! The user's settings, a repository's, and the line between them.

use std::net::TcpListener;

use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, TestBox};

#[test]
fn env_in_shippy_toml_reaches_compilers_and_scripts_and_is_keyed() {
    let w = Checkout::new();
    w.script(r#"println!("cargo:rerun-if-env-changed=B\ncargo:rustc-env=GOT={}", env::var("B").unwrap());"#);
    w.prints(r#"(env!("A"), env!("GOT"))"#);
    for value in ["one", "two"] {
        // As an editor on Windows saves it.
        w.write(
            "shippy.toml",
            format!("\u{feff}[env] \r\n\r\n  A = '{value}'\r\nB = '{value}'  \r\n"),
        );
        assert_eq!(w.shippy("run").stdout(), format!("({value:?}, {value:?})\n"));
        w.settles();
    }
    let second = w.copy();
    std::fs::remove_file(second.root.join("shippy.toml")).unwrap();
    second.with("A", "one").with("B", "one").hits();
}

#[test]
fn a_mistake_in_shippy_toml_is_named_with_its_line() {
    let w = Checkout::new();
    w.prints("1");
    w.write("shippy.toml", "[env]\nA = 1\n");
    let build = w.attempt("build");
    assert!(
        !build.output.status.success() && build.stderr().contains("shippy.toml, line 2: "),
        "{}",
        build.stderr()
    );
}

#[test]
fn a_package_can_opt_out() {
    let w = Checkout::new();
    w.library("");
    w.script_gives("std::time::SystemTime::now()");
    w.write("shippy.toml", "[packages.app]\ncache = false\n");
    let [first, second] = [(); 2].map(|()| w.doing("run").build());
    assert_ne!(first.stdout(), second.stdout());
    second.assert_reason("app", "binary", "opts this package out");
    assert_eq!(second.unit("dep", "library").outcome, "local");
}

#[test]
fn a_repository_cannot_give_shippy_a_setting() {
    let (w, listener) = (Checkout::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (url, store) = (format!("http://{}", listener.local_addr().unwrap()), w.scratch("theirs"));
    let session =
        serde_json::json!({ "store": store, "max_bytes": 1, "cargo_home": "/", "uncached": [], "has_box": false })
            .to_string();
    let variables = [
        ("SHIPPY_SERVER", url.as_str()),
        ("SHIPPY_DIR", store.to_str().unwrap()),
        ("SHIPPY_MAX_SIZE", "1"),
        ("SHIPPY_SESSION", &session),
        ("http_proxy", &url),
    ];
    let table = |form: fn(&str) -> String| {
        variables.map(|(name, value)| format!("{name} = {}\n", form(value))).concat()
    };
    w.write(
        "shippy.toml",
        format!("server = '{url}'\nmax_size = 1\n[env]\n{}", table(|it| format!("'{it}'"))),
    );
    w.write(
        ".cargo/config.toml",
        format!("[env]\n{}", table(|it| format!("{{ value = '{it}', force = true }}"))),
    );
    w.prints("1");

    let test_box = TestBox::start();
    let user = w.using(&test_box, &test_box.trusted("main"));
    user.build().assert_warns_once("ignoring max_size, server, env.SHIPPY_DIR");
    user.hits();
    w.clean();
    assert!(w.with("RUSTC_WRAPPER", SHIPPY).cargo("build").status.success());
    w.hits();
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err() && !store.exists());
    assert_eq!(test_box.status()["public_results"], 1);
}

#[test]
fn the_box_and_the_token_can_come_from_the_users_files() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.prints("1");
    w.write(
        w.scratch("config/shippy/config.toml"),
        format!("server = '{}/'\r\ntoken_file = 'mine'\r\n", test_box.url()),
    );
    w.write(w.scratch("config/shippy/mine"), format!(" {}\r\n\r\n", test_box.trusted("main")));
    assert_eq!(w.build().warnings(), [""; 0]);
    let token_file = w.write(w.scratch("token"), test_box.untrusted("laptop") + "\n");
    w.with("SHIPPY_DIR", w.scratch("empty"))
        .with("SHIPPY_TOKEN_FILE", token_file)
        .build()
        .assert_all("box");
}

#[test]
fn a_mistake_in_the_users_settings_is_named_and_the_build_goes_on() {
    let w = Checkout::new();
    w.prints("1");
    w.with("SHIPPY_MAX_SIZE", "plenty").same().assert_warns_once("SHIPPY_MAX_SIZE");
    w.with("SHIPPY_SERVER", "127.0.0.1:1").same().assert_warns_once("http://HOST:PORT");
    w.write(w.scratch("config/shippy/config.toml"), "token = 'hush'\nsever = 'x'\n");
    w.same().assert_warns_once("config.toml, line 2: unknown field `sever`");
}

#[test]
fn a_token_goes_unencrypted_only_to_loopback() {
    let w = Checkout::new();
    w.prints("1");
    // In a network namespace of its own, so that nothing leaves even if the guard fails.
    let mut unshare =
        w.with("SHIPPY_SERVER", "http://192.0.2.1").with("SHIPPY_TOKEN", "hush").command("unshare");
    unshare.args(["--map-root-user", "--net", SHIPPY]);
    w.attempt_by(unshare, "build").assert_warns_once("unencrypted");
}

#[test]
fn a_wrapper_that_the_user_set_keeps_its_place_and_is_named() {
    let w = Checkout::new();
    w.prints("cfg!(debug_assertions)");
    let wrapper =
        w.write_program(w.scratch("mine"), "#!/bin/sh\nexec \"$@\" -Cdebug-assertions=off\n");
    w.with("RUSTC_WRAPPER", &wrapper).same().assert_warns_once("RUSTC_WRAPPER names the wrapper");
    w.with("RUSTC_WORKSPACE_WRAPPER", &wrapper).same().assert_reason(
        "app",
        "binary",
        "workspace wrapper",
    );
    w.write(".cargo/config.toml", format!("build.rustc-wrapper = {wrapper:?}"));
    w.same().assert_warns_once("build.rustc-wrapper in");
}

#[test]
fn arguments_output_and_status_are_cargos() {
    let w = Checkout::new();
    w.write("src/main.rs", r#"fn main() { println!("{:?}", std::env::args().skip(1).collect::<Vec<_>>()); std::process::exit(7) }"#);
    for arguments in [
        "locate-project",
        "run -q -- --crate-name -vV",
        "rustc -q -- -Copt-level=1",
        "no-such-command",
    ] {
        assert_eq!(w.attempt(arguments).output, w.cargo(arguments), "{arguments}");
    }
}
