//! Decoys: variables that a second run is given, to reveal code that searches the whole environment for a
//! part of a name. They begin and end with every piece of text in its files that could be such a part.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

use shippy_inputs::FileView;
use shippy_inputs::names::{SHORTEST, SHORTEST_IN_CODE};
use shippy_system::elf::{self, Segment};
use shippy_unit::variables;

/// Enough for a script that compiles C. Each start of a program copies them all.
const MAX_DECOYS: usize = 4000;
const LONGEST_PART: usize = 32;
const MAX_SUFFIX: usize = 12;
/// A decoy has each of these, for code that picks a variable by its value alone.
const USUAL_VALUES: [&str; 12] =
    ["", "0", "1", "disabled", "enabled", "false", "no", "off", "on", "true", "yes", "/nowhere"];

/// Each stretch of capitals, digits and underscores that could hold a part of a variable's name.
fn stretches_in(view: &dyn FileView, file: &Path) -> Vec<String> {
    let segments = elf::segments(file);
    let segments = segments
        .unwrap_or_else(|| vec![Segment { bytes: view.searched_text(file), is_code: false }]);
    let found = segments.iter().flat_map(|Segment { bytes, is_code }| {
        let stretches = bytes.split(|byte| !matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
        let is_likely = |it: &&[u8]| match is_code {
            true => it.len() >= SHORTEST_IN_CODE && it.contains(&b'_'),
            false => it.len() >= SHORTEST,
        };
        stretches
            .filter(is_likely)
            .filter(|it| it.iter().filter(|it| it.is_ascii_uppercase()).count() > 1)
    });
    found.map(|it| String::from_utf8_lossy(it).into()).collect()
}

/// In capitals, each text that could be a suffix for which code searches names that it has lower-cased.
fn small_suffixes_in(file: &Path) -> BTreeSet<String> {
    let segments = elf::segments(file).unwrap_or_default();
    let data = segments.iter().filter(|it| !it.is_code);
    let words = data.flat_map(|it| it.bytes.split(|byte| *byte == b'_').skip(1));
    // A Rust string has no end mark, so any start of the letters may be all of it.
    let starts = words.flat_map(|word| {
        let letters = word.iter().take(MAX_SUFFIX).take_while(|it| it.is_ascii_lowercase()).count();
        (2..=letters).map(|length| &word[..length])
    });
    starts.map(|it| format!("_{}", String::from_utf8_lossy(it).to_uppercase())).collect()
}

/// Variables that no honest run depends on. Past the limit, stretches with an underscore go first.
pub fn decoys(
    view: &dyn FileView,
    files: &[impl AsRef<Path>],
    value: &str,
) -> Vec<(OsString, OsString)> {
    let stretches =
        BTreeSet::from_iter(files.iter().flat_map(|file| stretches_in(view, file.as_ref())));
    let mut stretches = Vec::from_iter(stretches);
    stretches.sort_by_key(|it| (!it.contains('_'), it.len()));
    let (mut starts, mut ends) = (BTreeSet::new(), BTreeSet::new());
    for stretch in &stretches {
        for cut in 0..stretch.len() - 1 {
            let (from, to) = (&stretch[cut..], &stretch[..cut + 2]);
            if starts.len() < MAX_DECOYS && from.starts_with(|it: char| !it.is_ascii_digit()) {
                starts.insert(&from[..from.len().min(LONGEST_PART)]);
            }
            if ends.len() < MAX_DECOYS {
                ends.insert(&to[to.len().saturating_sub(LONGEST_PART)..]);
            }
        }
    }
    // Cargo's own are in the recipe, so nobody else has one more of those.
    let mut starts =
        starts.into_iter().filter(|it| !variables::is_cargos_for_a_script(&format!("{it}0")));
    let suffixes = BTreeSet::from_iter(files.iter().flat_map(|it| small_suffixes_in(it.as_ref())));
    let mut ends = ends.into_iter().chain(suffixes.iter().map(String::as_str)).take(MAX_DECOYS);
    let names = std::iter::from_fn(|| match (starts.next(), ends.next()) {
        (None, None) => None,
        (start, end) => Some(format!("{}0DECOY0{}", start.unwrap_or("X"), end.unwrap_or_default())),
    });
    // Even a run that holds no such text can print them all.
    let by_value = (0..).zip(USUAL_VALUES).map(|(at, it)| (format!("A_DECOY_{at}"), it));
    let decoys = names.map(|name| (name, value)).chain(by_value);
    decoys.map(|(name, value)| (name.into(), value.into())).collect()
}
