//! Compressed files between a box and its workers.

use shippy_api::work::FILES;

use super::{box_and_alice, real_worker};
use crate::harness::http::Client;
use crate::harness::packed::{bomb, capped, forged};
use crate::harness::stand_in::StandIn;
use crate::harness::unit::Unit;
use crate::harness::{TestBox, eventually};

#[test]
fn a_worker_takes_compressed_inputs_and_sends_compressed_outputs() {
    let (test_box, alice) = box_and_alice("");
    let _worker = real_worker(&test_box, "one", "default");
    let text = "a line\n".repeat(100_000);
    let unit = Unit::script("one", "cat data data > $OUT_DIR/file").reads("source/data", &text);
    unit.send(&alice);
    test_box.wait();
    let bob = Client::new(&test_box, &test_box.untrusted("bob"));
    assert!(unit.find(&bob).unwrap().text("file") == text.repeat(2));
}

#[test]
fn a_bomb_costs_a_worker_no_memory_no_disk_and_one_run() {
    for (size, why) in [(1 << 20, "other bytes than"), (1 << 50, "which is over")] {
        let (test_box, alice) = box_and_alice("");
        let real = Client::new(&test_box, &test_box.ctl(&["worker", "add", "one"]));
        let stand_in = StandIn::start(real, FILES, move |it| {
            let digest = it.request.path.rsplit('/').next().unwrap().parse().unwrap();
            it.answer(200, &forged(digest, size, &bomb()))
        });
        let _worker = TestBox::worker(&stand_in.url, "any", "", &capped(200));
        Unit::script("one", "").send(&alice);
        eventually("the worker gives the run up", || stand_in.was_sent(why));
    }
}
