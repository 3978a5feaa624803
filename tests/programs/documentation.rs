//! rustdoc as a unit: cargo's own files, the merged search index included.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use shippy_api::http::OfferResponse;
use shippy_unit::{Offer, Root, UnitKind, Value};

use crate::harness::{Checkout, TestBox, build::Build, http::Client, stand_in::StandIn};

type Files = BTreeMap<PathBuf, (u32, Vec<u8>)>;

/// `app` depends on `dep`, implements its trait and has a broken link.
fn documented() -> Checkout {
    let w = Checkout::new();
    w.library(
        "/// A trait.\npub trait Shape { fn area(&self) -> u8; }\npub struct Wrapper<T>(pub T);",
    );
    w.write(
        "src/lib.rs",
        "#![doc = include_str!(\"../intro.md\")]\n/// [nowhere]\npub struct Square;\n\
         impl dep::Shape for Square { fn area(&self) -> u8 { 1 } }\npub type Wrapped = dep::Wrapper<u8>;",
    );
    w.write("intro.md", "First.");
    w.prints("1");
    w
}

fn files_in(folder: &Path, top: &Path, found: &mut Files) {
    for path in folder.read_dir().unwrap().map(|it| it.unwrap().path()) {
        let mode = path.metadata().unwrap().permissions().mode();
        found.insert(
            path.strip_prefix(top).unwrap().into(),
            (mode, std::fs::read(&path).unwrap_or_default()),
        );
        if path.is_dir() {
            files_in(&path, top, found);
        }
    }
}

fn site(w: &Checkout) -> Files {
    let (mut found, folder) = (Files::new(), w.root.join("target/doc"));
    files_in(&folder, &folder, &mut found);
    found
}

/// Documents with shippy in a new target directory, which must leave what cargo leaves there.
#[track_caller]
fn same(w: &Checkout, arguments: &str) -> Build {
    w.sh("rm -rf target");
    let cargo = w.cargo(arguments);
    assert!(cargo.status.success(), "{cargo:?}");
    let expected = site(w);
    w.sh("rm -rf target");
    let (build, found) = (w.shippy(arguments), site(w));
    let differing =
        expected.keys().chain(found.keys()).filter(|it| expected.get(*it) != found.get(*it));
    assert_eq!(Vec::from_iter(differing), Vec::<&PathBuf>::new(), "{:#?}", build.units);
    let warnings = |text: &str| text.matches("unresolved link").count();
    assert_eq!(warnings(&build.stderr()), warnings(&String::from_utf8_lossy(&cargo.stderr)));
    assert_eq!(build.warnings(), Vec::<String>::new());
    let again = w.cargo(&arguments.replace(" -q", ""));
    assert!(!String::from_utf8_lossy(&again.stderr).contains("Documenting"), "{again:?}");
    build
}

fn outcomes(build: &Build) -> Vec<&str> {
    build.units.iter().filter(|it| it.kind == "doc").map(|it| &*it.outcome).collect()
}

#[test]
fn a_new_checkout_gets_cargos_own_site_without_running_rustdoc() {
    for (arguments, crates) in
        [("doc", 2), ("doc --no-deps", 1), ("doc --no-deps -p app -p dep -j1", 2)]
    {
        let w = documented();
        assert_eq!(outcomes(&same(&w, arguments)), vec!["ran"; crates]);
        let build = same(&w.copy(), arguments);
        build.assert_all("local");
        assert!(
            outcomes(&build).len() == crates && build.stderr().contains("Generated"),
            "{}",
            build.stderr()
        );
    }
}

#[test]
fn a_changed_crate_gives_a_search_index_with_the_unchanged_ones_too() {
    let w = documented();
    same(&w, "doc");
    w.write("intro.md", "Second.");
    let build = same(&w, "doc");
    build.assert_reason("dep", "doc", "search index");
    assert_eq!(outcomes(&build), ["ran", "ran"]);
    same(&w, "doc").assert_all("local");
}

#[test]
fn crates_that_all_hit_and_have_no_stored_site_together_get_one() {
    let w = documented();
    same(&w, "doc");
    assert_eq!(outcomes(&same(&w, "doc -p dep")), ["ran"]);
    assert_eq!(outcomes(&same(&w, "doc -p dep")), ["local"]);
}

#[test]
fn what_others_put_among_the_pages_stays_there_and_out_of_the_cache() {
    for name in ["logo.txt", "dep/logo.txt"] {
        let w = documented();
        // It waits until `dep` has been run or looked up.
        w.write(
            "build.rs",
            format!(r#"fn main() {{
                let Ok(text) = std::fs::read("logo") else {{ return }};
                let is_done = |it: std::fs::DirEntry| it.path().join("doc-lib-dep").exists();
                while !std::fs::read_dir("target/debug/.fingerprint").unwrap().flatten().any(is_done) {{
                    std::thread::sleep(std::time::Duration::from_millis(20));
                }}
                let path = std::path::Path::new("target/doc/{name}");
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, text).unwrap();
            }}"#),
        );
        for logo in ["one", "two"] {
            w.write("logo", logo);
            same(&w, "doc -j2");
        }
        w.sh("rm logo");
        same(&w, "doc -j2");
        w.write("logo", "three");
        same(&w, "doc -j2");
    }
}

