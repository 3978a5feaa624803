//! What is remembered of a build's units, for the report, `shippy explain` and `shippy status`.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use shippy_unit::Digest;

use crate::{phrases::counted, process::stat_field};

/// How the reason for a plain miss begins.
pub const MISSED: &str = "it was not in the cache";

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Library,
    Check,
    Clippy,
    Macro,
    Binary,
    Test,
    BuildScript,
    BuildScriptRun,
}

impl fmt::Display for Kind {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(to)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Local,
    Box,
    /// The box ran it just now.
    Remote,
    Ran,
    Bypassed,
}

impl Outcome {
    pub fn is_a_hit(self) -> bool {
        matches!(self, Self::Local | Self::Box)
    }
}

/// One entry of `SHIPPY_REPORT`.
#[derive(Clone, Serialize, Deserialize)]
pub struct UnitReport {
    pub package: String,
    pub kind: Kind,
    pub outcome: Outcome,
    pub reason: String,
    pub seconds: f64,
    /// Only for a hit that was run again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verified: Option<Verified>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verified {
    Same,
    Differed,
    /// The two runs cannot be compared.
    Unproven,
}

/// All that is known of one unit.
#[derive(Serialize, Deserialize)]
pub struct Story {
    pub report: UnitReport,
    pub version: String,
    /// Its crate's name, where that says more than its package's.
    pub target: Option<String>,
    /// What a [`Cause::Dependency`] calls it.
    pub id: Option<Digest>,
    /// How long the run took whose result it got.
    pub spared_seconds: f64,
    pub causes: Vec<Cause>,
}

impl Story {
    pub fn title(&self) -> String {
        let target = self.target.as_ref().map(|name| format!(" {name}")).unwrap_or_default();
        format!("{} v{} ({}{target})", self.report.package, self.version, self.report.kind)
    }
}

/// Why a unit ran. Each text is a clause, and holds no variable's value.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Something of its own.
    Own(String),
    /// What another unit made differs, or may.
    Dependency { id: Digest, name: String },
    /// All that can be said, unless a dependency ran too.
    Otherwise(String),
}

impl Cause {
    pub fn own(&self) -> Option<&str> {
        if let Self::Own(text) = self { Some(text) } else { None }
    }
}

/// One run of cargo.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    /// The workspace's root.
    pub folder: PathBuf,
    /// Tells it from others in that folder.
    pub id: String,
}

impl Build {
    /// `process` is cargo, or its agent.
    pub fn of(project: &Path, process: u32) -> Self {
        let started = stat_field(process, 19).unwrap_or_default();
        let id = format!("{process} {started}");
        Self { folder: Self::folder_of(project).into(), id }
    }

    pub fn folder_of(project: &Path) -> &Path {
        project.ancestors().find(|folder| folder.join("Cargo.lock").exists()).unwrap_or(project)
    }
}

pub struct Journal {
    pub build: Build,
    pub ended: SystemTime,
    pub units: Vec<Story>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Counts {
    pub local: u64,
    pub r#box: u64,
    pub remote: u64,
    pub ran: u64,
    pub bypassed: u64,
    /// What the hits' own runs took, less what it took to serve them.
    pub seconds_saved: f64,
}

impl Counts {
    pub fn with(mut self, units: &[Story]) -> Self {
        for Story { report, spared_seconds, .. } in units {
            *match report.outcome {
                Outcome::Local => &mut self.local,
                Outcome::Box => &mut self.r#box,
                Outcome::Remote => &mut self.remote,
                Outcome::Ran => &mut self.ran,
                Outcome::Bypassed => &mut self.bypassed,
            } += 1;
            if report.outcome.is_a_hit() && report.verified.is_none() {
                self.seconds_saved += spared_seconds - report.seconds;
            }
        }
        self
    }

    pub fn units(&self) -> u64 {
        self.local + self.r#box + self.remote + self.ran + self.bypassed
    }

    pub fn hit_rate(&self) -> Option<f64> {
        (self.units() > 0).then(|| (self.local + self.r#box) as f64 / self.units() as f64)
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        let Self { local, r#box, remote, ran, bypassed, .. } = *self;
        write!(
            to,
            "{}: {local} local, {box} from the box, {ran} ran",
            counted(self.units(), "unit")
        )?;
        let rare = [(remote, "ran on the box"), (bypassed, "bypassed")];
        rare.iter()
            .filter(|(count, _)| *count > 0)
            .try_for_each(|(count, what)| write!(to, ", {count} {what}"))
    }
}
