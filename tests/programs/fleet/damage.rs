//! A worker whose disk fails.

use shippy_unit::BlobId;

use super::{box_and_alice, real_worker};
use crate::harness::damage::Damage;
use crate::harness::http::Client;
use crate::harness::unit::Unit;

#[test]
fn a_worker_fetches_again_an_input_that_was_damaged_in_its_cache() {
    let (test_box, alice) = box_and_alice("");
    let worker = real_worker(&test_box, "one", "default");
    let copying =
        |name| Unit::script(name, "cat data > $OUT_DIR/file").reads("source/data", "sound");
    copying("first").send(&alice);
    test_box.wait();
    Damage::Flipped.apply_to(&worker.dir().join(format!("worker/{}", BlobId::of_bytes(b"sound"))));
    copying("second").send(&alice);
    test_box.wait();
    let bob = Client::new(&test_box, &test_box.untrusted("bob"));
    assert_eq!(copying("second").find(&bob).unwrap().text("file"), "sound");
}
