//! How many runs one box hands out, and how fairly. 200 simulated workers fetch each run's input, send an
//! output and finish at once, so the box alone is measured. One principal has sent ten times as many claims
//! as each of four others.
//!
//!     cargo bench --bench fleet [-- KIBIBYTES]
//!
//! KIBIBYTES is the size of an output, by default 4. With larger ones there are fewer claims.

use std::collections::BTreeMap;
use std::sync::{Barrier, LazyLock, Mutex};
use std::thread::scope;
use std::time::Instant;

use serde_json::json;
use shippy_api::work::{FILES, FINISH, LEASE, LeaseRequest, LeaseResponse, Outcome};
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

fn unit(package: &str) -> Unit {
    Unit::script(package, "").makes("file", format!("{package:1024}").repeat(*KIBIBYTES))
}

fn claim(test_box: &TestBox, name: &str, count: usize) {
    const SENDERS: usize = 40;
    let token = &test_box.untrusted(name);
    scope(|threads| {
        for first in 0..SENDERS {
            threads.spawn(move || {
                let mut caller = KeepAliveClient::new(test_box.address(), token);
                let units = (first..count).step_by(SENDERS).map(|it| unit(&format!("{name}-{it}")));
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
        handed_out.lock().unwrap().push(order.recipe.package().into());
        let (made, file) =
            (unit(order.recipe.package()), |it: BlobId| format!("{FILES}/{}/{it}", order.lease));
        order
            .inputs
            .files()
            .for_each(|(_, it)| drop(caller.ask("GET", &file(it.digest), b"").unwrap()));
        for it in made.result.files.values() {
            caller.ask("PUT", &file(it.digest), &made.contents[&it.digest]).unwrap();
        }
        let record = Record { readings: made.readings, result: made.result };
        let finish = json!({ "lease": order.lease, "outcome": Outcome::Finished { record: Box::new(record), image: ask.image } });
        caller.ask("POST", FINISH, finish.to_string().as_bytes()).unwrap();
        runs += 1;
    }
    runs
}

fn main() {
    shippy_daemon::raise_descriptor_limit().unwrap();
    let mut test_box = TestBox::start_with("exec.local = false");
    CLAIMS.iter().for_each(|(name, count)| claim(&test_box, name, scaled(*count)));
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
        let (runs, claims) =
            (handed_out.lock().unwrap().len(), CLAIMS.iter().map(|it| scaled(it.1)).sum::<usize>());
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
