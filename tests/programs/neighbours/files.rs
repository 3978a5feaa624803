//! Outputs are the files that cargo would leave, and each checkout's are its own.

use std::fs;

use crate::harness::build::Build;
use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, TestBox, has_tool};

const RUN: &str = "build-script-run";

fn shell(w: &Checkout, line: &str) -> String {
    let done = w.command("sh").args(["-ec", line]).output().unwrap();
    assert!(done.status.success(), "{line}: {done:?}");
    String::from_utf8(done.stdout).unwrap()
}

/// A checkout whose build script runs these commands in its output folder, with its package as `$1`.
fn with_script(commands: &str) -> Checkout {
    let w = Checkout::new();
    w.script(&format!(
        r#"run(&["sh", "-ec", {:?}, "sh", package.to_str().unwrap()]);"#,
        format!("cd \"$OUT_DIR\"\n{commands}")
    ));
    w.write("data/table", "rows");
    w.prints("1");
    w
}

/// Each file and folder that cargo makes too, with its mode.
fn modes(w: &Checkout) -> String {
    let not_cargos = "-name incremental -o -name 'shippy*' -o -name '*.o'";
    let found = format!("find target/debug \\( {not_cargos} \\) -prune -o -printf '%m %p\\n'");
    shell(w, &format!("all=$({found}) && echo \"$all\" | sort"))
}

/// From an empty target directory, shippy leaves the modes that cargo does.
#[track_caller]
fn same_modes(w: &Checkout) -> Build {
    let clean = || shell(w, "chmod -R u+w target 2>/dev/null || :; rm -rf target");
    clean();
    assert!(w.cargo("build").status.success());
    let expected = modes(w);
    clean();
    let build = w.shippy("build");
    assert_eq!(modes(w), expected, "shippy (left) differs from cargo: {:#?}", build.units);
    build
}

/// A copy whose sources have the modes that a user with this umask gets from git.
fn cloned_under(w: &Checkout, umask: u32) -> Checkout {
    let copy = w.copy().with_umask(umask);
    shell(&copy, "chmod -R u+w,go= . && chmod -R +rwX .");
    copy
}

/// Every usual way to give an output a mode, but those that leave it to its owner alone.
const CHOICES: &str = r#"
    echo > plain; mkdir folder
    echo > fixed; chmod 644 fixed
    echo > sealed; chmod 444 sealed
    echo > unwritable; chmod a-w unwritable
    echo > program; chmod +x program
    echo > program-for-all; chmod a+x program-for-all
    mkdir -m 755 fixed-folder
    mkdir -p sealed-folder/inner; echo > sealed-folder/inner/file; chmod -R a-w sealed-folder
    cp "$1/data/table" masked-copy
    cp -p "$1/data/table" copy
    cp -p "$1/data/table" changed-copy; chmod u+w changed-copy; echo more >> changed-copy
    cp -R "$1/data" masked-tree
    cp -pR "$1/data" tree"#;

#[test]
fn a_hit_has_the_modes_that_cargo_leaves_whoever_made_the_result() {
    for maker in [0o022, 0o077] {
        let w = with_script(CHOICES);
        w.library("");
        same_modes(&cloned_under(&w, maker)).assert_all("ran");
        for user in [0o002, 0o027, maker ^ 0o055] {
            same_modes(&cloned_under(&w, user)).assert_all("local");
        }
    }
}

#[test]
fn a_user_with_a_strict_umask_shares_and_is_served() {
    let (w, test_box) = (with_script(CHOICES), TestBox::start());
    cloned_under(&w, 0o077).using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    let reader = test_box.untrusted("laptop");
    for umask in [0o002, 0o077] {
        same_modes(&cloned_under(&w, umask).using(&test_box, &reader)).assert_all("box");
    }
}

