//! Pieces of the sentences that shippy prints.

use std::fmt;

/// A clause may quote the box, and goes into the report.
pub fn add_clause(reason: &mut String, clause: impl fmt::Display) {
    let clause = shippy_wire::tokens::redact(&clause.to_string()).into_owned();
    *reason = if reason.is_empty() { clause } else { format!("{reason}; {clause}") };
}

pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
