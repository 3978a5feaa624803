//! Machines that are set up otherwise than the usual one.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::{Arc, Mutex};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use crate::harness::build::Build;
use crate::harness::checkout::SHIPPY;
use crate::harness::http::Client;
use crate::harness::network::Running;
use crate::harness::unit::Unit;
use crate::harness::{Checkout, TestBox, eventually, is_root};

/// Another principal's build, after the box has run a stranger's claims.
fn build_after_verifying(w: &Checkout, test_box: &TestBox) -> Build {
    w.using(test_box, &test_box.untrusted("first")).build();
    test_box.wait();
    w.copy().using(test_box, &test_box.untrusted("second")).same()
}

/// Gives this thread, and all that it starts, mounts of its own.
fn own_mounts() {
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    mount::<str, _, str, str>(None, "/", None, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None)
        .unwrap();
}

#[test]
fn a_box_with_few_descriptors_verifies_a_script_with_many_outputs() {
    let (w, mut test_box) = (Checkout::new(), TestBox::stopped());
    let (plain, mut limited) = (test_box.command(), Command::new("prlimit"));
    limited.arg("--nofile=1024:1024").arg(plain.get_program()).args(plain.get_args());
    test_box.start_by(limited);
    w.script(r#"for it in 0..1500 { std::fs::write(format!("{}/{it}", std::env::var("OUT_DIR").unwrap()), format!("{it} ").repeat(it)).unwrap() }"#);
    w.prints(r#"include_str!(concat!(env!("OUT_DIR"), "/7"))"#);
    build_after_verifying(&w, &test_box).assert_box_offered_all();
}

#[test]
fn a_warning_that_quotes_a_noncharacter_is_shared_as_it_is() {
    let (w, test_box) = (Checkout::new(), TestBox::start());
    w.write("src/main.rs", "fn main() { let unused = \"\u{ffff}\u{fdd0}x\"; }");
    assert!(w.copy().build().stderr().contains("\u{ffff}\u{fdd0}x"));
    build_after_verifying(&w, &test_box).assert_all("box");
}

#[test]
fn a_distributions_compiler_is_added_and_verifies_claims() {
    if !is_root() {
        return;
    }
    own_mounts();
    let sysroot = Command::new("rustc").arg("--print=sysroot").output().unwrap().stdout;
    let sysroot = String::from_utf8(sysroot).unwrap();
    mount::<_, _, str, str>(Some(sysroot.trim()), "/usr/local", None, MsFlags::MS_BIND, None)
        .unwrap();
    let (w, test_box) = (
        Checkout::new().with("PATH", "/usr/local/bin:/usr/bin:/bin"),
        TestBox::without_toolchain(""),
    );
    test_box.ctl(&["toolchain", "add", "/usr/local"]);
    w.script_gives("1");
    build_after_verifying(&w, &test_box).assert_all("box");
}

#[test]
fn a_daemon_reads_a_resolv_conf_that_links_elsewhere() {
    if !is_root() {
        return;
    }
    own_mounts();
    let elsewhere = tempfile::tempdir().unwrap();
    fs::write(elsewhere.path().join("resolv.conf"), "nameserver 127.0.0.1").unwrap();
    mount::<_, _, _, str>(Some("none"), "/etc", Some("tmpfs"), MsFlags::empty(), None).unwrap();
    std::os::unix::fs::symlink(elsewhere.path().join("resolv.conf"), "/etc/resolv.conf").unwrap();
    let confined = || {
        shippy_overflow::profile::confinement(1).apply_to_this_thread().unwrap();
        fs::read_to_string("/etc/resolv.conf")
    };
    assert!(std::thread::spawn(confined).join().unwrap().unwrap().contains("nameserver"));
}

#[test]
fn the_frontend_serves_every_address_that_it_is_given() {
    let [one, two] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let addresses = [&one, &two].map(|it| it.local_addr().unwrap());
    let (folder, mut frontend) = (tempfile::tempdir().unwrap(), Command::new("sh"));
    frontend.args(["-c", r#"LISTEN_PID=$$ exec "$0" 3<&0 4<&1 </dev/null >/dev/null"#]);
    frontend.arg(crate::harness::program("shippy-frontend")).current_dir(&folder);
    frontend.env("LISTEN_FDS", "2").env("LISTEN_FDNAMES", "http:http");
    let _frontend =
        Running(frontend.stdin(OwnedFd::from(one)).stdout(OwnedFd::from(two)).spawn().unwrap());
    for address in addresses {
        let (mut stream, mut status) = (TcpStream::connect(address).unwrap(), String::new());
        stream.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
        stream.write_all(b"GET /nowhere HTTP/1.1\r\nhost: a\r\n\r\n").unwrap();
        BufReader::new(stream).read_line(&mut status).unwrap();
        assert!(status.contains("404"), "{status}");
    }
}

#[test]
fn gc_names_the_account_that_is_in_its_way() {
    if !is_root() {
        return;
    }
    let (w, folder) = (Checkout::new(), tempfile::tempdir().unwrap());
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    w.prints("1");
    w.with("SHIPPY_DIR", folder.path()).build();
    let (shippy, mut gc) = (folder.path().join("shippy"), Command::new("setpriv"));
    w.sh(&format!(
        "cp {SHIPPY:?} {shippy:?}; chown -R 65534 {0:?}; chown 0 {0:?}/*/locks",
        folder.path()
    ));
    gc.arg("--reuid=65534")
        .arg(shippy)
        .arg("gc")
        .env_remove("CARGO_HOME")
        .env("SHIPPY_DIR", folder.path())
        .env("HOME", folder.path());
    let said = String::from_utf8(gc.current_dir("/").output().unwrap().stderr).unwrap();
    assert!(said.contains("another account such as root"), "{said}");
}

/// Object storage that answers as Amazon documents for a caller who may not list the bucket.
#[derive(Default)]
struct Storage {
    objects: std::collections::HashMap<String, Vec<u8>>,
    has_no_bucket: bool,
    forbids_deleting: bool,
    deletions: usize,
}

impl Storage {
    fn answer(&mut self, method: &str, path: &str, body: Vec<u8>) -> (u16, Vec<u8>) {
        self.deletions += usize::from(method == "DELETE");
        match method {
            _ if self.has_no_bucket => (404, "<Error><Code>NoSuchBucket</Code></Error>".into()),
            "GET" => self.objects.get(path).map_or((403, Vec::new()), |it| (200, it.clone())),
            "PUT" => (
                200,
                self.objects.insert(path.into(), body).map(|_| Vec::new()).unwrap_or_default(),
            ),
            "DELETE" if self.forbids_deleting => (403, Vec::new()),
            "DELETE" => (204, self.objects.remove(path).map(|_| Vec::new()).unwrap_or_default()),
            _ => (501, Vec::new()),
        }
    }

    /// Returns it with a box that has sent sixteen results there, and has only the last few on its disk.
    fn with_box() -> (Arc<Mutex<Self>>, TestBox, Client) {
        let (storage, listener) =
            (Arc::<Mutex<Self>>::default(), TcpListener::bind("127.0.0.1:0").unwrap());
        let (address, shared) = (listener.local_addr().unwrap(), storage.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let mut reader = BufReader::new(&stream);
                let head = Vec::from_iter(
                    (&mut reader).lines().map_while(Result::ok).take_while(|it| !it.is_empty()),
                );
                let length =
                    head.iter().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
                let mut body = vec![0; length.unwrap_or(0)];
                let (Some(first), Ok(())) =
                    (head.first(), std::io::Read::read_exact(&mut reader, &mut body))
                else {
                    continue;
                };
                let words = Vec::from_iter(first.split(' '));
                let (status, body) = shared.lock().unwrap().answer(words[0], words[1], body);
                let head = format!(
                    "HTTP/1.1 {status} X\r\nconnection: close\r\netag: \"a\"\r\nlast-modified: Thu, 01 Jan 2026 00:00:00 GMT\r\ncontent-length: {}\r\n\r\n",
                    body.len()
                );
                let _ = (&stream).write_all(&[head.as_bytes(), &body].concat());
            }
        });
        let mut test_box = TestBox::stopped();
        fs::write(test_box.scratch("keys"), "access_key_id = 'a'\nsecret_access_key = 'b'")
            .unwrap();
        test_box.configure(&format!(
            "exec.local = false\nlimits.store_bytes = '2 MiB'\n[overflow]\nendpoint = 'http://{address}'\nbucket = 'b'\ncredentials_file = 'keys'"
        ));
        test_box.restart();
        let main = Client::new(&test_box, &test_box.trusted("main"));
        (0..16).for_each(|number| send(&test_box, &main, number));
        (storage, test_box, main)
    }
}

fn unit(number: u64) -> Unit {
    Unit::script(&format!("unit{number}"), "").makes("file", format!("{number:04}").repeat(50_000))
}

fn send(test_box: &TestBox, main: &Client, number: u64) {
    let sent = || test_box.status()["overflow"]["bytes"].as_u64().unwrap();
    let before = sent();
    unit(number).send(main);
    eventually("it has been sent", || number < 5 || sent() > before);
}

#[test]
fn a_missing_object_is_lost_although_it_is_forbidden_and_a_missing_bucket_loses_nothing() {
    let (storage, test_box, main) = Storage::with_box();
    let comes = |number| {
        let files = main.fetch(unit(number).key()).map(|it| it.files);
        files.is_some_and(|it| it.values().all(|blob| main.download(blob.digest).status == 200))
    };
    let trouble = || test_box.status()["overflow"]["trouble"].as_str().map(String::from);
    storage.lock().unwrap().has_no_bucket = true;
    eventually("the bucket is missed", || {
        !comes(0) && trouble().is_some_and(|it| it.contains("bucket"))
    });
    storage.lock().unwrap().has_no_bucket = false;
    eventually("the result comes back", || comes(0));
    storage.lock().unwrap().objects.clear();
    eventually("another is dropped", || !comes(1) && test_box.status()["public_results"] == 15);
    assert_eq!(trouble(), None);
}

#[test]
fn objects_are_deleted_one_at_a_time_and_a_failure_stops_no_upload() {
    let (storage, test_box, main) = Storage::with_box();
    storage.lock().unwrap().forbids_deleting = true;
    test_box.ctl(&["result", "withdraw", "--yes", "--package", "unit0"]);
    eventually("a deletion has failed", || storage.lock().unwrap().deletions > 0);
    send(&test_box, &main, 16);
    storage.lock().unwrap().forbids_deleting = false;
    eventually("the object goes", || storage.lock().unwrap().objects.len() == 16);
}
