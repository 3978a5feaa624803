//! What a daemon could do if it were broken into. A thread takes on its real profile, and tries.

use std::fs::{self, File};
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::UnixStream;
use std::process::Command;

use landlock::{AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr};
use nix::libc;
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};
use shippy_confine::Confinement;
use shippy_daemon::config::Tls;
use shippy_wire::blocking::Channel;

use crate::harness::http::Client;
use crate::harness::test_box::assert_does_not_start;
use crate::harness::{TestBox, is_root, refusing, skip};

/// A server on loopback, and a TCP socket that is not connected yet.
struct Network(SocketAddr, std::os::fd::OwnedFd);

type Act = fn(&Network) -> io::Result<()>;

const ACTS: [(&str, Act); 13] = [
    ("read tokens", |_| File::open("broker/file").map(drop)),
    ("write tokens", |_| fs::write("broker/file", "")),
    ("read blobs", |_| File::open("store/file").map(drop)),
    ("write blobs", |_| fs::write("store/file", "")),
    ("write toolchains", |_| fs::write("toolchains/file", "")),
    ("read the key", |_| File::open("tls/file").map(drop)),
    ("write the key", |_| fs::write("tls/file", "")),
    ("read accounts", |_| File::open("/etc/passwd").map(drop)),
    ("connect", |network| TcpStream::connect(network.0).map(drop)),
    ("connect a socket that it was given", |network| {
        Ok(rustix::net::connect(&network.1, &network.0)?)
    }),
    ("send a datagram", |_| UdpSocket::bind("127.0.0.1:0").map(drop)),
    ("start a process", |_| Command::new("/bin/true").status().map(drop)),
    ("execute", |_| match nix::unistd::execv(c"/nonexistent", &[c""]) {
        Err(nix::Error::ENOENT) => Ok(()),
        Err(refused) => Err(refused.into()),
    }),
];

/// The acts that work in a state directory, once `profile` has been applied there. `profile` is told
/// the server's port.
fn possible(profile: impl FnOnce(u16) -> Option<Confinement> + Send) -> Vec<&'static str> {
    let (state, server) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    for folder in ["broker", "store", "stage", "toolchains", "sandbox", "tls"] {
        fs::create_dir(state.path().join(folder)).unwrap();
        fs::write(state.path().join(folder).join("file"), "").unwrap();
    }
    let socket = rustix::net::socket(
        rustix::net::AddressFamily::INET,
        rustix::net::SocketType::STREAM,
        None,
    );
    let network = Network(server.local_addr().unwrap(), socket.unwrap());
    let attempt = || {
        unshare(CloneFlags::CLONE_FS).unwrap();
        std::env::set_current_dir(&state).unwrap();
        profile(network.0.port()).iter().for_each(|it| it.apply_to_this_thread().unwrap());
        UnixStream::pair().unwrap();
        ACTS.iter().filter(|(_, act)| act(&network).is_ok()).map(|(name, _)| *name).collect()
    };
    std::thread::scope(|scope| scope.spawn(attempt).join().unwrap())
}

/// Whether Landlock can restrict TCP ports, which it can since Linux 6.7.
fn landlock_governs_ports() -> bool {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    strict.handle_access(AccessNet::ConnectTcp).is_ok()
}

/// Only the frontend is ever given a network socket. Nothing but Landlock would keep another daemon
/// from connecting one.
fn possible_without_a_socket(profile: fn() -> Confinement) -> Vec<&'static str> {
    let acts = possible(|_| Some(profile())).into_iter();
    acts.filter(|act| landlock_governs_ports() || !act.ends_with("that it was given")).collect()
}

#[test]
fn without_a_profile_every_act_works() {
    assert_eq!(possible(|_| None), ACTS.map(|(name, _)| name));
}

#[test]
fn the_frontend_opens_only_its_certificate_and_cannot_connect_out() {
    let profile = |tls: Option<&Tls>| Some(shippy_frontend::profile::confinement(tls).unwrap());
    let tls = Tls { certificate: "tls/file".into(), key: "tls/file".into() };
    assert_eq!(possible(|_| profile(Some(&tls))), ["read the key"]);
    assert_eq!(possible(|_| profile(None)), [""; 0]);
}

#[test]
fn the_broker_cannot_reach_the_network_blobs_or_client_code() {
    let acts = possible_without_a_socket(shippy_broker::profile::confinement);
    assert_eq!(acts, ["read tokens", "write tokens", "read accounts"]);
}

#[test]
fn the_store_cannot_reach_the_network_or_execute_anything() {
    let acts = possible_without_a_socket(shippy_store::profile::confinement);
    assert_eq!(acts, ["read blobs", "write blobs", "write toolchains"]);
}

