//! rustc's arguments come back as they were spelled, and each value is one of them or the end of one.

#![no_main]

use shippy_unit::rustc::Arguments;

libfuzzer_sys::fuzz_target!(|line: &str| {
    let words = Vec::from_iter(line.split('\0'));
    let Ok(arguments) = Arguments::parse(&words) else { return };
    assert!(arguments.without(|_| false).eq(&words));
    assert!(
        arguments.items.iter().all(|item| item.arguments.last().unwrap().ends_with(item.value))
    );
    assert!(!arguments.source().is_ok_and(|source| source.starts_with(['-', '@'])));
    let _ =
        (arguments.stem(), arguments.externs().count(), arguments.search_folders("native").count());
});
