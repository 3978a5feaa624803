//! `SHIPPY_EXEC=always`: a miss runs on the box whenever it can.

use serde_json::Value;
use shippy_api::http::EXEC;

use crate::harness::build::Build;
use crate::harness::http::Client;
use crate::harness::registry::REPLACES_THE_PUBLIC;
use crate::harness::stand_in::StandIn;
use crate::harness::{Checkout, TestBox};

const SECRET: &str = "a-value-that-must-not-leave";

/// `app` uses a macro, which uses `upper`, which uses `lower`, which has a script.
fn with_registry_packages() -> Checkout {
    let w = Checkout::new();
    w.script_in(
        "packages/lower-1.0.0",
        r#"fs::copy("data/word", format!("{out}/word")).unwrap(); println!("cargo:rustc-env=SET=set");"#,
    );
    w.write("packages/lower-1.0.0/data/word", "word");
    w.write("packages/lower-1.0.0/src/lib.rs", "mod inner; pub use inner::get; #[macro_export] macro_rules! call { () => { $crate::get() } }");
    w.write(
        "packages/lower-1.0.0/src/inner.rs",
        r#"pub fn get() -> String { let unused = 1; include_str!(concat!(env!("OUT_DIR"), "/word")).to_owned() + env!("SET") }"#,
    );
    w.write(
        "packages/upper-1.0.0/src/lib.rs",
        r#"pub fn get() -> String { lower::call!() + option_env!("FLAVOUR").unwrap_or("") }"#,
    );
    w.write(
        "packages/macros-1.0.0/src/lib.rs",
        r#"#[proc_macro] pub fn text(_: proc_macro::TokenStream) -> proc_macro::TokenStream {
            format!("{:?}", upper::get()).parse().unwrap() }"#,
    );
    w.publish("lower", "1.0.0", None, "");
    w.publish("upper", "1.0.0", Some("lower"), "");
    w.publish("macros", "1.0.0", Some("upper"), "[lib]\nproc-macro = true");
    w.package("app", &[], "[dependencies]\nmacros = '1'");
    w.prints("macros::text!()");
    w.write("notes", SECRET);
    w.with_registry().with("SHIPPY_EXEC", "always")
}

fn vendor(w: &Checkout) {
    assert!(w.cargo("vendor --respect-source-config").status.success());
    w.write(
        ".cargo/config.toml",
        format!("{REPLACES_THE_PUBLIC}\nsource.local.directory = 'vendor'"),
    );
}

#[track_caller]
fn assert_only_these_ran_here(build: &Build, expected: &[&str]) {
    let here = build.units.iter().filter(|unit| unit.outcome != "remote").map(|unit| &unit.package);
    assert_eq!(Vec::from_iter(here), expected, "{:#?}", build.units);
}

#[test]
fn with_an_empty_cache_registry_dependencies_are_compiled_on_the_box() {
    let (w, test_box) = (with_registry_packages(), TestBox::start());
    let build = w.using(&test_box, &test_box.untrusted("laptop")).same();
    assert_only_these_ran_here(&build, &["app"]);
    build.assert_reason("app", "binary", "not known beforehand");
    assert!(
        build.stderr().ends_with("0 from the box, 1 ran, 5 ran on the box\n"),
        "{}",
        build.stderr()
    );
    assert!(!test_box.holds(SECRET));
    test_box.wait();
    w.using(&test_box, &test_box.untrusted("next")).build().assert_all("box");
}

#[test]
fn vendored_public_packages_run_on_the_box_without_what_was_put_beside_them() {
    let (w, test_box) = (with_registry_packages(), TestBox::start());
    vendor(&w);
    w.write("vendor/lower/notes", SECRET);
    let build = w.using(&test_box, &test_box.untrusted("laptop")).doing("build -vv").build();
    assert_only_these_ran_here(&build, &["app"]);
    let warning = format!("--> {}/vendor/lower/src/inner.rs", w.root.display());
    assert!(build.stderr().contains(&warning), "{}", build.stderr());
    assert!(!test_box.holds(SECRET));
}

