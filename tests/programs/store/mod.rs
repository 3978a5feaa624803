//! The frontend and the store, through raw HTTP and hand-built offers.

mod about;
mod batches;
mod blobs;
mod comparing;
mod compression;
mod crowding;
mod damaged_blobs;
mod damaged_index;
mod durability;
mod evicted;
mod eviction;
mod exec;
pub mod metrics;
mod misleading;
mod offers;
mod provenance;
mod requests;
mod senders;
mod shares;
mod verification;

use shippy_api::sign_in::{GUEST_PATH, IssuedToken};

use crate::harness::TestBox;
use crate::harness::http::Client;

/// The configuration of a box whose claims stay pending.
const RUNS_NOTHING: &str = "exec.local = false\n";

fn untrusted<const N: usize>(test_box: &TestBox, names: [&str; N]) -> [Client; N] {
    names.map(|name| Client::new(test_box, &test_box.untrusted(name)))
}

fn trusted(test_box: &TestBox, name: &str) -> Client {
    Client::new(test_box, &test_box.trusted(name))
}

fn guest(test_box: &TestBox) -> Client {
    let issued = Client::anonymous(test_box).request("POST", GUEST_PATH, b"").expect(200);
    Client::new(test_box, serde_json::from_slice::<IssuedToken>(&issued).unwrap().token.reveal())
}

/// How many claims are pending, running, matched, differed or failed.
fn claims(test_box: &TestBox, state: &str) -> u64 {
    test_box.status()["claims"][state].as_u64().unwrap()
}
