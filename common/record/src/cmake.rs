//! Handles the files that CMake reads and writes for its own bookkeeping, which are not build products.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::{fs, io};

use shippy_inputs::{BuildContext, FileView, Layout};
use shippy_observe::Access;
use shippy_unit::{RelativePath, Rooted, UnitResult};
use walkdir::WalkDir;

use crate::reads::programs::{arguments_of, program_of};

/// CMake 4 reads these at start-up, for its optional instrumentation.
const READ_AT_START: [&str; 2] = ["/proc/cpuinfo", "/proc/meminfo"];
/// CMake's TLS library reads these at start-up, for downloads.
const TLS_SETTINGS: [&str; 2] = ["/etc/crypto-policies", "/etc/gnutls"];

const CMAKE_FILES: &str = "CMakeFiles";
/// Marks the top of a build tree, in its `CMakeFiles`.
const CHECK_CACHE: &str = "cmake.check_cache";
/// Marks the directory of CMake's compiler probes.
const SYSTEM_PROBE: &str = "CMakeSystem.cmake";
const RULE_HASHES: &str = "CMakeFiles/CMakeRuleHashes.txt";
/// The files that CMake generates next to `CMakeFiles`.
#[rustfmt::skip]
const GENERATED: &[&str] = &[
    ".ninja_deps", ".ninja_log", "CMakeCache.txt", "CPackConfig.cmake", "CPackSourceConfig.cmake",
    "CTestTestfile.cmake", "Makefile", "build.ninja", "cmake_install.cmake", "install_manifest.txt",
];
/// The extensions of CMake's rules and logs in `CMakeFiles`, which also contains objects.
#[rustfmt::skip]
const EXTENSIONS: &[&str] = &[
    "Makefile2", "cmake", "d", "internal", "json", "log", "make", "marks", "ninja", "rsp", "txt", "yaml",
];

#[derive(Default)]
pub struct CMake {
    /// The threads that have read a CMake script, and so may query the machine on a project's behalf.
    pub interpreting: HashSet<u32>,
}

impl CMake {
    pub fn on_access(&mut self, path: &Path, access: Access, thread: u32) {
        let is_script =
            || path.ends_with("CMakeLists.txt") || path.extension().is_some_and(|it| it == "cmake");
        match access {
            Access::Read if is_script() => _ = self.interpreting.insert(thread),
            Access::Execute => _ = self.interpreting.remove(&thread),
            _ => {}
        }
    }

    /// Whether this read is part of CMake's own start-up, rather than requested by a project.
    pub fn is_startup_read(&self, path: &Path, thread: u32, files: &dyn FileView) -> bool {
        let is_in = |list: &[&str]| list.iter().any(|it| path.starts_with(it));
        // These options run a script with an arbitrary file name.
        let has_script = || {
            arguments_of(thread, files)
                .iter()
                .any(|it| it.starts_with("-P") || it.starts_with("-C"))
        };
        is_in(&TLS_SETTINGS) && is_cmake(thread, files)
            || is_in(&READ_AT_START) && self.is_starting(thread, files) && !has_script()
    }

    /// Whether the thread is a CMake that has not read a project yet. Until then it uses `PWD` only to spell
    /// its working directory as the user does.
    pub fn is_starting(&self, thread: u32, files: &dyn FileView) -> bool {
        !self.interpreting.contains(&thread) && is_cmake(thread, files)
    }
}

fn is_cmake(thread: u32, files: &dyn FileView) -> bool {
    program_of(thread, files).is_some_and(|it| it.ends_with("cmake"))
}

/// The kinds of file that CMake generates for itself in a build tree.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CMakeFile {
    /// The cache or a makefile. It holds real paths, so it is stored as text with marks for the roots.
    Rules,
    /// A log, probe or dependency list. These vary between runs, and CMake's next run regenerates them.
    Disposable,
}

