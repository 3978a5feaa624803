//! Every kind of unit that cargo asks for is cached, and the box can verify it.

use std::fs;
use std::process::Command;

use crate::harness::build::Build;
use crate::harness::{Checkout, TestBox, skip};

/// A library with a macro, a script and C, and a program, a test, an example and a benchmark over it.
fn project() -> Checkout {
    let w = Checkout::new();
    w.macro_gives("1");
    w.library(r#"extern "C" { fn value() -> i32; } pub fn get() -> i32 { unsafe { value() } }"#);
    w.script_in("dep", crate::harness::checkout::BUILD_C);
    w.write("dep/value.c", "int value(void) { return 2; }");
    w.package("app", &["dep", "mac"], "");
    w.write("src/lib.rs", "/// ```\n/// assert_eq!(app::get(), 2);\n/// ```\npub fn get() -> i32 { dep::get() }\n#[test] fn unit() {}");
    w.prints("(mac::text!(), app::get())");
    w.write("tests/outer.rs", "#[test] fn outer() { assert_eq!(app::get(), 2); }");
    w.write("examples/shown.rs", r#"fn main() { println!("{}", app::get()); }"#);
    w.write("benches/timed.rs", "#[test] fn timed() { app::get(); }");
    w
}

/// Has one untrusted principal build `w`. Then another, at another path, must do as plain cargo does
/// with everything from the box.
fn served_as(w: &Checkout, elsewhere: impl Fn(Checkout) -> Checkout) -> (Checkout, Build) {
    let test_box = TestBox::start();
    let first = w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    let second = elsewhere(w.copy()).using(&test_box, &test_box.untrusted("laptop"));
    let build = second.same();
    assert_eq!(build.units.len(), first.units.len());
    assert!(
        !build.units.is_empty() && build.units.iter().all(|unit| unit.outcome == "box"),
        "{:#?}\n{:#?}",
        first.units,
        build.units
    );
    (second, build)
}

fn served(w: &Checkout) -> (Checkout, Build) {
    served_as(w, |copy| copy)
}

#[test]
fn check_is_served() {
    served(&project().doing("check --all-targets")).1.unit("app", "check");
}

#[test]
fn clippy_is_served_with_its_warnings() {
    let w = project().doing("clippy --workspace -- -Wclippy::pedantic");
    let (_, build) = served(&w);
    assert!(build.unit("app", "clippy").outcome == "box" && build.stderr().contains("must_use"));
}

#[test]
fn tests_and_examples_are_served_and_doc_tests_run() {
    let (_, build) = served(&project().doing("test"));
    assert!(
        build.unit("app", "test").outcome == "box" && build.stdout().contains("src/lib.rs - get")
    );
}

#[test]
fn benchmarks_are_served() {
    served(&project().doing("bench"));
}

#[test]
fn nextest_is_served() {
    if !Command::new("cargo").args(["nextest", "--version"]).output().unwrap().status.success() {
        return skip("cargo-nextest is not installed");
    }
    served(&project().doing("nextest run"));
}

#[test]
fn documentation_is_built_over_served_units() {
    let (second, _) = served(&project().doing("doc"));
    assert!(second.root.join("target/doc/app/fn.get.html").exists());
}

#[test]
fn an_installed_program_is_served() {
    let (second, _) = served(&project().doing("install --path . --root target/installed"));
    assert_eq!(
        second.command(second.root.join("target/installed/bin/app")).output().unwrap().stdout,
        b"(\"1\", 2)\n"
    );
}

#[test]
fn release_lto_and_custom_profiles_are_served() {
    let w = project();
    w.package(
        "app",
        &["dep", "mac"],
        "[profile.small]\ninherits = 'release'\nlto = 'fat'\npanic = 'abort'\nstrip = true",
    );
    served(&w.doing("run --profile small"));
    served(&w.doing("run --release --example shown").with("CARGO_PROFILE_RELEASE_LTO", "thin"));
}

#[test]
fn an_explicit_target_is_served() {
    let host = Command::new("rustc").arg("--print=host-tuple").output().unwrap().stdout;
    served(&project().doing(&format!("run --target {}", String::from_utf8(host).unwrap())));
}

#[test]
fn cdylibs_staticlibs_and_dylibs_are_served() {
    let w = project().doing("run");
    w.package("app", &["dep", "mac"], "[lib]\ncrate-type = ['cdylib', 'staticlib', 'rlib']");
    let (second, _) = served(&w);
    assert!(
        ["libapp.so", "libapp.a"].iter().all(|name| second
            .root
            .join("target/debug")
            .join(name)
            .exists())
    );
    w.package("app", &["dep", "mac"], "[lib]\ncrate-type = ['dylib']");
    served(&w.with("RUSTFLAGS", "-Cprefer-dynamic"));
}

#[test]
fn split_debug_info_is_served() {
    let (packed, _) = served(&project().with("CARGO_PROFILE_DEV_SPLIT_DEBUGINFO", "packed"));
    // Programs name unpacked files by their real paths, so those are served only in their own place.
    let unpacked = project().with("CARGO_PROFILE_DEV_SPLIT_DEBUGINFO", "unpacked");
    unpacked.build();
    unpacked.hits();
    for (second, ending) in [(unpacked, ".dwo"), (packed, ".dwp")] {
        let mut names = second
            .root
            .join("target/debug/deps")
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name());
        assert!(names.any(|name| {
            name.to_str().is_some_and(|name| name.starts_with("app-") && name.ends_with(ending))
        }));
    }
}

#[test]
fn git_patched_and_outside_path_dependencies_are_served() {
    let w = Checkout::new();
    let (far, replaced) = (
        w.git_package("far", "pub const N: u8 = 1;"),
        w.git_package("dep", "pub const N: u8 = 0;"),
    );
    w.git_package("beside", "pub const N: u8 = 3;");
    w.library("pub const N: u8 = 2;");
    let beside = w.scratch("repositories/beside");
    let tables = format!(
        "[dependencies]\nfar.git = '{far}'\ndep.git = '{replaced}'\nbeside.path = {beside:?}\n[patch.'{replaced}']\ndep.path = 'dep'"
    );
    w.package("app", &[], &tables);
    w.prints("(far::N, dep::N, beside::N)");
    served_as(&w.with("CARGO_HOME", w.scratch("cargo")), |copy| {
        copy.with("CARGO_HOME", w.scratch("other cargo"))
    });
}

#[test]
fn vendored_dependencies_are_served() {
    let w = Checkout::new();
    for (name, more) in [("sys", "links = 'sys'"), ("user", "[dependencies]\nsys = '0.1'")] {
        w.write(
            format!("vendor/{name}/Cargo.toml"),
            format!("[package]\nname = '{name}'\nversion = '0.1.0'\nedition = '2021'\n{more}"),
        );
        w.write(format!("vendor/{name}/.cargo-checksum.json"), r#"{"files":{}}"#);
    }
    w.write("vendor/sys/src/lib.rs", "");
    w.write("vendor/sys/sys.h", "7");
    w.script_in("vendor/sys", r#"println!("cargo:header={}/sys.h", package.display());"#);
    w.script_in(
        "vendor/user",
        r#"fs::copy(env::var("DEP_SYS_HEADER").unwrap(), format!("{out}/n")).unwrap();"#,
    );
    w.write(
        "vendor/user/src/lib.rs",
        r#"pub const N: u8 = include!(concat!(env!("OUT_DIR"), "/n"));"#,
    );
    w.write(
        ".cargo/config.toml",
        "[source.crates-io]\nreplace-with = 'here'\n[source.here]\ndirectory = 'vendor'",
    );
    w.package("app", &[], "[dependencies]\nuser = '0.1'");
    w.prints("user::N");
    served(&w);
}

#[test]
fn a_virtual_workspace_is_served() {
    let w = project().doing("build --workspace");
    w.write("Cargo.toml", "[workspace]\nmembers = ['dep', 'mac']\nresolver = '2'");
    served(&w);
}

#[test]
fn a_moved_target_or_build_directory_is_served_from_the_usual_one() {
    let (w, test_box) = (project(), TestBox::start());
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    let reader = test_box.untrusted("laptop");
    for (name, folder) in
        [("CARGO_TARGET_DIR", "../output"), ("CARGO_BUILD_BUILD_DIR", "{workspace-root}/parts")]
    {
        let second = w.copy().using(&test_box, &reader).with(name, folder);
        let build = second.shippy("run");
        build.assert_all("box");
        assert_eq!(build.stdout(), w.app_prints());
        second.settles();
    }
}

#[test]
fn the_new_build_directory_layout_is_served() {
    let (second, _) =
        served(&project().doing("run -Zbuild-dir-new-layout").with("RUSTC_BOOTSTRAP", "1"));
    assert!(second.root.join("target/debug/build/dep").is_dir());
    second.settles();
}

#[test]
fn json_messages_are_cargos_own() {
    let w = project().doing("build --message-format=json");
    w.prints_with("fn unused() {}", "1");
    w.build();
    let second = w.copy();
    let lines = |output: Vec<u8>| {
        String::from_utf8(output)
            .unwrap()
            .lines()
            .map(str::to_owned)
            .collect::<std::collections::BTreeSet<_>>()
    };
    let expected = lines(second.cargo("build --message-format=json").stdout);
    let build = second.build();
    build.assert_all("local");
    assert_eq!(lines(build.output.stdout), expected);
}

#[test]
fn a_toolchain_counts_by_its_files_however_it_is_chosen() {
    let w = project();
    let Some(name) = option_env!("RUSTUP_TOOLCHAIN").filter(|name| !name.contains('/')) else {
        return skip("the tests were not built through rustup");
    };
    w.build();
    w.doing(&format!("+{name} build")).build().assert_all("local");

    // The same toolchain at another path, which only the file names.
    let (sysroot, copy) = (
        Command::new("rustc").arg("--print=sysroot").output().unwrap().stdout,
        w.scratch("toolchain"),
    );
    let sysroot = std::path::PathBuf::from(String::from_utf8(sysroot).unwrap().trim());
    fs::create_dir(&copy).unwrap();
    assert!(
        Command::new("cp")
            .arg("-a")
            .args(["bin", "lib"].map(|it| sysroot.join(it)))
            .arg(&copy)
            .status()
            .unwrap()
            .success()
    );
    w.write("rust-toolchain.toml", format!("[toolchain]\npath = {copy:?}"));
    let by_file = || {
        let mut shippy = w.command(crate::harness::checkout::SHIPPY);
        shippy.env_remove("RUSTUP_TOOLCHAIN");
        w.clean();
        w.attempt_by(shippy, "build")
    };
    by_file().assert_all("local");
    // It changes behind its path, in a way that its version does not show.
    let change = "for file in lib/librustc_driver-*; do echo >> $file; done";
    assert!(Command::new("sh").args(["-c", change]).current_dir(&copy).status().unwrap().success());
    assert_eq!(by_file().unit("app", "binary").outcome, "ran");
}
