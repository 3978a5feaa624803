//! Fetching ahead by a plan that an earlier build left.

use serde_json::Value;
use shippy_api::http::{BUNDLE, FETCH_MANY, FIND_PLAN, KEEP_PLAN, LOOKUP, WITHDRAWALS};

use crate::harness::build::Build;
use crate::harness::http::Client;
use crate::harness::stand_in::{Request, StandIn};
use crate::harness::{Checkout, TestBox};

/// Five units, each built on the one before. The script reads a file and a variable.
fn chain() -> Checkout {
    let w = Checkout::new().with("FLAVOUR", "mint");
    w.library("pub use base::TEXT;");
    w.package("dep", &["base"], "");
    w.package("base", &[], "");
    w.write("base/src/lib.rs", r#"pub const TEXT: &str = env!("TEXT");"#);
    w.write("base/text", "tea");
    let both = r#"env::var("FLAVOUR").unwrap() + &fs::read_to_string("text").unwrap()"#;
    w.script_in("base", &format!(r#"println!("cargo:rustc-env=TEXT={{}}", {both});"#));
    w.prints("dep::TEXT");
    w
}

/// A new checkout and store, and every request that its build makes.
fn overhear(w: &Checkout, test_box: &TestBox, token: &str) -> (Build, Vec<Request>) {
    let stand_in = StandIn::start(Client::new(test_box, token), "/", |it| it.pass_on());
    let w = w.copy().using(test_box, "any").with("SHIPPY_SERVER", &stand_in.url);
    (w.same(), stand_in.heard())
}

fn fetched_ahead(heard: &[Request]) -> Vec<Value> {
    let batches = heard.iter().filter(|it| it.path == FETCH_MANY).map(Request::json);
    batches.flat_map(|it| it["units"].as_array().unwrap().clone()).collect()
}

#[test]
fn once_a_verified_build_has_been_used_the_next_takes_four_round_trips() {
    let (w, test_box) = (chain(), TestBox::start());
    w.using(&test_box, &test_box.untrusted("fork")).build();
    test_box.wait();
    // If the box's runs looked at other paths than the fork's, its keys are others, and this mends the plan.
    w.copy().using(&test_box, &test_box.untrusted("first")).build().assert_all("box");
    let (build, heard) = overhear(&w, &test_box, &test_box.untrusted("laptop"));
    build.assert_all("box");
    let paths = Vec::from_iter(heard.iter().map(|it| &it.path));
    assert_eq!(paths, [WITHDRAWALS, FIND_PLAN, FETCH_MANY, BUNDLE]);
}

#[test]
fn a_changed_crate_leaves_the_rest_of_the_plan_in_use_and_is_in_the_next() {
    let (w, test_box) = (chain(), TestBox::without_toolchain(""));
    let token = test_box.trusted("main");
    w.using(&test_box, &token).build();
    w.prints("(dep::TEXT, 2)");
    let (_, heard) = overhear(&w, &test_box, &token);
    let count = |heard: &[Request], path| heard.iter().filter(|it| it.path == path).count();
    assert_eq!((fetched_ahead(&heard).len(), count(&heard, LOOKUP)), (4, 1));
    let (_, heard) = overhear(&w, &test_box, &token);
    assert_eq!((fetched_ahead(&heard).len(), count(&heard, KEEP_PLAN)), (5, 0));
}

#[test]
fn a_plan_gives_a_key_only_to_whoever_has_all_that_went_into_its_unit() {
    let (w, test_box) = (chain(), TestBox::without_toolchain(""));
    w.using(&test_box, &test_box.trusted("main")).build();
    let stranger = test_box.untrusted("stranger");
    let (_, heard) = overhear(&w, &test_box, &stranger);
    let keys = Vec::from_iter(fetched_ahead(&heard).into_iter().map(|it| it["key"].to_string()));
    let asked = heard.iter().find(|it| it.path == FIND_PLAN).unwrap().json();
    let plan =
        String::from_utf8(Client::new(&test_box, &stranger).post(FIND_PLAN, &asked).expect(200));
    assert!(keys.len() == 5 && !keys.iter().any(|key| plan.as_ref().unwrap().contains(key)));

    // The script's source is all that these two have right. What comes after it stays shut.
    let (other_file, other_flags) = (w.copy(), w.copy());
    other_file.write("base/text", "coffee");
    other_flags.write(".cargo/config.toml", "[env]\nMORE = 'yes'");
    let guesses = [(other_file, 1), (w.with("FLAVOUR", "lime"), 1), (other_flags, 0)];
    for (number, (guess, opened)) in guesses.into_iter().enumerate() {
        let (_, heard) =
            overhear(&guess, &test_box, &test_box.untrusted(&format!("guess{number}")));
        assert_eq!(fetched_ahead(&heard).len(), opened, "guess {number}");
    }
}

#[test]
fn a_build_with_one_dependency_bumped_follows_the_plan_of_the_earlier_versions() {
    let (w, test_box) = (Checkout::new().with_registry(), TestBox::without_toolchain(""));
    let publish = |name: &str, version: &str, dependency| {
        w.write(format!("packages/{name}-{version}/src/lib.rs"), "");
        w.publish(name, version, dependency, "");
    };
    publish("lower", "1.0.0", None);
    publish("upper", "1.0.0", Some("lower"));
    publish("other", "1.0.0", None);
    let depend = |more| w.package("app", &[], &format!("[dependencies]\nupper = '1'\n{more}"));
    depend("other = '1.0'");
    w.prints("1");
    w.using(&test_box, &test_box.trusted("main")).build();

    publish("other", "1.1.0", None);
    for (number, requirement) in ["other = '1.0'", "other = '1.1'"].into_iter().enumerate() {
        depend(requirement);
        assert!(w.cargo("update other").status.success());
        let (_, heard) = overhear(&w, &test_box, &test_box.untrusted(&format!("job{number}")));
        // The old version is still in the cargo home, and neither it nor the old program is fetched.
        assert_eq!(fetched_ahead(&heard).len(), 2);
        assert_eq!(heard.iter().filter(|it| it.path == LOOKUP).count(), 2);
    }

    // Only whoever knows the project can name its plans.
    depend("other = '1.1'\nlower = '1'");
    assert!(fetched_ahead(&overhear(&w, &test_box, &test_box.untrusted("stranger")).1).is_empty());
}

#[test]
fn a_plan_is_sealed_with_what_its_units_read_and_not_with_what_is_there_afterwards() {
    // Each is a subcommand that builds with something that it does not leave behind.
    for script in [
        r#"cp src/main.rs kept; echo "// $(cat private)" >> src/main.rs; cargo build; mv kept src/main.rs"#,
        r#"cp Cargo.toml kept; sed -i "/^edition/a description = '$(cat private)'" Cargo.toml; cargo build -p dep -p app; mv kept Cargo.toml"#,
        "cargo build -p dep; APP_URL=$(cat private) cargo build",
        "APP_URL=$(cat private) cargo build",
        "cargo build -p dep; DEFAULTED=$(cat private) cargo build",
    ] {
        let (w, test_box) = (chain(), TestBox::without_toolchain(""));
        w.prints(r#"(dep::TEXT, option_env!("APP_URL"), env!("DEFAULTED"))"#);
        w.write(".cargo/config.toml", "env.DEFAULTED = 'default'");
        let tool = w.write_program(w.scratch("bin/cargo-dist"), &format!("#!/bin/sh\n{script}\n"));
        let w = w.with_path_first(tool.parent().unwrap());
        w.write("private", "first");
        w.using(&test_box, &test_box.trusted("main")).shippy("dist");

        w.write("private", "second");
        let client = Client::new(&test_box, &test_box.untrusted("stranger"));
        let stand_in = StandIn::start(client, "/", |it| it.pass_on());
        // Without its script's changes, the tool's command line names the same plan.
        let other = w.copy().using(&test_box, "any").with("SHIPPY_SERVER", &stand_in.url);
        other.write_program(&tool, "#!/bin/sh\ncargo build\n");
        other.shippy("dist");
        assert!(fetched_ahead(&stand_in.heard()).len() < 5, "{script}");
    }
}
