//! shippy reads cargo's arguments and configuration as cargo does.

use std::fs;

use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, TestBox, eventually, skip};

/// `app` prints whether it was compiled through the wrapper whose setting is returned.
fn with_a_wrapper_at_hand() -> (Checkout, String) {
    let w = Checkout::new();
    w.prints_with("#![allow(unexpected_cfgs)]", "cfg!(wrapped)");
    let wrapper = w.write_program(w.scratch("wrap"), "#!/bin/sh\nexec \"$@\" --cfg wrapped\n");
    (w.doing("run"), format!("build.rustc-wrapper={wrapper:?}"))
}

const NO_WRAPPER: &str = "build.rustc-wrapper=''";

/// The wrapper runs, as under cargo, and shippy says where it is named.
#[track_caller]
fn assert_wrapped(w: &Checkout, place: &str) {
    let build = w.same();
    assert_eq!(build.stdout(), "true\n");
    build.assert_warns_once(&format!("{place} names the wrapper"));
}

/// No wrapper runs, as under cargo, and the cache is on.
#[track_caller]
fn assert_cached(w: &Checkout) {
    let build = w.same();
    assert_eq!((build.stdout(), build.warnings()), ("false\n".into(), vec![]));
    assert_ne!(build.unit("app", "binary").outcome, "bypassed");
}

/// The same checkout, whose commands start in another folder.
fn from(w: &Checkout, folder: &str) -> Checkout {
    let mut elsewhere = w.clone();
    elsewhere.root = w.scratch(folder);
    fs::create_dir_all(&elsewhere.root).unwrap();
    elsewhere.with("CARGO_TARGET_DIR", elsewhere.root.join("target"))
}

fn has_nightly(w: &Checkout, arguments: &str) -> bool {
    let mut cargo = w.with("RUSTUP_AUTO_INSTALL", "0").command("cargo");
    let output = cargo.arg("+nightly").args(arguments.split(' ')).output().unwrap();
    if !output.status.success() {
        skip(&format!("it needs a nightly cargo that takes `{arguments}`"));
    }
    output.status.success()
}

#[test]
fn a_wrapper_in_an_included_file_keeps_its_place() {
    let (w, wrapper) = with_a_wrapper_at_hand();
    let include = "include = [{ path = 'absent.toml', optional = true }, { path = 'in/one.toml' }]";
    w.write(".cargo/config.toml", include);
    w.write(".cargo/in/one.toml", "include = ['../none.toml', 'two.toml']");
    w.write(".cargo/none.toml", NO_WRAPPER);
    w.write(".cargo/in/two.toml", format!("\u{feff}{wrapper}\r\n#{}", "-".repeat(2 << 20)));
    assert_wrapped(&w, "in/two.toml");

    w.write(".cargo/in/one.toml", "include = ['two.toml', '../none.toml']");
    assert_cached(&w);
    w.write(".cargo/config.toml", format!("{include}\n{wrapper}"));
    assert_wrapped(&w, ".cargo/config.toml");
    w.write(".cargo/config", "");
    assert_cached(&w);
}

#[test]
fn a_configuration_that_cargo_refuses_gives_cargos_error() {
    let (w, _) = with_a_wrapper_at_hand();
    for text in ["include = ['config.toml']", "include = ['absent.toml']", "include = 1", "[build"]
    {
        w.write(".cargo/config.toml", text);
        w.fails_alike();
    }
    w.write(".cargo/config.toml", "alias = { a = 'b', b = 'a' }");
    w.doing("a").fails_alike();
}

#[test]
fn settings_on_the_command_line_rank_as_under_cargo() {
    let (w, wrapper) = with_a_wrapper_at_hand();
    w.write("mine.toml", "include = ['more.toml']");
    w.write("more.toml", &wrapper);
    let given = w.doing(&format!("run --config {NO_WRAPPER} --config={wrapper}"));
    assert_wrapped(&given.with("CARGO_BUILD_RUSTC_WRAPPER", ""), "--config");
    assert_cached(&given.with("RUSTC_WRAPPER", ""));
    assert_wrapped(&w.doing("--config mine.toml run"), "more.toml");
    assert_cached(&w.doing("--config mine.toml run --config term.color='never'"));
    assert_cached(&w.doing(&format!("run first --config {wrapper}")));

    w.write(".cargo/config.toml", &wrapper);
    assert_cached(&w.doing(&format!("run --config {NO_WRAPPER}")));
    assert_cached(&w.with("CARGO_BUILD_RUSTC_WRAPPER", ""));
}

#[test]
fn a_wrapper_that_shippy_toml_names_keeps_its_place() {
    let (w, _) = with_a_wrapper_at_hand();
    w.write("shippy.toml", format!("env.CARGO_BUILD_RUSTC_WRAPPER = {:?}", w.scratch("wrap")));
    let build = w.build();
    assert_eq!(build.stdout(), "true\n");
    build.assert_warns_once("CARGO_BUILD_RUSTC_WRAPPER names the wrapper");
}