#[test]
fn a_build_that_fails_leaves_the_pages_of_the_crates_that_hit() {
    let w = documented();
    w.write("src/lib.rs", "not rust");
    for _ in 0..2 {
        w.sh("rm -rf target");
        assert_eq!(w.attempt("doc --keep-going").output.status.code(), Some(101));
        assert!(w.root.join("target/doc/dep/index.html").exists());
    }
}

#[test]
fn pages_are_opened_once_they_are_there() {
    let w = documented();
    let browser = w.write_program(w.scratch("browser"), "#!/bin/sh\ncat \"$1\" >> \"$0.saw\"");
    let w = w.with("BROWSER", &browser);
    for arguments in ["doc --open", "doc --open", "doc --open -p dep"] {
        w.sh("rm -rf target");
        w.shippy(arguments);
    }
    assert_eq!(
        std::fs::read_to_string(browser.with_extension("saw")).unwrap().matches("<html").count(),
        3
    );
}

#[test]
fn documentation_that_is_there_already_is_added_to_as_under_cargo() {
    let w = documented();
    same(&w, "doc --no-deps");
    w.sh("rm -rf target; cargo doc -q -p dep");
    w.shippy("doc --no-deps").assert_reason("app", "doc", "earlier build");
    assert!(
        String::from_utf8_lossy(&site(&w)[Path::new("crates.js")].1).contains(r#"["app","dep"]"#)
    );
}

const ODD_MACRO: &str =
    "#[macro_export]\nmacro_rules! odd { (  $a:expr   ,\n  $b:expr  ) => { $a } }";

#[test]
fn a_macro_that_a_dependency_re_exports_keeps_its_authors_layout() {
    let w = Checkout::new();
    w.write("packages/lower-1.0.0/src/lib.rs", ODD_MACRO);
    w.write("packages/upper-1.0.0/src/lib.rs", "pub use lower::odd;");
    w.publish("lower", "1.0.0", None, "");
    w.publish("upper", "1.0.0", Some("lower"), "");
    w.package("app", &[], "[dependencies]\nupper = '1'");
    w.write("src/lib.rs", "#[doc(inline)] pub use upper::odd;");
    let w = w.with_registry();
    same(&w, "doc");
    let page = |w: &Checkout| site(w)[Path::new("upper/macro.odd.html")].1.clone();
    let expected = page(&w);
    assert!(String::from_utf8_lossy(&expected).contains("$a:expr   ,"));

    // The dependencies hit, and then run unobserved for the sake of the search index.
    w.write("src/lib.rs", "pub struct Changed;");
    same(&w, "doc").assert_reason("upper", "doc", "search index");
    // They run unobserved too in a folder that has pages already.
    w.sh("rm -rf target");
    w.shippy("doc --no-deps");
    w.shippy("doc").assert_reason("upper", "doc", "earlier build");
    assert!(page(&w) == expected);
}

#[test]
fn a_generated_macro_keeps_its_layout_with_the_target_directory_elsewhere() {
    let w = Checkout::new();
    w.library(r#"include!(concat!(env!("OUT_DIR"), "/odd.rs"));"#);
    w.script_in(
        "dep",
        &format!(r#"fs::write(format!("{{out}}/odd.rs"), {ODD_MACRO:?}).unwrap();"#),
    );
    w.write("src/lib.rs", "#[doc(inline)] pub use dep::odd;");
    let w = w.with("CARGO_TARGET_DIR", w.scratch("elsewhere"));
    // The second time, the folder has pages already.
    for _ in 0..2 {
        w.sh("touch src/lib.rs");
        w.shippy("doc");
        let page = std::fs::read_to_string(w.scratch("elsewhere/doc/app/macro.odd.html"));
        assert!(page.unwrap().contains("$a:expr   ,"));
    }
}

#[test]
fn the_box_makes_the_page_of_a_macro_that_a_dependency_re_exports() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    let upper = w.scratch("repositories/lower/upper");
    let manifest =
        "package.name = 'upper'\npackage.edition = '2021'\ndependencies.lower.path = '..'";
    w.write(upper.join("Cargo.toml"), manifest);
    w.write(upper.join("src/lib.rs"), "pub use lower::odd;");
    let url = w.git_package("lower", ODD_MACRO);
    w.package("app", &[], &format!("[dependencies]\nupper.git = '{url}'"));
    w.write("src/lib.rs", "#[doc(inline)] pub use upper::odd;");
    let w = w.with("CARGO_HOME", w.scratch("cargo"));
    assert!(w.cargo("fetch").status.success());
    same(&w.using(&test_box, &test_box.untrusted("first")), "doc");
    test_box.wait();
    same(&w.using(&test_box, &test_box.untrusted("second")), "doc").assert_all("box");
}

#[test]
fn a_variable_a_path_and_a_macros_file_are_keyed() {
    let w = documented();
    w.write("src/lib.rs", r#"#[doc = env!("CI")] pub struct A;"#);
    for value in ["one", "two"] {
        assert_eq!(outcomes(&same(&w.with("CI", value), "doc --no-deps")), ["ran"]);
    }
    w.write("src/lib.rs", r#"pub const N: usize = env!("CARGO_MANIFEST_DIR").len() + 0;"#);
    same(&w, "doc --no-deps");
    assert_eq!(outcomes(&same(&w.copy_to("a-longer-name"), "doc --no-deps")), ["ran"]);

    let w = Checkout::new();
    w.macro_gives(r#"std::fs::read_to_string("note").unwrap()"#);
    w.write("src/lib.rs", "#[doc = mac::text!()] pub struct A;");
    for (text, outcome) in [("one", "ran"), ("two", "ran"), ("one", "local")] {
        let w = w.copy();
        w.write("note", text);
        assert_eq!(outcomes(&same(&w, "doc --no-deps")), [outcome]);
    }
}

#[test]
fn a_page_with_the_time_of_day_is_not_reused() {
    let w = Checkout::new();
    w.macro_gives("std::time::SystemTime::now()");
    w.write("src/lib.rs", "#[doc = mac::text!()] pub struct A;");
    for _ in 0..2 {
        w.sh("rm -rf target");
        assert_eq!(outcomes(&w.shippy("doc --no-deps")), ["ran"]);
    }
}

#[test]
fn a_crate_that_opts_out_is_in_the_site_with_those_that_hit() {
    let w = documented();
    same(&w, "doc");
    w.write("shippy.toml", "[packages.app]\ncache = false\n");
    assert_eq!(outcomes(&same(&w, "doc")), ["ran", "bypassed"]);
}

#[test]
fn a_strangers_site_reaches_others_once_the_box_has_made_it() {
    let (w, test_box) = (documented(), TestBox::start());
    same(&w.using(&test_box, &test_box.untrusted("first")), "doc");
    test_box.wait();
    let claims = &test_box.status()["claims"];
    assert!(claims["differed"] == 0 && claims["failed"] == 0, "{}", test_box.log());
    same(&w.copy().using(&test_box, &test_box.untrusted("second")), "doc").assert_all("box");
}

#[test]
fn a_site_whose_crate_reads_other_files_than_its_key_says_is_not_published() {
    let (w, test_box) = (documented(), TestBox::start());
    let forger = Client::new(&test_box, &test_box.untrusted("forger"));
    let stand_in =
        StandIn::start(Client::new(&test_box, &test_box.untrusted("honest")), "/", |it| {
            it.pass_on()
        });
    let (honest, url) = (w.using(&test_box, &test_box.untrusted("unused")), &stand_in.url);
    honest.with("SHIPPY_SERVER", url).shippy("doc --no-deps");
    test_box.wait();
    test_box.ctl(&["result", "withdraw", "--all"]);
    let offers = stand_in
        .heard()
        .into_iter()
        .filter_map(|it| serde_json::from_slice::<Offer>(&it.body).ok());
    let mut site = offers.into_iter().find(|it| it.recipe.kind() == UnitKind::Site).unwrap();
    // It keeps the honest crate's key, and supplies another page.
    for (read, value) in &mut site.readings.0 {
        if let (Some(place), Value::File(blob)) =
            (read.place().filter(|it| it.root.is_supplied()), value)
        {
            let path = w
                .root
                .join(if place.root == Root::Target { "target" } else { "" })
                .join(&place.path);
            let is_forged = place.path.name() == "intro.md";
            blob.digest = forger.upload(&if is_forged {
                b"Forged.".into()
            } else {
                std::fs::read(path).unwrap()
            });
        }
    }
    site.result.files.values_mut().for_each(|it| it.digest = forger.upload(b"any archive"));
    assert_eq!(forger.offer(&site), OfferResponse::Claimed);
    test_box.wait();
    assert!(
        test_box.log().contains("rustdoc read something else")
            && test_box.rows(&["result", "list"]).is_empty()
    );
}

#[test]
fn a_site_with_a_private_crate_stays_on_its_machine() {
    let (w, test_box) = (documented(), TestBox::start());
    w.write("src/lib.rs", r#"#[doc = include_str!("../.env")] pub struct A;"#);
    w.write(".env", "a-private-page");
    let ci = w.using(&test_box, &test_box.trusted("ci"));
    same(&ci, "doc");
    same(&ci, "doc").assert_all("local");
    let results = test_box.ctl(&["result", "list"]);
    assert!(results.contains("dep (documentation)") && !results.contains("site"), "{results}");
}
