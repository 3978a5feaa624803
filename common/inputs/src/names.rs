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
/// A word of a name with no more letters than this is often a part of other text.
pub const MAX_SHORT_WORD: usize = 4;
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

/// The set variables that a file's code could select.
#[derive(Default)]
pub struct Matches<'a> {
    /// The file has the whole name. These are keyed like a variable that `getenv` read.
    pub named: BTreeSet<&'a str>,
    /// The file has parts of the name. Many such matches are chance, so these values are never sent: they
    /// enter a digest, and a second run is made without them.
    pub guessed: BTreeSet<&'a str>,
    /// Those of `guessed` that are named like secrets, and whose values could be ones. A value that is
    /// very short, an absolute path or in the file is a setting, such as `1` or `basic`.
    pub secrets: BTreeSet<&'a str>,
}

pub(crate) fn search<'a>(
    files: &dyn FileView,
    file: &Path,
    environment: &'a Environment,
) -> Matches<'a> {
    let names = environment.keys().filter_map(|it| it.to_str()).filter(|it| is_keyed_by_value(it));
    let Some(program) = elf::segments(file).map(Program) else {
        let text = files.searched_text(file);
        let (named, mut guessed): (_, BTreeSet<_>) = names.partition(|it| has_word(&text, it));
        guessed.retain(|name| telling_prefix(name).is_some_and(|it| has_pattern(&text, it)));
        return Matches::new(named, guessed, environment, |value| has_word(&text, value));
    };
    let package = environment.get(OsStr::new("CARGO_PKG_NAME")).and_then(|it| it.to_str());
    let package = package.and_then(|name| name.split(['-', '_']).next()).map(str::to_lowercase);
    let names = names.filter(|name| !UBIQUITOUS.contains(name));
    let (named, mut guessed): (_, BTreeSet<_>) = names.partition(|name| program.contains(name));
    guessed.retain(|name| {
        !variables::is_set_by_cargo_for_scripts(name)
            && (program.can_assemble(name, package.as_deref())
                || program.has_prefix_of(name)
                || program.has_words_of(name)
                || name.len() > 5 && !is_common(name) && program.contains(&name.to_lowercase()))
    });
    Matches::new(named, guessed, environment, |value| program.contains(value))
}

impl<'a> Matches<'a> {
    fn new(
        named: BTreeSet<&'a str>,
        guessed: BTreeSet<&'a str>,
        environment: &Environment,
        is_in_file: impl Fn(&str) -> bool,
    ) -> Self {
        let is_secret = |name: &&str| {
            let value = environment[OsStr::new(name)].to_string_lossy();
            variables::is_secret(name, &value)
                && value.len() > MIN_MATCH
                && !value.starts_with('/')
                && !is_in_file(&value)
                && !is_in_file(&value.to_lowercase())
        };
        Self { secrets: guessed.iter().copied().filter(is_secret).collect(), named, guessed }
    }
}

/// A name's first word with its underscore, unless too many variables and programs have that.
fn telling_prefix(name: &str) -> Option<&str> {
    let (word, _) = name.split_once('_')?;
    let is_telling = !word.contains(char::is_lowercase)
        && !variables::LOCALE.contains(&name)
        && !COMMON_PREFIXES.contains(&&*word.to_lowercase());
    is_telling.then(|| &name[..=word.len()])
}

/// Whether a script's text has this prefix on its own and outside a comment, as in `grep ^APP_`.
fn has_pattern(text: &[u8], prefix: &str) -> bool {
    let is_in_code = |line: &[u8]| {
        let line = line.trim_ascii_start();
        !["#", "//", "/*", "* "].iter().any(|it| line.starts_with(it.as_bytes()))
            && has_word(line, prefix)
    };
    prefix.len() >= MIN_MATCH
        && has_word(text, prefix)
        && text.split(|it| *it == b'\n').any(is_in_code)
}

fn has_word(text: &[u8], word: &str) -> bool {
    let is_boundary =
        |at: Option<usize>| !at.and_then(|at| text.get(at)).is_some_and(|it| is_word_byte(*it));
    memmem::find_iter(text, word.as_bytes())
        .any(|at| is_boundary(at.checked_sub(1)) && is_boundary(Some(at + word.len())))
}

/// A compiled program. Rust packs string literals without separators, so no search can require a word's end.
struct Program(Vec<Segment>);

impl Program {
    /// The segments in which `text` is too long to occur by chance.
    fn segments_for(&self, text: &str) -> impl Iterator<Item = &Segment> {
        let length = text.len();
        self.0
            .iter()
            .filter(move |it| length >= if it.is_code { MIN_CODE_MATCH } else { MIN_MATCH })
    }

