//! What the agent tells the user: warnings, the closing line and `SHIPPY_REPORT`.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::{fmt::Display, fs, path::Path};

use crate::protocol::{Fault, Outcome, UnitReport};
use crate::say;

#[derive(Default)]
pub struct Report {
    units: RefCell<Vec<UnitReport>>,
    warned: RefCell<HashSet<Fault>>,
    dropped: Cell<usize>,
}

/// A unit's place in the report.
#[derive(Clone, Copy)]
pub struct UnitId(usize);

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl Report {
    pub fn warn(&self, fault: Fault, text: impl Display) {
        if self.warned.borrow_mut().insert(fault) {
            say(format_args!("warning: {text}"));
        }
    }

    pub fn add(&self, unit: UnitReport) -> UnitId {
        let mut units = self.units.borrow_mut();
        units.push(unit);
        UnitId(units.len() - 1)
    }

    pub fn explain(&self, UnitId(at): UnitId, clause: impl Display) {
        let reason = &mut self.units.borrow_mut()[at].reason;
        *reason =
            if reason.is_empty() { clause.to_string() } else { format!("{reason}; {clause}") };
    }

    pub fn drop_upload(&self, unit: UnitId, why: impl Display) {
        self.explain(unit, format_args!("its upload was dropped: {why}"));
        self.dropped.set(self.dropped.get() + 1);
    }

    pub fn close(&self, file: Option<&Path>, quiet: bool) {
        let units = self.units.borrow();
        if let Some(file) = file
            && let Err(error) =
                fs::write(file, format!("{:#}\n", serde_json::json!({ "units": *units })))
        {
            say(format_args!("warning: cannot write the report to {}: {error}", file.display()));
        }
        if units.is_empty() || quiet && self.dropped.get() == 0 {
            return;
        }
        let [local, from_box, remote, ran, bypassed] =
            [Outcome::Local, Outcome::Box, Outcome::Remote, Outcome::Ran, Outcome::Bypassed]
                .map(|outcome| units.iter().filter(|unit| unit.outcome == outcome).count());
        let mut line = format!(
            "{}: {local} local, {from_box} from the box, {ran} ran",
            counted(units.len(), "unit")
        );
        if remote > 0 {
            line += &format!(", {remote} ran on the box");
        }
        if bypassed > 0 {
            line += &format!(", {bypassed} bypassed");
        }
        if self.dropped.get() > 0 {
            line += &format!("; {} dropped", counted(self.dropped.get(), "upload"));
        }
        say(line);
    }
}
