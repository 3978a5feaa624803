//! How many claims one box takes and has run, and how fairly. 200 simulated workers fetch each run's input,
//! send its output unless the box holds that, and finish at once, so the box alone is measured. One principal
//! has sent ten times as many claims as each of four others.
//!
//!     cargo bench --bench fleet [-- KIBIBYTES]
//!
//! KIBIBYTES is the size of an output, by default 4. With larger ones there are fewer claims. An output is a
//! part of the standard library's `.rlib`, so that it compresses as real ones do.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::sync::{Barrier, LazyLock, Mutex};
use std::thread::scope;
use std::time::Instant;

use serde_json::json;
use shippy_api::work::{FILES, FINISH, LEASE, LeaseRequest, LeaseResponse, LeasedRun, Outcome};
use shippy_harness::TestBox;
use shippy_harness::keep_alive::KeepAliveClient;
use shippy_harness::unit::Unit;
use shippy_toolchain::Inventory;
use shippy_unit::{BlobId, Record};

const WORKERS: usize = 200;
const CLAIMS: [(&str, usize); 5] =
    [("greedy", 8000), ("a", 800), ("b", 800), ("c", 800), ("d", 800)];

static KIBIBYTES: LazyLock<usize> =
    LazyLock::new(|| std::env::args().find_map(|it| it.parse().ok()).unwrap_or(4));

fn scaled(count: usize) -> usize {
    count / (1 + *KIBIBYTES / 256)
}

static COMPILED: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = Command::new("rustc").args(["--print", "target-libdir"]).output().unwrap().stdout;
    let files = fs::read_dir(String::from_utf8(folder).unwrap().trim_end()).unwrap();
    let mut files = files.map(|it| it.unwrap().path().display().to_string());
    let library = files.find(|it| it.contains("/libstd-") && it.ends_with(".rlib")).unwrap();
    fs::read(library).unwrap().into_iter().cycle().take(*KIBIBYTES << 10).collect()
});

/// What each package's run reads and makes. Hashing that again would take the box's processors.
static RECORDS: Mutex<BTreeMap<String, Record>> = Mutex::new(BTreeMap::new());

fn output(package: &str) -> Vec<u8> {
    [package.as_bytes(), &COMPILED].concat()
}

fn unit(package: String) -> Unit {
    let unit = Unit::script(&package, "").makes("file", output(&package));
    let record = Record { readings: unit.readings.clone(), result: unit.result.clone() };
    RECORDS.lock().unwrap().insert(package, record);
    unit
}

fn claim(test_box: &TestBox, name: &str, count: usize) {
    const SENDERS: usize = 40;
    let token = &test_box.untrusted(name);
    scope(|threads| {
        for first in 0..SENDERS {
            threads.spawn(move || {
                let mut caller = KeepAliveClient::new(test_box.address(), token);
                let units = (first..count).step_by(SENDERS).map(|it| unit(format!("{name}-{it}")));
                units.for_each(|unit| caller.send(&unit).unwrap());
            });
        }
    });
}

/// Notes each run's package, until the box stops. Returns how many runs it had.
fn work(mut caller: KeepAliveClient, ask: &LeaseRequest, handed_out: &Mutex<Vec<String>>) -> usize {
    let mut runs = 0;
    while let Ok(answer) = caller.ask("POST", LEASE, json!(ask).to_string().as_bytes()) {
        let LeaseResponse::Run(order) = serde_json::from_slice(&answer).unwrap() else { continue };
        let package = order.recipe.package();
        handed_out.lock().unwrap().push(package.into());
        let record = RECORDS.lock().unwrap()[package].clone();
        let file = |it: BlobId| format!("{FILES}/{}/{it}", order.lease);
        order
            .inputs
            .files()
            .for_each(|(_, it)| drop(caller.ask("GET", &file(it.digest), b"").unwrap()));
        for it in record.result.files.values() {
            if !order.held_outputs.contains(&LeasedRun::hint_of(&it.digest)) {
                caller.ask("PUT", &file(it.digest), &output(package)).unwrap();
            }
        }
        let finish = json!({ "lease": order.lease, "outcome": Outcome::Finished { record: Box::new(record), image: ask.image } });
        caller.ask("POST", FINISH, finish.to_string().as_bytes()).unwrap();
        runs += 1;
    }
    runs
}

fn main() {
    shippy_daemon::raise_descriptor_limit().unwrap();
    let mut test_box = TestBox::start_with("exec.local = false");
    let (claims, start) = (CLAIMS.iter().map(|it| scaled(it.1)).sum::<usize>(), Instant::now());
    CLAIMS.iter().for_each(|(name, count)| claim(&test_box, name, scaled(*count)));
    println!("{:.0} claims taken a second", claims as f64 / start.elapsed().as_secs_f64());
    let image = test_box.status()["image"].as_str().unwrap().parse().unwrap();
    let toolchains = Inventory::default().scan(&test_box.dir().join("toolchains"));
    let (ask, handed_out) = (
        &LeaseRequest {
            image,
            platform: None,
            replica: None,
            toolchains: Some(toolchains),
            slots: 1,
            wait: true,
        },
        &Mutex::default(),
    );
    let ready = &Barrier::new(WORKERS + 1);
    let mut each = scope(|threads| {
        let workers = Vec::from_iter((0..WORKERS).map(|number| {
            let caller = KeepAliveClient::new(
                test_box.address(),
                &test_box.ctl(&["worker", "add", &format!("w{number}")]),
            );
            threads.spawn(move || (ready.wait(), work(caller, ask, handed_out)).1)
        }));
        let start = (ready.wait(), Instant::now()).1;
        test_box.wait();
        let runs = handed_out.lock().unwrap().len();
        println!(
            "{runs} runs for {claims} claims: {:.0} a second",
            runs as f64 / start.elapsed().as_secs_f64()
        );
        assert_eq!(test_box.status()["claims"]["matched"], claims);
        test_box.kill();
        Vec::from_iter(workers.into_iter().map(|worker| worker.join().unwrap()))
    });
    each.sort();
    println!("runs of one worker: {} to {}", each[0], each[WORKERS - 1]);
    let (handed_out, mut shares) = (handed_out.lock().unwrap(), BTreeMap::<_, usize>::new());
    for package in &handed_out[..scaled(3000)] {
        *shares.entry(package.split('-').next().unwrap()).or_default() += 1;
    }
    println!("of the first runs, while all had claims waiting: {shares:?}");
}
