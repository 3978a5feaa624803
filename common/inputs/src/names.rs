//! Variables that are found by walking the whole environment, where no `getenv` shows which one is meant.
//!
//! Code picks a variable by its name, or by a part of its name, and that text is in a file that the run
//! read. So a variable counts if such a file has its whole name. A second run's decoys cover most searches for a part of a name.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::Path;

use memchr::memmem;
use shippy_system::elf::{self, Segment};
use shippy_unit::variables;

use crate::{Environment, FileView};

/// Many users have these. Unless it is keyed, a second run has each, with this value, exactly if the first
/// lacked it.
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

const WORD: usize = 8;
/// Nearly every Rust program holds these words, and many users have variables that begin with them.
const COMMON_PREFIXES: [&str; 6] = ["cargo", "debug", "github", "rust", "rustc", "rustup"];
/// Nearly every program holds these letters by chance, so they say nothing about the variable.
const IN_ANY_PROGRAM: [&str; 7] =
    ["LESS", "MAIL", "NAME", "RUST_BACKTRACE", "SHELL", "TERM", "USER"];
const SET_BY_A_SHELL: [&str; 3] = ["OLDPWD", "PWD", "SHLVL"];
/// Whatever drives C compilers holds these, and does not mean `LANG` by them.
const LONGER_NAMES: [&str; 2] = ["CLANG", "VSLANG"];
/// Shorter text turns up by chance in any program, and in machine code.
pub const SHORTEST: usize = 3;
pub const SHORTEST_IN_CODE: usize = 4;

pub fn is_common(name: &str) -> bool {
    COMMON.iter().any(|(common, _)| *common == name)
}

fn is_in_a_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

/// Whether a variable that is picked from a copy of the environment counts by its value.
pub fn can_count(name: &str) -> bool {
    variables::can_be_keyed(name)
        && !variables::belongs_to_machine(name)
        && !SET_BY_A_SHELL.contains(&name)
}

/// The names of the variables that are set and that this file holds.
pub(crate) fn named_in<'a>(
    files: &dyn FileView,
    file: &Path,
    environment: &'a Environment,
) -> BTreeSet<&'a str> {
    let names = environment.keys().filter_map(|name| name.to_str()).filter(|it| can_count(it));
    match elf::segments(file) {
        // Rust's strings follow one another with nothing between them.
        Some(segments) => {
            let holds = |text: &str| {
                segments.iter().any(|Segment { bytes, is_code }| {
                    text.len() >= if *is_code { SHORTEST_IN_CODE } else { SHORTEST }
                        && memmem::find_iter(bytes, text.as_bytes()).any(|at| {
                            let before = &bytes[..at + text.len()];
                            !LONGER_NAMES
                                .iter()
                                .any(|it| *it != text && before.ends_with(it.as_bytes()))
                        })
                })
            };
            // Decoys are made from capitals, and a whole name that is put together matches none. So a name
            // counts too if its first word is there in small letters, followed by `_` or by the rest.
            let package = environment.get(OsStr::new("CARGO_PKG_NAME")).and_then(|it| it.to_str());
            let package =
                package.and_then(|name| name.split(['-', '_']).next()).map(str::to_lowercase);
            let has_its_parts = |name: &str| {
                let (first, rest) = name.split_at(name.find('_').unwrap_or_default());
                let first = first.to_lowercase();
                first.len() >= SHORTEST
                    && !COMMON_PREFIXES.contains(&&*first)
                    && (package.as_ref() == Some(&first) && holds("CARGO_PKG_NAME")
                        || holds(&format!("{first}_"))
                        || holds(rest) && holds(&first))
            };
            // Code can pick by a prefix and then by the value, which a decoy would have to guess.
            let has_its_prefix = |name: &str| {
                let prefix = name.split_inclusive('_').next().filter(|it| it.ends_with('_'));
                prefix.is_some_and(|prefix| {
                    prefix.len() > SHORTEST
                        && !COMMON_PREFIXES.contains(&prefix.to_lowercase().trim_end_matches('_'))
                        && segments.iter().any(|it| starts_a_name(&it.bytes, prefix))
                })
            };
            // Few variables have small letters, as `https_proxy` does, and decoys have none.
            let has_its_small_suffix = |name: &str| {
                let suffix = name.rfind('_').map(|at| &name[at..]);
                suffix.is_some_and(|it| it.contains(char::is_lowercase) && holds(it))
            };
            // Optimised code compares eight bytes at a time, and other code ignores case.
            let has_its_ends = |name: &str| {
                let ends = name.get(..WORD).zip(name.get(name.len().saturating_sub(WORD)..));
                ends.is_some_and(|(start, end)| {
                    holds(start) && holds(end) && !start.starts_with("CARGO_")
                })
            };
            let has_it_small =
                |name: &str| name.len() > 5 && !is_common(name) && holds(&name.to_lowercase());
            let is_held = |it: &&str| {
                holds(it)
                    || has_its_parts(it)
                    || has_its_ends(it)
                    || has_it_small(it)
                    || has_its_prefix(it)
                    || has_its_small_suffix(it)
            };
            names.filter(|name| !IN_ANY_PROGRAM.contains(name)).filter(is_held).collect()
        }
        None => {
            let text = files.searched_text(file);
            let ends_at = |at: Option<usize>| {
                !at.and_then(|at| text.get(at)).is_some_and(|it| is_in_a_word(*it))
            };
            let has_word = |name: &&str| {
                memmem::find_iter(&text, name.as_bytes())
                    .any(|at| ends_at(at.checked_sub(1)) && ends_at(Some(at + name.len())))
            };
            names.filter(has_word).collect()
        }
    }
}

/// Whether `prefix` is in `bytes` other than as a middle word of some longer name.
fn starts_a_name(bytes: &[u8], prefix: &str) -> bool {
    memmem::find_iter(bytes, prefix.as_bytes()).any(|at| {
        let is_continued = bytes.get(at + prefix.len()).is_some_and(u8::is_ascii_uppercase);
        !(bytes[..at].ends_with(b"_") && is_continued)
    })
}
