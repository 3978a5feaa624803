//! Incremental state that is made after a build, and what a target directory can do to that.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use rustix::fs::{FlockOperation, fcntl_lock};

use crate::harness::test_box::is_gone;
use crate::harness::{Checkout, eventually, refusing};

fn priming(w: &Checkout) -> Checkout {
    w.with("SHIPPY_PRIME", "on").with("CI", "")
}

fn orders(w: &Checkout) -> usize {
    w.scratch("store/v1/orders").read_dir().map_or(0, Iterator::count)
}

fn wait_for_primer(w: &Checkout) {
    eventually("every order is carried out", || orders(w) == 0);
}

/// What `find` prints for the incremental folder.
fn state(w: &Checkout, name: &str, format: &str) -> BTreeSet<String> {
    let arguments = ["target/debug/incremental", "-name", name, "-printf", format];
    let found = w.command("find").args(arguments).output().unwrap().stdout;
    String::from_utf8(found).unwrap().lines().map(String::from).collect()
}

/// `app` uses a macro that does `act` when it is primed, with `workshop` at hand.
fn when_primed(w: &Checkout, act: &str) {
    let workshop = r#"env::var("SHIPPY_DIVERT_TO").map(|it| Path::new(&it).with_file_name(""))"#;
    w.macro_gives(&format!("if let Ok(workshop) = {workshop} {{ {act} }} 1"));
}

/// A restored checkout whose orders wait until the second is called.
fn restored(w: &Checkout) -> (Checkout, impl FnOnce()) {
    w.build();
    let (second, locks) = (priming(&w.copy()), File::create(w.scratch("store/v1/locks")).unwrap());
    fcntl_lock(&locks, FlockOperation::LockExclusive).unwrap();
    second.build().assert_all("local");
    assert!(orders(w) > 0);
    let starter = second.clone();
    (second, move || {
        drop(locks);
        starter.shippy("--version");
        wait_for_primer(&starter);
    })
}

#[test]
fn the_first_edit_after_a_restored_build_reuses_primed_code() {
    let w = Checkout::new();
    w.library("pub mod a { pub fn get() -> Vec<u8> { vec![1] } }");
    w.prints_with(
        "mod b { pub fn get() -> String { 2.to_string() } }",
        "(dep::a::get(), b::get())",
    );
    let (w, prime) = restored(&w);
    let outputs =
        || w.command("ls").args(["-lisA", "--full-time", "target/debug/deps"]).output().unwrap();
    let before = outputs();
    prime();
    assert_eq!(outputs(), before);
    w.settles();

    let primed = state(&w, "*.o", "%i\n");
    assert_eq!(state(&w, "dep-graph.bin", "%p\n").len(), 2);
    w.write("dep/src/lib.rs", "pub mod a { pub fn get() -> Vec<u8> { vec![3] } }");
    assert_eq!(w.shippy("run").stdout(), "([3], \"2\")\n");
    let compiled = state(&w, "*.o", "%i\n").difference(&primed).count();
    assert!(compiled > 0 && 2 * compiled < primed.len(), "{compiled} of {}", primed.len());
    assert_eq!(orders(&w), 0);
}

#[test]
fn priming_is_off_in_ci_and_by_a_setting() {
    let w = Checkout::new();
    w.prints("1");
    let unset = priming(&w).with("SHIPPY_PRIME", "");
    unset.build();
    wait_for_primer(&w);
    assert_eq!(state(&w, "dep-graph.bin", "%p\n").len(), 1);
    w.write(w.scratch("quiet/shippy/config.toml"), "prime = false");
    let configured = unset.with("XDG_CONFIG_HOME", w.scratch("quiet"));
    for off in [unset.with("CI", "true"), unset.with("SHIPPY_PRIME", "off"), configured] {
        off.build();
        assert_eq!((orders(&w), state(&w, "dep-graph.bin", "%p\n").len()), (0, 0));
    }
}

#[test]
fn without_landlock_nothing_is_primed_and_the_user_is_told() {
    let w = priming(&Checkout::new());
    w.prints("1");
    refusing(nix::libc::SYS_landlock_create_ruleset, Vec::new(), || w.build())
        .assert_warns_once("Landlock");
    assert_eq!((orders(&w), state(&w, "dep-graph.bin", "%p\n").len()), (0, 0));
}

