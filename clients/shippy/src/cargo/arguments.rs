//! Cargo's command line, read as far as shippy needs.

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use shippy_wire::tokens;

/// Cargo's own verbs. No alias can take one of these names.
#[rustfmt::skip]
const BUILT_IN: &[&str] = &[
    "add", "bench", "build", "check", "clean", "config", "doc", "fetch", "fix", "generate-lockfile",
    "git-checkout", "help", "info", "init", "install", "locate-project", "login", "logout", "metadata",
    "new", "owner", "package", "pkgid", "publish", "read-manifest", "remove", "report", "run", "rustc",
    "rustdoc", "search", "test", "tree", "uninstall", "update", "vendor", "verify-project", "version",
    "yank",
];
/// Cargo's own aliases, which a user's may replace.
const ABBREVIATIONS: &[(&str, &str)] =
    &[("b", "build"), ("c", "check"), ("d", "doc"), ("r", "run"), ("rm", "remove"), ("t", "test")];

/// The options with a value that shippy asks about, or that can stand before the verb or before the
/// arguments of `run`'s program. Any other's value passes for a plain word, which does no harm.
#[rustfmt::skip]
const WITH_VALUE: &[&str] = &[
    "--bin", "--color", "--config", "--example", "--explain", "--features", "--jobs", "--lockfile-path",
    "--manifest-path", "--message-format", "--package", "--path", "--profile", "--target", "--target-dir",
    "-C", "-F", "-Z", "-j", "-m", "-p",
];

#[derive(Clone)]
struct Flag {
    /// With its dashes.
    name: String,
    value: Option<OsString>,
}

#[derive(Clone, Default)]
pub struct Arguments {
    /// The options before the verb.
    leading: Vec<Flag>,
    verb: Option<OsString>,
    /// The options after the verb, up to where a program's arguments begin.
    trailing: Vec<Flag>,
    /// All that follows the verb.
    rest: Vec<OsString>,
    /// The options before the alias that stands for this command line.
    before_alias: Vec<Flag>,
}

/// Reads options up to the next plain word, and returns that. `--` ends them for good.
fn read_flags<'a>(
    words: &mut Peekable<impl Iterator<Item = &'a OsString>>,
    flags: &mut Vec<Flag>,
) -> Option<&'a OsString> {
    loop {
        let word = words.next()?;
        let mut add = |name: String, attached: Option<&[u8]>| {
            let mut value = attached.map(|it| OsStr::from_bytes(it).into());
            if value.is_none() && WITH_VALUE.contains(&&*name) {
                value = words.next_if(|it| !it.as_bytes().starts_with(b"-")).cloned();
            }
            flags.push(Flag { name, value });
        };
        match word.as_bytes() {
            b"--" => return None,
            long @ [b'-', b'-', ..] => {
                let mut parts = long.splitn(2, |&byte| byte == b'=');
                add(String::from_utf8_lossy(parts.next()?).into(), parts.next());
            }
            // Letters can be run together, as in `-qr` and `-qmCargo.toml`.
            [b'-', letters @ ..] if !letters.is_empty() => {
                for (at, &letter) in letters.iter().enumerate() {
                    let (name, rest) = (format!("-{}", char::from(letter)), &letters[at + 1..]);
                    if WITH_VALUE.contains(&&*name) && !rest.is_empty() {
                        add(name, Some(rest.strip_prefix(b"=").unwrap_or(rest)));
                        break;
                    }
                    add(name, None);
                }
            }
            _ => return Some(word),
        }
    }
}

fn values<'a>(flags: &'a [Flag], name: &str) -> impl Iterator<Item = &'a OsStr> {
    flags.iter().filter(move |flag| flag.name == name).filter_map(|flag| flag.value.as_deref())
}

impl Arguments {
    pub fn parse(words: &[OsString]) -> Self {
        let (mut parsed, mut words) = (Self::default(), words.iter().peekable());
        // rustup takes a toolchain's name, as in `+nightly`.
        words.next_if(|it| it.as_bytes().starts_with(b"+"));
        parsed.verb = read_flags(&mut words, &mut parsed.leading).cloned();
        parsed.rest = words.clone().cloned().collect();
        if parsed.verb.is_some() && parsed.script().is_none() {
            // The first plain word after `run` begins the program's arguments.
            while read_flags(&mut words, &mut parsed.trailing).is_some() && !parsed.is("run") {}
        }
        parsed
    }

    /// `alias` gives the words that the user's alias of a name stands for.
    pub fn without_aliases(mut self, alias: impl Fn(&str) -> Option<Vec<String>>) -> Self {
        let (typed, mut expanded) = (self.leading.clone(), Vec::new());
        while let Some(verb) = self.verb().filter(|it| !BUILT_IN.contains(it)).map(String::from) {
            let abbreviated = ABBREVIATIONS.iter().find(|(short, _)| *short == verb);
            let words = alias(&verb).or(abbreviated.map(|(_, long)| vec![long.to_string()]));
            // Cargo reports an alias that leads back to itself.
            let Some(words) = words.filter(|_| !expanded.contains(&verb)) else { break };
            let words = Vec::from_iter(words.into_iter().map(OsString::from).chain(self.rest));
            self = Self { before_alias: typed.clone(), ..Self::parse(&words) };
            expanded.push(verb);
        }
        self
    }

