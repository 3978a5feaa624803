//! A shell copies the whole environment as it starts, so `getenv` never shows what it uses. Its
//! commands do, and they are read here.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::memo::open_regular;

/// No more of a shell script than this is searched.
const MOST_BYTES: u64 = 16 << 20;
/// The kernel reads no further for a `#!` line.
const FIRST_LINE: u64 = 256;

pub fn is_shell(program: &Path) -> bool {
    ["sh", "bash", "dash", "ash", "ksh", "zsh"].iter().any(|name| program.ends_with(name))
}

fn start_of(path: &Path, most: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = open_regular(path).and_then(|(file, _)| file.take(most).read_to_end(&mut bytes));
    bytes
}

/// The program that a `#!` line names. The kernel opens that one, so no call shows it.
pub fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let start = start_of(script, FIRST_LINE);
    let word =
        start.strip_prefix(b"#!")?.split(u8::is_ascii_whitespace).find(|word| !word.is_empty())?;
    Some(OsStr::from_bytes(word).into())
}

/// The names in `$NAME` and `${NAME…}`.
pub fn variables_in(commands: &[u8]) -> impl Iterator<Item = String> {
    commands.split(|&byte| byte == b'$').skip(1).filter_map(|after| {
        let after = after.strip_prefix(b"{#").or(after.strip_prefix(b"{")).unwrap_or(after);
        let name = after.split(|byte| !byte.is_ascii_alphanumeric() && *byte != b'_').next()?;
        (!name.first()?.is_ascii_digit()).then(|| String::from_utf8_lossy(name).into())
    })
}

pub fn variables_in_file(script: &Path) -> Vec<String> {
    variables_in(&start_of(script, MOST_BYTES)).collect()
}