/// Classifies a file below `outputs`. `None` if it is not CMake's own, such as an object.
pub fn classify(file: &Path, outputs: &Path) -> Option<CMakeFile> {
    let name = file.file_name()?.to_str()?;
    let extension = name.rsplit('.').next()?;
    let mut folders = file.ancestors().skip(1).take_while(|folder| folder.starts_with(outputs));
    let cmake_files = folders.clone().find(|folder| folder.ends_with(CMAKE_FILES));
    // CMake probes the compilers in a directory that is named for its own version.
    let first = cmake_files.and_then(|own| file.strip_prefix(own).ok()?.iter().next()?.to_str());
    let is_probe = first.is_some_and(|it| {
        it != name && it.starts_with(|it: char| it.is_ascii_digit()) && !it.ends_with(".dir")
    });
    let is_generated = match cmake_files {
        Some(_) => is_probe || EXTENSIONS.contains(&extension),
        None => GENERATED.contains(&name) && file.with_file_name(CMAKE_FILES).is_dir(),
    };
    let is_disposable = is_probe
        || name.starts_with(".ninja")
        || matches!(extension, "d" | "internal" | "json" | "log" | "yaml");
    (is_generated
        && !file.ends_with(RULE_HASHES)
        && folders.any(|top| top.join(CMAKE_FILES).join(CHECK_CACHE).is_file()))
    .then_some(if is_disposable { CMakeFile::Disposable } else { CMakeFile::Rules })
}

/// Reads these files below `outputs` as rooted text. A script may take the cache to mean that the makefiles
/// exist, so here and below they are all kept or all dropped.
pub fn read_rules(
    names: &[RelativePath],
    outputs: &Path,
    context: BuildContext,
) -> BTreeMap<RelativePath, Rooted> {
    let mut budget = UnitResult::MAX_TEXT_BYTES;
    let texts = names.iter().map(|name| {
        let bytes = context.files.read_start(&outputs.join(name), budget as u64 + 1);
        budget = budget.checked_sub(bytes.len())?;
        Some((name.clone(), context.layout.rooted(str::from_utf8(&bytes).ok()?)?))
    });
    texts.collect::<Option<_>>().unwrap_or_default()
}

/// Drops CMake's files if a second run wrote others, since they then describe the first run's machine.
pub fn keep_shared_rules(result: &mut UnitResult, other: &UnitResult) {
    if result.rooted_files != other.rooted_files {
        result.rooted_files.clear();
    }
}

/// Whether the result's makefiles, if it has any, work with these roots. They do not quote their paths.
pub fn makefiles_fit(result: &UnitResult, layout: &Layout) -> bool {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "/._+-@".contains(it);
    result.rooted_files.is_empty()
        || layout.spellings().iter().all(|(path, _)| path.chars().all(is_plain))
}

/// CMake deletes a custom command's output when the command's hash changes. The hashes cover real paths, so
/// they are zeroed, and CMake's next run regenerates those outputs in any checkout. An output outside the
/// build tree may be a source, so it keeps its hash, as does every output of an in-source build.
pub fn blank_rule_hashes(file: &Path) -> io::Result<()> {
    let is_in_source = || file.with_file_name("../CMakeLists.txt").exists();
    if !file.ends_with(RULE_HASHES) || is_in_source() || !file.symlink_metadata()?.is_file() {
        return Ok(());
    }
    let blanked = |line: &str| match line.split_once(' ') {
        Some((hash, output)) if hash != "#" && !output.starts_with('/') => {
            format!("{} {output}", "0".repeat(hash.len()))
        }
        _ => line.into(),
    };
    fs::write(file, String::from_iter(fs::read_to_string(file)?.split_inclusive('\n').map(blanked)))
}

/// Whether a script's output directory has a build tree that a hit restored. Such a tree lacks the probes.
pub fn has_restored_build_tree(outputs: &Path) -> bool {
    let has_probes = |own: &Path| {
        own.read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .any(|it| it.path().join(SYSTEM_PROBE).exists())
    };
    WalkDir::new(outputs).into_iter().flatten().any(|entry| {
        entry.file_name() == CHECK_CACHE
            && entry.path().parent().is_some_and(|own| !has_probes(own))
    })
}
