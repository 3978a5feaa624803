//! Guesses which variables a run used when it iterated over the environment instead of calling `getenv`.
//!
//! Code selects a variable by its name or a part of it, and that text is in some file that the run read. So a
//! variable is keyed if such a file contains its name. A second run's decoys catch most partial matches.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::Path;

use memchr::memmem;
use shippy_system::elf::{self, Segment};
use shippy_unit::variables;

use crate::{Environment, FileView};

/// Widely set variables. A second run toggles each unkeyed one between unset and this value.
pub const COMMON: &[(&str, &str)] = &[
    ("CI", "true"),
    ("COLUMNS", "37"),
    ("DISPLAY", ":9"),
    ("EDITOR", "false"),
    ("HOSTNAME", "another-host"),
    ("LANG", "C.UTF-8"),
    ("LESS", "-R"),
    ("LOGNAME", "someone"),
    ("MAIL", "/nowhere"),
    ("NAME", "another-name"),
    ("OLDPWD", "/"),
    ("PAGER", "cat"),
    ("PWD", "/"),
    ("RUST_BACKTRACE", "1"),
    ("SHELL", "/bin/sh"),
    ("SHLVL", "7"),
    ("TERM", "dumb"),
    ("USER", "someone"),
];

const WORD_BYTES: usize = 8;
/// How far a search looks for the end of a name or a path.
const MAX_NAME_BYTES: usize = 256;
/// Nearly every Rust program holds these words, and many users have variables that begin with them.
const COMMON_PREFIXES: [&str; 6] = ["cargo", "debug", "github", "rust", "rustc", "rustup"];
/// Nearly every binary contains these strings by chance, so a match is no evidence.
const UBIQUITOUS: [&str; 7] = ["LESS", "MAIL", "NAME", "RUST_BACKTRACE", "SHELL", "TERM", "USER"];
const SET_BY_SHELL: [&str; 3] = ["OLDPWD", "PWD", "SHLVL"];
/// Code that drives C compilers contains these strings, which must not match `LANG`.
const LONGER_NAMES: [&str; 2] = ["CLANG", "VSLANG"];
/// Shorter strings occur by chance in any binary. Machine code needs a higher minimum than data.
pub const MIN_MATCH: usize = 3;
pub const MIN_CODE_MATCH: usize = 4;

pub fn is_common(name: &str) -> bool {
    COMMON.iter().any(|(common, _)| *common == name)
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

/// Whether a variable that is read from a copy of the environment is keyed by its value.
pub fn is_keyed_by_value(name: &str) -> bool {
    variables::can_be_keyed(name)
        && !variables::is_machine_specific(name)
        && !SET_BY_SHELL.contains(&name)
}

/// The set variables whose names appear in this file.
pub(crate) fn named_in<'a>(
    files: &dyn FileView,
    file: &Path,
    environment: &'a Environment,
) -> BTreeSet<&'a str> {
    let names =
        environment.keys().filter_map(|name| name.to_str()).filter(|it| is_keyed_by_value(it));
    match elf::segments(file) {
        // Rust's string literals are packed without separators, so word boundaries cannot be required.
        Some(segments) => {
            let contains = |text: &str| {
                segments.iter().any(|Segment { bytes, is_code }| {
                    text.len() >= if *is_code { MIN_CODE_MATCH } else { MIN_MATCH }
                        && memmem::find_iter(bytes, text.as_bytes()).any(|at| {
                            let before = &bytes[..at + text.len()];
                            !LONGER_NAMES
                                .iter()
                                .any(|it| *it != text && before.ends_with(it.as_bytes()))
                        })
                })
            };
            // Decoys are derived from upper-case text, so they miss a name that is assembled at run time.
            // Such a name matches if its first word appears in lower case, with `_` or the rest of the name.
            let package = environment.get(OsStr::new("CARGO_PKG_NAME")).and_then(|it| it.to_str());
            let package =
                package.and_then(|name| name.split(['-', '_']).next()).map(str::to_lowercase);
            let has_parts = |name: &str| {
                let (first, rest) = name.split_at(name.find('_').unwrap_or_default());
                let first = first.to_lowercase();
                first.len() >= MIN_MATCH
                    && !COMMON_PREFIXES.contains(&&*first)
                    && (package.as_ref() == Some(&first) && contains("CARGO_PKG_NAME")
                        || segments
                            .iter()
                            .any(|it| occurs_outside_paths(&it.bytes, &format!("{first}_")))
                        || contains(rest) && contains(&first))
            };
            // Optimised code compares a name eight bytes at a time, so the whole name may not appear.
            let has_both_ends = |name: &str| {
                let ends =
                    name.get(..WORD_BYTES).zip(name.get(name.len().saturating_sub(WORD_BYTES)..));
                ends.is_some_and(|(start, end)| {
                    contains(start) && contains(end) && !start.starts_with("CARGO_")
                })
            };
            let has_lowercase =
                |name: &str| name.len() > 5 && !is_common(name) && contains(&name.to_lowercase());
            let is_named = |it: &&str| {
                // A guess must not send a secret to the box, or keep a unit from being shared.
                let is_guessed = || has_parts(it) || has_both_ends(it) || has_lowercase(it);
                contains(it) || !variables::looks_secret(it) && is_guessed()
            };
            names.filter(|name| !UBIQUITOUS.contains(name)).filter(is_named).collect()
        }
        None => {
            let text = files.searched_text(file);
            let is_boundary = |at: Option<usize>| {
                !at.and_then(|at| text.get(at)).is_some_and(|it| is_word_byte(*it))
            };
            let has_word = |name: &&str| {
                memmem::find_iter(&text, name.as_bytes())
                    .any(|at| is_boundary(at.checked_sub(1)) && is_boundary(Some(at + name.len())))
            };
            names.filter(has_word).collect()
        }
    }
}