    fn contains(&self, text: &str) -> bool {
        self.segments_for(text).any(|Segment { bytes, .. }| {
            memmem::find_iter(bytes, text.as_bytes()).any(|at| {
                let before = &bytes[..at + text.len()];
                !LONGER_NAMES.iter().any(|it| *it != text && before.ends_with(it.as_bytes()))
            })
        })
    }

    /// Decoys come from upper-case text, so they miss a name that is put together at run time: from its
    /// first word in lower case, or from the package's name.
    fn can_assemble(&self, name: &str, package: Option<&str>) -> bool {
        let (first, rest) = name.split_at(name.find('_').unwrap_or_default());
        let first = first.to_lowercase();
        // A short word, such as `ssl`, is in most programs as the end of a longer one. Decoys cover those.
        let has = |text: &str| {
            self.segments_for(text).any(|Segment { bytes, .. }| {
                memmem::find_iter(bytes, text.as_bytes()).any(|at| {
                    let is_an_ending = bytes[..at].last().is_some_and(u8::is_ascii_lowercase);
                    !(is_in_a_source_path(bytes, at)
                        || is_an_ending && text.len() <= 1 + MAX_SHORT_WORD && text.ends_with('_'))
                })
            })
        };
        // A short ending, such as `_DIR`, is in most programs as the end of some other name.
        let has_rest = || {
            self.segments_for(rest).any(|Segment { bytes, .. }| {
                memmem::find_iter(bytes, rest.as_bytes())
                    .any(|at| rest.len() > 1 + MAX_SHORT_WORD || !follows_capital(bytes, at))
            })
        };
        first.len() >= MIN_MATCH
            && !name.starts_with(char::is_lowercase)
            && !COMMON_PREFIXES.contains(&&*first)
            && (package == Some(&first) && self.contains("CARGO_PKG_NAME")
                || has(&format!("{first}_"))
                || has_rest() && has(&first))
    }

    /// Code can select by a prefix such as `APP_` and then test the value, which a decoy would have to guess.
    fn has_prefix_of(&self, name: &str) -> bool {
        telling_prefix(name).is_some_and(|prefix| {
            self.segments_for(prefix).any(|it| occurs_as_prefix(&it.bytes, prefix))
        })
    }

    /// Optimised code compares a name one machine word at a time, so the whole name may not appear.
    fn has_words_of(&self, name: &str) -> bool {
        let width = if name.len() < WORD_BYTES { MIN_CODE_MATCH } else { WORD_BYTES };
        let Some((start, end)) =
            name.get(..width).zip(name.get(name.len().saturating_sub(width)..))
        else {
            return false;
        };
        let mut code = self.0.iter().filter(|it| it.is_code);
        !start.starts_with("CARGO_")
            && (code.any(|it| memmem::find(&it.bytes, start.as_bytes()).is_some())
                || width == WORD_BYTES && self.contains(start) && self.contains(end))
    }
}

/// Whether the text at `at` may be the end of an upper-case word. Nearly every script holds the name of one of
/// cargo's directories, and what follows that is another string.
fn follows_capital(bytes: &[u8], at: usize) -> bool {
    bytes[..at].last().is_some_and(u8::is_ascii_uppercase) && !bytes[..at].ends_with(b"_DIR")
}

/// Whether `at` is inside the path of a Rust source, as panic locations have. A string that only comes
/// just before such a path has no folder in front of it.
fn is_in_a_source_path(bytes: &[u8], at: usize) -> bool {
    let (before, rest) = bytes.split_at(at);
    let start = before.iter().rev().take(MAX_NAME_BYTES).find(|it| !is_word_byte(**it));
    let end = rest.iter().take(MAX_NAME_BYTES).position(|it| !is_word_byte(*it) && *it != b'/');
    start == Some(&b'/') && end.is_some_and(|end| rest[end..].starts_with(b".rs"))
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
            // A short word is too often the end of another, as in `OPENSSL_`.
            _ if prefix.len() <= 1 + MAX_SHORT_WORD && follows_capital(bytes, at) => false,
            // Three bytes also turn up in binary tables, so these must have text on one side.
            _ if prefix.len() <= MIN_MATCH => {
                let is_text = |byte: &u8| matches!(byte, b' '..=b'~');
                let (before, after) = (bytes[..at].iter().rev(), bytes[at..].iter());
                last == Some(&b'_')
                    && (before.take(WORD_BYTES).all(is_text) || after.take(WORD_BYTES).all(is_text))
            }
            _ => true,
        }
    })
}
