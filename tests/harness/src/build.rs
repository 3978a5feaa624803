//! What a build showed its user.

use std::{fs, path::Path, process::Output};

use serde_json::Value;

/// One entry of `SHIPPY_REPORT`.
#[derive(Debug)]
pub struct Unit {
    pub package: String,
    pub kind: String,
    pub outcome: String,
    pub reason: String,
}

pub struct Build {
    pub output: Output,
    pub units: Vec<Unit>,
}

impl Build {
    pub fn new(output: Output, report: &Path) -> Self {
        let report: Value =
            fs::read(report).map_or(Value::Null, |json| serde_json::from_slice(&json).unwrap());
        let unit = |unit: &Value| {
            assert!(unit["seconds"].is_number());
            let [package, kind, outcome, reason] = ["package", "kind", "outcome", "reason"]
                .map(|it| unit[it].as_str().unwrap().into());
            Unit { package, kind, outcome, reason }
        };
        Self { output, units: report["units"].as_array().into_iter().flatten().map(unit).collect() }
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.output.stdout).into()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.output.stderr).into()
    }

    pub fn warnings(&self) -> Vec<String> {
        self.stderr()
            .lines()
            .filter(|line| line.starts_with("shippy: warning"))
            .map(str::to_owned)
            .collect()
    }

    #[track_caller]
    pub fn assert_warns_once(&self, about: &str) {
        assert!(
            matches!(&self.warnings()[..], [only] if only.contains(about)),
            "{}",
            self.stderr()
        );
    }

    #[track_caller]
    pub fn unit(&self, package: &str, kind: &str) -> &Unit {
        let found = self.units.iter().find(|unit| unit.package == package && unit.kind == kind);
        found.unwrap_or_else(|| panic!("no {kind} of {package} in {:#?}", self.units))
    }

    #[track_caller]
    pub fn assert_all(&self, outcome: &str) {
        assert!(
            !self.units.is_empty() && self.units.iter().all(|unit| unit.outcome == outcome),
            "{:#?}\n{}",
            self.units,
            self.stderr()
        );
    }

    /// For a build with many files or a pause, which can make a busy machine's link look slow. The client then runs
    /// some of the units that the box has offered.
    #[track_caller]
    pub fn assert_box_offered_all(&self) {
        let is_downloaded = |unit: &Unit| unit.outcome == "box";
        let is_offered =
            |unit: &Unit| is_downloaded(unit) || unit.reason.contains("quicker to run");
        assert!(
            self.units.iter().any(is_downloaded) && self.units.iter().all(is_offered),
            "{:#?}\n{}",
            self.units,
            self.stderr()
        );
    }

    #[track_caller]
    pub fn assert_reason(&self, package: &str, kind: &str, part: &str) {
        let unit = self.unit(package, kind);
        assert!(unit.reason.contains(part), "{unit:?}");
    }
}

/// What must be the same under shippy and under cargo.
#[derive(Debug, PartialEq)]
pub struct Behaviour {
    code: Option<i32>,
    printed: String,
    /// Every line of every message. Units finish in any order, so these are sorted.
    messages: Vec<String>,
}

impl Behaviour {
    /// `printed` is the built program's output, if cargo did not run it.
    pub fn new(output: &Output, printed: Option<String>) -> Self {
        const PROGRESS: &[&str] = &[
            "shippy:",
            "Blocking",
            "Finished",
            "Locking",
            "Updating",
            "Adding",
            "Summary",
            "PASS",
            "Nextest",
            "Unpacking",
        ];
        let stdout = String::from_utf8_lossy(&output.stdout);
        let untimed = stdout.lines().map(|line| line.split("; finished in").next().unwrap_or(line));
        let stderr = String::from_utf8_lossy(&output.stderr);
        let messages = stderr
            .lines()
            .filter(|line| !PROGRESS.iter().any(|word| line.trim_start().starts_with(word)));
        let mut messages: Vec<_> = messages.map(str::to_owned).collect();
        messages.sort();
        Self {
            code: output.status.code(),
            printed: printed.unwrap_or_else(|| untimed.collect::<Vec<_>>().join("\n")),
            messages,
        }
    }
}
