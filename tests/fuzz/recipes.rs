//! An offer that is taken keeps its key when it is sent on, and can be staged through no link.

#![no_main]

use std::path::{Component, Path};

use shippy_unit::{Input, Offer, Place, Root};
use shippy_wire::ijson;

fn stays_in_its_root(place: &Place) -> bool {
    Path::new(place.path.as_str()).components().all(|part| matches!(part, Component::Normal(_)))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(offer) = ijson::from_slice::<Offer>(bytes) else { return };
    let again: Offer = ijson::from_slice(&ijson::to_vec(&offer).unwrap()).unwrap();
    assert_eq!(again.key(), offer.key());
    let Ok(inputs) = offer.inputs() else { return };
    for place in inputs.tree.keys() {
        assert!(place.root.is_supplied() && stays_in_its_root(place));
        assert!(place.ancestors().all(|up| up < *place && inputs.tree[&up] == Input::Folder));
    }
    for (place, _) in offer.outputs() {
        assert!(place.root == Root::Target && stays_in_its_root(&place));
        assert!(!inputs.tree.contains_key(&place));
    }
});