#[test]
fn a_copy_has_the_mode_that_its_source_has_now() {
    let w = with_script("");
    w.script(r#"fs::copy("data/table", format!("{out}/table")).unwrap();"#);
    w.build();
    for mode in ["444", "660"] {
        shell(&w, &format!("chmod {mode} data/table"));
        same_modes(&w).assert_all("local");
    }
}

#[test]
fn a_copy_in_a_result_that_is_bound_to_its_paths_is_not_taken_for_private() {
    let w = cloned_under(&with_script(r#"pwd > place; cp -p "$1/data/table" ."#), 0o077);
    let reason = w.build().unit("app", RUN).reason.clone();
    assert!(reason.contains("only at that path") && !reason.contains("its owner"), "{reason}");
    same_modes(&w).assert_all("local");
}

#[test]
fn a_mode_from_one_of_two_like_sources_is_not_guessed() {
    let w = with_script(r#"cat "$1/data/other" > /dev/null; cp -p "$1/data/table" copy"#);
    w.write("data/other", "rows");
    w.build();
    shell(&w, "chmod 640 data/table");
    assert_eq!(same_modes(&w).unit("app", RUN).outcome, "ran");
}

#[test]
fn whether_a_copy_follows_the_umask_is_not_guessed() {
    let w = with_script(r#"cp "$1/data/table" copy"#);
    cloned_under(&w, 0o077).build();
    assert_eq!(
        same_modes(&cloned_under(&w, 0o022).with_umask(0o077)).unit("app", RUN).outcome,
        "ran"
    );
}

#[test]
fn a_result_that_depends_on_a_read_only_source_is_keyed_on_that() {
    let asks = r#"fs::metadata(package.join("data")).unwrap().permissions().readonly()"#;
    for gives in [Checkout::script_gives, Checkout::macro_gives] {
        let w = Checkout::new();
        w.write("data", "rows");
        gives(&w, asks);
        w.build();
        shell(&w, "chmod a-w data");
        w.same();
        w.copy().hits();
        shell(&w, "chmod u+w data");
        w.copy().hits();
    }
}

#[test]
fn a_script_that_writes_to_its_copy_of_a_source_is_published() {
    let (w, test_box) =
        (with_script(r#"cp -p "$1/data/table" .; echo >> table"#), TestBox::start());
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    let second = cloned_under(&w, 0o002).using(&test_box, &test_box.untrusted("laptop"));
    same_modes(&second).assert_all("box");
}

#[test]
fn an_output_for_its_owner_alone_keeps_its_mode_and_stays_on_the_machine() {
    let test_box = TestBox::start();
    let token = test_box.trusted("main");
    for (umask, commands) in [
        (0o022, "chmod 600 key"),
        (0o077, "chmod 600 key"),
        (0o022, "mkdir -m 700 keys; mv key keys"),
        (0o022, "chmod 700 ."),
        (0o022, "(umask 077; cat key > other); rm key"),
    ] {
        let w = with_script(&format!("echo hidden | tr a-z A-Z > key; {commands}"));
        let w = w.using(&test_box, &token);
        let build = w.with_umask(umask).build();
        build.assert_reason("app", RUN, "it stays on this machine: only its owner may read");
        build.assert_reason("app", "binary", "it stays on this machine");
        assert!(!test_box.holds("HIDDEN"), "{commands}");
        same_modes(&w.copy().with_umask(0o002)).assert_all("local");
    }
}

#[test]
fn a_costly_script_under_a_strict_umask_is_shared_only_if_it_hid_nothing() {
    let test_box = TestBox::start();
    let token = test_box.trusted("main");
    for (commands, is_shared) in [("chmod 600 key", false), ("", true)] {
        let w = with_script(&format!("sleep 3.1; echo hidden | tr a-z A-Z > key; {commands}"));
        w.using(&test_box, &token).with_umask(0o077).build();
        assert_eq!(test_box.holds("HIDDEN"), is_shared);
    }
}

#[test]
fn a_result_that_awaits_its_second_run_serves_only_under_its_umask() {
    let w = with_script("");
    w.script(
        r#"std::thread::sleep(std::time::Duration::from_millis(3100));
        let mode = std::os::unix::fs::PermissionsExt::from_mode(0o644);
        fs::File::create(format!("{out}/fixed")).unwrap().set_permissions(mode).unwrap();"#,
    );
    w.with_umask(0o022).build().assert_reason("app", RUN, "only after a second run");
    w.with_umask(0o022).build().assert_all("local");
    w.with_umask(0o027).build();
    assert_eq!(shell(&w, "find target -name fixed -printf %m"), "644");
}

#[test]
fn a_setuid_output_is_never_stored() {
    let w = with_script("echo > program; chmod 4755 program");
    w.build();
    same_modes(&w).assert_reason("app", RUN, "not stored: its output \"program\" is setuid");
}

#[test]
fn a_cargo_that_is_started_under_another_umask_gets_that_umasks_modes() {
    let w = Checkout::new().with_umask(0o022);
    w.library("");
    w.prints("1");
    w.build();
    w.clean();
    let tools = w.scratch("tools");
    w.write_program(tools.join("cargo-strictly"), "#!/bin/sh\numask 077\nexec cargo build\n");
    let through_a_tool = w.with_path_first(&tools);
    through_a_tool.attempt_by(through_a_tool.command(SHIPPY), "strictly").assert_all("local");
    assert_eq!(shell(&w, "find target/debug -type f -perm /077"), "");
}

/// A library and a script, which are the outputs that can be links.
fn with_linked_outputs() -> Checkout {
    let w = Checkout::new();
    w.library("pub fn get() -> u8 { 1 }");
    w.script("");
    w.prints("dep::get()");
    w
}

#[test]
fn touching_changing_or_editing_one_checkouts_outputs_changes_no_others() {
    let first = with_linked_outputs();
    first.build();
    let others = [first.copy(), first.copy()];
    others.iter().for_each(|other| other.build().assert_all("local"));
    let state = |w: &Checkout| {
        shell(w, "all=$(find target -type f -printf '%m %T@ %s %p\\n') && echo \"$all\" | sort")
    };
    let spoil =
        "find target -type f -exec touch {} + -exec chmod 707 {} + -exec truncate -s +1 {} +";
    let before = others.each_ref().map(state);
    shell(&first, spoil);
    assert_eq!(others.each_ref().map(state), before);
    shell(&others[0], spoil);
    assert_eq!(state(&others[1]), before[1]);
    first.copy().same();
}

#[test]
fn what_a_removed_checkout_did_to_its_outputs_does_not_reach_the_next() {
    let first = with_linked_outputs();
    first.build();
    shell(&first, "find target -type f -exec touch -d tomorrow {} + -exec chmod 707 {} +");
    first.clean();
    let second = first.copy().with_umask(0o027);
    same_modes(&second).assert_all("local");
    assert_eq!(shell(&second, "find target -type f -newermt '1 hour'"), "");
    assert_ne!(shell(&second, "find target -name '*.rlib' -links 2"), "", "nothing was linked");
    second.settles();
}

#[test]
fn touching_one_target_directory_makes_nothing_stale_look_fresh_in_another() {
    let w = Checkout::new();
    w.script(
        r#"println!("cargo:rerun-if-changed=name\ncargo:rustc-env=NAME={}", fs::read_to_string("name").unwrap());"#,
    );
    w.write("src/lib.rs", r#"pub fn name() -> &'static str { env!("NAME") }"#);
    w.write("name", "before");
    w.prints("app::name()");
    let other = w.copy();
    w.build();
    other.build().assert_all("local");
    other.write("name", "after");
    other.shippy("check");
    shell(&w, "find target -type f -exec touch -d '1 minute' {} +");
    assert_eq!(other.shippy("run").stdout(), "\"after\"\n");
}

#[test]
fn an_edited_script_finds_its_earlier_work_and_is_not_stored() {
    if !has_tool("make") {
        return;
    }
    let w = Checkout::new();
    let rule = "$(OUT_DIR)/%: %\n\t@cp $< $@ && echo cargo:warning=made $<\n";
    w.write("parts/Makefile", format!("all: $(OUT_DIR)/one $(OUT_DIR)/two\n{rule}"));
    w.write("parts/one", "1");
    w.write("parts/two", "2");
    w.script(r#"println!("cargo:rerun-if-changed=parts\n{}", run(&["make", "-sC", "parts"]));"#);
    w.prints(r#"include_str!(concat!(env!("OUT_DIR"), "/one"))"#);
    w.build();
    let restored = w.copy();
    restored.build().assert_all("local");
    for edited in [&w, &restored] {
        edited.write("parts/one", "3");
        let build = edited.shippy("run");
        let said = build.stderr();
        assert!(said.contains("made one") && !said.contains("made two"), "{said}");
        assert_eq!(build.stdout(), "\"3\"\n");
        build.assert_reason("app", RUN, "it was edited");
    }
    assert_eq!(w.copy().same().unit("app", RUN).outcome, "ran");
    w.write("parts/one", "1");
    assert_eq!(w.shippy("build").unit("app", RUN).outcome, "local");
}

#[test]
fn only_the_users_own_scripts_keep_their_output_folders() {
    let w = Checkout::new();
    let w = w.with("CARGO_HOME", w.scratch("cargo"));
    let script = r#"fn main() {
        println!("cargo:rerun-if-env-changed=FLAVOUR");
        let name = std::env::var("FLAVOUR").unwrap();
        std::fs::write(format!("{}/{name}", std::env::var("OUT_DIR").unwrap()), "").unwrap();
    }"#;
    w.write(w.scratch("repositories/far/build.rs"), script);
    let far = w.git_package("far", "");
    w.write(w.scratch("repositories/beside/build.rs"), script);
    w.git_package("beside", "");
    let beside = w.scratch("repositories/beside");
    w.package("app", &[], &format!("[dependencies]\nfar.git = '{far}'\nbeside.path = {beside:?}"));
    w.prints("1");
    w.with("FLAVOUR", "sweet").build();
    let again = w.with("FLAVOUR", "sour").shippy("build");
    again.assert_reason("beside", RUN, "it was edited");
    assert_eq!(shell(&w, "find target -name sweet -path '*beside*' -printf %f"), "sweet");
    assert_eq!(w.copy().with("FLAVOUR", "sour").build().unit("far", RUN).outcome, "local");
}

#[test]
fn a_hit_that_has_lost_a_file_leaves_an_edited_scripts_folder_alone() {
    let w = with_script(r#"cat "$1/data/table" >> made"#);
    w.build();
    w.write("data/table", "columns");
    w.build();
    let lost = shippy_unit::Digest::of_bytes(b"rows");
    fs::remove_file(w.scratch(&format!("store/v1/blobs/{lost}"))).unwrap();
    w.write("data/table", "rows");
    w.shippy("build");
    assert_eq!(shell(&w, "cat $(find target -name made)"), "columnsrows");
}