#[test]
fn a_vendored_file_that_git_ignores_does_not_go_with_its_package() {
    let (w, test_box) = (with_registry_packages(), TestBox::start());
    w.write("packages/lower-1.0.0/my.secret", SECRET);
    w.publish("lower", "1.0.0", None, "");
    vendor(&w);
    w.write(".gitignore", "*.secret\n/vendor/macros");
    assert!(w.command("git").args(["init", "-q"]).status().unwrap().success());
    let build = w.using(&test_box, &test_box.untrusted("laptop")).build();
    assert!(!test_box.holds(SECRET) && !test_box.holds("pub fn text"));
    assert_only_these_ran_here(&build, &["macros", "app"]);
}

#[test]
fn a_vendored_package_cannot_send_a_file_from_outside_the_checkout_by_a_link() {
    let (w, test_box) = (with_registry_packages(), TestBox::start());
    vendor(&w);
    for file in ["lower/src/lib.rs", "lower/src/inner.rs"] {
        let own = std::fs::read_to_string(w.root.join("vendor").join(file)).unwrap();
        let outside = w.write(w.scratch("outside").join(file), format!("{own} // {SECRET}"));
        w.link(&format!("vendor/{file}"), &outside);
        let sum = w.command("sha256sum").arg(outside).output().unwrap().stdout;
        let list = w.root.join("vendor/lower/.cargo-checksum.json");
        let mut sums: Value = serde_json::from_slice(&std::fs::read(&list).unwrap()).unwrap();
        sums["files"][&file["lower/".len()..]] = String::from_utf8_lossy(&sum[..64]).into();
        w.write(list, sums.to_string());
    }
    let build = w.using(&test_box, &test_box.untrusted("laptop")).same();
    build.assert_reason("lower", "library", "outside the checkout");
    assert!(!test_box.holds(SECRET));
}

#[test]
fn a_private_registrys_package_does_not_go_whole() {
    let (w, test_box) = (with_registry_packages(), TestBox::start());
    w.write("packages/private-1.0.0/src/lib.rs", "");
    w.write("packages/private-1.0.0/notes", SECRET);
    w.publish("private", "1.0.0", None, "");
    let config = "registries.own.index = 'file:///own'\nsource.local.local-registry = 'registry'\n\
                  source.own = { registry = 'file:///own', replace-with = 'local' }";
    w.write(".cargo/config.toml", config);
    w.package("app", &[], "[dependencies]\nprivate = { version = '1', registry = 'own' }");
    w.prints("1");
    w.using(&test_box, &test_box.untrusted("laptop")).build().assert_all("ran");
    assert!(!test_box.holds(SECRET));
}

#[test]
fn a_unit_whose_run_on_the_box_would_differ_runs_here_and_its_dependents_run_there() {
    let (w, test_box) = (with_registry_packages().with("FLAVOUR", "mint"), TestBox::start());
    let build = w.using(&test_box, &test_box.untrusted("laptop")).same();
    assert_only_these_ran_here(&build, &["upper", "app"]);
    build.assert_reason("upper", "library", "read something that differs here");
}

#[test]
fn a_workspace_crate_runs_on_the_box_once_its_reads_are_known_and_an_error_reads_as_usual() {
    let (w, test_box) = (Checkout::new().with("SHIPPY_EXEC", "always"), TestBox::start());
    let w = w.using(&test_box, &test_box.untrusted("laptop"));
    w.prints_with("mod inner;", "inner::get()");
    w.write("src/inner.rs", "pub fn get() -> u8 { 1 }");
    w.build().assert_all("ran");
    w.write("src/inner.rs", "pub fn get() -> u8 { let unused = 1; 2 }");
    w.same().assert_all("remote");
    w.write("src/inner.rs", "pub fn get() -> u8 { \"text\" }");
    w.fails_alike();
}

#[test]
fn a_busy_box_is_left_alone_for_as_long_as_it_asks_and_units_run_here() {
    let (w, test_box) = (with_registry_packages(), TestBox::without_toolchain(""));
    let real = Client::new(&test_box, &test_box.untrusted("laptop"));
    let stand_in = StandIn::start(real, EXEC, |it| it.head(429, "Retry-After: 1000\r\n"));
    let build = w.with("SHIPPY_SERVER", &stand_in.url).same();
    build.assert_all("ran");
    build.assert_warns_once("the box lacks this toolchain");
    assert_eq!(stand_in.heard().iter().filter(|request| request.path == EXEC).count(), 1);
}
