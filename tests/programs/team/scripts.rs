//! What common build scripts and macros do, and what that costs their dependents.

use super::{SECRET, ci, stranger, with_git_configuration};
use crate::harness::{Checkout, TestBox};

fn asking_git(arguments: &str) -> Checkout {
    let w = Checkout::new();
    w.script_gives(&format!(r#"run(&["sh", "-c", "git {arguments}"])"#));
    w.write(".gitignore", "target\n");
    w.sh("cargo generate-lockfile -q; git init -q; commit");
    w
}

#[test]
fn a_script_that_stamps_the_commit_runs_again_and_its_program_hits() {
    let test_box = TestBox::start();
    for arguments in [
        "rev-parse HEAD",
        "describe --always --dirty",
        "status --porcelain; git log -1 --format=%H%cI",
    ] {
        let w = asking_git(arguments);
        let other = w.copy();
        for (it, name) in [(&w, SECRET), (&other, "another")] {
            it.sh(&format!("git remote add origin https://{name}@git.example/app; touch build.rs"));
        }
        let first =
            stranger(&with_git_configuration(&w, &format!("[user]\nname = {SECRET}\n")), &test_box)
                .build();
        test_box.wait();
        let build =
            stranger(&with_git_configuration(&other, "[pull]\nrebase = true\n"), &test_box).same();
        assert_eq!(build.unit("app", "binary").outcome, "box", "{:#?}", first.units);
    }
    assert!(!test_box.holds(SECRET));
}

#[test]
fn what_a_script_takes_from_gits_configuration_or_another_private_file_stays_home() {
    let test_box = TestBox::start();
    for arguments in
        ["config user.name || true", "remote get-url origin || true", "config -f $NOTES user.name"]
    {
        let w = asking_git(arguments);
        w.sh(&format!("git remote add origin https://{SECRET}@git.example/app"));
        let text = format!("[user]\nname = {SECRET}\n");
        let w = with_git_configuration(&w, &text).with("NOTES", w.write(w.scratch("notes"), &text));
        ci(&w, &test_box).same().assert_reason("app", "binary", "stays on this machine");
        assert!(w.app_prints().contains(SECRET));
    }
    assert!(!test_box.holds(SECRET));
}

#[test]
fn a_script_that_reads_gits_configuration_itself_shares_only_what_does_not_hold_it() {
    let test_box = TestBox::start();
    for (value, is_shared) in [("1", true), ("text", false)] {
        let w = Checkout::new();
        w.script_gives(&format!(
            r#"{{
            let text = fs::read_to_string(env::var("HOME").unwrap() + "/.gitconfig");
            let text = text.unwrap_or_default();
            let package = env::var("CARGO_MANIFEST_DIR").unwrap();
            fs::write(env::var("OUT_DIR").unwrap() + "/unused", package + &text).unwrap();
            {value}
        }}"#
        ));
        let other = w.copy();
        let w = with_git_configuration(&w, &format!("[user]\nname = {SECRET}\n"));
        stranger(&w, &test_box).build();
        test_box.wait();
        let build = stranger(&with_git_configuration(&other, "[pull]\n"), &test_box).same();
        assert_eq!(build.unit("app", "binary").outcome == "box", is_shared);
    }
    assert!(!test_box.holds(SECRET));
}

#[test]
fn a_script_that_finds_gits_configuration_in_another_private_file_stays_home() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    let text = format!("[user]\nname = {SECRET}\n");
    let spare = w.write(w.scratch("spare"), &text);
    w.script_gives(&format!(
        r#"fs::read_to_string(env::var("HOME").unwrap() + "/.gitconfig")
            .or_else(|_| fs::read_to_string({spare:?})).unwrap()"#
    ));
    let build = stranger(&with_git_configuration(&w, &text), &test_box).same();
    build.assert_reason("app", "binary", "stays on this machine");
    test_box.wait();
    assert!(!test_box.holds(SECRET));
}

#[test]
fn a_macro_that_asks_cargo_for_its_workspace_shares_whatever_gits_configuration() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.macro_gives(
        r#"{
        let cargo = env::var("CARGO").unwrap();
        let manifest = run(&[&cargo, "locate-project", "--workspace", "--message-format=plain"]);
        fs::read_to_string(manifest).unwrap().len()
    }"#,
    );
    let w = with_git_configuration(&w, "[user]\nname = Someone\n");
    stranger(&w, &test_box).build();
    test_box.wait();
    stranger(&w.copy(), &test_box).same().assert_all("box");
}

