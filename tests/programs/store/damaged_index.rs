//! An index whose file has changed under the store.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde_json::{Value, json};
use shippy_api::http::WITHDRAWALS;
use shippy_unit::BlobId;

use super::{RUNS_NOTHING, trusted, untrusted};
use crate::harness::TestBox;
use crate::harness::damage::flip_each;
use crate::harness::http::Client;
use crate::harness::test_box::assert_does_not_start;
use crate::harness::unit::Unit;

/// A box with a public result, a pending claim and a withdrawal.
struct Scene {
    test_box: TestBox,
    main: Client,
    alice: Client,
}

fn public() -> Unit {
    Unit::script("published", "").reads("source/setting", "on").makes("made", "content")
}

fn claim() -> Unit {
    Unit::script("claimed", "").makes("own", "private")
}

fn withdrawn() -> Unit {
    Unit::script("withdrawn", "")
}

impl Scene {
    fn new() -> Self {
        let test_box = TestBox::without_toolchain(RUNS_NOTHING);
        let (main, [alice]) = (trusted(&test_box, "main"), untrusted(&test_box, ["alice"]));
        public().send(&main);
        claim().send(&alice);
        withdrawn().send(&trusted(&test_box, "leaked"));
        test_box.ctl(&["result", "withdraw", "--by", "leaked"]);
        Self { test_box, main, alice }
    }

    /// All that the box says from its index.
    fn answers(&self) -> Value {
        let page = self.main.post(WITHDRAWALS, &json!({ "after": 0 })).expect(200);
        let served = [public().find(&self.main), claim().find(&self.alice)];
        let lists = ["result", "claim", "share"].map(|it| self.test_box.rows(&[it, "list"]));
        json!([
            served.map(|it| it.map(|it| (it.result, it.files))),
            self.main.download(BlobId::of_bytes(b"private")).status,
            serde_json::from_slice::<Value>(&page).unwrap()["withdrawn"],
            lists,
        ])
    }

    fn mirror(&self) -> PathBuf {
        self.test_box.index_file().with_extension("mirror")
    }

    #[track_caller]
    fn assert_reports_mending_until_a_repair(&self) {
        assert!(!self.test_box.passes_check());
        assert_eq!(self.test_box.ctl_json(&["check", "--repair"])["index"], "mended");
        assert_eq!(self.test_box.ctl_json(&["check"])["index"], "sound");
    }
}

#[test]
fn a_changed_bit_in_any_row_or_key_of_the_index_is_found_and_mended() {
    let mut scene = Scene::new();
    let expected = scene.answers();
    let marks: [&[u8]; 9] = [
        br#""made""#,
        b"path:source/setting",
        br#""name":"main"#,
        b"claimed (build script)",
        &public().key().0.0,
        &public().key().hint().0,
        &public().recipe_digest().0,
        &BlobId::of_bytes(b"private").0,
        &withdrawn().key().hint().0,
    ];
    for mark in marks {
        scene.test_box.stop();
        flip_each(&scene.test_box.index_file(), mark);
        scene.test_box.restart();
        assert_eq!(scene.answers(), expected);
        scene.assert_reports_mending_until_a_repair();
    }
}

#[test]
fn an_index_that_is_zeroed_or_cut_short_is_mended_as_the_store_starts() {
    let mut scene = Scene::new();
    let expected = scene.answers();
    let damages: [fn(&mut Vec<u8>); 6] = [
        |index| index[..4096].fill(0),
        |index| index[4096..].fill(0),
        |index| index.fill(0),
        |index| index.truncate(index.len() / 4),
        |index| index.truncate(100),
        Vec::clear,
    ];
    for damage in damages {
        scene.test_box.stop();
        let mut index = fs::read(scene.test_box.index_file()).unwrap();
        damage(&mut index);
        fs::write(scene.test_box.index_file(), index).unwrap();
        scene.test_box.restart();
        assert_eq!(scene.answers(), expected);
        scene.assert_reports_mending_until_a_repair();
    }
}

#[test]
fn a_page_that_is_damaged_while_the_store_runs_is_mended_as_it_is_read() {
    let mut scene = Scene::new();
    // Only what does not fit the store's cache is read from the file again.
    let mut large = Unit::script("large", "");
    large.result.stdout.0 = "SEEN=1000 ".repeat(1_700_000);
    let all = (0..4).map(|number| large.clone().reads_variable("NUMBER", &number.to_string()));
    let all = Vec::from_iter(all);
    all.iter().for_each(|unit| drop(unit.send(&scene.main)));
    scene.test_box.restart();

    let (path, index) =
        (scene.test_box.index_file(), fs::read(scene.test_box.index_file()).unwrap());
    let file = File::options().write(true).open(path).unwrap();
    for (number, page) in index.chunks(4096).enumerate().step_by(64) {
        if let Some(at) = page.windows(9).position(|text| text == b"SEEN=1000") {
            file.write_all_at(b"SEEN=1001", (number * 4096 + at) as u64).unwrap();
        }
    }
    for unit in all {
        assert!(scene.main.fetch(unit.key()).unwrap() == unit.result);
    }
    assert!(scene.test_box.log().contains("a page of the index was damaged"));
}

#[test]
fn a_check_reads_the_index_and_its_mirror_and_mends_each_from_the_other() {
    let mut scene = Scene::new();
    let expected = scene.answers();
    for file in [scene.mirror(), scene.test_box.index_file()] {
        assert!(scene.test_box.passes_check());
        flip_each(&file, br#""made""#);
        scene.assert_reports_mending_until_a_repair();
    }
    scene.test_box.restart();
    assert!(scene.test_box.passes_check());
    assert_eq!(scene.answers(), expected);
}

#[test]
fn damage_to_both_copies_of_the_index_is_refused_with_the_way_to_recover() {
    let mut scene = Scene::new();
    for file in [scene.mirror(), scene.test_box.index_file()] {
        flip_each(&file, br#""made""#);
    }
    let checked = scene.test_box.ctl_command(&["check", "--repair"]).output().unwrap();
    assert_eq!(checked.status.code(), Some(1));
    assert!(String::from_utf8(checked.stdout).unwrap().contains("remove store/index.redb"));
    scene.test_box.stop();
    assert_does_not_start(scene.test_box.command(), "so is its mirror: stop the box, and restore");
    fs::remove_file(scene.mirror()).unwrap();
    assert_does_not_start(scene.test_box.command(), "has no mirror: stop the box, and restore");

    scene.test_box.while_stopped("rm store/index.redb");
    assert_eq!(scene.test_box.ctl_json(&["check", "--repair"])["strays"], 3);
    public().send(&scene.main);
    assert_eq!(public().find(&scene.alice).unwrap().text("made"), "content");
}

#[test]
fn an_index_that_was_removed_does_not_come_back_from_its_mirror() {
    let mut scene = Scene::new();
    scene.test_box.while_stopped("rm store/index.redb");
    assert!(public().find(&scene.main).is_none());
}

#[test]
fn damage_after_a_crash_does_not_undo_the_last_withdrawal() {
    let mut scene = Scene::new();
    scene.test_box.ctl(&["result", "withdraw", "--by", "main"]);
    scene.test_box.kill();
    // Only the last commit has both withdrawals' rows side by side.
    let rows = [withdrawn().key().hint().0, [0; 32], public().key().hint().0].concat();
    flip_each(&scene.test_box.index_file(), &rows);
    scene.test_box.restart();
    assert!(public().find(&scene.main).is_none());
}
