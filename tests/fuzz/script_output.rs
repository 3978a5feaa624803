//! What a script printed comes back as it was at its own path, and gives the same instructions at
//! another.

#![no_main]

use std::sync::LazyLock;

use shippy_run::{Layout, instructions};
use shippy_unit::Root;

static LAYOUTS: LazyLock<[Layout; 2]> = LazyLock::new(|| {
    ["/no-app", "/else/where"].map(|top| {
        Layout::new([(Root::Source, top.into()), (Root::Target, format!("{top}/target").into())])
            .unwrap()
    })
});

libfuzzer_sys::fuzz_target!(|printed: &str| {
    let [here, there] = &*LAYOUTS;
    let Some(rooted) = here.rooted(printed) else { return };
    assert_eq!(here.expand(&rooted), printed);
    assert_eq!(instructions(&there.expand(&rooted)).count(), instructions(printed).count());
});
