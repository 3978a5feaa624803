//! Identifies the program that a thread runs. The thread must be blocked in an observed call.

use std::path::{Path, PathBuf};

use shippy_inputs::{BuildContext, FileView, Layout};
use shippy_unit::Root;

use super::interpreters::Language;

/// Where running code comes from, ordered from the most to the least predictable.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// The Rust toolchain, or a C compiler with its assembler, archiver and linker.
    Compiler,
    /// Any other program that is installed on the machine.
    Tool,
    /// A script or a macro, or anything else from the build's own files.
    Build,
}

/// The last word of a program's name, as in `x86_64-linux-gnu-gcc-12` and `ld.bfd`.
#[rustfmt::skip]
const COMPILERS: &[&str] = &[
    "ar", "as", "c++", "cc", "cc1", "cc1plus", "clang", "clang++", "collect2", "g++", "gcc", "ld", "ld.bfd",
    "ld.gold", "ld.lld", "ld.mold", "lld", "lto1", "mold", "nm", "objcopy", "ranlib", "rustc", "strip",
];

impl Origin {
    /// `file` is canonical.
    pub fn of(file: &Path, layout: &Layout) -> Self {
        let name = file.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let last = name.rsplit('-').find(|word| !word.starts_with(|it: char| it.is_ascii_digit()));
        match layout.place(file).map(|place| place.root) {
            Some(root) if root.is_supplied() => Self::Build,
            Some(Root::Toolchain) => Self::Compiler,
            _ if last.is_some_and(|word| COMPILERS.contains(&word)) => Self::Compiler,
            _ if name == "clippy-driver" || name == "lto-wrapper" => Self::Compiler,
            _ => Self::Tool,
        }
    }

    pub fn of_thread(thread: u32, context: BuildContext) -> Self {
        program_of(thread, context.files).map_or(Self::Build, |it| Self::of(&it, context.layout))
    }
}

pub fn program_of(thread: u32, files: &dyn FileView) -> Option<PathBuf> {
    files.read_link(format!("/proc/{thread}/exe").as_ref()).ok()
}

/// Whether this is the machine's own git, and not one from the build's files. `program` is canonical.
pub fn is_installed_git(program: &Path, layout: &Layout) -> bool {
    program.ends_with("git") && Origin::of(program, layout) == Origin::Tool
}

pub fn is_shell(thread: u32, files: &dyn FileView) -> bool {
    program_of(thread, files).is_some_and(|it| Language::of(&it) == Some(Language::Shell))
}

/// Whether the thread is a compiler that is the run's first process, or that this has started.
pub fn is_first_compiler(thread: u32, context: BuildContext) -> bool {
    let parent_of = |id: u32| -> Option<u32> {
        let status = context.files.read_start(format!("/proc/{id}/status").as_ref(), u64::MAX);
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|it| it.strip_prefix("PPid:")?.trim().parse().ok())
    };
    let mut above = std::iter::successors(parent_of(thread), |it| parent_of(*it)).take(2);
    Origin::of_thread(thread, context) == Origin::Compiler
        && above.any(|it| it == std::process::id())
}

pub fn arguments_of(thread: u32, files: &dyn FileView) -> Vec<String> {
    let line = files.read_start(format!("/proc/{thread}/cmdline").as_ref(), u64::MAX);
    String::from_utf8_lossy(&line).split_terminator('\0').map(String::from).collect()
}

/// Whether the thread is a rustc that emits nothing to link or run, as in a script's feature probe.
pub fn is_probe(thread: u32, context: BuildContext) -> bool {
    if Origin::of_thread(thread, context) != Origin::Compiler {
        return false;
    }
    let arguments = arguments_of(thread, context.files);
    let after_the_option = arguments.windows(2).filter(|it| it[0] == "--emit").map(|it| &*it[1]);
    let lists =
        arguments.iter().filter_map(|it| it.strip_prefix("--emit=")).chain(after_the_option);
    let mut kinds = lists.flat_map(|list| list.split(',')).peekable();
    kinds.peek().is_some()
        && kinds.all(|it| matches!(it.split('=').next(), Some("dep-info" | "llvm-ir" | "metadata")))
}

/// Whether a rustc may write LLVM IR, which names the standard library's files, to a stream.
pub fn may_print_ir(thread: u32, files: &dyn FileView) -> bool {
    let arguments = arguments_of(thread, files);
    let is_stream = |it: &str| it == "-" || it.starts_with("/dev/") || it.starts_with("/proc/");
    let after_the_option = arguments.windows(2).filter(|it| it[0] == "-o").map(|it| &*it[1]);
    let mut outputs =
        after_the_option.chain(arguments.iter().filter_map(|it| it.strip_prefix("-o")));
    arguments.iter().any(|it| it.contains("llvm-ir="))
        || arguments.iter().any(|it| it.contains("llvm-ir")) && outputs.any(is_stream)
}

/// Whether the thread is a rustc that only prints facts about itself.
pub fn is_query(thread: u32, context: BuildContext) -> bool {
    let arguments = arguments_of(thread, context.files);
    let has = |start: &str| arguments.iter().any(|it| it.starts_with(start));
    Origin::of_thread(thread, context) == Origin::Compiler
        && has("--print")
        && !has("--emit")
        && !arguments.iter().any(|it| it.contains("link-args") || it.contains("native-static-libs"))
}

/// Whether the thread is the toolchain's `cargo locate-project`, as the proc-macro-crate crate starts it.
pub fn is_locating_project(thread: u32, context: BuildContext) -> bool {
    let program = program_of(thread, context.files).and_then(|it| context.layout.place(&it));
    program.is_some_and(|it| it.root == Root::Toolchain && it.path.as_str() == "bin/cargo")
        && arguments_of(thread, context.files).get(1).is_some_and(|it| it == "locate-project")
}
