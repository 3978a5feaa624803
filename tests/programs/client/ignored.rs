//! A file that git ignores stays on the machine, with all that is built from it.

use std::fs;

use crate::harness::{Checkout, TestBox, is_root};

const SECRET: &str = "a-value-that-must-not-leave";

/// A repository whose library includes this file, which it does not track.
fn including(path: &str, text: &str) -> Checkout {
    let w = Checkout::new();
    w.library(&format!("pub const TEXT: &str = include_str!({:?});", format!("../../{path}")));
    w.prints("dep::TEXT");
    w.write(".gitignore", "/target\r\n\r\n*.secret\r\n");
    w.sh("git init -q; commit");
    w.write(path, text);
    w
}

#[track_caller]
fn assert_stays(w: &Checkout, test_box: &TestBox, token: &str, why: &str) {
    let build = w.using(test_box, token).build();
    assert!(!test_box.holds(SECRET));
    build.assert_reason("dep", "library", why);
    build.assert_reason("app", "binary", "stays on this machine: it is built from libdep");
}

#[test]
fn a_unit_that_read_an_ignored_file_stays_and_so_do_its_dependents() {
    let test_box = TestBox::start();
    for token in [test_box.trusted("main"), test_box.untrusted("laptop")] {
        let w = including("my.secret", SECRET);
        assert_stays(&w, &test_box, &token, "it read my.secret, which git ignores");
        // What was stored without a box is not sent later either.
        w.build();
        let later = w.with("SHIPPY_SERVER", test_box.url()).with("SHIPPY_TOKEN", token);
        later.build().assert_all("local");
    }
    assert_eq!(test_box.status()["blobs"], 0);
}

#[test]
fn an_ignored_file_is_not_sent_for_a_run_on_the_box() {
    let test_box = TestBox::start();
    let w = including("my.secret", "first").with("SHIPPY_EXEC", "always");
    let w = w.using(&test_box, &test_box.untrusted("laptop"));
    w.build();
    w.write("my.secret", SECRET);
    w.build().assert_reason(
        "dep",
        "library",
        "did not run on the box: it read my.secret, which git",
    );
    assert!(!test_box.holds(SECRET));
}

#[test]
fn every_way_in_which_git_ignores_a_file_counts() {
    let test_box = TestBox::start();
    let token = test_box.untrusted("laptop");
    let submodule = "cd sub; git init -q; echo /data > .gitignore; commit; cd ..; commit";
    for (path, script) in [
        ("data", "echo data >> .git/info/exclude"),
        ("data", "mkdir -p $XDG_CONFIG_HOME/git; echo data > $XDG_CONFIG_HOME/git/ignore"),
        ("data", "echo data > ../list; git config core.excludesFile $PWD/../list"),
        ("data", "ln -s data link; echo data >> .gitignore; sed -i s/data/link/ dep/src/lib.rs"),
        ("sub/data", submodule),
        ("sub/data", "echo /sub/ >> .gitignore; cd sub; git init -q; commit"),
        // The checkout is a folder of a larger repository.
        ("data", "rm -rf .git; git init -q ..; echo first/data > ../.gitignore"),
        (":(top)a[1].secret", "touch ':(top)a1.secret'; git add -f './:(top)a1.secret'"),
    ] {
        let w = including(path, SECRET);
        w.sh(script);
        assert_stays(&w, &test_box, &token, &format!("it read {path}, which git ignores"));
    }
    let mut w = including("data", "");
    w.sh("echo data >> .git/info/exclude; git worktree add -q ../second");
    w.root = w.scratch("second");
    w.write("data", SECRET);
    assert_stays(&w, &test_box, &token, "which git ignores");
}

#[test]
fn what_git_does_not_ignore_is_shared() {
    let test_box = TestBox::start();
    let token = test_box.trusted("main");
    for (number, (path, script)) in [
        ("untracked", ""),
        ("tracked.secret", "git add -f tracked.secret"),
        ("a[1].secret", "git add -f a*.secret"),
        ("my.secret", "rm -rf .git"),
        ("sub/my.secret", "cd sub; git init -q; commit; cd ..; commit"),
        // A repository around the checkout's own has no say.
        ("data", "git init -q ..; echo '*' > ../.gitignore"),
    ]
    .into_iter()
    .enumerate()
    {
        let text = format!("public text {number}");
        let w = including(path, &text);
        w.sh(script);
        let build = w.using(&test_box, &token).build();
        assert!(test_box.holds(&text) && !build.stderr().contains("git"), "{:#?}", build.units);
        w.using(&test_box, &token).build().assert_all("box");
    }
}

