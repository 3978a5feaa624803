//! The kinds of unit, and the table of how each is treated.
//!
//! Code that treats kinds differently asks the [`Policy`] for the property that it depends on, or
//! matches on [`UnitKind`] with no wildcard. A new kind then compiles only once it has every answer.

use crate::{Action, Recipe};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UnitKind {
    /// A run of rustc or clippy-driver.
    Compile,
    /// A run of a compiled build script.
    Script,
    /// A run of a test program, or of a crate's doc tests.
    Test,
    /// A run of rustdoc for one crate. Its result has only its messages.
    Doc,
    /// All that a build's runs of rustdoc leave in their one folder.
    Site,
}

/// The properties in which kinds of unit differ.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Policy {
    /// Everything in the output folder is the unit's own, subfolders too, and a clean build starts
    /// with it empty. Otherwise the folder is shared, and the unit owns only the names with its stem.
    pub owns_output_folder: bool,
    /// The program is the toolchain's compiler: it loads compiled libraries, reads sources, and
    /// prints messages that hold remapped paths.
    pub runs_compiler: bool,
    /// Dependents begin to read the outputs before the unit ends, so it cannot run again in place.
    pub is_pipelined: bool,
    /// Standard output holds instructions to cargo, which reach dependents as flags and variables.
    /// Whatever else is printed is a log, and may differ between runs.
    pub prints_instructions: bool,
    /// The program habitually searches `PATH` for tools, so `PATH` counts by what is found there and
    /// not by its value.
    pub searches_path: bool,
    /// The program may run rustc to probe for features, and leave the probes among its outputs.
    pub runs_probes: bool,
    /// The result is only that the run passed. It has no files, what it prints is a log, and it gets no
    /// second run: a user who caches tests accepts that time and chance are not keyed.
    pub only_passes: bool,
}

impl UnitKind {
    pub const fn policy(self) -> Policy {
        match self {
            Self::Compile => Policy {
                owns_output_folder: false,
                runs_compiler: true,
                is_pipelined: true,
                prints_instructions: false,
                searches_path: false,
                runs_probes: false,
                only_passes: false,
            },
            Self::Script => Policy {
                owns_output_folder: true,
                runs_compiler: false,
                is_pipelined: false,
                prints_instructions: true,
                searches_path: true,
                runs_probes: true,
                only_passes: false,
            },
            Self::Test => Policy {
                owns_output_folder: false,
                runs_compiler: false,
                is_pipelined: false,
                prints_instructions: false,
                searches_path: true,
                runs_probes: false,
                only_passes: true,
            },
            Self::Doc => Self::Compile.policy(),
            Self::Site => Policy {
                owns_output_folder: true,
                runs_compiler: false,
                is_pipelined: false,
                prints_instructions: false,
                searches_path: false,
                runs_probes: false,
                only_passes: false,
            },
        }
    }
}

impl Action {
    pub fn kind(&self) -> UnitKind {
        match self {
            Self::Compile { .. } => UnitKind::Compile,
            Self::Script { .. } => UnitKind::Script,
            Self::Test { .. } | Self::Doctest { .. } => UnitKind::Test,
            Self::Doc { .. } => UnitKind::Doc,
            Self::Site(_) => UnitKind::Site,
        }
    }
}

impl Recipe {
    pub fn kind(&self) -> UnitKind {
        self.action.kind()
    }

    pub fn policy(&self) -> Policy {
        self.kind().policy()
    }
}