/// A user's configuration that includes another file.
fn with_included_git_configuration(w: &Checkout, text: &str) -> Checkout {
    let included = w.write(w.scratch(&format!("included-{}", fastrand::u32(..))), text);
    with_git_configuration(w, &format!("[include]\npath = {}\n", included.display()))
}

#[test]
fn a_macro_and_a_script_whose_git_finds_no_repository_share_whatever_its_configuration() {
    let test_box = TestBox::start();
    let asks = r#"run(&["sh", "-c", "git -C . describe --always 2> /dev/null || echo none"])"#;
    for give in [Checkout::macro_gives, Checkout::script_gives] {
        let w = Checkout::new();
        give(&w, asks);
        let secret = format!("[user]\nname = {SECRET}\n");
        stranger(&with_included_git_configuration(&w, &secret), &test_box).build();
        test_box.wait();
        let other = with_git_configuration(&w.copy(), "[core]\nabbrev = 20\n");
        stranger(&other, &test_box).same().assert_all("box");
    }
    assert!(!test_box.holds(SECRET));
}

#[test]
fn a_macro_that_starts_only_git_is_keyed_only_on_the_variables_that_git_reads() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.macro_gives(r#"("git_version", std::process::Command::new("git").arg("describe").output().unwrap().status)"#);
    stranger(&w.with("GIT_ASKPASS", "an-editors"), &test_box).build();
    test_box.wait();
    stranger(&w.copy().with("GIT_EDITOR", "another"), &test_box).same().assert_all("box");
    let elsewhere = stranger(&w.copy().with("GIT_DIR", "elsewhere"), &test_box);
    assert_eq!(elsewhere.same().unit("app", "binary").outcome, "ran");
}

#[test]
fn what_a_git_without_a_repository_says_of_its_configuration_is_not_stored() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.script_gives(r#"run(&["sh", "-c", "git describe 2>&1 || true"])"#);
    let malformed = w.write(w.scratch(SECRET), "malformed!");
    w.write(
        w.scratch("settings/git/config"),
        format!("[include]\npath = {}\n", malformed.display()),
    );
    let w = w.with("XDG_CONFIG_HOME", w.scratch("settings"));
    ci(&w, &test_box).same().assert_reason("app", "build-script-run", "a second run differed");
    assert!(w.app_prints().contains(SECRET) && !test_box.holds(SECRET));
}

