//! Tells a command that cargo gives its wrapper from one that a user gives to cargo.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::{ffi::OsStrExt, process::parent_id};
use std::path::Path;

use super::{Arguments, is_shippy};
use crate::process;

/// The kernel reads no more of a script's first line.
const MAX_SHEBANG_BYTES: u64 = 256;

/// The file to which cargo has moved a compiler's arguments, if they were too long for the kernel.
/// `command` is the compiler, perhaps behind a workspace wrapper, and what follows it.
pub fn argument_file(command: &[OsString]) -> Option<&Path> {
    let ([_, last] | [_, _, last]) = command else { return None };
    Some(OsStr::from_bytes(last.as_bytes().strip_prefix(b"@")?).as_ref())
}

/// Whether these words are a compiler's command line and not cargo's. Both can begin with `rustc`, and
/// both with a path.
pub fn is_compiler_call(words: &[OsString]) -> bool {
    let Some((first, rest)) = words.split_first() else { return false };
    match first.as_bytes() {
        [b'-' | b'+', ..] => false,
        _ if is_from_cargo(words) || is_a_scripts_probe(first) => true,
        b"rustc" => {
            rest.first().is_some_and(|it| it == "--crate-name" || it == "--explain")
                || is_parent_printing()
        }
        name => name.contains(&b'/') && is_a_program(first.as_ref()),
    }
}

/// A compilation, or one of cargo's questions about the compiler.
fn is_from_cargo(command: &[OsString]) -> bool {
    let is_for_a_crate = env::var_os("CARGO_CRATE_NAME").is_some();
    if let Some(file) = argument_file(command) {
        return is_for_a_crate || file.file_stem().is_some_and(|it| it == "cargo-argfile");
    }
    let words = Vec::from_iter(command.iter().take(5).map(|it| it.to_str().unwrap_or_default()));
    // A workspace wrapper puts the compiler second.
    let behind_a_wrapper = words.get(2..).filter(|_| words[0] != "run" && words[1] != "--");
    words.get(1..).into_iter().chain(behind_a_wrapper).any(|arguments| match arguments {
        ["-vV"] | ["-", "--crate-name", "___", ..] => true,
        ["--crate-name", ..] => is_for_a_crate,
        _ => false,
    })
}

/// Whether this process is the child of `cargo rustc --print`, which rust-analyzer runs. That passes on the
/// user's arguments, so they can be anything.
fn is_parent_printing() -> bool {
    let command =
        process::strings_in(format!("/proc/{}/cmdline", parent_id()).as_ref()).unwrap_or_default();
    command.split_first().is_some_and(|(program, words)| {
        Path::new(program).ends_with("cargo") && Arguments::parse(words).is("rustc")
    })
}

fn is_a_scripts_probe(program: &OsString) -> bool {
    let is_named_by = |name| env::var_os(name).as_ref() == Some(program);
    env::var_os("NUM_JOBS").is_some()
        && (is_named_by("RUSTC") || is_named_by("RUSTC_WORKSPACE_WRAPPER"))
}

/// Cargo takes a path in the verb's place for a script. That may be executable too, by way of cargo or
/// shippy.
fn is_a_program(path: &Path) -> bool {
    let first_line = || {
        let file = File::open(path).ok()?.take(MAX_SHEBANG_BYTES);
        BufReader::new(file).lines().next()?.ok()
    };
    let leads_to_cargo = |line: String| {
        let mut words = line.strip_prefix("#!").unwrap_or_default().split_whitespace();
        words.any(|word| Path::new(word).ends_with("cargo") || is_shippy(word))
    };
    path.extension().is_none_or(|it| it != "rs")
        && process::is_executable(path)
        && !first_line().is_some_and(leads_to_cargo)
}
