//! Comparing a claim with the box's own result, for the record.

use super::{RUNS_NOTHING, trusted, untrusted};
use crate::harness::TestBox;
use crate::harness::unit::Unit;

fn archive(members: &[(&str, &str)]) -> String {
    let member = |(name, content): &(&str, &str)| {
        let padding = "\n".repeat(content.len() % 2);
        format!("{name:<48}{:<10}`\n{content}{padding}", content.len())
    };
    format!("!<arch>\n{}", String::from_iter(members.iter().map(member)))
}

#[test]
fn each_principals_claims_are_listed_with_the_archive_members_that_differed() {
    let test_box = TestBox::start();
    let names = ("//", "a-member-with-a-long-name.o/\n");
    let public = archive(&[names, ("same.o/", "odd"), ("/0", "true"), ("last.o/", "same")]);
    let unit = |content: &str| Unit::script("one", "exit 1").makes("lib.a", content);
    unit(&public).send(&trusted(&test_box, "main"));
    for (name, content, why) in [
        ("honest", public.clone(), None),
        (
            "changed",
            public.replace("true", "evil"),
            Some("lib.a (1 of 3 members: a-member-with-a-long-name.o)"),
        ),
        (
            "longer",
            public.clone() + &archive(&[("\x1b[2J/", "")])[8..],
            Some(r"lib.a (1 of 4 members: \u{1b}[2J)"),
        ),
        ("cut", public[..public.len() - 2].into(), Some("lib.a (1 of 3 members: last.o)")),
        (
            "boundless",
            public.replace("3         `", "9999999999`"),
            Some("lib.a (3 of 3 members: same.o a-member-with-a-long-name.o last.o)"),
        ),
        ("garbage", "!<arch>\nnot a header".into(), Some("lib.a")),
    ] {
        unit(&content).send(&untrusted(&test_box, [name])[0]);
        test_box.wait();
        let [row] = &test_box.rows(&["claim", "list", name])[..] else { panic!("not one claim") };
        let verdict = if why.is_some() { "differed" } else { "matched" };
        assert_eq!(
            (row["verdict"].as_str().unwrap(), row["why"].as_str()),
            (verdict, why),
            "{name}"
        );
    }
    assert_eq!(test_box.rows(&["claim", "list", "--verdict", "differed"]).len(), 5);
}

#[test]
fn a_list_longer_than_one_message_comes_whole_and_shows_no_key() {
    let test_box = TestBox::without_toolchain(RUNS_NOTHING);
    let ([alice], main) = (untrusted(&test_box, ["alice"]), trusted(&test_box, "main"));
    let units = Vec::from_iter((0..250).map(|number| Unit::script(&format!("{number:0200}"), "")));
    units.iter().for_each(|unit| drop([unit.send(&alice), unit.send(&main)]));
    for noun in ["claim", "result"] {
        let rows = test_box.rows(&[noun, "list"]);
        let names: std::collections::BTreeSet<_> =
            rows.iter().map(|row| row["unit"].as_str()).collect();
        assert_eq!((rows.len(), names.len()), (250, 250));
        let shown = test_box.ctl(&["--json", noun, "list"]);
        assert!(units.iter().all(|unit| !shown.contains(&unit.key().0.to_string())));
    }
}