#[test]
fn an_alias_counts_as_what_it_stands_for() {
    let (w, wrapper) = with_a_wrapper_at_hand();
    w.write("shippy.toml", "packages.app.cache = false");
    let outside = from(&w, "outside");
    outside.write("wrapped.toml", wrapper);
    outside.write(
        ".cargo/config.toml",
        "[alias]\ntask = 'r -q --manifest-path ../first/Cargo.toml'\n\
         wrapped = ['task', '--config', 'wrapped.toml']",
    );
    let build = outside.doing("task first --crate-name x").same();
    build.assert_reason("app", "binary", "opts this package out");
    assert_eq!(build.stderr(), "");
    assert_wrapped(&outside.doing("wrapped"), "wrapped.toml");
    assert_wrapped(&outside.with("CARGO_ALIAS_W", "wrapped").doing("w"), "wrapped.toml");
}

#[test]
fn an_alias_cannot_make_the_folder_above_the_repository_a_vendor_folder() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.write(w.scratch("notes/private"), "must-not-leave");
    w.write(w.scratch("Cargo.toml"), "[package]\nname = 'above'\nversion = '0.1.0'\n[dependencies]\napp.path = 'first'\n[workspace]\nexclude = ['first']");
    w.write(w.scratch("src/lib.rs"), "");
    w.package("app", &[], "[lib]\npath = '/proc/self/cwd/lib.rs'");
    w.write("lib.rs", r#"pub const TEXT: &str = include_str!("../notes/private");"#);
    w.write(".cargo-checksum.json", "{}");
    w.write(".cargo/config.toml", "alias.b = 'build --manifest-path ../Cargo.toml'");
    let build = w.using(&test_box, &test_box.untrusted("laptop")).shippy("b");
    build.assert_reason("app", "library", "outside the checkout");
    assert!(!test_box.holds("must-not-leave"));
}

#[test]
fn a_compilers_words_do_not_make_a_command_the_compilers() {
    let w = Checkout::new();
    w.prints("std::env::args().skip(1).collect::<Vec<_>>()");
    w.write(".cargo/config.toml", "alias.xtask = 'run -q --'");
    for arguments in
        ["xtask --crate-name x", "xtask new --crate-name x", "run first -vV", "xtask @list"]
    {
        w.doing(arguments).same();
    }
    // With a compiler that is named without its path, cargo's question looks like a user's command.
    let explained = w.with("RUSTC", "rustc").doing("--explain E0004").same();
    assert!(explained.stdout().contains("pattern"));
}

#[test]
fn install_reads_the_configuration_of_what_it_installs() {
    let (w, wrapper) = with_a_wrapper_at_hand();
    let outside = from(&w, "outside").with("CARGO_HOME", w.scratch("home"));
    let install = |source: &str| {
        outside.clean();
        let build = outside.shippy(&format!("install --force --debug {source}"));
        let printed = outside.command(w.scratch("home/bin/app")).output().unwrap().stdout;
        (build, String::from_utf8(printed).unwrap())
    };
    w.write(".cargo/config.toml", &wrapper);
    let (build, printed) = install(&format!("--path {}", w.root.display()));
    build.assert_warns_once("first/.cargo/config.toml names the wrapper");
    assert_eq!(printed, "true\n");

    fs::rename(w.root.join(".cargo"), outside.root.join(".cargo")).unwrap();
    let commit = "git init -q && git add . && git -c user.name=test -c user.email=test@invalid commit -qm first";
    assert!(w.command("sh").args(["-c", commit]).status().unwrap().success());
    for source in ["--path ", "--git file://"] {
        let (build, printed) = install(&format!("{source}{}", w.root.display()));
        assert_eq!((printed, build.warnings(), build.units.len()), ("false\n".into(), vec![], 1));
    }
}

#[test]
fn the_short_options_for_another_folder_lead_to_its_settings() {
    let (w, wrapper) = with_a_wrapper_at_hand();
    if !has_nightly(&w, "locate-project -m Cargo.toml") {
        return;
    }
    let outside = from(&w, "outside");
    let changing = outside.doing("+nightly -Zunstable-options -C ../first run");
    let naming = outside.doing("+nightly run -qm../first/Cargo.toml");
    w.write("shippy.toml", "packages.app.cache = false");
    for one in [&changing, &naming] {
        one.same().assert_reason("app", "binary", "opts this package out");
    }
    fs::remove_file(w.root.join("shippy.toml")).unwrap();
    w.write(".cargo/config.toml", wrapper);
    assert_wrapped(&changing, "first/.cargo/config.toml");
    assert_cached(&naming);
}

