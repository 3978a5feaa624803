//! Parses rustc's command line, as far as caching needs.

use crate::{Invalid, invalid};

/// Options without a value. Any other option that is not in [`WITH_VALUE`] is not understood.
const SWITCHES: &[&str] = &["--test", "--verbose", "-O", "-g", "-v"];
const RUSTDOC_SWITCHES: &[&str] = &["--document-private-items", "--generate-link-to-definition"];
const WITH_VALUE: &[&str] = &[
    "--allow",
    "--cap-lints",
    "--cfg",
    "--check-cfg",
    "--codegen",
    "--color",
    "--crate-name",
    "--crate-type",
    "--deny",
    "--diagnostic-width",
    "--edition",
    "--emit",
    "--error-format",
    "--extern",
    "--forbid",
    "--force-warn",
    "--json",
    "--out-dir",
    "--remap-path-prefix",
    "--remap-path-scope",
    "--sysroot",
    "--target",
    "--warn",
    "-A",
    "-C",
    "-D",
    "-F",
    "-L",
    "-W",
    "-Z",
    "-l",
];

/// The options with a value that only rustdoc has.
const FOR_RUSTDOC: &[&str] = &[
    "--crate-version",
    "--default-setting",
    "--default-theme",
    "--extend-css",
    "--extern-html-root-url",
    "--html-after-content",
    "--html-before-content",
    "--html-in-header",
    "--theme",
    "-o",
    "--doctest-build-arg",
    "--test-args",
    "--test-run-directory",
    "--test-runtool",
    "--test-runtool-arg",
];

/// One option with its value, or the source file.
#[derive(Debug, Clone, Copy)]
pub struct Item<'a, T> {
    /// The option's name, or "" for the source file. `--codegen` is given as `-C`.
    pub option: &'a str,
    pub value: &'a str,
    /// The one or two arguments that spell it.
    pub arguments: &'a [T],
}

impl<'a, T> Item<'a, T> {
    pub fn is_only_rustdocs(&self) -> bool {
        FOR_RUSTDOC.contains(&self.option) || RUSTDOC_SWITCHES.contains(&self.option)
    }

    /// The value of `-C name=value` or `-Z name=value`, if this is that setting.
    pub fn setting(&self, option: &str, name: &str) -> Option<&'a str> {
        let (key, value) = self.value.split_once('=').unwrap_or((self.value, ""));
        let hyphenated = key.bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
        (self.option == option && hyphenated.eq(name.bytes())).then_some(value)
    }
}

/// The arguments of one compilation, in order.
#[derive(Debug)]
pub struct Arguments<'a, T> {
    pub items: Vec<Item<'a, T>>,
}

impl<'a, T: AsRef<str>> Arguments<'a, T> {
    pub fn parse(words: &'a [T]) -> Result<Self, Invalid> {
        Self::parse_with(words, &[], &[])
    }

    pub fn parse_for_rustdoc(words: &'a [T]) -> Result<Self, Invalid> {
        Self::parse_with(words, FOR_RUSTDOC, RUSTDOC_SWITCHES)
    }

    fn parse_with(mut rest: &'a [T], more: &[&str], switches: &[&str]) -> Result<Self, Invalid> {
        let mut items = Vec::new();
        while let Some(first) = rest.first().map(AsRef::as_ref) {
            let (option, attached) = match first.as_bytes() {
                [b'-', b'-', ..] => {
                    first.split_once('=').map_or((first, None), |(name, value)| (name, Some(value)))
                }
                [b'-', letter, _, ..] if letter.is_ascii() => (&first[..2], Some(&first[2..])),
                [b'-' | b'@', ..] => (first, None),
                _ => ("", Some(first)),
            };
            let (value, count) = match (attached, rest.get(1)) {
                (None, _) if SWITCHES.contains(&option) || switches.contains(&option) => ("", 1),
                _ if !option.is_empty()
                    && !WITH_VALUE.contains(&option)
                    && !more.contains(&option) =>
                {
                    // Name only the option, because its value may be a secret.
                    return invalid!("rustc's argument {option:?} is not understood");
                }
                (Some(value), _) => (value, 1),
                (None, Some(next)) => (next.as_ref(), 2),
                (None, None) => return invalid!("rustc's argument {first:?} has no value"),
            };
            let option = if option == "--codegen" { "-C" } else { option };
            items.push(Item { option, value, arguments: &rest[..count] });
            rest = &rest[count..];
        }
        Ok(Self { items })
    }

    pub fn values(&self, option: &str) -> impl Iterator<Item = &'a str> {
        self.items.iter().filter(move |item| item.option == option).map(|item| item.value)
    }

    /// The value of an option that must be given exactly once.
    pub fn only(&self, option: &str) -> Result<&'a str, Invalid> {
        let mut values = self.values(option);
        match (values.next(), values.next()) {
            (Some(value), None) => Ok(value),
            _ if option.is_empty() => invalid!("rustc needs exactly one source file"),
            _ => invalid!("rustc needs exactly one {option}"),
        }
    }

    pub fn source(&self) -> Result<&'a str, Invalid> {
        self.only("")
    }

    /// The value of `-C name=value`. The last one wins, as in rustc.
    pub fn codegen(&self, name: &str) -> Option<&'a str> {
        self.items.iter().rev().find_map(|item| item.setting("-C", name))
    }

    pub fn has(&self, option: &str, word: &str) -> bool {
        self.values(option).flat_map(|list| list.split(',')).any(|found| found == word)
    }

    /// The files given with `--extern`.
    pub fn externs(&self) -> impl Iterator<Item = &'a str> {
        self.values("--extern").filter_map(|value| Some(value.split_once('=')?.1))
    }

    /// The directories given with `-L kind=folder`.
    pub fn search_folders(&self, kind: &str) -> impl Iterator<Item = &'a str> {
        self.values("-L").filter_map(move |value| value.strip_prefix(kind)?.strip_prefix('='))
    }

    /// What every output's name starts with, after an optional `lib`.
    pub fn stem(&self) -> Result<String, Invalid> {
        Ok(format!(
            "{}{}",
            self.only("--crate-name")?,
            self.codegen("extra-filename").unwrap_or_default()
        ))
    }

    /// The arguments as they were spelled, without the items for which `drop` is true.
    pub fn without(&self, drop: impl Fn(&Item<'a, T>) -> bool) -> impl Iterator<Item = &'a T> {
        self.items.iter().filter(move |item| !drop(item)).flat_map(|item| item.arguments)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_option_reads_the_same() {
        for line in ["-C extra-filename=-1", "-Cextra-filename=-1", "--codegen=extra_filename=-1"] {
            let words: Vec<_> = line.split(' ').chain(["--crate-name=a", "lib.rs", "-O"]).collect();
            let arguments = Arguments::parse(&words).unwrap();
            assert_eq!(
                (arguments.stem().unwrap().as_str(), arguments.source()),
                ("a-1", Ok("lib.rs"))
            );
        }
    }

    #[test]
    fn what_is_not_understood_is_named() {
        for word in ["-o", "--print", "@file", "-", "-é", "--cfg"] {
            assert!(Arguments::parse(&[word]).unwrap_err().0.contains(word), "{word}");
        }
        let refusal = Arguments::parse(&["--env-set=TOKEN=hunter2"]).unwrap_err().0;
        assert!(refusal.contains("--env-set") && !refusal.contains("hunter2"), "{refusal}");
    }
}
