//! An interpreter copies the whole environment at start-up, so `getenv` never shows which variables it uses.
//! Instead, its scripts are searched for anything that could name a variable.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use shippy_inputs::FileView;

/// The kernel reads no further for a `#!` line.
const MAX_SHEBANG_BYTES: u64 = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Language {
    /// `$name` and `${name…}`.
    Shell,
    /// Any word in capitals.
    Other,
}

impl Language {
    pub fn of(program: &Path) -> Option<Self> {
        let name = program.file_name()?.to_str()?;
        match name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') {
            "ash" | "bash" | "dash" | "ksh" | "sh" | "zsh" => Some(Self::Shell),
            "awk" | "gawk" | "gmake" | "make" | "mawk" | "node" | "perl" | "printenv"
            | "python" | "ruby" => Some(Self::Other),
            _ => None,
        }
    }

    pub fn variables_in(self, text: &[u8]) -> Vec<String> {
        let words =
            |text| <[u8]>::split(text, |byte| !byte.is_ascii_alphanumeric() && *byte != b'_');
        let after_dollar = |after| {
            words(<[u8]>::strip_prefix(after, b"{#").or(after.strip_prefix(b"{")).unwrap_or(after))
                .next()
        };
        let names: Vec<_> = match self {
            Self::Shell => {
                text.split(|&byte| byte == b'$').skip(1).filter_map(after_dollar).collect()
            }
            Self::Other => {
                words(text).filter(|word| !word.iter().any(u8::is_ascii_lowercase)).collect()
            }
        };
        let names = names
            .into_iter()
            .filter(|name| name.first().is_some_and(|first| !first.is_ascii_digit()));
        names.map(|name| String::from_utf8_lossy(name).into()).collect()
    }

    /// Empty for a file whose extension suggests data rather than a script.
    pub fn variables_in_file(self, path: &Path, files: &dyn FileView) -> Vec<String> {
        const EXTENSIONS: &[&str] =
            &["awk", "cjs", "js", "make", "mjs", "mk", "pl", "pm", "py", "rb"];
        let is_program = self == Self::Shell
            || path
                .extension()
                .is_none_or(|extension| EXTENSIONS.iter().any(|it| extension == *it));
        if is_program { self.variables_in(&files.searched_text(path)) } else { Vec::new() }
    }
}

/// The program that a `#!` line names. The kernel opens that one, so no call shows it.
pub fn interpreter_of(script: &Path, files: &dyn FileView) -> Option<PathBuf> {
    let start = files.read_start(script, MAX_SHEBANG_BYTES);
    let word =
        start.strip_prefix(b"#!")?.split(u8::is_ascii_whitespace).find(|word| !word.is_empty())?;
    Some(OsStr::from_bytes(word).into())
}
