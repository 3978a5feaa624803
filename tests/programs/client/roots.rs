//! A repository cannot make what lies beside or above its checkout count as its own.

use crate::harness::{Checkout, TestBox};

const SECRET: &str = "a-value-that-must-not-leave";
const OUTSIDE: &str = "outside the checkout";

/// A checkout with `notes/private` beside it, in a folder that is a cargo project too.
fn beside_notes() -> Checkout {
    let w = Checkout::new();
    w.write(w.scratch("notes/private"), SECRET);
    w.write(w.scratch("Cargo.toml"), "[package]\nname = 'above'\nversion = '0.1.0'");
    w.write(w.scratch("src/lib.rs"), "");
    w
}

#[track_caller]
fn assert_stays(w: &Checkout, package: &str, kind: &str, why: &str) {
    let test_box = TestBox::start();
    let build = w.using(&test_box, &test_box.untrusted("laptop")).shippy("build");
    assert!(!test_box.holds(SECRET));
    build.assert_reason(package, kind, why);
}

/// Makes `app` depend on a library `dep` beside the checkout.
fn with_outside_library(w: &Checkout, source: &str) {
    w.package("app", &[], "[dependencies]\ndep.path = '../dep'");
    w.write(
        "../dep/Cargo.toml",
        "[package]\nname = 'dep'\nversion = '0.1.0'\nedition = '2021'\n[workspace]",
    );
    w.write("../dep/src/lib.rs", source);
    w.prints("dep::TEXT");
}

#[test]
fn repository_poses_as_a_vendored_package() {
    for config in ["", "source.above.directory = '..'"] {
        let w = beside_notes();
        w.package("app", &[], "[[bin]]\nname = 'app'\npath = '/proc/self/cwd/src/main.rs'");
        w.write(".cargo-checksum.json", "{}");
        w.write(".cargo/config.toml", config);
        w.prints(r#"include_str!("../../notes/private")"#);
        assert_stays(&w, "app", "binary", OUTSIDE);
    }
}

#[test]
fn a_path_dependency_cannot_pose_as_a_vendored_package() {
    let w = beside_notes().copy_to("deeper/app");
    with_outside_library(&w, "");
    let dep = w.scratch("libraries/dep");
    w.write(w.scratch("libraries/private"), SECRET);
    std::fs::rename(w.root.join("../dep"), &dep).unwrap();
    w.package("app", &[], &format!("[dependencies]\ndep.path = {dep:?}"));
    w.write(dep.join(".cargo-checksum.json"), "{}");
    w.write(dep.join("src/lib.rs"), r#"pub const TEXT: &str = include_str!("../../private");"#);
    assert_stays(&w, "dep", "library", OUTSIDE);
}

#[test]
fn a_script_cannot_move_its_packages_root() {
    let w = beside_notes();
    with_outside_library(&w, r#"pub const TEXT: &str = include_str!("../../notes/private");"#);
    w.script_in(
        "../dep",
        r#"println!("cargo:rustc-env=CARGO_MANIFEST_DIR={}/..", package.display());"#,
    );
    assert_stays(&w, "dep", "library", OUTSIDE);
}

#[test]
fn a_repositorys_variables_move_no_root() {
    let w = beside_notes();
    let above = w.scratch("");
    w.write(w.scratch("registry/src/private"), SECRET);
    w.prints(r#"include_str!("../../registry/src/private")"#);
    let variables = ["CARGO_MANIFEST_DIR", "HOME"];
    let lines = variables.map(|name| format!("{name} = {{ value = {above:?}, force = true }}\n"));
    w.write(".cargo/config.toml", format!("[env]\n{}", lines.concat()));
    w.write("shippy.toml", format!("[env]\nCARGO_HOME = {above:?}"));
    assert_stays(&w, "app", "binary", OUTSIDE);
}

#[test]
fn a_repository_cannot_have_cargo_compile_from_the_folder_above() {
    let w = Checkout::new();
    w.write(w.scratch("notes/private"), SECRET);
    w.prints(r#"include_str!("../../notes/private")"#);
    w.write("shippy.toml", "[env]\nRUSTC_BOOTSTRAP = '1'");
    w.write(".cargo/config.toml", format!("unstable.root-dir = {:?}", w.scratch("")));
    assert_stays(&w, "app", "binary", "its working directory has no Cargo.toml");
}

#[test]
fn a_file_planted_in_the_target_directory_does_not_move_a_scripts_root() {
    // A repository can plant a depth, or what a build of some other folder wrote.
    let other = Checkout::new();
    other.script_gives("1");
    other.build();
    let record_in = |w: &Checkout| {
        let folders = w.root.join("target/debug/build").read_dir().unwrap();
        let mut records = folders.map(|it| it.unwrap().path().join("shippy-checkout"));
        records.find(|path| path.exists()).unwrap()
    };
    for planted in [b"1".to_vec(), std::fs::read(record_in(&other)).unwrap()] {
        let w = beside_notes();
        w.script_gives(r#"println!("cargo:rerun-if-env-changed=AGAIN"); fs::read_to_string("../notes/private")"#);
        w.build();
        w.write(record_in(&w).with_file_name("shippy-depth"), "1");
        w.write(record_in(&w), planted);
        assert_stays(&w.with("AGAIN", "1"), "app", "build-script-run", OUTSIDE);
    }
}

#[test]
fn a_target_directory_above_the_checkout_gives_away_no_file_and_no_name() {
    for is_link in [false, true] {
        let w = beside_notes();
        match is_link {
            true => w.link("target", ".."),
            false => drop(w.write(".cargo/config.toml", "build.target-dir = '..'")),
        }
        w.prints(r#"include_str!("../../notes/private")"#);
        assert_stays(&w, "app", "binary", "it is built from private, which is not shared");
        w.write(w.scratch("notes").join(SECRET), "");
        w.script_gives(r#"Vec::from_iter(fs::read_dir("../notes").unwrap().map(|it| it.unwrap().file_name()))"#);
        assert_stays(&w, "app", "build-script-run", "is not among cargo's build outputs");
    }
}

#[test]
fn packages_vendored_outside_the_project_share_their_neighbours_headers() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    for name in ["sys", "user"] {
        let manifest = format!("[package]\nname = '{name}'\nversion = '0.1.0'\nedition = '2021'");
        w.write(format!("../vendor/{name}/Cargo.toml"), manifest);
        w.write(format!("../vendor/{name}/.cargo-checksum.json"), r#"{"files":{}}"#);
    }
    w.write("../vendor/sys/src/lib.rs", "");
    w.write("../vendor/sys/sys.h", "7");
    w.write("../vendor/user/src/lib.rs", r#"pub const N: u8 = include!("../../sys/sys.h");"#);
    w.package("app", &[], "[dependencies]\nuser = '0.1'");
    w.prints("user::N");
    let directory = format!("source.here.directory={:?}", w.scratch("vendor"));
    let sources = ["source.crates-io.replace-with='here'", &directory];
    let token = test_box.trusted("main");
    let by_arguments = format!("build --config {} --config={}", sources[0], sources[1]);
    w.using(&test_box, &token).shippy(&by_arguments).assert_all("ran");
    let second = w.copy_to("second");
    second.write(".cargo/config.toml", sources.join("\r\n"));
    second.using(&test_box, &token).build().assert_all("box");
}
