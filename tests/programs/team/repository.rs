//! A workspace that is one folder of a git repository.

use super::{SECRET, ci, stranger};
use crate::harness::{Checkout, TestBox};

/// The repository, whose workspace is in `rust`.
fn repository() -> Checkout {
    let top = Checkout::new();
    top.sh("mkdir rust; mv Cargo.toml rust; git init -q");
    top.write(".gitignore", "target\n*.secret\n");
    top.write("proto/api.proto", "message Empty {}");
    top
}

#[test]
fn units_that_read_tracked_files_beside_the_workspace_share() {
    let (top, test_box) = (repository(), TestBox::start());
    let w = top.within("rust");
    w.script_gives(r#"(fs::read_dir("../proto").unwrap().count(), fs::read("../proto/api.proto").unwrap().len())"#);
    w.prints(r#"(env!("GOT"), include_str!("../../proto/api.proto"), file!())"#);
    top.sh("commit");
    let other = top.copy().within("rust");
    stranger(&w, &test_box).build();
    test_box.wait();
    stranger(&other, &test_box).same().assert_all("box");

    // A debugger that starts in the workspace finds the source.
    other.sh("test -f $(grep -aom1 '/proc/thread-self/cwd/../rust' target/debug/app | head -1)/src/main.rs");
    other.write("../proto/api.proto", "message Other {}");
    assert_eq!(stranger(&other, &test_box).same().unit("app", "binary").outcome, "ran");
}

#[test]
fn a_package_beside_the_workspace_shares_with_its_dependents() {
    let (top, test_box) = (repository(), TestBox::start());
    let w = top.within("rust");
    top.package("dep", &[], "");
    top.write("dep/src/lib.rs", r#"pub const API: &str = include_str!("../../proto/api.proto");"#);
    w.package("app", &[], "[dependencies]\ndep.path = '../dep'");
    w.prints("dep::API");
    top.sh("commit");
    stranger(&w, &test_box).build();
    test_box.wait();
    stranger(&w, &test_box).same().assert_all("box");
}

#[test]
fn what_git_does_not_track_beside_the_workspace_stays_home() {
    let test_box = TestBox::start();
    let (listing, stat) = (
        r#"fs::read_dir("../proto").unwrap().count()"#,
        r#"fs::metadata("../notes").unwrap().len()"#,
    );
    for (expression, file) in [
        (r#"fs::read_to_string("../notes").unwrap()"#, "notes"),
        (r#"fs::read_to_string("../my.secret").unwrap()"#, "my.secret"),
        (stat, "notes"),
        (listing, &format!("proto/{SECRET}")),
    ] {
        let top = repository();
        let w = top.within("rust");
        w.script_gives(expression);
        top.sh("commit");
        top.write(file, SECRET);
        let build = ci(&w, &test_box).build();
        build.assert_reason("app", "build-script-run", "not tracked by git");
        build.assert_reason("app", "binary", "stays on this machine");
    }
    assert!(!test_box.holds(SECRET));
}

#[test]
fn a_workspace_that_the_repository_does_not_track_gains_none_of_its_files() {
    let (top, test_box) = (repository(), TestBox::start());
    top.write("proto/api.proto", SECRET);
    top.sh("commit; git rm -q --cached rust/Cargo.toml");
    let w = top.within("rust");
    w.prints(r#"include_str!("../../proto/api.proto")"#);
    stranger(&w, &test_box).build().assert_reason("app", "binary", "outside the checkout");
    assert!(!test_box.holds(SECRET));
}