#[test]
fn a_repository_can_neither_steer_git_nor_have_it_run_a_program() {
    let test_box = TestBox::start();
    let w = including("data", SECRET);
    w.write(w.scratch("config/git/ignore"), "data");
    let program = format!("#!/bin/sh\ntouch {:?}\nexit 1\n", w.scratch("ran"));
    let (monitor, path) = (w.write_program("bin/git", &program), std::env::var("PATH").unwrap());
    w.sh(&format!("git config core.fsmonitor {monitor:?}; git config core.worktree $PWD/dep"));
    let variables = format!(
        "[env]\nXDG_CONFIG_HOME = '/nowhere'\nGIT_DIR = '/nowhere'\nPATH = '{}/bin:{path}'",
        w.root.display()
    );
    w.write("shippy.toml", variables);
    assert_stays(&w, &test_box, &test_box.untrusted("laptop"), "which git ignores");
    assert!(!w.scratch("ran").exists());
}

#[test]
fn git_is_asked_about_a_checkout_that_another_user_owns() {
    if !is_root() {
        return;
    }
    let (w, test_box) = (including("my.secret", SECRET), TestBox::start());
    w.sh("chown -R 54321 .");
    assert_stays(&w, &test_box, &test_box.untrusted("laptop"), "which git ignores");
}

#[test]
fn nothing_of_a_repository_is_sent_while_git_cannot_answer() {
    let test_box = TestBox::start();
    let token = test_box.untrusted("laptop");
    for (script, why) in [
        ("echo damaged > .git/index", "git says"),
        ("rm -rf .git; echo 'gitdir: /nowhere' > .git", "git says fatal"),
        ("mv .gitignore rules; ln -s rules .gitignore", "unable to access"),
        (
            "mkdir ../bin; printf '#!/bin/sh\\nkill -9 $$' > ../bin/git; chmod +x ../bin/git",
            "git ended",
        ),
        (
            "mkdir ../bin; printf '#!/bin/sh\\nexec sleep 600' > ../bin/git; chmod +x ../bin/git",
            "no answer",
        ),
    ] {
        let w = including("my.secret", SECRET);
        w.sh(script);
        let build =
            w.with_path_first(&w.scratch("bin")).using(&test_box, &token).shippy("build -p dep");
        build.assert_warns_once(why);
        build.assert_reason("dep", "library", "cannot tell which files git ignores");
    }
    let w = including("my.secret", SECRET);
    w.sh(
        "mkdir ../bin; for tool in cargo rustc; do ln -s $(rustc --print sysroot)/bin/$tool ../bin; done",
    );
    let without_git = w.with("PATH", w.scratch("bin")).using(&test_box, &token);
    without_git.shippy("build -p dep").assert_warns_once("cannot run git");
    assert_eq!(test_box.status()["blobs"], 0);
}

#[test]
fn git_runs_once_for_a_unit_that_is_about_to_be_sent_and_for_no_other() {
    let (w, test_box) = (including("data", "public"), TestBox::start());
    let (log, path) = (w.write(w.scratch("log"), ""), std::env::var("PATH").unwrap());
    w.write_program(
        w.scratch("bin/git"),
        &format!("#!/bin/sh\necho >> {log:?}\nPATH='{path}' exec git \"$@\""),
    );
    let far = w.git_package("far", "");
    w.package("app", &["dep"], &format!("[dependencies]\nfar.git = '{far}'"));
    let w = w.with_path_first(&w.scratch("bin")).with("CARGO_HOME", w.scratch("cargo"));
    let runs_after = |w: &Checkout| {
        w.build();
        fs::read(&log).unwrap().len()
    };
    let token = test_box.trusted("main");
    let (first, second) = (w.using(&test_box, &token), w.using(&test_box, &token));
    assert_eq!([&w, &first, &first, &second].map(runs_after), [0, 2, 2, 2]);
}