    pub fn verb(&self) -> Option<&str> {
        self.verb.as_ref()?.to_str()
    }

    pub fn is(&self, verb: &str) -> bool {
        self.verb() == Some(verb)
    }

    /// All that follows the verb.
    pub fn rest(&self) -> &[OsString] {
        &self.rest
    }

    /// The manifest that stands in the verb's place, as in `cargo ./script.rs`.
    pub fn script(&self) -> Option<&Path> {
        let path = Path::new(self.verb.as_ref()?);
        (path.components().count() > 1 || path.extension() == Some("rs".as_ref())).then_some(path)
    }

    /// Whether this option is given under any of its names.
    pub fn has(&self, names: &[&str]) -> bool {
        let mut flags = self.before_alias.iter().chain(&self.leading).chain(&self.trailing);
        flags.any(|flag| names.contains(&&*flag.name))
    }

    /// The value of one of the verb's options.
    pub fn value(&self, name: &str) -> Option<&OsStr> {
        values(&self.trailing, name).next()
    }

    /// The folder that `-C` has cargo change to.
    pub fn directory(&self) -> Option<&OsStr> {
        values(&self.leading, "-C").next()
    }

    /// The values of `--config` that count, the weakest first.
    pub fn settings(&self) -> Vec<&OsStr> {
        let [before_alias, leading, trailing] = [&self.before_alias, &self.leading, &self.trailing]
            .map(|flags| Vec::from_iter(values(flags, "--config")));
        // Cargo passes no option of its own on to an external subcommand.
        if self.script().is_none() && self.verb().is_some_and(|it| !BUILT_IN.contains(&it)) {
            return trailing;
        }
        // Its parser forgets those before the verb, if there is one after it.
        [before_alias, if trailing.is_empty() { leading } else { trailing }].concat()
    }

    /// Whether a program reads cargo's messages, as an editor does.
    pub fn is_for_a_tool(&self) -> bool {
        self.value("--message-format").is_some_and(|it| it.to_string_lossy().contains("json"))
    }

    /// Whether cargo is asked for something that takes units, even if it then finds them all fresh.
    pub fn is_a_build(&self) -> bool {
        const VERBS: &[&str] = &[
            "bench", "build", "check", "clippy", "doc", "nextest", "run", "rustc", "rustdoc",
            "test",
        ];
        self.script().is_some() || self.verb().is_some_and(|verb| VERBS.contains(&verb))
    }

    /// Whether a token stands where cargo has no use for one, and would repeat it in an error. One may be
    /// meant for a program that cargo runs, or for a setting.
    pub fn would_quote_a_token(words: &[OsString]) -> bool {
        let parsed = Self::parse(words);
        let up_to_the_verb = words.len() - parsed.rest.len();
        let parsed = parsed.without_aliases(|_| None);
        let runs_nothing = parsed.is_a_build() && !parsed.is("run") && parsed.script().is_none();
        let for_cargo = if runs_nothing { words } else { &words[..up_to_the_verb] };
        let for_cargo = for_cargo.iter().map(|it| it.to_str().unwrap_or_default());
        let for_cargo = for_cargo.take_while(|it| *it != "--");
        let mut with_previous = for_cargo.clone().zip([""].into_iter().chain(for_cargo));
        with_previous.any(|(word, previous)| {
            previous != "--config" && !word.starts_with("--config=") && tokens::is_in(word)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Arguments {
        let words = Vec::from_iter(line.split(' ').map(OsString::from));
        Arguments::parse(&words).without_aliases(|name| {
            let words = match name {
                "mine" => "check --config alias",
                "outer" => "--config lost mine",
                "build" | "circle" => "circle",
                _ => return None,
            };
            Some(words.split(' ').map(String::from).collect())
        })
    }

    #[test]
    fn only_the_settings_that_cargo_takes_count() {
        for (line, counted) in [
            ("+nightly --config a --config=b build", "a b"),
            ("--config lost test filter --config a -- --config programs", "a"),
            ("r --bin app --config a first --config programs", "a"),
            ("--config a outer --config b", "a alias b"),
            ("--config lost clippy --config a", "a"),
            ("--config a -Z script ./tool.rs --config scripts", "a"),
            ("circle", ""),
        ] {
            assert_eq!(parse(line).settings().join(" ".as_ref()), counted, "{line}");
        }
    }

    #[test]
    fn a_short_options_value_can_be_spelled_in_every_way() {
        for line in ["b -q -m x", "b -qm x", "b -qmx", "-q b -m=x"] {
            let parsed = parse(line);
            assert!(parsed.has(&["-q"]) && parsed.value("-m") == Some("x".as_ref()), "{line}");
        }
        assert!(!parse("build -pquick").has(&["-q"]));
    }
}
