//! What shippy reads of cargo's arguments and configuration.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use shippy_wire::tokens;

use crate::{process, settings::read_toml};

/// The arguments that are cargo's, and not those of a program that it runs.
pub fn own(arguments: &[OsString]) -> impl Iterator<Item = &str> {
    arguments.iter().map(|it| it.to_str().unwrap_or_default()).take_while(|it| *it != "--")
}

/// Whether a program reads cargo's messages, as an editor does.
pub fn is_for_a_tool(arguments: &[OsString]) -> bool {
    value_of(arguments, "--message-format").is_some_and(|format| format.contains("json"))
}

/// Whether cargo is asked for something that takes units, even if it then finds them all fresh.
pub fn is_a_build(arguments: &[OsString]) -> bool {
    #[rustfmt::skip]
    const VERBS: &[&str] = &[
        "b", "bench", "build", "c", "check", "clippy", "nextest", "r", "run", "rustc", "t", "test",
    ];
    verb(arguments).is_some_and(|verb| VERBS.contains(&verb))
}

/// Each of cargo's arguments, with the one before it.
fn with_the_last(arguments: &[OsString]) -> impl Iterator<Item = (&str, &str)> {
    own(arguments).zip([""].into_iter().chain(own(arguments)))
}

fn verb(arguments: &[OsString]) -> Option<&str> {
    let mut words = with_the_last(arguments).filter(|(word, last)| {
        !word.starts_with(['-', '+']) && !matches!(*last, "--color" | "--config" | "-C" | "-Z")
    });
    words.next().map(|(verb, _)| verb)
}

/// Whether a token stands where cargo has no use for one, and would repeat it in an error. One may be
/// meant for a program that cargo runs, or for a setting.
pub fn would_quote_a_token(arguments: &[OsString]) -> bool {
    let is_setting =
        |(word, last): &(&str, &str)| *last == "--config" || word.starts_with("--config=");
    let mut words = with_the_last(arguments).filter(|it| !is_setting(it)).map(|(word, _)| word);
    match verb(arguments) {
        Some(verb) if matches!(verb, "r" | "run") || !is_a_build(arguments) => {
            tokens::is_in(verb) || words.take_while(|word| *word != verb).any(tokens::is_in)
        }
        _ => words.any(tokens::is_in),
    }
}

fn value_of<'a>(arguments: &'a [OsString], option: &str) -> Option<&'a str> {
    let mut rest = own(arguments).skip_while(|it| it.split('=').next() != Some(option));
    rest.next()?.split_once('=').map(|(_, value)| value).or_else(|| rest.next())
}

/// The folder of the project that these arguments build.
pub fn project_folder(arguments: &[OsString], directory: &Path) -> PathBuf {
    let value_of = |option| value_of(arguments, option).map(Path::new);
    let installed = value_of("--path").filter(|_| own(arguments).any(|it| it == "install"));
    let given = value_of("--manifest-path").and_then(Path::parent).or(installed);
    given
        .and_then(|folder| directory.join(folder).canonicalize().ok())
        .unwrap_or_else(|| directory.into())
}

/// Cargo's configuration files, the one that decides first.
pub fn configuration(
    directory: &Path,
    cargo_home: &Path,
) -> impl Iterator<Item = (PathBuf, toml::Table)> {
    let above = directory.ancestors().map(|folder| folder.join(".cargo"));
    let folders = above.filter(move |folder| folder != cargo_home).chain([cargo_home.into()]);
    let files = folders.flat_map(|folder| ["config", "config.toml"].map(|name| folder.join(name)));
    files.filter_map(|path| read_toml(&path).ok()?.map(|table| (path, table)))
}

/// The folders that cargo's configuration, or a `--config` argument, names as `source.NAME.directory`.
pub fn directory_sources(
    arguments: &[OsString],
    directory: &Path,
    cargo_home: &Path,
) -> impl Iterator<Item = PathBuf> {
    // A path in a file starts from the folder above the file's own.
    let in_file =
        |(path, table): (PathBuf, toml::Table)| Some((path.parent()?.parent()?.into(), table));
    let given = with_the_last(arguments).filter_map(|(word, last)| {
        word.strip_prefix("--config=").or((last == "--config").then_some(word))
    });
    let given = given.filter_map(move |text| match directory.join(text) {
        path if path.is_file() => in_file((path.clone(), read_toml(&path).ok()??)),
        _ => Some((directory.to_owned(), text.parse().ok()?)),
    });
    let tables = given.chain(configuration(directory, cargo_home).filter_map(in_file));
    tables.flat_map(|(base, table): (PathBuf, _)| {
        let sources = table.get("source").and_then(toml::Value::as_table).into_iter().flatten();
        Vec::from_iter(
            sources.filter_map(|(_, it)| Some(base.join(it.get("directory")?.as_str()?))),
        )
    })
}

/// The variable by which cargo is given its wrapper. Scripts can ask to run again when `RUSTC_WRAPPER`
/// changes, so that one is left as plain cargo has it, unless it would win and is not this `shippy`.
pub fn wrapper_variable(shippy: &Path) -> &'static str {
    let leads_here = |given: OsString| {
        let found = process::on_path(given).next();
        found.is_some_and(|it| it.canonicalize().is_ok_and(|it| it == shippy))
    };
    match env::var_os("RUSTC_WRAPPER").is_none_or(leads_here) {
        true => "CARGO_BUILD_RUSTC_WRAPPER",
        false => "RUSTC_WRAPPER",
    }
}

/// The setting that decides cargo's wrapper, and its value.
pub fn wrapper(directory: &Path, cargo_home: &Path) -> Option<(String, PathBuf)> {
    let variables = ["RUSTC_WRAPPER", "CARGO_BUILD_RUSTC_WRAPPER"].into_iter();
    let variables =
        variables.filter_map(|name| Some((name.to_owned(), PathBuf::from(env::var_os(name)?))));
    let files = configuration(directory, cargo_home).filter_map(|(path, table)| {
        let wrapper = table.get("build")?.get("rustc-wrapper")?.as_str()?.into();
        Some((format!("build.rustc-wrapper in {}", path.display()), wrapper))
    });
    variables.chain(files).next()
}

pub fn is_shippy(wrapper: &(impl AsRef<Path> + ?Sized)) -> bool {
    wrapper.as_ref().ends_with("shippy")
}

/// Cargo has room for one wrapper. The user's may change what is built, so it keeps its place.
pub fn refuse_another_wrapper(directory: &Path, cargo_home: &Path) -> Result<()> {
    match wrapper(directory, cargo_home) {
        Some((setting, wrapper)) if !wrapper.as_os_str().is_empty() && !is_shippy(&wrapper) => {
            bail!(
                "{setting} names the wrapper {}, which shippy cannot stand beside (set RUSTC_WRAPPER to nothing to use shippy)",
                wrapper.display()
            )
        }
        _ => Ok(()),
    }
}
