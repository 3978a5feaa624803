//! Whose code a process of a run is.

use std::path::{Path, PathBuf};

use shippy_inputs::{BuildContext, FileView, Layout};
use shippy_unit::Root;

use super::interpreters::Language;

/// In the order of how little is known about what it does with what it reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Code {
    /// The Rust toolchain, or a C compiler with its assembler, archiver and linker.
    Compiler,
    /// Any other program that is installed on the machine.
    Tool,
    /// A script or a macro, or anything else from the build's own files.
    Own,
}

/// The last word of a program's name, as in `x86_64-linux-gnu-gcc-12` and `ld.bfd`.
#[rustfmt::skip]
const COMPILERS: &[&str] = &[
    "ar", "as", "c++", "cc", "cc1", "cc1plus", "clang", "clang++", "collect2", "g++", "gcc", "ld", "ld.bfd",
    "ld.gold", "ld.lld", "ld.mold", "lld", "lto1", "mold", "nm", "objcopy", "ranlib", "rustc", "strip",
];

impl Code {
    /// `file` has had its links resolved.
    pub fn of(file: &Path, layout: &Layout) -> Self {
        let name = file.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let last = name.rsplit('-').find(|word| !word.starts_with(|it: char| it.is_ascii_digit()));
        match layout.place(file).map(|place| place.root) {
            Some(root) if root.is_supplied() => Self::Own,
            Some(Root::Toolchain) => Self::Compiler,
            _ if last.is_some_and(|word| COMPILERS.contains(&word)) => Self::Compiler,
            _ if name == "clippy-driver" || name == "lto-wrapper" => Self::Compiler,
            _ => Self::Tool,
        }
    }

    /// Of the program that a waiting thread belongs to.
    pub fn of_thread(thread: u32, here: BuildContext) -> Self {
        program_of(thread, here.files).map_or(Self::Own, |it| Self::of(&it, here.layout))
    }
}

/// The program that a waiting thread belongs to.
pub fn program_of(thread: u32, files: &dyn FileView) -> Option<PathBuf> {
    files.read_link(format!("/proc/{thread}/exe").as_ref()).ok()
}

pub fn is_a_shell(thread: u32, files: &dyn FileView) -> bool {
    program_of(thread, files).is_some_and(|it| Language::of(&it) == Some(Language::Shell))
}

/// A waiting thread's command line.
pub fn arguments_of(thread: u32, files: &dyn FileView) -> Vec<String> {
    let line = files.read_start(format!("/proc/{thread}/cmdline").as_ref(), u64::MAX);
    String::from_utf8_lossy(&line).split_terminator('\0').map(String::from).collect()
}

/// Whether this thread is of a rustc that makes nothing to link or run, as when a script tries out a feature.
pub fn is_a_probe(thread: u32, here: BuildContext) -> bool {
    if Code::of_thread(thread, here) != Code::Compiler {
        return false;
    }
    let arguments = arguments_of(thread, here.files);
    let after_the_option = arguments.windows(2).filter(|it| it[0] == "--emit").map(|it| &*it[1]);
    let lists =
        arguments.iter().filter_map(|it| it.strip_prefix("--emit=")).chain(after_the_option);
    let mut kinds = lists.flat_map(|list| list.split(',')).peekable();
    kinds.peek().is_some()
        && kinds.all(|it| matches!(it.split('=').next(), Some("dep-info" | "llvm-ir" | "metadata")))
}
