//! 200 honest clients, first alone and then beside one principal who floods the box with claims, slow
//! bodies and connections. Then the memory that comparing huge archives takes.
//!
//!     cargo bench --bench load [-- SECONDS [PAUSE]]
//!
//! A client's hit is three requests. Between two it waits PAUSE milliseconds on average, by default none.
//! The flood's threads have the lowest priority, since a real one would not use the box's processors.

use std::collections::VecDeque;
use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use serde_json::json;
use shippy_harness::TestBox;
use shippy_harness::http::blob_path;
use shippy_harness::keep_alive::KeepAliveClient;
use shippy_harness::unit::Unit;
use shippy_unit::BlobId;

const CLIENTS: usize = 200;
const UNITS: usize = 100;
const SLOW_BODIES: usize = 1000;
const IDLE_CONNECTIONS: usize = 3000;

fn public(number: usize) -> Unit {
    Unit::script(&format!("public{number}"), "")
        .makes("file", format!("{number:08}").repeat(8 << 10))
}

fn kibibytes(process: Pid, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

/// How long each request took. One that fails ends the benchmark.
fn honest(
    mut caller: KeepAliveClient,
    hits: &[[(&str, String, String); 3]],
    pause: u64,
    stop: &AtomicBool,
) -> Vec<Duration> {
    let mut times = Vec::new();
    while !stop.load(Ordering::Relaxed) {
        sleep(Duration::from_millis(fastrand::u64(..=2 * pause)));
        for (method, path, body) in fastrand::choice(hits).unwrap() {
            let start = Instant::now();
            caller.ask(method, path, body.as_bytes()).unwrap();
            times.push(start.elapsed());
        }
    }
    times
}

/// Keeps its newest `most` connections open, and returns how many it made.
fn hold_open(address: &str, start: &str, most: usize, stop: &AtomicBool) -> usize {
    let mut held = VecDeque::new();
    let numbers = (0..).take_while(|_| !stop.load(Ordering::Relaxed));
    let connect = |number: &usize| {
        let Ok(mut connection) = TcpStream::connect(address) else { return false };
        let _ = connection.write_all(start.as_bytes());
        held.push_front(connection);
        held.truncate(most);
        if !start.is_empty() {
            let _ = (&held[number % held.len()]).write(b" ");
        }
        sleep(Duration::from_millis(2));
        true
    };
    numbers.filter(connect).count()
}

fn flood(address: &str, token: &str, stop: &AtomicBool) {
    rustix::process::setpriority_process(Some(rustix::thread::gettid()), 19).unwrap();
    let mut caller = KeepAliveClient::new(address, token);
    let slow = caller.head("PUT", &blob_path(BlobId::of_bytes(b"")), 1 << 20);
    scope(|threads| {
        let bodies = threads.spawn(|| hold_open(address, &slow, SLOW_BODIES, stop));
        let idle = threads.spawn(|| hold_open(address, "", IDLE_CONNECTIONS, stop));
        let numbers = (0..).take_while(|_| !stop.load(Ordering::Relaxed));
        let claims = numbers
            .filter(|it| {
                caller.send(&Unit::script(&format!("flood{it}"), "seq 30000000 | cksum")).is_ok()
            })
            .count();
        let (bodies, idle) = (bodies.join().unwrap(), idle.join().unwrap());
        assert!(claims > 0 && bodies > 0 && idle > 0, "there was no flood");
        println!("the flood: {claims} claims taken, {bodies} slow bodies, {idle} idle connections");
    });
}

/// Returns the 99th percentile.
fn phase(
    test_box: &TestBox,
    tokens: &[String],
    flooder: Option<&str>,
    (seconds, pause): (u64, u64),
) -> Duration {
    let hits = Vec::from_iter((0..UNITS).map(public).map(|unit| {
        let blob = unit.result.files.values().next().unwrap().digest;
        [
            ("POST", "/v1/lookup".into(), json!({ "recipe": unit.recipe_digest() }).to_string()),
            ("POST", "/v1/fetch".into(), json!({ "key": unit.key() }).to_string()),
            ("GET", blob_path(blob), String::new()),
        ]
    }));
    let (stop, address) = (&AtomicBool::new(false), test_box.address());
    let mut times: Vec<_> = scope(|threads| {
        let clients = tokens.iter().map(|token| {
            threads.spawn(|| honest(KeepAliveClient::new(address, token), &hits, pause, stop))
        });
        let clients = Vec::from_iter(clients);
        flooder.map(|token| threads.spawn(move || flood(address, token, stop)));
        for _ in 0..5 {
            sleep(Duration::from_secs(seconds) / 5);
            let daemons = test_box.daemons().into_iter();
            let memory = daemons.map(|(name, pid)| {
                format!("{name} {:.1}", kibibytes(pid, "VmRSS:") as f64 / 1024.0)
            });
            println!("MiB: {}", Vec::from_iter(memory).join(", "));
        }
        stop.store(true, Ordering::Relaxed);
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });
    times.sort();
    let [median, p99] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    println!("{} honest requests, all answered: median {median:.2?}, p99 {p99:.2?}\n", times.len());
    p99
}

/// By how much the store's peak memory grows while it compares two archives that differ at the end.
fn compare(members: usize, member_bytes: usize) {
    let mut test_box = TestBox::start_with("exec.local = false");
    let member = format!("{:<48}{member_bytes:<10}`\n{}", "member.o/", " ".repeat(member_bytes));
    let mut archive = ("!<arch>\n".to_owned() + &member.repeat(members)).into_bytes();
    for token in [test_box.trusted("main"), test_box.untrusted("fork")] {
        *archive.last_mut().unwrap() ^= 1;
        KeepAliveClient::new(test_box.address(), &token)
            .send(&Unit::script("one", "").makes("lib.a", &archive))
            .unwrap();
    }
    // A new store process has nothing else in its peak.
    test_box.configure("");
    test_box.restart();
    test_box.wait();
    let peak = kibibytes(test_box.daemon("shippy-store"), "VmHWM:");
    let why = &test_box.rows(&["claim", "list"])[0]["why"];
    test_box.restart();
    test_box.status();
    let idle = kibibytes(test_box.daemon("shippy-store"), "VmHWM:");
    println!(
        "{why}, {} MiB: the store's peak was {peak} KiB, and idle is {idle} KiB",
        archive.len() >> 20
    );
    assert!(why.as_str().unwrap().starts_with("lib.a") && peak < idle + (8 << 10));
}

fn main() {
    shippy_daemon::raise_descriptor_limit().unwrap();
    let mut numbers = std::env::args().filter_map(|argument| argument.parse().ok());
    let (seconds, pause) = (numbers.next().unwrap_or(300), numbers.next().unwrap_or(0));
    let test_box = TestBox::start();
    let mut main = KeepAliveClient::new(test_box.address(), &test_box.trusted("main"));
    (0..UNITS).for_each(|number| main.send(&public(number)).unwrap());
    let tokens =
        Vec::from_iter((0..CLIENTS).map(|number| test_box.untrusted(&format!("honest{number}"))));
    let quiet = phase(&test_box, &tokens, None, (seconds / 5, pause));
    let flooded = phase(&test_box, &tokens, Some(&test_box.untrusted("greedy")), (seconds, pause));
    println!(
        "p99 under the flood: {:.2} times the quiet figure\n",
        flooded.div_duration_f64(quiet)
    );
    drop(test_box);
    compare(1, 1 << 30);
    compare(1_000_000, 2);
}
