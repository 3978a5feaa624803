//! Parses a build script's `cargo:` instructions.

/// Each instruction's name and value, in either of cargo's spellings.
pub fn instructions(printed: &str) -> impl Iterator<Item = (&str, &str)> {
    let lines = printed.lines().filter_map(|line| line.trim().strip_prefix("cargo:"));
    lines.filter_map(|line| line.strip_prefix(':').unwrap_or(line).split_once('='))
}
