//! The sender chooses nothing that the key leaves out.

use std::collections::BTreeMap;

use shippy_unit::{Rooted, Unopened, Value};

use super::untrusted;
use crate::harness::TestBox;
use crate::harness::unit::Unit;

const PATHS: [&str; 6] = ["a", "b", "a/a", "a/b", "b/a", "a/a/a"];

/// Each prints something that a run can tell of the path `$p`.
const QUESTIONS: [&str; 9] = [
    "test -d $p && echo folder",
    "test -f $p && echo file",
    "test -h $p && echo link",
    "test -x $p && echo executable",
    "cat $p",
    "ls -A $p/",
    "stat -c '%h %s' $p",
    "test $p -ef b && echo same",
    "test $p -nt b && echo newer",
];

fn at_random(mut unit: Unit, random: &mut fastrand::Rng) -> Option<Unit> {
    for _ in 0..random.usize(..4) {
        let path = format!("source/{}", random.choice(PATHS)?);
        let unopened = Unopened { bytes: random.u64(..2), executable: random.bool() };
        unit = match random.u8(..7) {
            0 | 1 => unit.reads(&path, random.choice(["", "x"])?),
            2 => unit.finds(&format!("path:{path}"), Value::Folder),
            3 => unit.finds(&format!("path:{path}"), Value::BehindAFile),
            4 => unit
                .finds(&format!("path:{path}"), Value::Link(Rooted(random.choice(PATHS)?.into()))),
            5 => unit.finds(&format!("status:{path}"), Value::Unopened(unopened)),
            _ => unit.reads_variable("CHOSEN", "yes"),
        };
    }
    unit.offer().inputs().is_ok().then_some(unit)
}

/// The first result under a key stays, so each claim goes to one of two boxes, and those must agree.
#[test]
fn two_claims_that_publish_under_one_key_staged_trees_that_no_run_could_tell_apart() {
    let mut random = fastrand::Rng::with_seed(2026);
    let boxes = [TestBox::start(), TestBox::start()];
    let senders = boxes.each_ref().map(|it| untrusted(it, ["mallory", "bob"]));
    let mut units = Vec::new();
    for number in 0..24 {
        let mut question = || {
            let (path, question) =
                (random.choice(PATHS).unwrap(), random.choice(QUESTIONS).unwrap());
            format!("p={path}; {question} || echo no")
        };
        let commands = format!("{{ {}; {}; }} > $OUT_DIR/file 2>&1", question(), question());
        let unit = Unit::script(&format!("unit{number}"), &commands);
        for [sender, _] in &senders {
            let claims = std::iter::repeat_with(|| at_random(unit.clone(), &mut random)).flatten();
            for claim in claims.take(3) {
                claim.send(sender);
                units.push(claim);
            }
        }
    }
    boxes.iter().for_each(TestBox::wait);

    // Whoever has a claim's files must get from either box what the script prints on those files.
    let mut served = BTreeMap::<bool, usize>::new();
    for unit in &units {
        for found in senders.iter().map(|[_, reader]| unit.find(reader)) {
            *served.entry(found.is_some()).or_default() += 1;
            if let Some(found) = found {
                assert_eq!(found.text("file"), unit.run_here("file"), "{:?}", unit.readings);
            }
        }
    }
    assert!(served[&true] > units.len() / 2 && served[&false] > 0, "{served:?}");
}
