//! What the agent tells the user: warnings, the closing line, `SHIPPY_REPORT` and the journal.

mod verbosity;

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use shippy_unit::{Digest, Reason};

use crate::history::{Build, Cause, Counts, JournalEntry, Kind, Outcome, Verified};
use crate::output::{counted, line, print_raw, say};
use crate::{local::Store, logging::OrLog, settings::Settings};
pub use verbosity::Verbosity;

/// Each kind of fault is reported once in a build.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    LocalStore,
    Box,
    Observing,
    Priming,
    Git,
    /// The box cannot run this build's claims yet.
    Toolchain,
    /// A nested cargo has another wrapper.
    Wrapper,
    /// A nested cargo's `shippy.toml` cannot be obeyed.
    Repository,
    /// Tests or documentation cannot be cached.
    Tests,
}

pub struct Report {
    pub verbosity: Verbosity,
    units: RefCell<Vec<JournalEntry>>,
    warned: RefCell<HashSet<Fault>>,
    dropped: Cell<usize>,
    /// The folder in `/proc` of a plain cargo, on whose standard error warnings go.
    cargo: Option<File>,
}

/// A unit's place in the report.
#[derive(Clone, Copy)]
pub struct UnitId(usize);

impl Report {
    pub fn new(verbosity: Verbosity) -> Self {
        let (units, warned, dropped) = Default::default();
        Self { verbosity, units, warned, dropped, cargo: None }
    }

    /// For the user's agent, which has no standard error of its own.
    pub fn for_cargo(id: u32) -> io::Result<Self> {
        Ok(Self { cargo: Some(File::open(format!("/proc/{id}"))?), ..Self::new(Verbosity::Quiet) })
    }

    /// A cargo's stream is opened only for the moment, so that nothing waits for the agent to close it.
    fn print(&self, text: &str) {
        let Some(cargo) = &self.cargo else { return print_raw(text) };
        let flags =
            OFlags::WRONLY | OFlags::APPEND | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let stream = rustix::fs::openat(cargo, "fd/2", flags, Mode::empty());
        stream
            .and_then(|it| rustix::io::write(it, text.as_bytes()))
            .or_log("cannot warn cargo's user");
    }

    pub fn warn(&self, fault: Fault, text: impl Display) {
        log::warn!("{text}");
        if self.warned.borrow_mut().insert(fault) {
            // A progress bar may be on this line. Its owner draws it again.
            let clear = if self.verbosity == Verbosity::Progress { "\r\x1b[K" } else { "" };
            self.print(&(clear.to_owned() + &line(format_args!("warning: {text}"))));
        }
    }

    pub fn add(&self, unit: JournalEntry) -> UnitId {
        let mut units = self.units.borrow_mut();
        units.push(unit);
        UnitId(units.len() - 1)
    }

    pub fn add_reason(&self, UnitId(at): UnitId, reason: Reason) {
        let unit = &mut self.units.borrow_mut()[at];
        log::info!("{}: {reason}", unit.title());
        unit.add_reason(reason);
    }

    pub fn find(&self, id: Digest) -> Option<UnitId> {
        self.units.borrow().iter().rposition(|it| it.id == Some(id)).map(UnitId)
    }

    /// For crates whose documentation hit, and then had to be made for its search index.
    pub fn ran_after_all(&self, ids: &[Digest]) {
        for unit @ UnitId(at) in ids.iter().filter_map(|id| self.find(*id)) {
            self.add_reason(unit, Reason::SiteChanged);
            let entry = &mut self.units.borrow_mut()[at];
            (entry.report.outcome, entry.original_seconds) = (Outcome::Ran, 0.0);
            entry.causes = Vec::from_iter(Reason::SiteChanged.as_root_cause().map(Cause::Own));
        }
    }

    pub fn drop_upload(&self, unit: UnitId, why: impl Display) {
        self.add_reason(unit, Reason::UploadDropped(why.to_string()));
        self.dropped.set(self.dropped.get() + 1);
    }

    pub fn count_verified(&self, verified: Verified) -> usize {
        self.units.borrow().iter().filter(|unit| unit.report.verified == Some(verified)).count()
    }

    /// With `is_a_build`, the journal is replaced even if no unit ran.
    pub fn write_journal(&self, store: &Store, build: &Build, is_a_build: bool) {
        let units = self.units.borrow();
        if (is_a_build || !units.is_empty())
            && let Err(error) =
                store.write_journal(build, &units).and_then(|()| store.add_to_totals(&units))
        {
            let text = format_args!("cannot record this build in the local store: {error}");
            self.warn(Fault::LocalStore, text);
        }
    }

    /// Adds what came of the uploads to a journal that the wrappers have written.
    pub fn complete_journal(&self, store: &Store, build: &Build) {
        store.rewrite_journal(build, &self.units.borrow()).or_log("cannot complete the journal");
    }

    pub fn has_units(&self) -> bool {
        !self.units.borrow().is_empty()
    }

    pub fn close(&self, settings: &Settings) {
        let units = self.units.borrow();
        let reports = Vec::from_iter(units.iter().map(|unit| &unit.report));
        if let Some(file) = &settings.report
            && let Err(error) =
                fs::write(file, format!("{:#}\n", serde_json::json!({ "units": reports })))
        {
            say(format_args!("warning: cannot write the report to {}: {error}", file.display()));
        }
        for unit in units.iter().filter(|unit| unit.report.verified == Some(Verified::Differed)) {
            let how = unit.causes.iter().find_map(|it| it.own()).unwrap_or_default();
            say(format_args!("warning: {}: {how}", unit.title()));
        }
        if units.is_empty() {
            return;
        }
        let closing = self.closing_line(&units);
        if self.verbosity != Verbosity::Quiet || self.dropped.get() > 0 {
            say(&closing);
        }
        if let Some(path) = &settings.job_summary {
            let file = File::options().append(true).create(true).open(path);
            // The empty line makes it a paragraph of its own.
            let paragraph = line(&closing) + "\n";
            if let Err(error) = file.and_then(|mut it| it.write_all(paragraph.as_bytes())) {
                let path = path.display();
                say(format_args!("warning: cannot write the job summary to {path}: {error}"));
            }
        }
    }

    fn closing_line(&self, units: &[JournalEntry]) -> String {
        let mut line = Counts::default().with(units).to_string();
        let spared = units.iter().filter(|JournalEntry { report, .. }| {
            matches!(report.kind, Kind::TestRun | Kind::Doctest) && report.outcome.is_a_hit()
        });
        if let count @ 1.. = spared.count() {
            line += &format!("; {} spared", counted(count, "test run"));
        }
        let [same, differed, unproven] = [Verified::Same, Verified::Differed, Verified::Unproven]
            .map(|it| self.count_verified(it));
        if same + differed + unproven > 0 {
            line += &format!("; {} verified, {differed} differed", counted(same, "hit"));
        }
        if unproven > 0 {
            line += &format!(", {unproven} could not be compared");
        }
        if self.dropped.get() > 0 {
            line += &format!("; {} dropped", counted(self.dropped.get(), "upload"));
        }
        line
    }
}
