//! What is remembered of a build's units, for the report, `shippy explain` and `shippy status`.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use shippy_unit::{Digest, Reason};

use crate::output::{counted, sanitized};
use crate::process;

/// A unit's `kind` in the report, which is finer than [`shippy_unit::UnitKind`].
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
    TestRun,
    Doctest,
    Doc,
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

impl fmt::Display for Outcome {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(to)
    }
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
    /// [`JournalEntry::reasons`] as one sentence.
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

/// One unit in a build's journal.
#[derive(Serialize, Deserialize)]
pub struct JournalEntry {
    pub report: UnitReport,
    pub version: String,
    /// The crate's name, if it differs from the package's and is not a build script's.
    pub target: Option<String>,
    /// What tells this unit from others of its package that have the same title.
    #[serde(default)]
    pub variant: Option<String>,
    /// The id by which a dependent's [`Cause::Dependency`] refers to this unit.
    pub id: Option<Digest>,
    /// For a hit, how long the run took that made the result.
    #[serde(rename = "spared_seconds")]
    pub original_seconds: f64,
    pub causes: Vec<Cause>,
    /// Empty in a journal that release 0.1 wrote, which has only the sentence.
    #[serde(default)]
    pub reasons: Vec<Reason>,
}

impl JournalEntry {
    pub fn add_reason(&mut self, mut reason: Reason) {
        reason.text_mut().into_iter().for_each(|text| *text = sanitized(&text));
        reason.append_to(&mut self.report.reason);
        self.reasons.push(reason);
    }

    pub fn title(&self) -> String {
        let target = self.target.as_ref().map(|name| format!(" {name}")).unwrap_or_default();
        format!("{} v{} ({}{target})", self.report.package, self.version, self.report.kind)
    }
}

/// Why a unit ran. Each text is a clause, and holds no variable's value.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A change in the unit's own inputs, or something that it does.
    Own(String),
    /// What another unit made differs, or may.
    Dependency { id: Digest, name: String },
    /// The fallback, which is shown only if no dependency ran too.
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
    /// Tells this build from others in the same folder.
    pub id: String,
}

impl Build {
    /// `process` is cargo, or its agent.
    pub fn of(project: &Path, process: u32) -> Self {
        let started = process::start_time(process).unwrap_or_default();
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
    pub units: Vec<JournalEntry>,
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
    pub fn with(mut self, units: &[JournalEntry]) -> Self {
        for JournalEntry { report, original_seconds, .. } in units {
            *match report.outcome {
                Outcome::Local => &mut self.local,
                Outcome::Box => &mut self.r#box,
                Outcome::Remote => &mut self.remote,
                Outcome::Ran => &mut self.ran,
                Outcome::Bypassed => &mut self.bypassed,
            } += 1;
            if report.outcome.is_a_hit() && report.verified.is_none() {
                self.seconds_saved += original_seconds - report.seconds;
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
        let units = counted(self.units(), "unit");
        write!(to, "{units}: {local} local, {box} from the box, {ran} ran")?;
        let rare = [(remote, "ran on the box"), (bypassed, "bypassed")];
        let mut rare = rare.iter().filter(|(count, _)| *count > 0);
        rare.try_for_each(|(count, what)| write!(to, ", {count} {what}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_entry_of_the_first_release_opens_and_takes_only_clean_reasons() {
        let old = json!({
            "report": { "package": "app", "kind": "binary", "outcome": "ran", "reason": "it was not in the cache", "seconds": 0.5 },
            "version": "0.1.0", "target": null, "id": null, "spared_seconds": 0.0,
            "causes": [{ "own": "the file a changed" }, { "otherwise": "it is new" }],
        });
        let mut entry: JournalEntry = serde_json::from_value(old).unwrap();
        entry.add_reason(Reason::NotRunOnBox("\x1b[2J".into()));
        let sentence = r"it was not in the cache, and did not run on the box: \u{1b}[2J";
        assert_eq!(entry.report.reason, sentence);
    }
}
