//! `SHIPPY_FETCH=needed`: a hit's files come only when something reads them.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, Ordering};

use shippy_api::http::BUNDLE;
use shippy_unit::BlobId;

use crate::harness::checkout::BUILD_C;
use crate::harness::http::Client;
use crate::harness::stand_in::StandIn;
use crate::harness::{Checkout, TestBox};

/// `app` uses a macro and `upper`. That uses `lower`, whose script makes source and a C library.
fn workspace() -> Checkout {
    let w = Checkout::new();
    let generate =
        r#"fs::write(format!("{out}/word"), "word").unwrap(); println!("cargo:root={out}");"#;
    w.script_in("packages/lower-1.0.0", &format!("{BUILD_C}\n{generate}"));
    w.write("packages/lower-1.0.0/value.c", "int value(void) { return 7; }");
    w.write(
        "packages/lower-1.0.0/src/lib.rs",
        r#"extern "C" { fn value() -> i32; }
        pub fn get() -> String { format!("{} {}", include_str!(concat!(env!("OUT_DIR"), "/word")), unsafe { value() }) }"#,
    );
    w.write("packages/upper-1.0.0/src/lib.rs", "pub fn get() -> String { lower::get() }");
    w.write("packages/token-1.0.0/src/lib.rs", r#"pub const TEXT: &str = "42";"#);
    w.write(
        "packages/macros-1.0.0/src/lib.rs",
        "#[proc_macro] pub fn number(_: proc_macro::TokenStream) -> proc_macro::TokenStream { token::TEXT.parse().unwrap() }",
    );
    w.publish("lower", "1.0.0", None, "links = 'value'");
    w.publish("upper", "1.0.0", Some("lower"), "");
    w.publish("token", "1.0.0", None, "");
    w.publish("macros", "1.0.0", Some("token"), "[lib]\nproc-macro = true");
    w.package("app", &[], "[dependencies]\nmacros = '1'\nupper = '1'");
    w.prints("(upper::get(), macros::number!())");
    w.with_registry()
}

const PRINTED: &str = "(\"word 7\", 42)\n";

/// A new checkout with an empty store, of a workspace that the box has built in each of these ways.
fn reader(w: &Checkout, verbs: &[&str]) -> (Checkout, TestBox) {
    let test_box = TestBox::start();
    let writer = w.using(&test_box, &test_box.trusted("main"));
    verbs.iter().for_each(|verb| _ = writer.doing(verb).build());
    test_box.wait();
    let reader = w.copy().using(&test_box, &test_box.untrusted("job"));
    (reader.with("SHIPPY_DIR", w.scratch("job")).with("SHIPPY_FETCH", "needed"), test_box)
}

fn has_file(w: &Checkout, pattern: &str) -> bool {
    !w.command("find").args(["target", "-name", pattern]).output().unwrap().stdout.is_empty()
}

#[test]
fn only_the_users_own_outputs_are_downloaded_and_plain_cargo_builds_on() {
    let (w, _test_box) = reader(&workspace(), &["build"]);
    w.same().assert_all("box");
    assert_eq!(w.scratch("job/v1/blobs").read_dir().unwrap().count(), 1);
    assert!(!["*.rlib", "*.rmeta", "*.so", "*.a", "word"].iter().any(|it| has_file(&w, it)));
    w.shippy("build").assert_all("local");

    w.prints("(upper::get(), macros::number!() + 1)");
    assert!(w.cargo("build").status.success());
    assert_eq!(w.app_prints(), "(\"word 7\", 43)\n");
}

#[test]
fn a_miss_gets_what_it_reads_and_is_shared_like_any_other() {
    let (w, test_box) = reader(&workspace(), &["build"]);
    w.prints("(upper::get(), macros::number!(), 1)");
    let build = w.same();
    assert!(build.warnings().is_empty(), "{}", build.stderr());
    assert_eq!(build.unit("app", "binary").reason, "it was not in the cache");
    assert!(has_file(&w, "liblower-*.rlib") && has_file(&w, "libmacros-*.so"));
    assert!(!has_file(&w, "libtoken-*") && !has_file(&w, "value.o"));
    test_box.wait();
    w.copy()
        .using(&test_box, &test_box.untrusted("next"))
        .with("SHIPPY_FETCH", "all")
        .same()
        .assert_all("box");
}

#[test]
fn a_script_gets_the_files_that_it_opens_or_lists() {
    for read in [
        r#"fs::read_to_string(root + "/word").unwrap()"#,
        "fs::read_dir(root).unwrap().count()",
        r#"{ std::os::unix::fs::symlink(root + "/word", out.clone() + "/link").unwrap(); fs::read(out + "/link").unwrap() }"#,
    ] {
        let (w, _test_box) =
            with_new_script(&format!(r#"println!("cargo:rustc-env=GOT={{:?}}", {read});"#));
        w.prints(r#"env!("GOT")"#);
        w.same();
    }
}

#[test]
fn edits_and_bypassed_units_find_everything_and_the_target_directory_settles() {
    let (w, _test_box) = reader(&workspace(), &["build"]);
    w.build();
    w.prints("(upper::get(), macros::number!() + 1)");
    w.shippy("build").assert_reason("app", "binary", "it was edited");
    assert_eq!(w.app_prints(), "(\"word 7\", 43)\n");
    w.shippy("build");
    w.settles();

    w.write("shippy.toml", "[packages.app]\ncache = false");
    assert_eq!(w.same().unit("app", "binary").outcome, "bypassed");
}

#[test]
fn rustdoc_doc_tests_and_tests_that_start_rustc_find_their_libraries() {
    let w = workspace();
    w.write("src/lib.rs", "/// ```\n/// assert_eq!(upper::get(), \"word 7\");\n/// ```\npub use upper::get; pub const N: i32 = macros::number!();");
    w.write("case.rs", "extern crate upper; fn main() { upper::get(); }");
    w.write(
        "tests/compiles.rs",
        r#"#[test] fn compiles() {
            let folders = std::process::Command::new("sh").args(["-c", "find target -name '*.rlib' -printf '-L%h '"]).output().unwrap();
            let mut rustc = std::process::Command::new("rustc");
            rustc.args(String::from_utf8(folders.stdout).unwrap().split_whitespace());
            assert!(rustc.args(["case.rs", "-otarget/case"]).status().unwrap().success()); }"#,
    );
    let (w, _test_box) = reader(&w, &["doc", "test --no-run", "clippy"]);
    for verb in ["doc", "clippy", "test --no-run"] {
        let units = w.doing(verb).build().units;
        assert!(units.iter().all(|it| it.outcome != "ran"), "{units:#?}");
    }
    // In the target directory that the last of those left.
    assert!(w.shippy("test").stdout().contains("src/lib.rs - get (line 1) ... ok"));
}

#[test]
fn a_program_finds_the_generated_file_whose_path_it_holds() {
    let w = workspace();
    w.write(
        "packages/paths-1.0.0/src/lib.rs",
        r#"pub fn get() -> String { std::fs::read_to_string(concat!(env!("OUT_DIR"), "/word")).unwrap() }"#,
    );
    w.script_in("packages/paths-1.0.0", r#"fs::write(out + "/word", "word").unwrap();"#);
    w.publish("paths", "1.0.0", None, "");
    w.package("app", &[], "[dependencies]\npaths = '1'");
    w.prints("paths::get()");
    w.build();
    w.with("SHIPPY_FETCH", "needed").hits();
}

#[test]
fn an_earlier_builds_library_does_not_outlive_a_deferred_hit() {
    let w = Checkout::new().with("SHIPPY_FETCH", "needed");
    let (w, test_box) = {
        w.library("pub const N: i32 = 2;");
        w.prints("dep::N");
        reader(&w, &["build"])
    };
    w.library("pub const N: i32 = 1;");
    assert!(w.cargo("build").status.success());
    w.library("pub const N: i32 = 2;");
    w.shippy("build").assert_all("box");
    drop(test_box);
    w.prints("dep::N + 10");
    assert!(w.cargo("build").status.success());
    assert_eq!(w.app_prints(), "12\n");
}

#[test]
fn the_build_starts_again_if_a_needed_file_has_gone_from_the_box_or_the_box_has() {
    let (w, test_box) = reader(&workspace(), &["build", "clippy"]);
    w.prints("(upper::get(), macros::number!() * 1)");
    let token = test_box.untrusted("through");
    for (verb, is_down) in [("build", false), ("build", true), ("clippy", true)] {
        let has_gone = AtomicBool::new(false);
        let stand_in = StandIn::start(Client::new(&test_box, &token), "/", move |it| {
            has_gone.fetch_or(it.request.path == BUNDLE, Ordering::Relaxed);
            match has_gone.load(Ordering::Relaxed) {
                true if is_down => Ok(()),
                true if it.request.path == BUNDLE => {
                    let count = it.request.json()["blobs"].as_array().unwrap().len();
                    it.answer(200, &vec![0xff; 8 * count])
                }
                _ => it.pass_on(),
            }
        });
        let w = w.copy().using(&test_box, "any").with("SHIPPY_SERVER", &stand_in.url);
        let build = w.doing(verb).build();
        build.assert_warns_once(if is_down { "cannot use the box" } else { "starts again" });
        assert!(!build.stderr().contains("error"), "{}", build.stderr());
        assert_eq!(build.unit("lower", "build-script").outcome, "ran");
        assert!(verb == "clippy" || w.app_prints() == PRINTED);
    }
}

#[test]
fn a_withdrawn_result_or_a_cleared_store_costs_only_time() {
    let (w, test_box) = reader(&workspace(), &["build"]);
    w.build();
    // The local store has the results, and none of their files.
    w.prints("(upper::get(), macros::number!() * 1)");
    let alone = w.with("SHIPPY_SERVER", " ");
    assert!(alone.build().warnings().is_empty());
    assert_eq!(w.app_prints(), PRINTED);

    let w = w.copy().using(&test_box, &test_box.untrusted("other"));
    w.build();
    test_box.ctl(&["result", "withdraw", "--by", "main"]);
    w.prints("(upper::get(), macros::number!() / 1)");
    assert_eq!(w.build().unit("upper", "library").outcome, "ran");
    assert_eq!(w.app_prints(), PRINTED);
}

#[test]
fn a_later_build_that_restores_everything_still_fetches_ahead() {
    let (w, test_box) = reader(&workspace(), &["build"]);
    w.build();
    let lookups = || test_box.status()["activity"]["lookups"].clone();
    let before = lookups();
    w.with("SHIPPY_FETCH", "all").build();
    assert!(has_file(&w, "value.o") && has_file(&w, "libtoken-*.rlib"));
    assert_eq!(lookups(), before);
}

/// The reader of a workspace whose own script is new, and has `root`, the `OUT_DIR` of `lower`.
fn with_new_script(body: &str) -> (Checkout, TestBox) {
    let (w, test_box) = reader(&workspace(), &["build"]);
    w.package("app", &[], "[dependencies]\nmacros = '1'\nupper = '1'\nlower = '1'");
    w.script(&format!(r#"let root = env::var("DEP_VALUE_ROOT").unwrap(); {body}"#));
    (w, test_box)
}

#[test]
fn a_script_does_not_go_on_without_a_file_that_cannot_be_had() {
    let (w, test_box) = with_new_script(
        r#"let found = out + "/found";
        if !Path::new(&found).exists() { fs::write(found, fs::read(root + "/word").unwrap_or_default()).unwrap() }"#,
    );
    w.prints(r#"include_str!(concat!(env!("OUT_DIR"), "/found"))"#);
    let (client, word) =
        (Client::new(&test_box, &test_box.untrusted("through")), BlobId::of_bytes(b"word"));
    let stand_in = StandIn::start(client, BUNDLE, move |it| {
        let is_lost = String::from_utf8_lossy(&it.request.body).contains(&word.to_string());
        if is_lost { it.answer(404, b"") } else { it.pass_on() }
    });
    w.with("SHIPPY_SERVER", &stand_in.url).build().assert_warns_once("starts again");
    assert_eq!(w.app_prints(), "\"word\"\n");
}

#[test]
fn a_server_finds_the_file_that_a_script_asks_it_about() {
    let (w, _test_box) = with_new_script(
        r#"use std::io::*;
        let mut server = std::os::unix::net::UnixStream::connect(env::var("SERVER").unwrap()).unwrap();
        writeln!(server, "{root}/word").unwrap();
        println!("cargo:rustc-env=GOT={}", read_to_string(server).unwrap());"#,
    );
    w.prints(r#"env!("GOT")"#);
    let listener = UnixListener::bind(w.scratch("socket")).unwrap();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let path = BufReader::new(&client).lines().next().unwrap().unwrap();
            client.write_all(&std::fs::read(path).unwrap_or_default()).unwrap();
        }
    });
    w.with("SERVER", w.scratch("socket")).same();
}

#[test]
fn a_program_that_is_not_stored_finds_the_generated_file_whose_path_it_holds() {
    let (w, _test_box) = with_new_script(r#"println!("cargo:rustc-env=ROOT={root}");"#);
    w.macro_gives(r#"fs::write(package.join("litter"), "").is_ok()"#);
    w.package("app", &["mac"], "[dependencies]\nlower = '1'");
    w.prints(r#"(mac::text!(), std::fs::read(concat!(env!("ROOT"), "/word")).is_ok())"#);
    w.same().assert_reason("app", "binary", "not stored");
}
