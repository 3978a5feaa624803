//! A box with machines behind it: workers, and object storage.

mod audits;
mod compression;
mod damage;
mod fake_worker;
mod leases;
mod machines;
mod overflow;
mod platforms;
mod replicas;

use serde_json::Value;

use crate::harness::TestBox;
use crate::harness::http::Client;

/// A box that runs nothing itself, and an untrusted principal.
fn box_and_alice(config: &str) -> (TestBox, Client) {
    let test_box = TestBox::start_with(&format!("exec.local = false\n{config}"));
    let alice = Client::new(&test_box, &test_box.untrusted("alice"));
    (test_box, alice)
}

fn real_worker(test_box: &TestBox, name: &str, pool: &str) -> TestBox {
    let token = test_box.ctl(&["worker", "add", name, "--pool", pool]);
    TestBox::worker(&test_box.url(), &token, "", &[])
}

/// Its row in `shippyctl worker list`.
fn worker(test_box: &TestBox, name: &str) -> Value {
    test_box.rows(&["worker", "list"]).into_iter().find(|row| row["worker"] == name).unwrap()
}

/// Of the only claim that there is.
fn verdict(test_box: &TestBox) -> String {
    test_box.wait();
    let claim = &test_box.rows(&["claim", "list"])[0];
    format!("{} {}", claim["verdict"], claim["why"])
}
