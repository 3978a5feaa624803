//! `shippy setup --share`: plain cargo uses the box through the user's agent.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::{SECRET, chain, ci, stranger};
use crate::harness::http::Client;
use crate::harness::stand_in::{Exchange, StandIn};
use crate::harness::{Checkout, TestBox, eventually};

/// A checkout in a shared folder, whose commands have no setting of shippy's but the configuration's place.
fn shared(w: &Checkout, test_box: &TestBox) -> Checkout {
    let laptop = w.copy_to("shared/app").with("CARGO_HOME", w.scratch("cargo"));
    stranger(&laptop, test_box).shippy("setup --share ..");
    laptop.with("SHIPPY_DIR", "")
}

/// The folders in `/proc` of the agents of this checkout's cargo home.
fn agents(w: &Checkout) -> Vec<PathBuf> {
    let ending =
        [b"--serve-plain-cargo\0", w.scratch("cargo").as_os_str().as_bytes(), b"\0"].concat();
    let processes = fs::read_dir("/proc").unwrap().flatten().map(|it| it.path());
    processes
        .filter(|it| fs::read(it.join("cmdline")).is_ok_and(|line| line.ends_with(&ending)))
        .collect()
}

#[track_caller]
fn cargo_counts(w: &Checkout) -> serde_json::Value {
    let built = w.cargo("build");
    assert!(built.status.success(), "{built:?}");
    w.json("explain")["counts"].clone()
}

#[test]
fn plain_cargo_in_a_shared_folder_downloads_and_uploads_through_one_agent_that_leaves() {
    let (w, test_box) = (chain(), TestBox::start());
    w.script_in("low", "");
    ci(&w, &test_box).build();
    let laptop = shared(&w, &test_box);
    // Its output is read to the end, which would not come if the agent kept a pipe.
    assert_eq!(cargo_counts(&laptop)["box"], 5);
    assert_eq!(laptop.app_prints(), "1\n");

    laptop.write("low/src/lib.rs", "pub fn f() -> u8 { 2 }");
    laptop.clean();
    assert_eq!(cargo_counts(&laptop)["ran"], 3);
    eventually("the uploads", || test_box.rows(&["claim", "list"]).len() == 3);
    test_box.wait();
    w.write("low/src/lib.rs", "pub fn f() -> u8 { 2 }");
    stranger(&w, &test_box).same().assert_all("box");
    assert_eq!(agents(&laptop).len(), 1);
    eventually("the agent's leaving", || agents(&laptop).is_empty());
}

#[test]
fn outside_a_shared_folder_and_after_undoing_plain_cargo_has_no_box() {
    let (w, test_box) = (chain(), TestBox::start());
    ci(&w, &test_box).build();
    let laptop = shared(&w, &test_box);
    let beside = laptop.copy_to("shared-not/app").with("SHIPPY_DIR", w.scratch("beside"));
    assert_eq!(cargo_counts(&beside)["ran"], 3);
    laptop.shippy("setup --undo --share ..");
    assert_eq!(cargo_counts(&laptop.with("SHIPPY_DIR", w.scratch("undone")))["ran"], 3);
    assert!(agents(&laptop).is_empty());
    assert_eq!(w.scratch("config/shippy/shares").read_dir().unwrap().count(), 0);

    assert!(laptop.attempt("setup --share ..").stderr().contains("there is no box to share with"));
    assert!(
        stranger(&laptop, &test_box)
            .attempt("setup --share missing")
            .stderr()
            .contains("cannot share")
    );
}

#[test]
fn cargos_variables_give_the_users_agent_no_setting_and_no_unit_its_token() {
    let (w, test_box) = (chain(), TestBox::start());
    w.script_gives(r#"env::vars().filter(|it| it.1.contains("shippy_")).count()"#);
    ci(&w, &test_box).build();
    let laptop = shared(&w, &test_box);
    let other = StandIn::start(Client::anonymous(&test_box), "/", Exchange::pass_on);
    w.write(w.scratch("planted/shippy/config.toml"), format!("server = {:?}", other.url));
    let steered = ["SHIPPY_SERVER", "http_proxy", "ALL_PROXY", "CARGO_HTTP_PROXY"]
        .iter()
        .fold(laptop.clone(), |it, name| it.with(name, &other.url));
    let steered = steered
        .with("XDG_CONFIG_HOME", w.scratch("planted"))
        .with("SHIPPY_DIR", w.scratch("planted/store"));
    assert!(steered.cargo("build").status.success());
    assert_eq!(laptop.json("explain")["counts"]["ran"], 0);
    assert!(other.heard().is_empty() && !w.scratch("planted/store").exists());
    assert_eq!(laptop.app_prints(), "\"0\"\n");
}

#[test]
fn a_box_that_is_gone_costs_plain_cargo_one_warning() {
    let (w, mut test_box) = (chain(), TestBox::start());
    let laptop = shared(&w, &test_box);
    test_box.stop();
    let built = laptop.cargo("build");
    assert!(built.status.success());
    assert_eq!(
        String::from_utf8_lossy(&built.stderr).matches("cannot use the box").count(),
        1,
        "{built:?}"
    );
    assert!(!String::from_utf8_lossy(&laptop.cargo("build").stderr).contains("shippy"));
}

#[test]
fn a_limit_on_uploads_holds_for_plain_cargo_and_for_shippy_and_outlasts_a_new_token() {
    let (w, test_box) = (chain(), TestBox::start());
    w.prints(&format!("{SECRET:?}"));
    let laptop = shared(&w, &test_box);
    let stays = |w: &Checkout| {
        w.clean();
        assert!(w.cargo("build").status.success());
        assert!(laptop.shippy("explain").stdout().contains("uploads are turned off"));
    };
    stays(&laptop.with("SHIPPY_UPLOAD", "none"));
    stranger(&laptop, &test_box).with("SHIPPY_UPLOAD", "none").shippy("setup --share ..");
    stranger(&laptop, &test_box).shippy("setup --share ..");
    stays(&laptop.with("SHIPPY_UPLOAD", "all"));
    stranger(&laptop, &test_box).build().assert_reason("app", "binary", "uploads are turned off");
    assert!(!test_box.holds(SECRET));
}

#[test]
fn a_repository_cannot_bring_a_share_of_its_own() {
    let (w, test_box) = (chain(), TestBox::start());
    let planted = w.with("CARGO_HOME", w.root.join("home"));
    stranger(&planted, &test_box)
        .with("XDG_CONFIG_HOME", w.root.join("config"))
        .shippy("setup --share .");
    let built = planted.cargo("build");
    assert!(String::from_utf8_lossy(&built.stderr).contains("is inside the checkout"), "{built:?}");
    assert!(built.status.success() && test_box.rows(&["claim", "list"]).is_empty());
}

#[test]
fn an_editors_question_about_the_compiler_gets_cargos_answer() {
    let (w, test_box) = (chain(), TestBox::start());
    let ask = |w: &Checkout| {
        let w = w.with("RUSTC", "rustc").with("RUSTC_BOOTSTRAP", "1");
        let answer = w.cargo("rustc -Z unstable-options --print cfg -- -O");
        assert!(answer.status.success(), "{answer:?}");
        answer.stdout
    };
    assert_eq!(ask(&shared(&w, &test_box)), ask(&w));
}
