//! What stays on the machine.

use crate::harness::{Checkout, TestBox};

const SECRET: &str = "a-value-that-must-not-leave";

#[test]
fn a_unit_that_read_something_private_stays_and_so_do_its_dependents() {
    let test_box = TestBox::start();
    for (token, source, why) in [
        (test_box.trusted("main"), r#"env!("DEPLOY_TOKEN")"#, "named like a secret"),
        (test_box.untrusted("one"), r#"include_str!("../../.env")"#, "may hold secrets"),
        (test_box.untrusted("two"), r#"include_str!("../../link")"#, "outside the checkout"),
    ] {
        let w = Checkout::new().with("DEPLOY_TOKEN", SECRET).using(&test_box, &token);
        w.write(".env", SECRET);
        w.link("link", w.write(w.scratch("outside"), SECRET));
        w.library(&format!("pub const TEXT: &str = {source}; // the library's source"));
        w.prints("dep::TEXT");
        let build = w.build();
        build.assert_reason("dep", "library", why);
        build.assert_reason("app", "binary", "stays on this machine: it is built from libdep");
        w.hits();
    }
    assert!(!test_box.holds(SECRET) && !test_box.holds("the library's source"));
    assert_eq!(test_box.status()["blobs"], 0);
}

#[test]
fn what_a_private_script_prints_keeps_its_readers_on_the_machine() {
    let test_box = TestBox::start();
    let w =
        Checkout::new().with("DB_PASSWORD", SECRET).using(&test_box, &test_box.untrusted("laptop"));
    w.library(r#"pub const TEXT: &str = env!("GOT");"#);
    w.package("dep", &[], "links = 'my-db'");
    w.script_in("dep", r#"let it = env::var("DB_PASSWORD").unwrap(); println!("cargo:rustc-env=GOT={it}\ncargo:pass_on={it}");"#);
    w.script_gives(r#"env::var("DEP_MY_DB_PASS_ON")"#);
    let build = w.build();
    build.assert_reason("dep", "library", "built from its build script's run");
    build.assert_reason("app", "build-script-run", "built from DEP_MY_DB_PASS_ON");
    assert!(test_box.holds("DB_PASSWORD") && !test_box.holds(SECRET));
}

#[test]
fn code_for_this_processor_stays_on_the_machine() {
    let test_box = TestBox::start();
    let w = Checkout::new()
        .with("RUSTFLAGS", "-Ctarget-cpu=native")
        .using(&test_box, &test_box.trusted("main"));
    w.prints("1");
    w.build().assert_reason("app", "binary", "built for this processor");
    w.hits();
    assert_eq!(test_box.status()["blobs"], 0);
}

#[test]
fn a_file_that_no_unit_read_is_not_sent() {
    let test_box = TestBox::start();
    let w = Checkout::new().using(&test_box, &test_box.untrusted("laptop"));
    w.macro_gives(r#"fs::read_dir("notes").unwrap().count()"#);
    w.write("notes/unread", SECRET);
    w.build();
    assert!(test_box.holds("mac::text!()") && !test_box.holds(SECRET));
}

#[test]
fn no_compiler_or_script_can_find_the_token_in_its_own_or_an_ancestors_environment() {
    let test_box = TestBox::start();
    let token = test_box.untrusted("laptop");
    let w = Checkout::new().using(&test_box, &token);
    w.script(
        r#"let mut id = std::process::id().to_string();
        while let Ok(status) = fs::read_to_string(format!("/proc/{id}/status")) {
            let variables = fs::read(format!("/proc/{id}/environ")).unwrap_or_default();
            let variables = String::from_utf8_lossy(&variables);
            variables.split('\0').filter(|it| it.starts_with("SHIPPY_")).for_each(|it| println!("cargo:warning={it}"));
            id = status.lines().find_map(|line| line.strip_prefix("PPid:\t")).unwrap().into();
        }"#,
    );
    w.prints(r#"option_env!("SHIPPY_TOKEN")"#);
    let build = w.build();
    assert!(
        build.stderr().contains("SHIPPY_SERVER=") && !build.stderr().contains(&token),
        "{}",
        build.stderr()
    );
    assert_eq!(w.app_prints(), "None\n");
}
