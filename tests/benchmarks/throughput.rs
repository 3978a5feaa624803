//! What the box can serve: look-ups in a small and a huge index, opening that after a crash, downloads beside
//! nginx's, and the cost of a run that does nothing.
//!
//!     cargo bench --bench throughput [-- RESULTS]

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use shippy_api::http::{LOOKUP, OFFER};
use shippy_harness::TestBox;
use shippy_harness::http::blob_path;
use shippy_harness::keep_alive::KeepAliveClient;
use shippy_harness::unit::Unit;
use shippy_ipc::sandbox::Reply;
use shippy_unit::{BlobId, Value};

const MEASURING_TIME: Duration = Duration::from_secs(4);

/// What `work` gives on this many threads together.
fn together(threads: usize, work: impl Fn(usize) -> usize + Sync) -> usize {
    thread::scope(|scope| {
        let work = &work;
        let all = Vec::from_iter((0..threads).map(|number| scope.spawn(move || work(number))));
        all.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

/// The sum of what each thread's `step` gives, for each second.
fn rate<S: FnMut() -> usize>(threads: usize, step: impl Fn() -> S + Sync) -> f64 {
    let start = Instant::now();
    let keep_on =
        |_| std::iter::repeat_with(step()).take_while(|_| start.elapsed() < MEASURING_TIME).sum();
    together(threads, keep_on) as f64 / start.elapsed().as_secs_f64()
}

/// Each has its own recipe, and its own manifest of twenty names.
fn result(number: usize) -> Unit {
    let reads = (0..20).map(|file| format!("path:registry/index/package-{number}/src/{file}.rs"));
    reads
        .fold(Unit::script(&format!("unit{number}"), ""), |unit, it| unit.finds(&it, Value::Absent))
}

fn publish(test_box: &TestBox, token: &str, numbers: Range<usize>) {
    const WRITERS: usize = 200;
    together(WRITERS, |writer| {
        let mut caller = KeepAliveClient::new(test_box.address(), token);
        let offers =
            numbers.clone().skip(writer).step_by(WRITERS).map(|it| json!(result(it).offer()));
        offers.map(|it| caller.ask("POST", OFFER, it.to_string().as_bytes()).unwrap().len()).sum()
    });
}

/// Of random results among the first `count`.
fn look_up_rate(test_box: &TestBox, token: &str, count: usize) -> f64 {
    let chosen = (0..count.min(100_000)).map(|_| result(fastrand::usize(..count)).recipe_digest());
    let bodies = Vec::from_iter(chosen.map(|it| json!({ "recipe": it }).to_string()));
    rate(16, || {
        let (mut caller, bodies) = (KeepAliveClient::new(test_box.address(), token), &bodies);
        move || {
            let body = fastrand::choice(bodies).unwrap().as_bytes();
            assert!(caller.ask("POST", LOOKUP, body).unwrap().len() > 500);
            1
        }
    })
}

fn look_ups(most: usize) {
    let mut test_box = TestBox::without_toolchain("");
    let token = test_box.trusted("main");
    let measure = |count: usize, state: &str| {
        let rate = look_up_rate(&test_box, &token, count);
        println!("{count} results, {state}: {rate:.0} look-ups a second");
        rate
    };
    publish(&test_box, &token, 0..1000);
    let small = measure(1000, "in memory");
    publish(&test_box, &token, 1000..most);
    let mut index = File::open(test_box.dir().join("store/index.redb")).unwrap();
    rustix::fs::sync();
    rustix::fs::fadvise(&index, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    measure(most, "on the disk");
    io::copy(&mut index, &mut io::sink()).unwrap();
    let large = measure(most, "in memory");
    println!("in memory, a look-up costs {:.2} times as much in the larger index", small / large);
    test_box.kill();
    let start = Instant::now();
    test_box.restart();
    println!("starting after a crash: {:.1?}", start.elapsed());
}

/// In MiB a second, over four connections. The reader keeps nothing, so that it costs little.
fn download_rate(address: &str, token: &str, paths: &[String]) -> f64 {
    let bytes = rate(4, || {
        let mut connection = BufReader::new(TcpStream::connect(address).unwrap());
        let (caller, mut room) = (KeepAliveClient::new(address, token), vec![0; 256 << 10]);
        move || {
            let head = caller.head("GET", fastrand::choice(paths).unwrap(), 0);
            connection.get_mut().write_all(head.as_bytes()).unwrap();
            let lines = (&mut connection).lines().map(|line| line.unwrap().to_lowercase());
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            assert!(head[0].contains(" 200 "), "{head:?}");
            let length =
                head.iter().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
            let mut body = (&mut connection).take(length.unwrap());
            while body.read(&mut room).unwrap() > 0 {}
            length.unwrap() as usize
        }
    });
    bytes / f64::from(1 << 20)
}

fn downloads() {
    let test_box = TestBox::without_toolchain("");
    let token = test_box.trusted("main");
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path temporary;"));
    let config = format!(
        "daemon off; master_process off; pid pid; events {{}}
         http {{ access_log off; sendfile on; keepalive_requests 99999999; {}
            server {{ listen {address}; location /v1/ {{ alias state/store/; }} }} }}",
        temporary.concat()
    );
    fs::write(test_box.scratch("nginx.conf"), config).unwrap();
    let mut nginx = Command::new("nginx");
    let mut nginx = nginx
        .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
        .arg(test_box.scratch(""))
        .spawn()
        .unwrap();
    shippy_harness::eventually("nginx listens", || TcpStream::connect(&address).is_ok());
    for kibibytes in [64, 1024, 16 << 10] {
        let paths = Vec::from_iter((0..8).map(|_| {
            let mut content = vec![0; kibibytes << 10];
            fastrand::fill(&mut content);
            KeepAliveClient::new(test_box.address(), &token).upload(&content).unwrap();
            blob_path(BlobId::of_bytes(&content))
        }));
        let [ours, theirs] =
            [test_box.address(), &address].map(|it| download_rate(it, &token, &paths));
        println!(
            "{kibibytes} KiB: {ours:.0} MiB a second, nginx {theirs:.0}: {:.2}",
            ours / theirs
        );
    }
    nginx.kill().and_then(|()| nginx.wait()).unwrap();
}

/// One at a time, from the store's request until the helper has seen the last process end.
fn empty_runs() {
    let helper = shippy_harness::sandbox::Helper::start();
    let run = helper.script(&["pid"]);
    let mut times = Vec::from_iter((0..200).map(|_| {
        let start = Instant::now();
        assert!(matches!(run.reply(), Reply::Finished {}));
        start.elapsed()
    }));
    times.sort();
    println!("a whole run of a program that does nothing: {:.1?}", times[times.len() / 2]);
}

fn main() {
    shippy_daemon::raise_descriptor_limit().unwrap();
    empty_runs();
    downloads();
    look_ups(std::env::args().find_map(|it| it.parse().ok()).unwrap_or(1_000_000));
}