#[test]
fn a_path_in_the_verbs_place_is_cargos_script() {
    let (w, wrapper) = with_a_wrapper_at_hand();
    w.library("pub const N: u8 = 1;");
    let source = "---\npackage.edition = '2021'\ndependencies.dep.path = '../first/dep'\n---\n\
        #![allow(unexpected_cfgs)]\nfn main() { println!(\"{}\", cfg!(wrapped) && dep::N == 1) }";
    let scripts = from(&w, "scripts");
    for name in ["tool.rs", "tool"] {
        scripts.write_program(name, &format!("#!/usr/bin/env -S {SHIPPY} -Zscript\n{source}"));
        // Without `-Zscript`, the answer is cargo's advice.
        scripts.doing(&format!("./{name}")).fails_alike();
    }
    if !has_nightly(&w, "-Zscript version") {
        return;
    }
    let outside = from(&w, "outside").with("CARGO_BUILD_BUILD_DIR", w.scratch("outside/target"));
    let outside = outside.with("RUSTUP_TOOLCHAIN", "nightly").with("CARGO_UNSTABLE_SCRIPT", "true");
    let running = outside.doing(&format!("../scripts/tool.rs --config {wrapper}"));
    running.same();
    let build = running.same();
    assert_eq!((build.stdout(), build.stderr()), ("false\n".into(), String::new()));
    assert_eq!(build.unit("dep", "library").outcome, "local");
    scripts.write(".cargo/config.toml", wrapper);
    assert_wrapped(&outside.doing("../scripts/tool"), "scripts/.cargo/config.toml");
}

/// Gives a package so many features that the argument which lists them is too long for the kernel.
fn with_too_many_features(w: &Checkout, name: &str, dependencies: &[&str]) {
    let features = (0..1500).map(|number| format!("{}{number} = []\n", "icon_".repeat(20)));
    w.package(name, dependencies, &format!("[features]\n{}", String::from_iter(features)));
}

#[test]
fn units_with_an_argument_file_are_stored_and_hit_elsewhere() {
    let w = Checkout::new();
    // Looking at its arguments earns the macro a second run, and `env!` earns the crate an expansion.
    w.macro_gives(r#"env::args().any(|it| it.starts_with('@'))"#);
    w.prints(r#"(mac::text!(), include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/data")))"#);
    w.write("data", "text");
    with_too_many_features(&w, "app", &["mac"]);
    w.same().assert_all("ran");
    assert_eq!(w.app_prints(), "(\"true\", \"text\")\n");
    w.copy().hits();

    w.prints("2");
    w.shippy("build").assert_reason("app", "binary", "it was edited");
    assert_eq!(w.app_prints(), "2\n");
}

#[test]
fn a_crate_with_an_argument_file_is_primed() {
    let w = Checkout::new().with("SHIPPY_PRIME", "on").with("CI", "");
    w.prints("1");
    with_too_many_features(&w, "app", &[]);
    w.build();
    let count = |folder: std::path::PathBuf| folder.read_dir().map_or(0, Iterator::count);
    eventually("the primer has ended", || count(w.scratch("store/v1/orders")) == 0);
    assert_eq!(count(w.root.join("target/debug/incremental")), 1);
}

#[test]
fn clippy_and_the_box_take_an_argument_file_too() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.write("src/lib.rs", "pub fn one() -> u8 { return 1; }");
    with_too_many_features(&w, "app", &[]);
    w.doing("clippy").same();
    w.copy().doing("clippy").hits();

    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    w.copy().using(&test_box, &test_box.untrusted("reader")).build().assert_all("box");
}

#[test]
fn an_argument_file_in_the_users_flags_stays_out_of_the_recipe() {
    let (w, _) = with_a_wrapper_at_hand();
    let w = w.with("RUSTFLAGS", format!("@{}", w.scratch("flags").display()));
    for (flags, printed) in [("--cfg\nwrapped\n", "true\n"), ("", "false\n")] {
        w.write(w.scratch("flags"), flags);
        let build = w.same();
        assert_eq!(build.stdout(), printed);
        build.assert_all("bypassed");
    }
}

#[test]
fn the_version_names_shippy_too_and_help_knows_its_verbs() {
    let w = Checkout::new();
    let named = concat!("shippy: version ", env!("CARGO_PKG_VERSION"), "\n");
    for arguments in ["--version", "-V", "-vV", "version --verbose"] {
        let answer = w.shippy(arguments);
        assert_eq!(
            (answer.stderr(), answer.output.stdout),
            (named.into(), w.cargo(arguments).stdout)
        );
    }
    assert!(w.with("RUSTC_WRAPPER", "env").shippy("-V").stderr().contains(named));
    assert!(w.shippy("--list").stderr().contains("explain"));
    let help = w.shippy("help explain");
    assert!(help.stdout().contains("Usage: shippy explain"));
    assert_eq!(help.output, w.shippy("explain --help").output);
}
