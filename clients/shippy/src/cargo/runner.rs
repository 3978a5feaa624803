//! Cargo's places for a test runner and for rustdoc: who has them, and how shippy takes them.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use cargo_platform::{Cfg, CfgExpr};
use serde::{Deserialize, Serialize};
use shippy_inputs::Environment;
use toml::Value;

use super::configuration::{Configuration, Origin};

/// The argument by which cargo starts shippy as a test's runner.
pub const RUN_TEST: &str = "--run-test";
/// The name under which cargo starts shippy in rustdoc's place.
pub const RUSTDOC: &str = "rustdoc";
const RUSTDOC_VARIABLE: &str = "CARGO_BUILD_RUSTDOC";

/// Only this platform's tests can be observed.
fn platform() -> String {
    format!("{}-unknown-linux-gnu", std::env::consts::ARCH)
}

fn runner_variable() -> String {
    format!("CARGO_TARGET_{}_RUNNER", platform().replace('-', "_").to_uppercase())
}

/// The variables by which an agent has cargo start tests and rustdoc through shippy. No unit sees them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hooks {
    /// The command that cargo would have put before each test.
    pub users_runner: Vec<String>,
    /// The user's value of the runner's variable.
    previous: Option<String>,
    /// `None` if the user has chosen the toolchain's programs, so that rustdoc is left alone.
    rustdoc: Option<String>,
    /// `None` unless tests are cached.
    shippy: Option<String>,
}

impl Hooks {
    /// `rustdoc` is a path that leads to this program.
    pub fn for_rustdoc(configuration: &Configuration, rustdoc: &Path) -> Self {
        let is_chosen = |name: &str| {
            configuration.variable(&name.to_uppercase()).is_some()
                || configuration.get(&["build", name]).is_some()
        };
        let has_usual_programs = !is_chosen("rustc") && !is_chosen("rustdoc");
        let rustdoc = rustdoc.to_str().filter(|_| has_usual_programs).map(Into::into);
        Self { users_runner: Vec::new(), previous: None, rustdoc, shippy: None }
    }

    pub fn with_tests(self, configuration: &Configuration, shippy: &Path) -> Result<Self> {
        let plain = shippy.to_str().filter(|it| !it.contains(char::is_whitespace));
        Ok(Self {
            users_runner: users_runner(configuration)?,
            previous: configuration.variable(&runner_variable()).map(Into::into),
            shippy: Some(
                plain.context("cargo cannot start a runner whose path has a space")?.into(),
            ),
            ..self
        })
    }

    pub fn caches_tests(&self) -> bool {
        self.shippy.is_some()
    }

    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let rustdoc = self.rustdoc.clone().map(|path| (RUSTDOC_VARIABLE.into(), path));
        rustdoc.into_iter().chain(self.runner().map(|it| (runner_variable(), it)))
    }

    fn runner(&self) -> Option<String> {
        self.shippy.as_ref().map(|shippy| format!("{shippy} {RUN_TEST}"))
    }

    /// Gives a unit the variables that it would have had without the hooks.
    pub fn undo(&self, environment: &mut Environment) {
        let mut take = |name: &str, ours: &str| {
            let is_ours = environment.get(OsStr::new(name)).is_some_and(|it| it == ours);
            is_ours.then(|| environment.remove(OsStr::new(name))).is_some()
        };
        let had_runner = self.runner().is_some_and(|ours| take(&runner_variable(), &ours));
        // Cargo tells a script where rustdoc is. That is beside its rustc.
        let had_rustdoc = self.rustdoc.as_ref().is_some_and(|ours| {
            take(RUSTDOC_VARIABLE, ours);
            take("RUSTDOC", ours)
        });
        let rustc = environment.get(OsStr::new("RUSTC")).filter(|_| had_rustdoc);
        let rustdoc = rustc.map(|it| Path::new(it).with_file_name(RUSTDOC));
        environment.extend(rustdoc.map(|path| ("RUSTDOC".into(), path.into())));
        let previous = self.previous.as_ref().filter(|_| had_runner);
        environment.extend(previous.map(|value| (runner_variable().into(), value.into())));
    }

    /// Puts the user's runner in shippy's place among rustdoc's arguments.
    pub fn undo_for_rustdoc(&self, command: &mut Vec<OsString>) {
        let Some(shippy) = &self.shippy else { return };
        let ours = ["--test-runtool", shippy, "--test-runtool-arg", RUN_TEST];
        let Some(at) = command.windows(ours.len()).position(|it| it == ours) else { return };
        let options = [ours[0]].into_iter().chain(std::iter::repeat(ours[2]));
        let theirs =
            options.zip(&self.users_runner).flat_map(|(option, it)| [option.into(), it.into()]);
        command.splice(at..at + ours.len(), theirs);
    }
}

/// As cargo chooses it: the platform's own setting, or else that of the one `cfg` table that matches.
fn users_runner(configuration: &Configuration) -> Result<Vec<String>> {
    let setting = |platform: &str| configuration.get(&["target", platform, "runner"]);
    let mut found = Vec::from_iter(setting(&platform()));
    if found.is_empty() {
        let tables = configuration.tables().filter_map(|it| it.get("target")?.as_table()).flatten();
        let keys = tables.filter(|(key, it)| key.starts_with("cfg(") && it.get("runner").is_some());
        for key in std::collections::BTreeSet::from_iter(keys.map(|(key, _)| key)) {
            found.extend(matches_platform(key)?.then(|| setting(key)).flatten());
        }
    }
    ensure!(found.len() <= 1, "several `cfg` tables name a runner");
    let mut words: Vec<String> = match found.first() {
        None => return Ok(Vec::new()),
        Some((_, Origin::Argument(_))) => bail!("--config names a runner"),
        Some((Value::String(text), _)) => text.split_whitespace().map(String::from).collect(),
        Some((list, _)) => list.clone().try_into().context("the runner is not a command")?,
    };
    if let Some(program) = words.first_mut().filter(|it| it.contains('/')) {
        let path = configuration.path(program, &found[0].1).into_os_string();
        *program = path.into_string().ok().context("the runner's path is not UTF-8")?;
    }
    Ok(words)
}

/// Fails if the answer could depend on the user's flags, which are not read here.
fn matches_platform(key: &str) -> Result<bool> {
    fn is_fixed(expression: &CfgExpr) -> bool {
        match expression {
            CfgExpr::Not(inner) => is_fixed(inner),
            CfgExpr::All(all) | CfgExpr::Any(all) => all.iter().all(is_fixed),
            CfgExpr::Value(Cfg::Name(name)) => matches!(name.as_str(), "unix" | "windows"),
            CfgExpr::Value(Cfg::KeyPair(name, _)) => {
                name.as_str().starts_with("target_") && name.as_str() != "target_feature"
            }
            CfgExpr::True | CfgExpr::False => true,
        }
    }
    let inner = key.strip_prefix("cfg(").and_then(|it| it.strip_suffix(')')).unwrap_or(key);
    let expression: CfgExpr = inner.parse()?;
    ensure!(
        is_fixed(&expression),
        "whether the runner for {key:?} applies depends on rustc's flags"
    );
    let printed = Command::new("rustc").arg("--print=cfg").output().context("cannot run rustc")?;
    ensure!(printed.status.success(), "rustc does not print its platform's `cfg`");
    let facts = str::from_utf8(&printed.stdout)?.lines().map(str::parse);
    Ok(expression.matches(&facts.collect::<Result<Vec<Cfg>, _>>()?))
}
