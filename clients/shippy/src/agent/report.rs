//! What the agent tells the user: warnings, the closing line, `SHIPPY_REPORT` and the journal.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};

use super::manner::Manner;
use crate::history::{Build, Counts, Story, Verified};
use crate::phrases::{add_clause, counted};
use crate::protocol::Fault;
use crate::{line, say, settings::Settings, store::Store};

pub struct Report {
    pub manner: Manner,
    units: RefCell<Vec<Story>>,
    warned: RefCell<HashSet<Fault>>,
    dropped: Cell<usize>,
}

/// A unit's place in the report.
#[derive(Clone, Copy)]
pub struct UnitId(usize);

impl Report {
    pub fn new(manner: Manner) -> Self {
        let (units, warned, dropped) = Default::default();
        Self { manner, units, warned, dropped }
    }

    pub fn warn(&self, fault: Fault, text: impl Display) {
        if self.warned.borrow_mut().insert(fault) {
            // A progress bar may be on this line. Its owner draws it again.
            let clear = if self.manner == Manner::Lively { "\r\x1b[K" } else { "" };
            let _ = io::stderr()
                .write_all((clear.to_owned() + &line(format_args!("warning: {text}"))).as_bytes());
        }
    }

    pub fn add(&self, unit: Story) -> UnitId {
        let mut units = self.units.borrow_mut();
        units.push(unit);
        UnitId(units.len() - 1)
    }

    pub fn explain(&self, UnitId(at): UnitId, clause: impl Display) {
        add_clause(&mut self.units.borrow_mut()[at].report.reason, clause);
    }

    pub fn drop_upload(&self, unit: UnitId, why: impl Display) {
        self.explain(unit, format_args!("its upload was dropped: {why}"));
        self.dropped.set(self.dropped.get() + 1);
    }

    pub fn count_verified(&self, finding: Verified) -> usize {
        self.units.borrow().iter().filter(|unit| unit.report.verified == Some(finding)).count()
    }

    /// `is_a_build` is whether it counts as the last build even without a unit.
    pub fn remember(&self, store: &Store, build: &Build, is_a_build: bool) {
        let units = self.units.borrow();
        if (is_a_build || !units.is_empty())
            && let Err(error) =
                store.write_journal(build, &units).and_then(|()| store.add_to_tally(&units))
        {
            self.warn(
                Fault::LocalStore,
                format_args!("cannot record this build in the local store: {error}"),
            );
        }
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
            let how = unit.causes.iter().filter_map(|it| it.own()).next().unwrap_or_default();
            say(format_args!("warning: {}: {how}", unit.title()));
        }
        if units.is_empty() {
            return;
        }
        let closing = self.closing_line(&units);
        if self.manner != Manner::Quiet || self.dropped.get() > 0 {
            say(&closing);
        }
        if let Some(path) = &settings.job_summary {
            let file = File::options().append(true).create(true).open(path);
            // The empty line makes it a paragraph of its own.
            if let Err(error) =
                file.and_then(|mut it| it.write_all((line(&closing) + "\n").as_bytes()))
            {
                say(format_args!(
                    "warning: cannot write the job summary to {}: {error}",
                    path.display()
                ));
            }
        }
    }

    fn closing_line(&self, units: &[Story]) -> String {
        let mut line = Counts::default().with(units).to_string();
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
