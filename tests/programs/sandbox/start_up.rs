//! Whom the helper serves, and what it does on a machine that cannot confine a run.

use nix::libc::{self, c_long};
use seccompiler::{SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, SeccompCondition, SeccompRule};
use shippy_ipc::sandbox::{Reply, Request};

use crate::harness::refusing;
use crate::harness::sandbox::{Helper, Launch, is_root};

#[track_caller]
fn runs_nothing(helper: &Helper, because: &str) {
    let (slots, lacks) = helper.status();
    assert!(slots == 0 && lacks.contains(because), "{slots} slots: {lacks}");
    let reply = helper.script(&["pid"]).reply();
    assert!(matches!(&reply, Reply::Unavailable { reason } if *reason == lacks), "{reply:?}");
}

fn helper_without(call: c_long) -> Helper {
    refusing(call, Vec::new(), Helper::start)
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
fn where_a_try_at_the_network_would_fail_unseen_nothing_runs() {
    let internet = SeccompCondition::new(0, Dword, Eq, libc::AF_INET as u64).unwrap();
    let rules = vec![SeccompRule::new(vec![internet]).unwrap()];
    runs_nothing(&refusing(libc::SYS_socket, rules, Helper::start), "RestrictAddressFamilies");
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
