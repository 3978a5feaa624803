//! `shippy setup`, and going back and forth between shippy and cargo.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::harness::Checkout;
use crate::harness::checkout::SHIPPY;

fn with_a_cargo_home() -> (Checkout, PathBuf) {
    let w = Checkout::new();
    w.prints("1");
    (w.with("CARGO_HOME", w.scratch("cargo")), w.scratch("cargo/config.toml"))
}

#[test]
fn any_configuration_keeps_its_settings_and_comes_back_byte_for_byte() {
    let (w, file) = with_a_cargo_home();
    w.build();
    assert_eq!(
        [w.json("setup")["changed"].clone(), w.json("setup")["changed"].clone()],
        [true, false]
    );
    w.shippy("setup --undo");
    assert!(!file.exists());
    for text in [
        "# mine\n[alias]\nx = 'build'   # short\n\n[build]\njobs = 1",
        "\u{feff}[build]  \r\n\r\njobs = 1 # mine\r\n[alias]\r\nx = 'build'\r\n",
        "build.jobs = 1\nalias.x = 'build' # mine\n",
        "build = { jobs = 1 } # mine\n[alias]\nx = 'build'\n",
        "[alias] # mine\nx = 'build'",
    ] {
        w.write(&file, text);
        w.shippy("setup");
        let changed = fs::read_to_string(&file).unwrap();
        assert!(
            changed.contains("# mine") && changed.contains('\r') == text.contains('\r'),
            "{changed}"
        );
        w.clean();
        w.shippy("status --reset");
        assert!(w.cargo("x").status.success(), "{changed}");
        assert_eq!(w.json("status")["all_builds"]["local"], 1, "{changed}");
        w.shippy("setup --undo");
        assert_eq!(fs::read_to_string(&file).unwrap(), text);
    }
}

#[test]
fn another_wrapper_is_replaced_only_when_asked_and_later_edits_survive_undoing() {
    let (w, file) = with_a_cargo_home();
    let linked =
        w.write(w.scratch("dotfiles/cargo"), "[build]\nrustc-wrapper = 'sccache' # fast\n");
    fs::set_permissions(&linked, fs::Permissions::from_mode(0o640)).unwrap();
    fs::create_dir(w.scratch("cargo")).unwrap();
    std::os::unix::fs::symlink(&linked, &file).unwrap();
    assert!(w.attempt("setup").stderr().contains("--replace"));
    w.shippy("setup --replace");
    let changed = fs::read_to_string(&linked).unwrap();
    assert_eq!(changed, format!("[build]\nrustc-wrapper = \"{SHIPPY}\" # fast\n"));
    w.write(&linked, changed + "jobs = 1\n");
    w.shippy("setup --undo");
    assert_eq!(
        fs::read_to_string(&linked).unwrap(),
        "[build]\nrustc-wrapper = 'sccache' # fast\njobs = 1\n"
    );
    assert!(file.is_symlink() && linked.metadata().unwrap().permissions().mode() & 0o777 == 0o640);
    assert_eq!(w.json("setup --undo")["changed"], false);
}

#[test]
fn a_configuration_that_does_not_parse_is_left_alone_and_not_quoted() {
    let (w, file) = with_a_cargo_home();
    let text = "[registry]\ntoken = hunter2\n";
    w.write(&file, text);
    let told = w.attempt("setup").stderr();
    assert!(told.contains("config.toml, line 2") && !told.contains("hunter2"), "{told}");
    assert_eq!(fs::read_to_string(file).unwrap(), text);
}

#[test]
fn going_back_and_forth_rebuilds_nothing_with_or_without_setup() {
    let (w, _) = with_a_cargo_home();
    w.macro_gives(r#"option_env!("RUSTC_WRAPPER")"#);
    w.script(r#"println!("cargo:rerun-if-env-changed=RUSTC_WRAPPER");"#);
    let is_fresh_for_cargo = |w: &Checkout| {
        let told = String::from_utf8(w.cargo("build").stderr).unwrap();
        assert!(told.contains("Finished") && !told.contains("Compiling"), "{told}");
    };
    let go_back_and_forth = |w: &Checkout| {
        w.build();
        is_fresh_for_cargo(w);
        w.settles();
        w.clean();
        assert!(w.cargo("build").status.success());
        w.settles();
        is_fresh_for_cargo(w);
    };
    go_back_and_forth(&w);
    w.shippy("setup");
    go_back_and_forth(&w);
    w.macro_gives("1");
    go_back_and_forth(&w.with("RUSTC_WRAPPER", SHIPPY));
}

#[test]
fn rust_analyzers_commands_use_the_local_store() {
    let (w, _) = with_a_cargo_home();
    w.macro_gives("1");
    w.script("");
    w.shippy("setup");
    // It builds macros and scripts by the first, and gets its diagnostics from the second.
    let check = "check --quiet --workspace --message-format=json --keep-going --all-targets";
    let analyze = |w: &Checkout| {
        let nightly = w.with("__CARGO_TEST_CHANNEL_OVERRIDE_DO_NOT_USE_THIS", "nightly");
        let first = nightly.cargo(&format!("{check} --compile-time-deps -Zunstable-options"));
        assert!(String::from_utf8(first.stdout).unwrap().contains("build-script-executed"));
        assert!(w.cargo(check).status.success());
    };
    analyze(&w);
    w.shippy("status --reset");
    analyze(&w.copy());
    assert_eq!(w.json("status")["all_builds"]["hit_rate"], 1.0);
}
