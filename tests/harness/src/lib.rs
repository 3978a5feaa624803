//! What the black-box tests and the benchmarks share: real programs, started as their users start them.

pub mod build;
pub mod checkout;
pub mod damage;
pub mod http;
pub mod keep_alive;
pub mod link;
pub mod network;
pub mod packed;
pub mod proxies;
pub mod registry;
pub mod sandbox;
pub mod stand_in;
pub mod test_box;
pub mod unit;

pub use checkout::Checkout;
pub use test_box::TestBox;

/// The path of one of shippy's programs. Cargo gives `CARGO_BIN_EXE_*` to a library only at run time,
/// and only since 1.94. Before that, the programs are in a folder above the running test.
pub fn program(name: &str) -> std::path::PathBuf {
    let given = std::env::var_os(format!("CARGO_BIN_EXE_{name}")).map(Into::into);
    let test = std::env::current_exe().unwrap();
    let above = || test.ancestors().map(|folder| folder.join(name)).find(|path| path.is_file());
    given.or_else(above).unwrap_or_else(|| panic!("{name} has not been built"))
}

/// Says that the calling test cannot run here, after which it should return. In CI, where every
/// test must run, it fails the test.
pub fn skip(why: &str) {
    use std::io::Write;

    let test = std::thread::current().name().unwrap_or_default().to_owned();
    assert!(std::env::var_os("CI").is_none(), "{test} cannot be skipped in CI: {why}");
    // Not `eprintln!`, which the test runner hides when a test passes.
    let _ = writeln!(std::io::stderr(), "skipped {test}: {why}");
}

/// Whether this is root. If not, the calling test is [skipped](skip).
pub fn is_root() -> bool {
    let is_root = nix::unistd::geteuid().is_root();
    if !is_root {
        skip("it needs root");
    }
    is_root
}

/// Whether `program` is on `PATH`. If not, the calling test is [skipped](skip).
pub fn has_tool(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).any(|folder| folder.join(program).is_file());
    if !found {
        skip(&format!("it needs {program}"));
    }
    found
}

/// Whether `ssh-keygen` can run. If not, the calling test is [skipped](skip).
pub fn has_ssh_keygen() -> bool {
    let has_account = nix::unistd::User::from_uid(nix::unistd::getuid()).unwrap().is_some();
    if !has_account {
        skip("ssh-keygen needs an account for this uid");
    }
    has_account && has_tool("ssh-keygen")
}

/// Whether rustup has a nightly toolchain. If not, the calling test is [skipped](skip).
pub fn has_nightly() -> bool {
    let listed = std::process::Command::new("rustup").args(["toolchain", "list"]).output();
    let is_nightly = |line: &str| {
        line.strip_prefix("nightly-").is_some_and(|rest| rest.starts_with(std::env::consts::ARCH))
    };
    let found = listed.is_ok_and(|it| String::from_utf8_lossy(&it.stdout).lines().any(is_nightly));
    if !found {
        skip("it needs rustup's nightly toolchain");
    }
    found
}

/// Waits for something that another process is about to do. The limit only turns a hang into a
/// failure.
pub fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(120);
    while !has_happened() {
        assert!(std::time::Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

/// Does `work` on a kernel that seems not to have `call`, or not with the arguments that `rules` name.
pub fn refusing<T: Send>(
    call: nix::libc::c_long,
    rules: Vec<seccompiler::SeccompRule>,
    work: impl FnOnce() -> T + Send,
) -> T {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    let missing = SeccompAction::Errno(nix::libc::ENOSYS.cast_unsigned());
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter =
        SeccompFilter::new([(call, rules)].into(), SeccompAction::Allow, missing, architecture);
    let filtered = || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(filtered).join().unwrap())
}
