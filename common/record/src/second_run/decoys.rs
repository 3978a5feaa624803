//! Decoys: extra variables for a second run, which reveal code that searches the environment for a part of a
//! name. Their names start and end with every string in the run's files that could be such a part.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

use shippy_inputs::FileView;
use shippy_inputs::names::{MAX_SHORT_WORD, MIN_CODE_MATCH, MIN_MATCH};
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

/// The short prefixes and the suffixes in a program's lower-case text, against which code could match
/// names. Each is given as it is and in upper case. A Rust string has no terminator, so any cut may be its end.
fn lowercase_affixes_in(file: &Path) -> [BTreeSet<String>; 2] {
    let (mut prefixes, mut suffixes) = (BTreeSet::new(), BTreeSet::new());
    let both_cases = |text: String| [text.to_uppercase(), text];
    for Segment { bytes, .. } in elf::segments(file).into_iter().flatten().filter(|it| !it.is_code)
    {
        for at in memchr::memchr_iter(b'_', &bytes) {
            let is_letter = |byte: &&u8| byte.is_ascii_lowercase();
            let before =
                bytes[..at].iter().rev().take(MAX_SHORT_WORD).take_while(is_letter).count();
            let after = bytes[at + 1..].iter().take(MAX_SUFFIX).take_while(is_letter).count();
            let text = |from, to| String::from_utf8_lossy(&bytes[from..=to]).into();
            prefixes.extend((2..=before).flat_map(|length| both_cases(text(at - length, at))));
            suffixes.extend((2..=after).flat_map(|length| both_cases(text(at, at + length))));
        }
    }
    [prefixes, suffixes]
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
    let affixes = Vec::from_iter(files.iter().map(|it| lowercase_affixes_in(it.as_ref())));
    let lowercase = |side: usize| {
        affixes.iter().flat_map(move |it| &it[side]).map(String::as_str).take(MAX_DECOYS)
    };
    // Variables with cargo's prefixes are all in the recipe, so no other user can have an extra one.
    let starts = starts.into_iter().chain(lowercase(0));
    let mut starts = starts.filter(|it| !variables::is_set_by_cargo_for_scripts(&format!("{it}0")));
    let mut ends = ends.into_iter().chain(lowercase(1));
    let names = std::iter::from_fn(|| match (starts.next(), ends.next()) {
        (None, None) => None,
        (start, end) => Some(format!("{}0DECOY0{}", start.unwrap_or("X"), end.unwrap_or_default())),
    });
    // These also catch a run that prints every variable, and so contains no fragment of a name.
    let by_value = (0..).zip(USUAL_VALUES).map(|(at, it)| (format!("A_DECOY_{at}"), it));
    let decoys = names.map(|name| (name, value)).chain(by_value);
    decoys.map(|(name, value)| (name.into(), value.into())).collect()
}
