//! Whom the helper serves, and what it does on a machine that cannot confine a run.

use std::collections::BTreeMap;

use nix::libc::{self, c_long};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use shippy_messages::sandbox::{Reply, Request};

use super::store_side::{Helper, Launch, is_root};

#[track_caller]
fn runs_nothing(helper: &Helper, because: &str) {
    let (slots, lacks) = helper.status();
    assert!(slots == 0 && lacks.contains(because), "{slots} slots: {lacks}");
    let reply = helper.script(&["pid"]).reply();
    assert!(matches!(&reply, Reply::Unavailable { reason } if *reason == lacks), "{reply:?}");
}

/// A helper on a kernel that seems not to have `call`.
fn helper_without(call: c_long) -> Helper {
    let missing = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    let (calls, architecture) =
        (BTreeMap::from([(call, vec![])]), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, missing, architecture).unwrap();
    let start = || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        Helper::start()
    };
    std::thread::spawn(start).join().unwrap()
}

#[test]
fn the_helper_reports_its_slots_and_that_runs_have_no_cgroup() {
    let (slots, lacks) = Helper::with("exec.slots = 3").status();
    assert!(slots == 3 && lacks.contains("no cgroup"), "{slots} slots: {lacks}");
}

#[test]
fn only_the_stores_uid_is_answered() {
    let store_uid = nix::unistd::geteuid().as_raw() + 1;
    let helper = Launch { store_uid, ..Launch::default() }.start();
    let channel = helper.connect();
    // This fails if the helper has hung up already.
    let _ = channel.send(&Request::Status {}, &[]);
    assert!(channel.recv::<Reply>().unwrap().is_none());
    assert!(helper.log().contains("refused uid"));
}

#[test]
fn without_landlock_or_seccomp_the_helper_stops_and_says_why() {
    for (call, why) in [
        (libc::SYS_landlock_create_ruleset, "Landlock ABI 2 is missing"),
        (libc::SYS_seccomp, "cannot install a seccomp filter"),
    ] {
        let mut helper = helper_without(call);
        assert_eq!(helper.process.wait().unwrap().code(), Some(1));
        assert!(helper.log().contains("cannot confine itself") && helper.log().contains(why));
    }
}

#[test]
fn without_the_means_to_mount_nothing_runs() {
    runs_nothing(&helper_without(libc::SYS_fsopen), "cannot mount a new root");
}

#[test]
fn with_local_runs_turned_off_nothing_runs() {
    runs_nothing(&Helper::with("exec.local = false"), "exec.local is false");
}

#[test]
fn as_root_nothing_runs() {
    if !is_root() {
        return crate::harness::skip("it needs root");
    }
    runs_nothing(&Launch { uid: None, ..Launch::default() }.start(), "started as root");
}
