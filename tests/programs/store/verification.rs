//! The box runs a claim again, and publishes only what it made itself.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use shippy_unit::{BlobId, Rooted, ToolchainId, Value};

use super::{claims, untrusted};
use crate::harness::TestBox;
use crate::harness::http::Client;
use crate::harness::unit::Unit;

/// A box, a principal that sends claims, and one that only looks for results.
fn start() -> (TestBox, Client, Client) {
    let test_box = TestBox::start();
    let [sender, other] = untrusted(&test_box, ["sender", "other"]);
    (test_box, sender, other)
}

#[test]
fn a_forged_claim_is_replaced_by_the_boxs_output_for_all_but_its_sender() {
    let (test_box, mallory, bob) = start();
    let unit = Unit::script("one", "cat data > $OUT_DIR/file").reads("source/data", "true");
    unit.clone().makes("file", "forged").makes("extra", "planted").send(&mallory);
    test_box.wait();

    let served = unit.find(&bob).unwrap();
    assert_eq!((served.text("file"), served.files.len()), ("true", 1));
    assert_eq!(unit.find(&mallory).unwrap().text("file"), "forged");
    bob.download(BlobId::of_bytes(b"forged")).refusal(404);
    assert!(test_box.log().contains("of sender for one (build script) differed: extra, file\n"));
    assert_eq!(test_box.dir().join("stage").read_dir().unwrap().count(), 0);
}

#[test]
fn a_true_claim_matches_unless_it_printed_something_else() {
    let (test_box, alice, _) = start();
    for (name, printed) in [("honest", "hello\n"), ("boastful", "cargo:rustc-cfg=evil\n")] {
        let mut unit =
            Unit::script(name, "echo hello; printf x > $OUT_DIR/file").makes("file", "x");
        unit.result.stdout = Rooted(printed.into());
        unit.send(&alice);
    }
    test_box.wait();
    assert_eq!((claims(&test_box, "matched"), claims(&test_box, "differed")), (1, 1));
    assert!(test_box.log().contains("boastful (build script) differed: its standard output"));
}

#[test]
fn the_public_key_covers_what_the_boxs_run_read_and_not_what_the_claim_said() {
    let (test_box, mallory, bob) = start();
    let unit = Unit::script("one", "cat optional > $OUT_DIR/file || echo fallback > $OUT_DIR/file");
    unit.clone().reads("source/unread", "padding").send(&mallory);
    test_box.wait();

    assert_eq!(unit.find(&bob).unwrap().text("file"), "fallback\n");
    assert!(unit.reads("source/optional", "present").find(&bob).is_none());
}

#[test]
fn a_run_is_repeated_without_a_variable_that_it_was_not_seen_to_read() {
    let (test_box, mallory, bob) = start();
    let unit =
        Unit::script("one", "printf $NAMED > $OUT_DIR/file").reads_variable("NAMED", "named");
    unit.clone().reads_variable("UNREAD", "anything").send(&mallory);
    test_box.wait();

    assert_eq!(test_box.status()["activity"]["box_runs"]["succeeded"], 2);
    assert_eq!(unit.find(&bob).unwrap().text("file"), "named");
    assert!(unit.reads_variable("NAMED", "another").find(&bob).is_none());
}

#[test]
fn a_run_that_used_a_variable_unseen_is_not_published() {
    let (test_box, mallory, _) = start();
    // The shell copies its whole environment, and no file holds this name.
    let unit = Unit::script("one", "start=SMUG; eval echo \\$${start}GLED > $OUT_DIR/file");
    unit.reads_variable("SMUGGLED", "poison").send(&mallory);
    test_box.wait();
    assert!(test_box.log().contains("failed: a second run differed"), "{}", test_box.log());
    assert_eq!(test_box.status()["public_results"], 0);
}

#[test]
fn a_claim_that_the_box_may_not_run_or_publish_fails_with_the_reason() {
    let (test_box, mallory, _) = start();
    let mut foreign = Unit::script("foreign", "");
    foreign.recipe.toolchain = ToolchainId::of_bytes(b"another compiler");
    let linker = "--crate-type lib -C linker=<~source~>/ld";
    let cases = [
        (foreign, "is not installed"),
        (Unit::compilation("linker", linker, ""), "neither a bare name nor a system path"),
        (
            Unit::compilation("native", "--crate-type lib -Ctarget-cpu=native", ""),
            r#""processor:" cannot be keyed"#,
        ),
        (Unit::script("broken", "echo oops >&2; exit 3"), "oops"),
        (Unit::script("bound", "echo $OUT_DIR > $OUT_DIR/file"), "where the target folder is"),
        (Unit::script("nosy", "cat /etc/passwd > $OUT_DIR/file"), "outside the checkout"),
        (Unit::script("link", "").finds("path:source/a", Value::Link(Rooted("".into()))), "stage"),
    ];
    cases.iter().for_each(|(unit, _)| drop(unit.send(&mallory)));
    test_box.wait();

    let log = test_box.log();
    for (unit, reason) in &cases {
        let name = format!(" for {} (", unit.offer().recipe.package());
        let line = log.lines().find(|line| line.contains(&name)).unwrap();
        assert!(line.contains("failed: ") && line.contains(reason), "{line}");
        assert!(mallory.fetch(unit.key()).is_some());
    }
    assert_eq!(claims(&test_box, "failed"), cases.len() as u64);
    assert_eq!(test_box.status()["public_results"], 0);
}

