//! Installing, listing and removing the box's toolchains.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use shippy_unit::ToolchainId;

use super::caller::assert_exit;
use crate::harness::{TestBox, eventually, is_root};

/// A small stand-in for a sysroot, that nobody but its owner can read.
fn sysroot(test_box: &TestBox) -> PathBuf {
    // By a child process: a file that this one has open for writing cannot be executed.
    let script = r#"umask 077; mkdir -p "$0"; cd "$0"; mkdir -p bin lib/rustlib share
        printf '#!/bin/sh\ncase $1 in -V) echo rustc 9.9.9;; *) echo %s;; esac\n' "$0" > bin/rustc
        chmod u+x bin/rustc; echo std > lib/rustlib/libstd.rlib; echo docs > share/docs"#;
    let root = test_box.scratch("private/sysroot");
    assert!(Command::new("sh").args(["-ec", script]).arg(&root).status().unwrap().success());
    root
}

/// Where the box keeps its copy of `sysroot`.
fn installed(test_box: &TestBox, sysroot: &Path) -> PathBuf {
    let id = ToolchainId::of_bytes(&fs::read(sysroot.join("bin/rustc")).unwrap());
    test_box.dir().join("toolchains").join(id.to_string())
}

fn entries(test_box: &TestBox) -> usize {
    fs::read_dir(test_box.dir().join("toolchains")).unwrap().count()
}

fn start_with_rustc_of(test_box: &mut TestBox, sysroot: &Path) {
    let mut command = test_box.command();
    command.env("PATH", sysroot.join("bin"));
    test_box.start_by(command);
}

#[test]
fn the_first_start_installs_the_rustc_on_path_and_the_copy_compiles() {
    let test_box = TestBox::start();
    let sysroot = Command::new("rustc").args(["--print", "sysroot"]).output().unwrap().stdout;
    let copy = installed(&test_box, Path::new(String::from_utf8(sysroot).unwrap().trim()));
    assert!(!copy.join("share").exists());
    fs::write(test_box.scratch("lib.rs"), "pub fn f() -> String { 1.to_string() }").unwrap();
    let mut rustc = Command::new(copy.join("bin/rustc"));
    rustc.args(["--crate-type=lib", "lib.rs"]).env_clear().current_dir(test_box.scratch(""));
    assert_exit(&rustc.output().unwrap(), 0, "");
}

#[test]
fn an_administrator_adds_a_toolchain_from_where_the_store_cannot_read() {
    let test_box = TestBox::without_toolchain("");
    let source = sysroot(&test_box);
    symlink("rustlib/libstd.rlib", source.join("lib/alias")).unwrap();
    test_box.ctl(&["toolchain", "add", source.to_str().unwrap()]);

    let copy = installed(&test_box, &source);
    let id = copy.file_name().unwrap().to_str().unwrap();
    assert_eq!(test_box.status()["toolchains"], json!([{"id": id, "version": "rustc 9.9.9"}]));
    let mode = |path: &str| copy.join(path).symlink_metadata().unwrap().mode() & 0o7777;
    assert_eq!(
        ["", "lib/rustlib", "bin/rustc", "lib/alias"].map(mode),
        [0o755, 0o755, 0o555, 0o444]
    );
    assert_eq!(fs::read_to_string(copy.join("lib/alias")).unwrap(), "std\n");

    // Adding it again brings in what is new, such as another target's library.
    fs::write(source.join("lib/rustlib/other-target"), "").unwrap();
    test_box.ctl(&["toolchain", "add", source.to_str().unwrap()]);
    assert!(copy.join("lib/rustlib/other-target").exists());
    assert_eq!(entries(&test_box), 1);
}

#[test]
fn a_removed_toolchain_is_gone_and_a_restart_does_not_bring_it_back() {
    let mut test_box = TestBox::stopped();
    let source = sysroot(&test_box);
    start_with_rustc_of(&mut test_box, &source);
    let listed = test_box.ctl(&["toolchain", "list"]);
    test_box.ctl(&["toolchain", "remove", &listed.lines().nth(1).unwrap()[..8]]);
    test_box.stop();
    assert_eq!(entries(&test_box), 0);
    start_with_rustc_of(&mut test_box, &source);
    assert_eq!(test_box.status()["toolchains"], json!([]));
}

#[test]
fn whoever_can_change_the_source_cannot_change_the_installed_toolchain() {
    if !is_root() {
        return;
    }
    let mut test_box = TestBox::stopped();
    let source = sysroot(&test_box);
    let files = [("lib/theirs", 2001, 0o644), ("lib/anyones", 0, 0o666), ("lib/groups", 0, 0o664)];
    for (name, owner, mode) in files {
        fs::write(source.join(name), "honest").unwrap();
        fs::set_permissions(source.join(name), PermissionsExt::from_mode(mode)).unwrap();
        std::os::unix::fs::chown(source.join(name), Some(owner), None).unwrap();
    }
    start_with_rustc_of(&mut test_box, &source);
    for (name, ..) in files {
        fs::write(source.join(name), "altered").unwrap();
        assert_eq!(fs::read_to_string(installed(&test_box, &source).join(name)).unwrap(), "honest");
    }
}

#[test]
fn what_is_not_a_toolchain_is_refused_and_leaves_nothing() {
    let test_box = TestBox::without_toolchain("");
    assert!(test_box.log().contains("shippyctl toolchain add"));
    let add = |path: &Path| test_box.ctl_command(&["toolchain", "add"]).arg(path).output().unwrap();
    let source = sysroot(&test_box);
    assert_exit(&add(&source.join("bin")), 1, "is not a sysroot");
    symlink("..", source.join("lib/rustlib/up")).unwrap();
    assert_exit(&add(&source), 1, "links to a folder that contains it");
    eventually("nothing is left", || entries(&test_box) == 0);
}

#[test]
fn a_toolchains_files_stay_inside_its_folder() {
    use std::os::fd::AsFd;

    let test_box = TestBox::without_toolchain("");
    let caller = super::caller::Caller::of(&test_box);
    let file = fs::File::open(test_box.scratch("config.toml")).unwrap();
    for path in ["lib/../../escaped", "/escaped", "toolchain.json"] {
        let (_, mut passed): (serde_json::Value, _) =
            caller.channel.call(&json!({"type": "add_toolchain"}), &[]).unwrap();
        let store = shippy_wire::blocking::Channel::from_fd(passed.remove(0)).unwrap();
        let (answer, _) =
            store.call(&json!({"type": "file", "path": path}), &[file.as_fd()]).unwrap();
        super::caller::assert_error(&answer, "is not in a sysroot's");
    }
    caller.fail(json!({"type": "remove_toolchain", "id": "../store"}), "there is no toolchain");
    assert_eq!(entries(&test_box), 0);
}
