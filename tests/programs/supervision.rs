//! `shippy-box`: starting, separating, restarting and stopping the daemons.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::unistd::{Pid, geteuid};
use serde_json::{Value, json};
use shippy_wire::blocking::Channel;

use crate::harness::http::Client;
use crate::harness::test_box::{assert_does_not_start, is_gone};
use crate::harness::unit::{SYSROOT, Unit};
use crate::harness::{TestBox, is_root};

const DAEMONS: [&str; 5] =
    ["shippy-broker", "shippy-frontend", "shippy-sandbox", "shippy-signin", "shippy-store"];

/// A line of `/proc/PID/status`, without its name.
fn status(pid: Pid, field: &str) -> String {
    let text = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    text.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim().to_owned()
}

fn uid_of(pid: Pid) -> u32 {
    status(pid, "Uid:").split('\t').next().unwrap().parse().unwrap()
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
}

/// Installs the box's programs in `folder` with `mode`, and returns a command for a box in `dir`.
fn box_installed_in(folder: &Path, mode: &str, dir: &Path) -> Command {
    let built = PathBuf::from(env!("CARGO_BIN_EXE_shippy-box"));
    let mut install = Command::new("install");
    install.args(["-D", "-m", mode, "-t"]).arg(folder).arg(&built);
    assert!(
        install.args(DAEMONS.map(|name| built.with_file_name(name))).status().unwrap().success()
    );
    let mut command = Command::new(folder.join("shippy-box"));
    command.arg(dir).args(["--listen", "127.0.0.1:0"]).env("PATH", "/nonexistent");
    command
}

#[test]
fn the_box_runs_five_programs_and_stops_them_on_sigterm() {
    let mut test_box = TestBox::without_toolchain("");
    let daemons = test_box.daemons();
    let names: BTreeSet<_> = daemons.iter().map(|(name, _)| name.as_str()).collect();
    assert_eq!(names, BTreeSet::from(DAEMONS));
    test_box.stop();
    assert!(daemons.iter().all(|&(_, pid)| is_gone(pid)));
    assert!(!test_box.log().contains("killed"));
}

#[test]
fn a_box_that_is_killed_takes_its_daemons_along_and_starts_again() {
    let mut test_box = TestBox::without_toolchain("");
    test_box.ctl(&["change", "--name", "before the crash"]);
    let (daemons, url) = (test_box.daemons(), test_box.url());
    test_box.kill();
    assert!(daemons.iter().all(|&(_, pid)| is_gone(pid)));
    test_box.restart();
    assert_eq!(test_box.url(), url);
    assert!(test_box.ctl(&["whoami"]).contains("before the crash"));
}

#[test]
fn a_daemon_that_dies_is_started_again() {
    let test_box = TestBox::without_toolchain("");
    for name in DAEMONS {
        let before = test_box.daemon(name);
        test_box.kill_daemon(name);
        assert_ne!(test_box.daemon(name), before);
        assert!(test_box.log().contains(&format!("{name} was killed by SIGKILL")));
        assert_eq!(test_box.status()["type"], "status");
        Client::anonymous(&test_box).request("GET", "/v1/health", b"").expect(200);
    }
}

#[test]
fn a_second_box_on_the_same_directory_is_refused() {
    let test_box = TestBox::without_toolchain("");
    assert_does_not_start(test_box.command(), "another shippy-box is running there");
    assert_eq!(test_box.status()["type"], "status");
}

#[test]
fn a_bad_configuration_is_refused_with_its_file_line_and_key() {
    let test_box = TestBox::stopped();
    test_box.configure("[exec]\nlocl = false\n");
    for words in
        ["config.toml", "line 2", "unknown key `locl`", "nearest valid key here is `local`"]
    {
        assert_does_not_start(test_box.command(), words);
    }
    assert!(!test_box.dir().exists());
}