/// Whether `text` is in `bytes` other than in the path of a Rust source, as panic locations have.
fn occurs_outside_paths(bytes: &[u8], text: &str) -> bool {
    memmem::find_iter(bytes, text.as_bytes()).any(|at| {
        let end = bytes[at..]
            .iter()
            .take(MAX_NAME_BYTES)
            .position(|it| !is_word_byte(*it) && *it != b'/');
        !end.is_some_and(|end| bytes[at + end..].starts_with(b".rs"))
    })
}

/// The set variables whose first word is in this program's data. Code can select by such a prefix and then
/// test the value, which a decoy would have to guess. Most matches are chance, so these values enter
/// only a digest, and are never sent.
pub(crate) fn prefixed_in<'a>(
    file: &Path,
    environment: &'a Environment,
) -> Vec<(&'a str, &'a OsStr)> {
    let segments = elf::segments(file).unwrap_or_default();
    let is_selectable = |name: &str| {
        let Some((word, _)) = name.split_once('_') else { return false };
        let mut data = segments.iter().filter(|it| !it.is_code);
        word.len() >= 2
            && is_keyed_by_value(name)
            && !variables::looks_secret(name)
            && !variables::LOCALE.contains(&name)
            && !word.contains(char::is_lowercase)
            && !COMMON_PREFIXES.contains(&&*word.to_lowercase())
            && data.any(|it| occurs_as_prefix(&it.bytes, &name[..=word.len()]))
    };
    let variables = environment.iter().filter_map(|(name, value)| Some((name.to_str()?, &**value)));
    variables.filter(|(name, _)| is_selectable(name)).collect()
}

/// Whether `prefix`, such as `QT_`, is in `bytes` where it could be a whole string.
fn occurs_as_prefix(bytes: &[u8], prefix: &str) -> bool {
    let is_in_name =
        |byte: &u8| byte.is_ascii_uppercase() || byte.is_ascii_digit() || *byte == b'_';
    memmem::find_iter(bytes, prefix.as_bytes()).any(|at| {
        let last = bytes[at..].iter().take(MAX_NAME_BYTES).take_while(|it| is_in_name(it)).last();
        match bytes[..at].last() {
            // It is a middle word of a name, or one in a list of prefixes.
            Some(b'_') => last == Some(&b'_'),
            // Two letters are too often the end of another word.
            Some(before) if prefix.len() <= MIN_MATCH => !is_in_name(before) && last == Some(&b'_'),
            _ => true,
        }
    })
}
