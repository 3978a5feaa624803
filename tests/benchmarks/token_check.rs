//! What checking a token costs with 10 principals and with 10,000.
//!
//!     cargo bench --bench token_check
//!
//! It stands where the store does and times round trips to the real broker. The two boxes are
//! measured in alternate rounds, so that other load on the machine falls on both.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use shippy_api::Token;
use shippy_harness::TestBox;
use shippy_ipc::broker::{Answer, Request};
use shippy_unit::Digest;
use shippy_wire::blocking::Channel;

const ROUNDS: usize = 20;
const CHECKS_A_ROUND: usize = 5000;
const CHANGES: usize = 21;

struct Subject {
    principals: usize,
    test_box: TestBox,
    broker: Channel,
    checks: Vec<Duration>,
}

fn token(number: usize) -> String {
    format!("shippy_{number:064}")
}

impl Subject {
    /// Multiplies one real principal in the tokens file, which is quicker than adding each.
    fn with(principals: usize) -> Self {
        let mut test_box = TestBox::without_toolchain("");
        test_box.untrusted("model");
        test_box.stop();
        let path = test_box.dir().join("broker/tokens.json");
        let mut file: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let model = file["registry"]["principals"]["model"].take();
        let first_id = model["id"].as_u64().unwrap();
        let copy = |number: usize| {
            let mut copy = model.clone();
            copy["id"] = json!(first_id + number as u64);
            copy["tokens"][0]["hash"] = json!(Digest::of_bytes(token(number).as_bytes()));
            (format!("principal-{number}"), copy)
        };
        file["registry"]["principals"] = Value::Object((0..principals).map(copy).collect());
        file["registry"]["last_id"] = json!(first_id + principals as u64);
        fs::write(path, file.to_string()).unwrap();
        test_box.restart();

        let socket = test_box.dir().join("run/broker");
        let as_the_store = move || {
            let store = rustix::process::Uid::from_raw(socket.metadata().unwrap().uid());
            rustix::thread::set_thread_uid(store).unwrap();
            Channel::connect(socket).unwrap()
        };
        let broker = std::thread::spawn(as_the_store).join().unwrap();
        Self { principals, test_box, broker, checks: Vec::new() }
    }

    fn check_tokens(&mut self) {
        for _ in 0..CHECKS_A_ROUND {
            let number = self.checks.len() * 7919 % self.principals;
            let request = Request::Identify { token: Some(Token::new(token(number))) };
            let start = Instant::now();
            let (answer, _) = self.broker.call(&request, &[]).unwrap();
            self.checks.push(start.elapsed());
            assert!(matches!(answer, Answer::Caller(_)), "{answer:?}");
        }
    }

    fn median_change(&self) -> Duration {
        let control = Channel::connect(self.test_box.socket()).unwrap();
        control.recv::<Value>().unwrap();
        let mut times = [(); CHANGES].map(|()| {
            let start = Instant::now();
            let (answer, _): (Value, _) = control.call(&json!({"type": "new_token"}), &[]).unwrap();
            assert_eq!(answer["type"], "token");
            start.elapsed()
        });
        times.sort();
        times[CHANGES / 2]
    }
}

fn main() {
    let mut subjects = [10, 10_000].map(Subject::with);
    for _ in 0..ROUNDS {
        subjects.iter_mut().for_each(Subject::check_tokens);
    }
    println!("principals  check, median  check, p99  making a token, median");
    for subject in &mut subjects {
        subject.checks.sort();
        let [median, p99] = [50, 99].map(|rank| subject.checks[subject.checks.len() * rank / 100]);
        let (principals, change) = (subject.principals, subject.median_change());
        println!("{principals:>10}  {median:>13.1?}  {p99:>10.1?}  {change:>22.1?}");
    }
}