#[test]
fn a_configuration_can_be_checked_without_starting_anything() {
    let test_box = TestBox::stopped();
    let checks = |text: &str| {
        test_box.configure(text);
        let output = test_box.command().arg("--check").output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    let as_people_write =
        "\u{feff}[limits] \r\n\r\n run_seconds = '1h 30m'\r\nshare_bytes = '1.5 GB' ";
    assert_eq!(checks(as_people_write), (true, String::new()));
    for (mistake, words) in [
        ("limits.share_bytes = 'lots'", "expected a size"),
        ("limits.run_seconds = 'soon'", "line 1: expected a time"),
        ("\n[limit]", "line 2: unknown key `limit`; the nearest valid key here is `limits`"),
        ("tls = { certificate = 'absent', key = 'absent' }", "cannot read"),
    ] {
        let (passes, said) = checks(mistake);
        assert!(!passes && said.contains(words), "{said}");
    }
    assert!(!test_box.dir().exists());
}

#[test]
fn a_directory_that_is_not_the_boxs_own_is_left_alone() {
    let test_box = TestBox::stopped();
    fs::create_dir_all(test_box.dir().join("run/precious")).unwrap();
    assert_does_not_start(test_box.command(), "not a box's directory");
    assert!(test_box.dir().join("run/precious").exists());
    set_mode(&test_box.dir(), 0o1777);
    assert_does_not_start(test_box.command(), "other accounts can write to it");
}

#[test]
fn the_box_works_from_private_folders_and_a_path_too_long_for_a_socket() {
    let mut test_box = TestBox::stopped();
    let private = test_box.scratch("private");
    let dir = private.join("long ".repeat(40));
    fs::create_dir_all(&dir).unwrap();
    set_mode(&private, 0o700);
    set_mode(&dir, 0o700);
    test_box.start_by(box_installed_in(&private.join("bin"), "700", &dir));
    std::os::unix::fs::symlink(dir, test_box.dir()).unwrap();
    test_box.ctl(&["toolchain", "add", SYSROOT.to_str().unwrap()]);
    Unit::script("one", "echo made > $OUT_DIR/file")
        .send(&Client::new(&test_box, &test_box.untrusted("ci")));
    test_box.wait();
    assert_eq!(test_box.status()["public_results"], 1);
}

#[test]
fn started_by_root_each_daemon_has_its_own_uid_and_no_capability() {
    if !is_root() {
        return;
    }
    let mut test_box = TestBox::without_toolchain("");
    let uids = |test_box: &TestBox| DAEMONS.map(|name| uid_of(test_box.daemon(name)));
    let first @ [broker, _, sandbox, _, store] = uids(&test_box);
    assert_eq!((broker, BTreeSet::from(first).len()), (0, 5));
    for (name, pid) in test_box.daemons() {
        for set in ["CapEff:", "CapPrm:", "CapInh:", "CapAmb:", "CapBnd:"] {
            assert_eq!(status(pid, set), "0000000000000000", "{name} {set}");
        }
        assert_eq!([status(pid, "NoNewPrivs:"), status(pid, "Groups:")], ["1", ""], "{name}");
    }
    let access = |name: &str| {
        let found = test_box.dir().join(name).metadata().unwrap();
        (found.uid(), found.gid(), found.mode() & 0o777)
    };
    let expected = [(0, 0, 0o700), (store, store, 0o700), (store, sandbox, 0o750)];
    assert_eq!(["broker", "store", "stage"].map(access), expected);
    test_box.restart();
    assert_eq!(uids(&test_box), first);
}

#[test]
fn a_directory_of_the_first_release_keeps_its_uids_and_gains_those_of_newer_daemons() {
    if !is_root() {
        return;
    }
    let mut test_box = TestBox::without_toolchain("");
    let uids = |test_box: &TestBox| DAEMONS.map(|name| uid_of(test_box.daemon(name)));
    let ([_, frontend, sandbox, _, store], path) =
        (uids(&test_box), test_box.dir().join("box.json"));
    test_box.stop();
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let recorded = record["uids"]["separate"].as_object_mut().unwrap();
    assert!(recorded.remove("signin").is_some() && recorded.remove("directory").is_some());
    fs::write(path, record.to_string()).unwrap();

    test_box.restart();
    let upgraded @ [.., signin, _] = uids(&test_box);
    assert_eq!(upgraded, [0, frontend, sandbox, signin, store]);
    assert_eq!(BTreeSet::from(upgraded).len(), 5);
    test_box.restart();
    assert_eq!(uids(&test_box), upgraded);
}

#[test]
fn a_socket_between_daemons_answers_its_one_peer_and_not_even_root() {
    if !is_root() {
        return;
    }
    let test_box = TestBox::without_toolchain("");
    let socket = test_box.dir().join("run/broker");
    let found = socket.metadata().unwrap();
    assert_eq!(
        (found.uid(), found.mode() & 0o777),
        (uid_of(test_box.daemon("shippy-store")), 0o600)
    );
    let request = json!({"type": "identify", "token": test_box.untrusted("ci")});
    assert!(Channel::connect(socket).unwrap().call::<Value>(&request, &[]).is_err());
    assert!(test_box.log().contains("refused uid 0"));
}

#[test]
fn a_daemon_inherits_neither_descriptors_nor_variables_from_whoever_starts_the_box() {
    if !is_root() {
        return;
    }
    let mut test_box = TestBox::stopped();
    let (plain, mut command) = (test_box.command(), Command::new("/bin/sh"));
    command.args(["-c", r#"exec "$@" 9>"$0""#]).arg(test_box.scratch("secret"));
    command.arg(plain.get_program()).args(plain.get_args());
    command.env("PATH", "/nonexistent").env("SHIPPY_TOKEN", "secret");
    test_box.start_by(command);
    for (name, pid) in DAEMONS.map(|name| (name, test_box.daemon(name))) {
        let open = fs::read_link(format!("/proc/{pid}/fd/9")).unwrap_or_default();
        let variables = fs::read_to_string(format!("/proc/{pid}/environ")).unwrap();
        assert!(!open.ends_with("secret") && !variables.contains("secret"), "{name}");
    }
}

#[test]
fn started_by_anyone_else_the_box_says_which_separations_are_missing() {
    let mut test_box = TestBox::stopped();
    let mut command = box_installed_in(&test_box.scratch("bin"), "755", &test_box.dir());
    let uid = if geteuid().is_root() { 2001 } else { geteuid().as_raw() };
    fs::create_dir(test_box.dir()).unwrap();
    if geteuid().is_root() {
        std::os::unix::fs::chown(test_box.dir(), Some(uid), Some(uid)).unwrap();
        assert_does_not_start(test_box.command(), "it belongs to uid 2001");
        command.uid(uid).gid(uid);
    }
    test_box.start_by(command);
    assert!(test_box.log().contains("all daemons share this account"));
    assert!(test_box.daemons().iter().all(|&(_, pid)| uid_of(pid) == uid));
    assert_eq!(test_box.status()["blobs"], 0);
}

#[test]
fn a_frontend_without_a_certificate_outlasts_a_reload() {
    let test_box = TestBox::without_toolchain("");
    let frontend = test_box.daemon("shippy-frontend");
    nix::sys::signal::kill(frontend, nix::sys::signal::SIGHUP).unwrap();
    Client::new(&test_box, "any").request("GET", "/v1/health", b"").expect(200);
    assert_eq!(test_box.daemon("shippy-frontend"), frontend);
}
