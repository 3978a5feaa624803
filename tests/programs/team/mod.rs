//! What one member of a team has built, the next does not build again.

mod history;
mod laptops;
mod paths;
mod plain_cargo;
mod policy;
mod repository;
mod scripts;

use crate::harness::{Checkout, TestBox};

const SECRET: &str = "a-value-that-must-not-leave";

/// The same checkout, as a new untrusted principal with an empty local store.
fn stranger(w: &Checkout, test_box: &TestBox) -> Checkout {
    w.using(test_box, &test_box.untrusted(&format!("stranger-{}", fastrand::u32(..))))
}

fn ci(w: &Checkout, test_box: &TestBox) -> Checkout {
    w.using(test_box, &test_box.trusted(&format!("ci-{}", fastrand::u32(..)))).with("CI", "true")
}

/// `app` depends on `mid`, and that on `low`.
fn chain() -> Checkout {
    let w = Checkout::new();
    w.package("app", &["mid"], "");
    w.package("mid", &["low"], "");
    w.package("low", &[], "");
    w.write("low/src/lib.rs", "pub fn f() -> u8 { 1 }");
    w.write("mid/src/lib.rs", "pub fn f() -> u8 { low::f() }");
    w.prints("mid::f()");
    w.write(".gitignore", "target\n");
    w
}

/// The same checkout, for a user whose home has this git configuration.
fn with_git_configuration(w: &Checkout, text: &str) -> Checkout {
    let home = w.scratch(&format!("home-{}", fastrand::u32(..)));
    w.write(home.join("dotfiles/git"), text);
    std::os::unix::fs::symlink("dotfiles/git", home.join(".gitconfig")).unwrap();
    let kept = |name: &str, usual: &str| {
        std::env::var_os(name).unwrap_or_else(|| std::env::home_dir().unwrap().join(usual).into())
    };
    w.with("CARGO_HOME", kept("CARGO_HOME", ".cargo"))
        .with("RUSTUP_HOME", kept("RUSTUP_HOME", ".rustup"))
        .with("HOME", home)
}
