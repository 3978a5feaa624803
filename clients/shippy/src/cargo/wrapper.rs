//! Cargo's one place for a compiler wrapper: who has it, and how shippy takes it.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use shippy_inputs::Environment;

use super::configuration::{Configuration, Origin};
use crate::process;

/// Wins over every other way to name a wrapper.
const STRONG_VARIABLE: &str = "RUSTC_WRAPPER";
/// Wins over cargo's files, but not over `--config`.
const WEAK_VARIABLE: &str = "CARGO_BUILD_RUSTC_WRAPPER";

/// The setting that decides cargo's wrapper.
#[derive(Clone)]
pub struct Wrapper {
    /// A path, a name on `PATH`, or empty for no wrapper.
    pub program: PathBuf,
    origin: Origin,
}

/// Names the setting.
impl fmt::Display for Wrapper {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        match &self.origin {
            Origin::Variable(name) => name.fmt(to),
            origin => write!(to, "build.rustc-wrapper in {origin}"),
        }
    }
}

pub fn is_shippy(wrapper: &(impl AsRef<Path> + ?Sized)) -> bool {
    wrapper.as_ref().ends_with("shippy")
}

impl Wrapper {
    pub fn of(configuration: &Configuration) -> Option<Self> {
        let (value, origin) = match configuration.variable(STRONG_VARIABLE) {
            Some(text) => (text.into(), Origin::Variable(STRONG_VARIABLE.into())),
            None => configuration.get(&["build", "rustc-wrapper"])?,
        };
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        let program =
            if text.contains('/') { configuration.path(&text, &origin) } else { text.into() };
        Some(Self { program, origin })
    }

    /// Whether it names a wrapper that is not shippy. That may change what is built, so it keeps its
    /// place.
    pub fn is_another(&self) -> bool {
        !self.program.as_os_str().is_empty() && !is_shippy(&self.program)
    }

    /// The warning for a wrapper that is [not shippy](Self::is_another).
    pub fn conflict(&self) -> String {
        format!(
            "{self} names the wrapper {}, which shippy cannot stand beside (set RUSTC_WRAPPER to nothing to use shippy)",
            self.program.display()
        )
    }

    fn wins_over_the_weak_variable(&self) -> bool {
        match &self.origin {
            Origin::Argument(_) => true,
            Origin::Variable(name) => name == STRONG_VARIABLE,
            Origin::File(_) => false,
        }
    }
}

/// The variable by which an agent has made shippy the wrapper. All that cargo starts inherits it, so
/// it has to be undone to learn which wrapper a nested cargo would have had.
#[derive(Clone, Serialize, Deserialize)]
pub struct WrapperOverride {
    pub variable: String,
    previous: Option<String>,
}

impl WrapperOverride {
    /// Scripts can ask to run again when `RUSTC_WRAPPER` changes. So that variable is left as plain cargo
    /// has it, unless the other would lose to a setting that does not lead to this `shippy`.
    pub fn new(configuration: &Configuration, shippy: &Path) -> Self {
        let leads_here = |wrapper: &Wrapper| {
            let found = process::on_path(&wrapper.program).next();
            found.is_some_and(|it| it.canonicalize().is_ok_and(|it| it == shippy))
        };
        let variable = match Wrapper::of(configuration) {
            Some(it) if it.wins_over_the_weak_variable() && !leads_here(&it) => STRONG_VARIABLE,
            _ => WEAK_VARIABLE,
        };
        Self {
            variable: variable.into(),
            previous: configuration.variable(variable).map(Into::into),
        }
    }

    /// Gives the variable the user's value back, unless a program in between has set another.
    pub fn undo(&self, environment: &mut Environment) {
        let name = OsStr::new(&self.variable);
        if environment.get(name).is_some_and(is_shippy) {
            environment.remove(name);
            environment.extend(self.previous.as_ref().map(|value| (name.into(), value.into())));
        }
    }
}
