//! The recipe of a test program's run, or of a run of rustdoc.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use shippy_inputs::{Layout, Uncacheable};
use shippy_unit::rustc::Arguments;
use shippy_unit::{Action, Root, Rooted, variables};

use super::roots::{self, RootHints};
use super::{RecipeBuilder, Toolchain, rooted};
use crate::cache::{Context, Unit};
use crate::{cargo::Call, history::Build};

/// What stands for a package's doc tests in `always_run`.
const DOCTEST_TARGET: &str = "doc";

pub fn test(cx: &Context) -> Result<Unit, Uncacheable> {
    if let Some(why) = reason_to_run(cx) {
        return Err(why.into());
    }
    if cx.call.is_rustdoc() {
        rustdoc(cx, |arguments| Action::Doctest { arguments })
    } else {
        program(cx)
    }
}

fn reason_to_run(Context { call, session, .. }: &Context) -> Option<&'static str> {
    let target = if call.is_rustdoc() { DOCTEST_TARGET } else { call.crate_name() };
    let is_named = |entry: &String| match entry.split_once('/') {
        Some((package, name)) => package == call.package() && name.replace('-', "_") == target,
        None => *entry == call.package(),
    };
    let differs = |name, usual| call.variable(name).is_some_and(|it| it != usual);
    Some(match () {
        () if session.always_run.iter().any(is_named) => "shippy.toml has it always run",
        () if call.command.iter().any(|it| it == "--bench") => "it is a benchmark",
        () if differs("NEXTEST_ATTEMPT", "1") || differs("__NEXTEST_ATTEMPT", "1") => {
            "it is a retry"
        }
        () if differs("NEXTEST_STRESS_CURRENT", "none") => "it is part of a stress test",
        () => return None,
    })
}

fn all_rooted(layout: &Layout, words: &[impl AsRef<OsStr>]) -> Result<Vec<Rooted>, Uncacheable> {
    words.iter().map(|it| rooted(layout, it.as_ref(), "an argument")).collect()
}

/// Arguments are in the recipe, which goes to the box. This refuses `KEY=x`, `--env=KEY=x`, `--password x`,
/// `Authorization: x` and an address with a login.
fn refuse_secrets<'a>(arguments: impl IntoIterator<Item = &'a Rooted>) -> Result<(), Uncacheable> {
    let is_option = |word: &str| word.starts_with('-') && !word.contains(['/', ',']);
    let mut arguments = arguments.into_iter().peekable();
    while let Some(argument) = arguments.next() {
        // `auth::login` is the name of a test.
        let text = argument.0.replace("::", "_");
        let mut names = text.rsplit(['=', ':']).skip(1);
        let mut words = Vec::from_iter(text.split(['=', ' ']));
        // The last word of all has no value.
        words.pop_if(|_| arguments.peek().is_none());
        let after_a_name = text.match_indices('=').map(|(at, _)| (&text[..at], &text[at + 1..]));
        let mut values = after_a_name.chain([("", &*text)]);
        if names.any(variables::looks_secret)
            || words.into_iter().any(|it| is_option(it) && variables::looks_secret(it))
            || values.any(|(name, value)| variables::holds_password(name, value))
        {
            return Err("one of its arguments looks like a secret".into());
        }
    }
    Ok(())
}

fn program(cx: &Context) -> Result<Unit, Uncacheable> {
    let Context { call, session, store, .. } = cx;
    let path = call.directory.join(&call.command[0]);
    let cargo = Path::new(call.variable("CARGO").ok_or("CARGO is not set")?);
    let toolchain = Toolchain::of(cargo.with_file_name("rustc").as_ref(), call, &store.memo)?;
    // Cargo does not tell a test where its workspace is.
    let checkout = Some(Build::folder_of(roots::package_folder(call)?));
    let checkout = checkout.filter(|it| it.canonicalize().ok() == session.workspace);
    let outputs = path.parent().unwrap_or(&path);
    let roots = hints(checkout, outputs).roots(cx, &toolchain)?;
    let (runner, arguments) =
        (all_rooted(&roots.layout, &call.runner)?, all_rooted(&roots.layout, &call.command[1..])?);
    refuse_secrets(runner.iter().chain(&arguments))?;
    let builder = RecipeBuilder { call, files: cx, toolchain, roots };
    let program = builder.place(&path).filter(|it| it.root == Root::Target);
    let program = program.ok_or("the test is not in the target directory")?;
    builder.finish(Action::Test { runner, program, arguments }, [&*path].into_iter())
}

pub fn rustdoc(cx: &Context, action: fn(Vec<Rooted>) -> Action) -> Result<Unit, Uncacheable> {
    let Context { call, store, .. } = cx;
    let toolchain = Toolchain::of("rustc".as_ref(), call, &store.memo)?;
    if folder_on_path(call, "rustdoc") != folder_on_path(call, "rustc") {
        return Err("rustdoc is from another toolchain than rustc".into());
    }
    let given: Option<Vec<_>> = call.command[1..].iter().map(|it| it.to_str()).collect();
    let given = given.ok_or("an argument is not UTF-8")?;
    let given = Arguments::parse_for_rustdoc(&given)?;
    let source = Path::new(given.source()?);
    let checkout = source.is_relative().then(|| roots::as_cargo_spells_it(call, &call.directory));
    let outputs = given.search_folders("dependency").next().ok_or("it names no libraries")?;
    let hints = RootHints {
        platform: given.values("--target").last(),
        ..hints(checkout, outputs.as_ref())
    };
    let roots = hints.roots(cx, &toolchain)?;
    let kept = Vec::from_iter(given.without(|item| item.option == "--diagnostic-width"));
    let arguments = all_rooted(&roots.layout, &kept)?;
    // A dependency may be called `cookie` or `jsonwebtoken`.
    let values = given.items.iter().filter(|it| it.option != "--extern").map(|it| it.value);
    refuse_secrets(&all_rooted(&roots.layout, &Vec::from_iter(values))?)?;
    let inputs = given.externs().map(Path::new).chain([source]);
    RecipeBuilder { call, files: cx, toolchain, roots }.finish(action(arguments), inputs)
}

/// The target directory, also for a command that is not understood as a whole.
pub fn target_of_rustdoc(call: &Call) -> Option<PathBuf> {
    let value_after = |option: &str, start: &str| {
        let mut pairs = call.command.windows(2).filter(|it| it[0] == option);
        pairs.find_map(|it| it[1].to_str()?.strip_prefix(start))
    };
    let (outputs, platform) = (value_after("-L", "dependency=")?, value_after("--target", ""));
    RootHints { platform, ..hints(None, outputs.as_ref()) }.target().ok()
}

fn hints<'a>(checkout: Option<&'a Path>, outputs: &'a Path) -> RootHints<'a> {
    RootHints { checkout, outputs, platform: None, has_user_remapping: false }
}

fn folder_on_path(call: &Call, program: &str) -> Option<PathBuf> {
    std::env::split_paths(call.variable("PATH")?).find(|it| it.join(program).is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_found_across_spaces_and_a_name_or_a_path_is_none() {
        let is_refused = |arguments: &[&str]| {
            refuse_secrets(&Vec::from_iter(arguments.iter().map(|it| Rooted(it.to_string()))))
                .is_err()
        };
        for secret in ["password = \"x\"", "postgres://u:two words@host/db", "--args=--password x"]
        {
            assert!(is_refused(&[secret]), "{secret}");
        }
        for plain in ["link-arg=-Wl,-rpath,/build/auth-1/out", "icons::logo@2x.png", "auth::key"] {
            assert!(!is_refused(&[plain, "--exact"]), "{plain}");
        }
    }
}