#[test]
fn the_sandbox_helper_cannot_see_the_store_tokens_or_the_network() {
    assert_eq!(possible_without_a_socket(|| shippy_sandbox::profile::confinement(None)), [""; 0]);
}

#[test]
fn what_checks_ssh_signatures_has_no_file_and_no_network() {
    assert_eq!(possible_without_a_socket(shippy_signin::profile::confinement), [""; 0]);
}

const WITH_A_PORT: [fn(u16) -> Confinement; 4] = [
    shippy_worker::profile::confinement,
    shippy_overflow::profile::confinement,
    shippy_directory::profile::confinement,
    shippy_signin::profile::for_issuer,
];

/// What a daemon can do whose port is `below` the listener's. A worker's toolchains are its own copies.
fn beyond_its_own(profile: fn(u16) -> Confinement, below: u16) -> Vec<&'static str> {
    let is_worker = std::ptr::fn_addr_eq(
        profile,
        shippy_worker::profile::confinement as fn(u16) -> Confinement,
    );
    let mut acts = possible(|port| Some(profile(port - below)));
    acts.retain(|it| !is_worker || *it != "write toolchains");
    acts
}

#[test]
fn the_daemons_that_reach_out_have_nothing_of_the_boxs() {
    for profile in WITH_A_PORT {
        let acts = beyond_its_own(profile, 0);
        assert_eq!(acts, ["read accounts", "connect", "connect a socket that it was given"]);
    }
}

#[test]
fn the_daemons_that_reach_out_cannot_connect_to_another_tcp_port() {
    if !landlock_governs_ports() {
        return skip("it needs Linux 6.7");
    }
    for profile in WITH_A_PORT {
        assert_eq!(beyond_its_own(profile, 1), ["read accounts"]);
    }
}

#[test]
fn the_frontend_cannot_say_who_a_caller_is_or_ask_any_daemon_but_the_store() {
    if !is_root() {
        return;
    }
    let test_box = TestBox::without_toolchain("");
    let blob = Client::new(&test_box, &test_box.untrusted("alice")).upload(b"private");
    let uid =
        std::os::unix::fs::MetadataExt::uid(&test_box.dir().join("run/store").metadata().unwrap());
    let as_the_frontend = || {
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(uid)).unwrap();
        let connect = |name| Channel::connect(test_box.dir().join(name));
        for name in ["run/broker", "run/store-admin", "run/sandbox", "run/signin"] {
            assert_eq!(
                connect(name).unwrap_err().kind(),
                io::ErrorKind::PermissionDenied,
                "{name}"
            );
        }
        assert_eq!(
            connect("control.sock").unwrap().recv::<Value>().unwrap().unwrap().0["type"],
            "error"
        );
        let request = json!({ "token": null, "caller": 2, "action": { "download": blob } });
        let (reply, files) = connect("run/store").unwrap().call::<Value>(&request, &[]).unwrap();
        assert!(reply["answer"]["refused"].is_object() && files.is_empty());
    };
    std::thread::scope(|scope| scope.spawn(as_the_frontend).join().unwrap());
}

#[test]
fn every_thread_of_every_daemon_is_confined() {
    let test_box = TestBox::without_toolchain("");
    Client::new(&test_box, &test_box.untrusted("alice")).upload(b"this starts threads");
    let filters = |status: &str| -> u32 {
        status
            .lines()
            .find_map(|line| line.strip_prefix("Seccomp_filters:\t"))
            .unwrap()
            .parse()
            .unwrap()
    };
    let inherited = filters(&fs::read_to_string("/proc/thread-self/status").unwrap());
    let mut threads = 0;
    for (name, pid) in test_box.daemons() {
        for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap() {
            let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
            let has = |line| status.contains(line);
            assert!(has("NoNewPrivs:\t1") && has("CapPrm:\t0000000000000000"), "{name}");
            assert_eq!(filters(&status), inherited + 1, "{name}");
            threads += 1;
        }
    }
    assert!(threads > 4);
}

#[test]
fn a_daemon_that_cannot_confine_itself_stops_the_box_and_says_why() {
    let test_box = TestBox::stopped();
    for (call, why) in [
        (libc::SYS_landlock_create_ruleset, "cannot confine itself, and so stops: Landlock"),
        (libc::SYS_seccomp, "cannot confine itself, and so stops: cannot install a seccomp"),
    ] {
        refusing(call, Vec::new(), || assert_does_not_start(test_box.command(), why));
    }
}
