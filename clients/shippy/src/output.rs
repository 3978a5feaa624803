//! The lines that shippy itself prints.

use std::fmt::Display;
use std::io::{self, Write};

use shippy_wire::text::Escaped;

/// Text that is passed between processes or kept in the journal is cut to this many characters.
const MAX_TEXT: usize = 4000;

/// A whole line with shippy's name. Control characters are escaped, and tokens redacted.
pub fn line(text: impl Display) -> String {
    format!("shippy: {}\n", Escaped(&text.to_string()))
}

pub fn say(text: impl Display) {
    print_raw(&line(text));
}

/// Writes to standard error. A failure has nowhere to be reported.
pub fn print_raw(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Escapes, redacts and shortens text that may quote a file's name or the box.
pub fn sanitized(text: impl Display) -> String {
    Escaped(&text.to_string()).to_string().chars().take(MAX_TEXT).collect()
}

pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
