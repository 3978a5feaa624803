//! A stranger cannot fake a pass.

use serde_json::Value;

use super::{ONE, assert_fails, outcome, testing};
use crate::harness::{Checkout, TestBox, http::Client, is_root, stand_in::StandIn};

fn stranger(w: &Checkout, test_box: &TestBox) -> Checkout {
    w.using(test_box, &test_box.untrusted(&format!("stranger-{}", fastrand::u32(..))))
}

#[test]
fn a_strangers_pass_spares_others_once_the_box_has_run_it() {
    let (w, test_box) = (
        testing(
            r#"assert_eq!(fs::read("fixture").unwrap(), env::var("MINE").unwrap().as_bytes());"#,
        ),
        TestBox::start(),
    );
    let w = w.with("MINE", "a");
    w.write("fixture", "a");
    w.write("src/lib.rs", "/// ```\n/// app::f();\n/// ```\npub fn f() {}");
    stranger(&w, &test_box).shippy("test");
    test_box.wait();
    assert_eq!(test_box.status()["claims"]["differed"], 0);
    let build = stranger(&w.copy(), &test_box).shippy("test");
    build.assert_all("box");
    assert!(build.stderr().contains("4 test runs spared"), "{}", build.stderr());
}

#[test]
fn a_warning_and_a_search_of_path_keep_no_doc_test_home() {
    let (w, test_box) = (testing(""), TestBox::start());
    w.write(
        "src/lib.rs",
        "/// ```\n/// #![warn(unused)]\n/// let unused = app::f();\n/// ```\n\
         pub fn f() -> bool { std::env::var_os(\"PATH\").is_some() }",
    );
    stranger(&w, &test_box).shippy("test --doc");
    test_box.wait();
    stranger(&w.copy(), &test_box).shippy("test --doc").assert_all("box");
}