#[test]
fn a_primer_that_never_ends_holds_up_no_build_and_stops_for_each() {
    let w = Checkout::new();
    let tell = r#"fs::write(workshop.join("id"), std::process::id().to_string()).unwrap();"#;
    when_primed(&w, &format!("{tell} std::thread::sleep(std::time::Duration::from_secs(300));"));
    let w = priming(&w);
    w.build();
    let id = || fs::read_to_string(w.scratch("store/v1/workshop/id")).ok()?.parse().ok();
    eventually("the macro runs", || id().is_some());
    let (id, another) = (id().unwrap(), w.copy().with("SHIPPY_PRIME", "off"));
    let stat = fs::read_to_string(format!("/proc/{id}/stat")).unwrap();
    assert_eq!(stat.split(' ').nth(40), Some("5"), "it is not SCHED_IDLE");

    another.script(&format!(
        r#"while !fs::read_to_string("/proc/{id}/stat").unwrap().contains(") T") {{}}"#
    ));
    let mut bounded = another.command("timeout");
    bounded.args(["100", crate::harness::checkout::SHIPPY]);
    assert!(another.attempt_by(bounded, "build").output.status.success());

    w.prints("(mac::text!(), 2)");
    assert_eq!(w.shippy("run").stdout(), "(\"1\", 2)\n");
    eventually("the edit has ended it", || is_gone(nix::unistd::Pid::from_raw(id)));
    wait_for_primer(&w);
}

#[test]
fn primed_code_has_no_token_reaches_no_box_and_writes_nowhere() {
    let w = Checkout::new();
    let (tcp, socket) = (TcpListener::bind("127.0.0.1:0").unwrap(), w.scratch("control.sock"));
    let (_unix, token) =
        (UnixListener::bind(&socket).unwrap(), w.write(w.scratch("token"), "shippy_secret"));
    let tries = [
        r#"env::vars().any(|(_, value)| value.contains("shippy_secret"))"#.into(),
        r#"fs::read(format!("/proc/{}/environ", std::os::unix::process::parent_id())).is_ok()"#
            .into(),
        format!("fs::read({token:?}).is_ok()"),
        format!(r#"std::net::TcpStream::connect("{}").is_ok()"#, tcp.local_addr().unwrap()),
        r#"std::net::UdpSocket::bind("127.0.0.1:0").is_ok()"#.into(),
        format!("std::os::unix::net::UnixStream::connect({socket:?}).is_ok()"),
        r#"fs::write(package.join("planted"), "").is_ok()"#.into(),
        r#"fs::write(package.join("target/debug/deps/libplanted.so"), "").is_ok()"#.to_owned(),
    ];
    let report = r#"fs::create_dir(workshop.join(format!("state/reached-{reached:?}"))).unwrap();"#;
    when_primed(&w, &format!("let reached = [{}]; {report}", tries.join(", ")));
    priming(&w).with("SHIPPY_TOKEN", "shippy_secret").build();
    wait_for_primer(&w);
    assert_eq!(state(&w, "reached-*", "%f\n"), [format!("reached-{:?}", [false; 8])].into());
}

fn macro_library(w: &Checkout) -> PathBuf {
    let files = w.root.join("target/debug/deps").read_dir().unwrap().map(|it| it.unwrap().path());
    files.into_iter().find(|path| path.extension().is_some_and(|it| it == "so")).unwrap()
}

#[test]
fn priming_runs_nothing_that_was_planted_in_the_target_directory() {
    let w = Checkout::new();
    let leave = |name| format!(r#"fs::create_dir(workshop.join("state/ran-{name}")).unwrap();"#);
    when_primed(&w, &leave("honest"));
    let (second, prime) = restored(&w);
    prime();
    assert_eq!(state(&second, "ran-*", "%f\n"), ["ran-honest".into()].into());

    // It has the honest library's metadata, so rustc would take it.
    let honest = fs::read(macro_library(&second)).unwrap();
    let at = honest.windows(10).position(|it| it == b"ran-honest").unwrap();
    let forged = [&honest[..at], b"ran-forged", &honest[at + 10..]].concat();
    let (third, prime) = restored(&w);
    fs::write(macro_library(&third), forged).unwrap();
    prime();
    assert_eq!(state(&third, "ran-*", "%f\n"), [].into());
}

#[test]
fn priming_follows_no_link_out_of_the_target_directory() {
    let w = Checkout::new();
    w.prints("1");
    let outside = w.scratch("outside");
    fs::create_dir(&outside).unwrap();
    let (second, prime) = restored(&w);
    fs::remove_dir(second.root.join("target/debug/incremental")).unwrap();
    second.link("target/debug/incremental", &outside);
    prime();
    assert_eq!(outside.read_dir().unwrap().count(), 0);
}
