//! What a script printed comes back as it was at its own path, and gives the same instructions at
//! another.

#![no_main]

use std::sync::LazyLock;

use shippy_inputs::Layout;
use shippy_record::instructions;

mod layouts;

static LAYOUTS: LazyLock<[Layout; 2]> =
    LazyLock::new(|| ["/no-app", "/else/where"].map(layouts::at));

libfuzzer_sys::fuzz_target!(|printed: &str| {
    let [here, there] = &*LAYOUTS;
    let Some(rooted) = here.rooted(printed) else { return };
    assert_eq!(here.expand(&rooted), printed);
    assert_eq!(instructions(&there.expand(&rooted)).count(), instructions(printed).count());
});
