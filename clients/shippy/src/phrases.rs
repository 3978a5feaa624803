//! Pieces of the sentences that shippy prints.

use std::fmt;

pub fn add_clause(reason: &mut String, clause: impl fmt::Display) {
    *reason = if reason.is_empty() { clause.to_string() } else { format!("{reason}; {clause}") };
}

pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
