//! Dep-info comes back as it was at its own path. At one with a space, it names the same variables.

#![no_main]

use std::sync::LazyLock;

use shippy_inputs::Layout;
use shippy_record::{named_variables, real_dep_info, rooted_dep_info};

mod layouts;

static LAYOUTS: LazyLock<[Layout; 2]> = LazyLock::new(|| ["/no", "/no app"].map(layouts::at));

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [plain, spaced] = &*LAYOUTS;
    if let Some(rooted) = rooted_dep_info(plain, text) {
        assert_eq!(real_dep_info(plain, &rooted), text);
    }
    if let Some(rooted) = rooted_dep_info(spaced, text) {
        let is_set =
            |text: &str| Vec::from_iter(named_variables(text).map(|(_, value)| value.is_some()));
        assert_eq!(is_set(&real_dep_info(spaced, &rooted)), is_set(text));
    }
});