#[test]
fn a_staged_link_leads_to_the_runs_own_files() {
    let (test_box, alice, bob) = start();
    let unit = Unit::script("one", "cat link > $OUT_DIR/file")
        .reads("source/real", "linked")
        .finds("path:source/link", Value::Link(Rooted("<~source~>/real".into())));
    unit.send(&alice);
    test_box.wait();
    assert_eq!(unit.find(&bob).unwrap().text("file"), "linked");
}

#[test]
fn dependents_of_a_forged_library_are_built_on_the_boxs_version() {
    let (test_box, mallory, bob) = start();
    let (rlib, wrapper_rlib) = ("target/deps/libanswer.rlib", "target/deps/libwrapper.rlib");
    let library = Unit::compilation("answer", "--crate-type lib", "pub fn get() -> u8 { 42 }");
    let wrapper = |answer: &[u8]| {
        let arguments =
            "--edition 2021 --crate-type lib --extern answer=<~target~>/deps/libanswer.rlib";
        Unit::compilation("wrapper", arguments, "pub use answer::get;").depends_on(rlib, answer)
    };
    let program = |answer: &[u8], wrapper: &[u8]| {
        let arguments = "--extern wrapper=<~target~>/deps/libwrapper.rlib";
        Unit::compilation("ask", arguments, r#"fn main() { print!("{}", wrapper::get()) }"#)
            .depends_on(wrapper_rlib, wrapper)
            .reads(rlib, answer)
    };
    library.clone().makes("libanswer.rlib", "forged 1").send(&mallory);
    wrapper(b"forged 1").makes("libwrapper.rlib", "forged 2").send(&mallory);
    program(b"forged 1", b"forged 2").makes("ask", "forged 3").send(&mallory);
    test_box.wait();

    let answer = &library.find(&bob).unwrap().files["libanswer.rlib"];
    let wrapper = &wrapper(answer).find(&bob).unwrap().files["libwrapper.rlib"];
    let path = test_box.scratch("ask");
    fs::write(&path, &program(answer, wrapper).find(&bob).unwrap().files["ask"]).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    // Another test's fork may hold the file open for a moment.
    crate::harness::eventually("it can start", || Command::new(&path).output().is_ok());
    assert_eq!(Command::new(path).output().unwrap().stdout, b"42");
}

const FIRST: &str = "cd $OUT_DIR; printf true > a; mkdir inner; printf more > inner/b";
const SECOND: &str =
    "cd $OUT_DIR/../../first/out; cat a inner/b > $OUT_DIR/file; test ! -e planted";

#[test]
fn a_forged_scripts_whole_folder_is_replaced_for_its_dependents() {
    let (test_box, mallory, bob) = start();
    Unit::script("first", FIRST).makes("a", "forged").makes("planted", "").send(&mallory);
    let second = |a| Unit::script("second", SECOND).reads("target/first/out/a", a);
    second("forged").reads("target/first/out/planted", "").send(&mallory);
    test_box.wait();

    let honest = second("true").reads("target/first/out/inner/b", "more");
    assert_eq!(honest.find(&bob).unwrap().text("file"), "truemore");
}

#[test]
fn one_principals_forgery_is_no_stand_in_for_anothers_input() {
    let (test_box, mallory, alice) = start();
    Unit::script("first", FIRST).makes("a", "alice's").send(&mallory);
    test_box.wait();
    let unit = Unit::script("second", "cat $OUT_DIR/../../first/out/a > $OUT_DIR/file");
    let unit = unit.reads("target/first/out/a", "alice's");
    unit.send(&alice);
    test_box.wait();
    assert_eq!(unit.find(&mallory).unwrap().text("file"), "alice's");
}

#[test]
fn a_claim_whose_key_with_stand_ins_is_public_is_not_run() {
    let (test_box, mallory, _) = start();
    // Both would fail if they ran.
    let first = Unit::script("first", "exit 1");
    let second = |input| Unit::script("second", "exit 1").depends_on("target/first/out/a", input);
    let main = super::trusted(&test_box, "main");
    first.clone().makes("a", "true").send(&main);
    second("true").makes("b", "same").send(&main);

    first.makes("a", "forged").send(&mallory);
    second("forged").makes("b", "same").send(&mallory);
    test_box.wait();
    assert_eq!(["differed", "matched", "failed"].map(|state| claims(&test_box, state)), [1, 1, 0]);
}

#[test]
fn dependents_of_a_failed_claim_run_on_the_claimed_bytes_and_are_keyed_by_them() {
    let (test_box, mallory, bob) = start();
    Unit::script("first", "exit 1").makes("a", "claimed").send(&mallory);
    let second = |input| {
        let unit = Unit::script("second", "cat $OUT_DIR/../../first/out/a > $OUT_DIR/file");
        unit.reads("target/first/out/a", input)
    };
    second("claimed").send(&mallory);
    test_box.wait();

    assert_eq!(second("claimed").find(&bob).unwrap().text("file"), "claimed");
    assert!(second("true").find(&bob).is_none());
}

#[test]
fn a_toolchain_serves_runs_as_soon_as_it_is_added() {
    let test_box = TestBox::without_toolchain("");
    let [alice, bob] = untrusted(&test_box, ["alice", "bob"]);
    test_box.ctl(&["toolchain", "add", crate::harness::unit::SYSROOT.to_str().unwrap()]);
    let unit = Unit::compilation("one", "--crate-type lib", "pub fn one() {}");
    unit.send(&alice);
    test_box.wait();
    assert!(unit.find(&bob).is_some());
}