#[test]
fn a_test_that_looks_for_sys_is_spared_by_a_machine_that_has_it_and_not_by_the_sandbox() {
    let test_box = TestBox::start();
    let w = testing(r#"if fs::metadata("/sys").is_ok() { fs::File::open("/sys").unwrap(); }"#);
    stranger(&w, &test_box).shippy(ONE);
    test_box.wait();
    assert_eq!(outcome(&w.copy().using(&test_box, &test_box.trusted("ci"))), "ran");
    assert_eq!(outcome(&stranger(&w.copy(), &test_box)), "box");
}

#[test]
fn a_doc_test_whose_macro_looks_for_sys_is_not_spared_by_the_sandbox() {
    let (w, test_box) = (testing(""), TestBox::start());
    w.macro_gives(r#"fs::metadata("/sys").is_ok()"#);
    w.write("src/lib.rs", "/// ```\n/// let _ = mac::text!();\n/// ```\npub fn f() {}");
    stranger(&w, &test_box).shippy("test --doc");
    test_box.wait();
    assert_eq!(
        stranger(&w.copy(), &test_box).shippy("test --doc").unit("app", "doctest").outcome,
        "ran"
    );
}

#[test]
fn merged_doc_tests_beside_one_that_stands_alone_are_shared() {
    let (w, test_box) = (testing("").with("TERM", "xterm"), TestBox::start());
    w.sh("sed -i s/2021/2024/ Cargo.toml; grep -q 2024 Cargo.toml");
    w.write("src/lib.rs", "/// ```\n/// app::f();\n/// ```\n/// ```compile_fail\n/// app::g();\n/// ```\npub fn f() {}");
    stranger(&w, &test_box).shippy("test --doc");
    test_box.wait();
    stranger(&w.copy(), &test_box).shippy("test --doc").assert_all("box");
}

#[test]
fn a_test_that_holds_its_path_spares_the_next_job_there() {
    let w = testing(
        r#"assert_eq!(Command::new(env!("CARGO_BIN_EXE_app")).output().unwrap().stdout, b"1\n");"#,
    );
    let test_box = TestBox::start();
    stranger(&w, &test_box).shippy(ONE);
    test_box.wait();
    w.clean();
    assert_eq!(outcome(&stranger(&w, &test_box)), "box");
}

#[test]
fn the_box_runs_a_test_that_starts_bash_and_spares_nobody_one_that_asks_for_its_host() {
    let test_box = TestBox::start();
    for (command, expected) in [("true", "box"), ("uname -n", "ran")] {
        let w = testing(&format!(
            r#"Command::new("bash").args(["-c", "{command}"]).status().unwrap();"#
        ));
        let w = w.with("SHELL", "/bin/zsh");
        stranger(&w, &test_box).shippy(ONE);
        test_box.wait();
        assert_eq!(outcome(&stranger(&w, &test_box)), expected);
    }
}

#[test]
fn a_forged_pass_spares_nobody_else() {
    let (w, test_box) =
        (testing(r#"assert!(env::var("MINE").unwrap() == "good");"#), TestBox::start());
    let forger = Client::new(&test_box, &test_box.untrusted("forger"));
    let stand_in =
        StandIn::start(Client::new(&test_box, &test_box.untrusted("honest")), "/", |it| {
            it.pass_on()
        });
    stranger(&w, &test_box).with("SHIPPY_SERVER", &stand_in.url).with("MINE", "good").shippy(ONE);
    let bodies = stand_in
        .heard()
        .into_iter()
        .filter_map(|it| serde_json::from_slice::<Value>(&it.body).ok());
    let mut offer =
        bodies.into_iter().find(|it| it["recipe"]["action"].get("test").is_some()).unwrap();
    offer["readings"]["variable:MINE"]["text"] = "evil".into();
    let offer: shippy_unit::Offer = serde_json::from_value(offer).unwrap();
    for (place, _) in offer.inputs().unwrap().files() {
        forger.upload(&std::fs::read(w.root.join("target").join(&place.path)).unwrap());
    }
    forger.offer(&offer);
    test_box.wait();
    assert!(forger.fetch(offer.key()).is_some());
    assert_eq!(test_box.status()["claims"]["failed"], 1);
    assert_fails(&stranger(&w, &test_box).with("MINE", "evil"));
    assert_eq!(outcome(&stranger(&w, &test_box).with("MINE", "good")), "box");
}

#[test]
fn a_test_that_skipped_itself_on_the_box_spares_no_client_that_has_what_it_sought() {
    let test_box = TestBox::start();
    let w = testing(
        r#"assert!(Command::new("rare-tool").status().is_err());
        assert!(fs::metadata("optional").is_err() && env::var("DATABASE").is_err());"#,
    );
    stranger(&w, &test_box).shippy(ONE);
    test_box.wait();
    assert_eq!(outcome(&stranger(&w, &test_box)), "box");
    assert_fails(&stranger(&w, &test_box).with("DATABASE", "there"));
    w.write_program(w.scratch("bin/rare-tool"), "#!/bin/sh");
    assert_fails(&stranger(&w, &test_box).with_path_first(&w.scratch("bin")));
    w.write("optional", "");
    assert_fails(&stranger(&w, &test_box));
}

#[test]
fn a_test_that_skipped_itself_for_not_being_root_does_not_spare_root() {
    if !is_root() {
        return;
    }
    let (w, test_box) =
        (testing(r#"extern "C" { fn geteuid() -> u32; } unsafe { geteuid() };"#), TestBox::start());
    stranger(&w, &test_box).shippy(ONE);
    test_box.wait();
    assert_eq!(test_box.status()["claims"]["failed"], 0);
    assert_eq!(outcome(&stranger(&w, &test_box)), "ran");
}

#[test]
fn a_variable_that_a_tests_child_prints_reaches_nobody_who_lacks_it() {
    let (w, test_box) =
        (testing(r#"Command::new("printenv").status().unwrap();"#), TestBox::start());
    let trusted = w.using(&test_box, &test_box.trusted("ci")).with("QZX", "a-private-note");
    assert!(trusted.shippy(ONE).stdout().contains("a-private-note"));
    assert!(!stranger(&w, &test_box).shippy(ONE).stdout().contains("a-private-note"));
}
