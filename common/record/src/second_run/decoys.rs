//! Decoys: extra variables for a second run, which reveal code that searches the environment for a part of a
//! name. Their names start and end with every string in the run's files that could be such a part.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

use shippy_inputs::FileView;
use shippy_inputs::names::{MIN_CODE_MATCH, MIN_MATCH};
use shippy_system::elf::{self, Segment};
use shippy_unit::variables;

/// Enough for a script that compiles C. Every exec copies them all.
const MAX_DECOYS: usize = 4000;
const MAX_PART: usize = 32;
const MAX_SUFFIX: usize = 12;
/// One decoy is set to each of these, for code that selects a variable by its value alone.
const USUAL_VALUES: [&str; 12] =
    ["", "0", "1", "disabled", "enabled", "false", "no", "off", "on", "true", "yes", "/nowhere"];

/// Each run of capitals, digits and underscores in the file that could contain a part of a variable's name.
fn fragments_in(view: &dyn FileView, file: &Path) -> Vec<String> {
    let segments = elf::segments(file);
    let segments = segments
        .unwrap_or_else(|| vec![Segment { bytes: view.searched_text(file), is_code: false }]);
    let found = segments.iter().flat_map(|Segment { bytes, is_code }| {
        let fragments = bytes.split(|byte| !matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
        let is_likely = |it: &&[u8]| match is_code {
            true => it.len() >= MIN_CODE_MATCH && it.contains(&b'_'),
            false => it.len() >= MIN_MATCH,
        };
        fragments
            .filter(is_likely)
            .filter(|it| it.iter().filter(|it| it.is_ascii_uppercase()).count() > 1)
    });
    found.map(|it| String::from_utf8_lossy(it).into()).collect()
}

/// Each `_suffix` in the file that code could match against names, as it is and in upper case.
fn lowercase_suffixes_in(file: &Path) -> BTreeSet<String> {
    let segments = elf::segments(file).unwrap_or_default();
    let data = segments.iter().filter(|it| !it.is_code);
    let words = data.flat_map(|it| it.bytes.split(|byte| *byte == b'_').skip(1));
    // A Rust string has no terminator, so any prefix of the letters may be the whole string.
    let starts = words.flat_map(|word| {
        let letters = word.iter().take(MAX_SUFFIX).take_while(|it| it.is_ascii_lowercase()).count();
        (2..=letters).map(|length| &word[..length])
    });
    let suffixes = starts.map(|it| format!("_{}", String::from_utf8_lossy(it)));
    suffixes.flat_map(|it| [it.to_uppercase(), it]).collect()
}

/// The decoys for these files. If there are too many, fragments with an underscore have priority.
pub fn decoys(
    view: &dyn FileView,
    files: &[impl AsRef<Path>],
    value: &str,
) -> Vec<(OsString, OsString)> {
    let fragments =
        BTreeSet::from_iter(files.iter().flat_map(|file| fragments_in(view, file.as_ref())));
    let mut fragments = Vec::from_iter(fragments);
    fragments.sort_by_key(|it| (!it.contains('_'), it.len()));
    let (mut starts, mut ends) = (BTreeSet::new(), BTreeSet::new());
    for fragment in &fragments {
        for cut in 0..fragment.len() - 1 {
            let (from, to) = (&fragment[cut..], &fragment[..cut + 2]);
            if starts.len() < MAX_DECOYS && from.starts_with(|it: char| !it.is_ascii_digit()) {
                starts.insert(&from[..from.len().min(MAX_PART)]);
            }
            if ends.len() < MAX_DECOYS {
                ends.insert(&to[to.len().saturating_sub(MAX_PART)..]);
            }
        }
    }
    // Variables with cargo's prefixes are all in the recipe, so no other user can have an extra one.
    let mut starts =
        starts.into_iter().filter(|it| !variables::is_set_by_cargo_for_scripts(&format!("{it}0")));
    let suffixes =
        BTreeSet::from_iter(files.iter().flat_map(|it| lowercase_suffixes_in(it.as_ref())));
    let mut ends = ends.into_iter().chain(suffixes.iter().map(String::as_str)).take(MAX_DECOYS);
    let names = std::iter::from_fn(|| match (starts.next(), ends.next()) {
        (None, None) => None,
        (start, end) => Some(format!("{}0DECOY0{}", start.unwrap_or("X"), end.unwrap_or_default())),
    });
    // These also catch a run that prints every variable, and so contains no fragment of a name.
    let by_value = (0..).zip(USUAL_VALUES).map(|(at, it)| (format!("A_DECOY_{at}"), it));
    let decoys = names.map(|name| (name, value)).chain(by_value);
    decoys.map(|(name, value)| (name.into(), value.into())).collect()
}
