//! What CMake reads and writes for itself in every project, and that is no part of what the project builds.

use std::collections::HashSet;
use std::path::Path;
use std::{fs, io};

use shippy_observe::Access;
use walkdir::WalkDir;

use crate::programs::arguments_of;

/// CMake 4 describes the machine as it starts, for statistics that it keeps on request.
const READ_AT_START: [&str; 2] = ["/proc/cpuinfo", "/proc/meminfo"];
/// Its TLS library reads these, for downloads.
const TLS_SETTINGS: [&str; 2] = ["/etc/crypto-policies", "/etc/gnutls"];

/// The folder of CMake's own files, in each folder of a build tree.
const OWN_FOLDER: &str = "CMakeFiles";
/// In that folder at the top of a build tree.
const CHECKED: &str = "cmake.check_cache";
const RULE_HASHES: &str = "CMakeFiles/CMakeRuleHashes.txt";
/// What it writes beside that folder, to configure, build and install again.
#[rustfmt::skip]
const BESIDE: &[&str] = &[
    ".ninja_deps", ".ninja_log", "CMakeCache.txt", "CPackConfig.cmake", "CPackSourceConfig.cmake",
    "CTestTestfile.cmake", "Makefile", "build.ninja", "cmake_install.cmake", "install_manifest.txt",
];
/// The last parts of the names of its rules and logs in that folder. Objects are there too.
#[rustfmt::skip]
const ENDINGS: &[&str] = &[
    "Makefile2", "cmake", "d", "internal", "json", "log", "make", "marks", "ninja", "rsp", "txt", "yaml",
];

#[derive(Default)]
pub struct CMake {
    /// The threads that have read a file in CMake's language, which may ask about the machine.
    pub interpreting: HashSet<u32>,
}

impl CMake {
    pub fn follow(&mut self, path: &Path, access: Access, thread: u32) {
        let is_a_list_file =
            || path.ends_with("CMakeLists.txt") || path.extension().is_some_and(|it| it == "cmake");
        match access {
            Access::Read if is_a_list_file() => _ = self.interpreting.insert(thread),
            Access::Execute => _ = self.interpreting.remove(&thread),
            _ => {}
        }
    }

    /// Whether a waiting thread is CMake's, and reads this without any project's code having asked for it.
    pub fn reads_unasked(&self, path: &Path, thread: u32) -> bool {
        let is_in = |list: &[&str]| list.iter().any(|it| path.starts_with(it));
        // These options run a script of any name.
        let has_a_script =
            || arguments_of(thread).iter().any(|it| it.starts_with("-P") || it.starts_with("-C"));
        is_in(&TLS_SETTINGS) && is_cmake(thread)
            || is_in(&READ_AT_START) && self.is_starting(thread) && !has_a_script()
    }

    /// Whether a waiting thread is CMake's, and has yet to read a project. Until then it only compares `PWD`
    /// with its working directory, to spell that as the user does.
    pub fn is_starting(&self, thread: u32) -> bool {
        !self.interpreting.contains(&thread) && is_cmake(thread)
    }
}

fn is_cmake(thread: u32) -> bool {
    fs::read_link(format!("/proc/{thread}/exe")).is_ok_and(|it| it.ends_with("cmake"))
}

/// Whether this file below `outputs` is a rule, a log or a probe in a build tree. Those hold real paths, the
/// kernel's release and random names, and serve only CMake's next run there, which makes them again.
pub fn is_bookkeeping(file: &Path, outputs: &Path) -> bool {
    let name = file.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let mut folders = file.ancestors().skip(1).take_while(|folder| folder.starts_with(outputs));
    let is_cmakes = match folders.clone().find(|folder| folder.ends_with(OWN_FOLDER)) {
        Some(own) => {
            // It identifies the compilers in a folder that is named for its own version.
            let first = file.strip_prefix(own).ok().and_then(|rest| rest.iter().next()?.to_str());
            let is_a_version = |name: &str| {
                name.starts_with(|it: char| it.is_ascii_digit()) && !name.ends_with(".dir")
            };
            first.is_some_and(|first| first != name && is_a_version(first))
                || name.rsplit('.').next().is_some_and(|ending| ENDINGS.contains(&ending))
        }
        None => BESIDE.contains(&name) && file.with_file_name(OWN_FOLDER).is_dir(),
    };
    is_cmakes
        && !file.ends_with(RULE_HASHES)
        && folders.any(|top| top.join(OWN_FOLDER).join(CHECKED).is_file())
}

/// CMake removes a custom command's output when the command's hash has changed. The hashes cover real paths,
/// so they are blanked: in any checkout, CMake's next run then makes those outputs again. An output
/// outside the build tree may be a source. It keeps its hash, and its absolute path binds the result.
/// All keep theirs in a tree that is built among its sources.
pub fn blank_rule_hashes(file: &Path) -> io::Result<()> {
    let is_among_sources = || file.with_file_name("../CMakeLists.txt").exists();
    if !file.ends_with(RULE_HASHES) || is_among_sources() || !file.symlink_metadata()?.is_file() {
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

/// Whether a script's folder has a build tree that a hit restored, in which CMake cannot go on building.
pub fn has_a_partial_build_tree(outputs: &Path) -> bool {
    WalkDir::new(outputs).into_iter().flatten().any(|entry| {
        let top = entry.path().ancestors().nth(2).filter(|_| entry.file_name() == CHECKED);
        top.is_some_and(|top| !BESIDE.iter().any(|name| top.join(name).exists()))
    })
}