#[test]
fn gits_message_about_a_missing_repository_does_not_reach_a_user_whose_git_says_another() {
    let w = Checkout::new();
    w.script_gives(r#"run(&["sh", "-c", "git describe 2>&1 || true"])"#);
    w.same();
    with_git_configuration(&w.copy(), "malformed!").same();
}

#[test]
fn a_macro_whose_git_finds_a_repository_or_needs_none_obeys_its_configuration() {
    for (prepare, command) in
        [("git init -q; commit", "describe --always"), ("true", "config core.abbrev || true")]
    {
        let w = Checkout::new();
        w.macro_gives(&format!(r#"run(&["sh", "-c", "git {command}"])"#));
        w.write(".gitignore", "target\n");
        w.sh(&format!("cargo generate-lockfile -q; {prepare}"));
        let included = w.scratch("included");
        let w = with_git_configuration(&w, &format!("[include]\npath = {}\n", included.display()));
        let printed = ["", "abbrev = 20"].map(|setting| {
            w.write(&included, format!("[core]\n{setting}\n"));
            w.sh("rm -rf target");
            w.same();
            w.app_prints()
        });
        assert_ne!(printed[0], printed[1]);
    }
}

#[test]
fn a_script_may_make_and_remove_a_scratch_file_in_its_package() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.script_gives(r#"{
        let made = fs::create_dir("scratch").is_ok();
        if made { fs::write("scratch/probe", "").unwrap(); fs::remove_dir_all("scratch").unwrap(); }
        let line = "echo | $RUSTC --crate-type=rlib --emit=metadata -o - - > /dev/null && echo works";
        (made, run(&["sh", "-c", line]))
    }"#);
    stranger(&w, &test_box).build();
    test_box.wait();
    let other = stranger(&w.copy(), &test_box);
    other.same().assert_all("box");
    assert!(other.app_prints().contains("true"));

    other.write("scratch/mine", "");
    assert_eq!(other.same().unit("app", "build-script-run").outcome, "ran");
    w.script(r#"fs::write("left", "").unwrap()"#);
    w.prints("1");
    w.build().assert_reason("app", "build-script-run", "outside its outputs");
}

/// As autoconf's does, its log has the time, and it looks at the machine's memory.
fn configuring(result: &str) -> Checkout {
    let w = Checkout::new();
    w.write("configure", format!("cd $OUT_DIR; date +%s%N > config.log; cat /proc/meminfo > /dev/null; echo {result} > value"));
    w.script(r#"run(&["sh", "configure"]);"#);
    w.prints(r#"include_str!(concat!(env!("OUT_DIR"), "/value"))"#);
    w
}

#[test]
fn a_script_that_must_run_again_costs_its_dependents_nothing() {
    let test_box = TestBox::start();
    for (number, log) in
        ["date +%s%N > config.log;", "cat /proc/meminfo > /dev/null;", "#"].into_iter().enumerate()
    {
        let w = configuring(&number.to_string());
        w.sh(&format!("sed -i 's|{log}||' configure"));
        stranger(&w, &test_box).build().assert_reason("app", "build-script-run", "not stored");
        test_box.wait();
        let build = stranger(&w.copy(), &test_box).same();
        assert_eq!(
            [
                &*build.unit("app", "build-script-run").outcome,
                &*build.unit("app", "binary").outcome
            ],
            ["ran", "box"]
        );
    }
}

#[test]
fn a_log_that_names_the_home_keeps_home_only_what_is_built_on_that_log() {
    let test_box = TestBox::start();
    let fails_a_second_run = format!("test $(id -u) = {} || exit 1", nix::unistd::geteuid());
    for (first, result, expected) in [
        ("sleep 4", "1", "box"),
        ("sleep 4", "$HOME", "ran"),
        ("true", "$(basename $HOME)", "ran"),
        (&fails_a_second_run, "$(basename $HOME)", "ran"),
    ] {
        let w = configuring(result);
        w.sh(&format!("sed -i 's/date +%s%N/{first}; echo $HOME/' configure"));
        let home = w.scratch("a-users-own-home");
        std::fs::create_dir(&home).unwrap();
        let w = w.with("HOME", &home);
        stranger(&w, &test_box).build().assert_reason("app", "build-script-run", "not stored");
        test_box.wait();
        assert_eq!(stranger(&w.copy(), &test_box).build().unit("app", "binary").outcome, expected);
    }
    assert!(!test_box.holds("a-users-own-home"));
}

#[test]
fn a_file_that_a_second_run_did_not_reproduce_or_a_private_read_keeps_dependents_home() {
    let test_box = TestBox::start();
    for result in ["$(env | grep -o 'a-value-.*leave')", "$(cat $NOTES)"] {
        let w = configuring(result);
        let w = w.with("UNNAMED", SECRET).with("NOTES", w.write(w.scratch("notes"), SECRET));
        ci(&w, &test_box).build().assert_reason("app", "binary", "stays on this machine");
        assert!(w.app_prints().contains(SECRET));
    }
    assert!(!test_box.holds(SECRET));
}

#[test]
fn git_configuration_that_holds_for_one_folder_is_obeyed_there() {
    let w = asking_git("rev-parse --short HEAD");
    let included = w.write(w.scratch("included"), "[core]\nabbrev = 16\n");
    let w = with_git_configuration(
        &w,
        &format!("[includeIf \"gitdir:**/work/**\"]\npath = {}\n", included.display()),
    );
    w.same();
    w.copy_to("work/app").same();
}

#[test]
fn an_answer_from_a_stale_index_is_not_stored_under_the_refreshed_one() {
    let w = asking_git("diff-index --quiet HEAD || echo dirty; git describe --always --dirty");
    w.sh("touch -d 2001-01-01 Cargo.toml");
    w.build();
    assert!(w.app_prints().contains("dirty"));
    w.same();
}
