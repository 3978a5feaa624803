//! What CMake reads and writes for itself in every project, and that is no part of what the project builds.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::{fs, io};

use shippy_observe::Access;
use shippy_unit::{RelativePath, Rooted, UnitResult};
use walkdir::WalkDir;

use crate::reads::programs::{arguments_of, program_of};
use shippy_inputs::{BuildContext, FileView, Layout};

/// CMake 4 describes the machine as it starts, for statistics that it keeps on request.
const READ_AT_START: [&str; 2] = ["/proc/cpuinfo", "/proc/meminfo"];
/// Its TLS library reads these, for downloads.
const TLS_SETTINGS: [&str; 2] = ["/etc/crypto-policies", "/etc/gnutls"];

/// The folder of CMake's own files, in each folder of a build tree.
const OWN_FOLDER: &str = "CMakeFiles";
/// In that folder at the top of a build tree.
const CHECKED: &str = "cmake.check_cache";
const CACHE: &str = "CMakeCache.txt";
/// In the folder of CMake's probes.
const SYSTEM: &str = "CMakeSystem.cmake";
const RULE_HASHES: &str = "CMakeFiles/CMakeRuleHashes.txt";
/// What it writes beside that folder, to configure, build and install again.
#[rustfmt::skip]
const BESIDE: &[&str] = &[
    ".ninja_deps", ".ninja_log", CACHE, "CPackConfig.cmake", "CPackSourceConfig.cmake",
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
    pub fn reads_unasked(&self, path: &Path, thread: u32, files: &dyn FileView) -> bool {
        let is_in = |list: &[&str]| list.iter().any(|it| path.starts_with(it));
        // These options run a script of any name.
        let has_a_script = || {
            arguments_of(thread, files)
                .iter()
                .any(|it| it.starts_with("-P") || it.starts_with("-C"))
        };
        is_in(&TLS_SETTINGS) && is_cmake(thread, files)
            || is_in(&READ_AT_START) && self.is_starting(thread, files) && !has_a_script()
    }

    /// Whether a waiting thread is CMake's, and has yet to read a project. Until then it only compares `PWD`
    /// with its working directory, to spell that as the user does.
    pub fn is_starting(&self, thread: u32, files: &dyn FileView) -> bool {
        !self.interpreting.contains(&thread) && is_cmake(thread, files)
    }
}

fn is_cmake(thread: u32, files: &dyn FileView) -> bool {
    program_of(thread, files).is_some_and(|it| it.ends_with("cmake"))
}

/// What one of CMake's own files in a build tree is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OwnFile {
    /// The cache or a makefile. It holds real paths, so it is stored as text with marks for the roots.
    Rules,
    /// A log, a probe or a list of headers. These hold the kernel's release, times and random names, and
    /// CMake's next run makes them again.
    Disposable,
}

/// `None` for any other file below `outputs`, such as an object.
pub fn own_file(file: &Path, outputs: &Path) -> Option<OwnFile> {
    let name = file.file_name()?.to_str()?;
    let ending = name.rsplit('.').next()?;
    let mut folders = file.ancestors().skip(1).take_while(|folder| folder.starts_with(outputs));
    let own_folder = folders.clone().find(|folder| folder.ends_with(OWN_FOLDER));
    // CMake probes the compilers in a folder that is named for its own version.
    let first = own_folder.and_then(|own| file.strip_prefix(own).ok()?.iter().next()?.to_str());
    let is_a_probe = first.is_some_and(|it| {
        it != name && it.starts_with(|it: char| it.is_ascii_digit()) && !it.ends_with(".dir")
    });
    let is_cmakes = match own_folder {
        Some(_) => is_a_probe || ENDINGS.contains(&ending),
        None => BESIDE.contains(&name) && file.with_file_name(OWN_FOLDER).is_dir(),
    };
    let is_disposable = is_a_probe
        || name.starts_with(".ninja")
        || matches!(ending, "d" | "internal" | "json" | "log" | "yaml");
    (is_cmakes
        && !file.ends_with(RULE_HASHES)
        && folders.any(|top| top.join(OWN_FOLDER).join(CHECKED).is_file()))
    .then_some(if is_disposable { OwnFile::Disposable } else { OwnFile::Rules })
}

/// The text of these files below `outputs`. If that is too much for a result, only the caches are kept.
pub fn read_rules(
    names: &[RelativePath],
    outputs: &Path,
    here: BuildContext,
) -> BTreeMap<RelativePath, Rooted> {
    let read_all = |names: &mut dyn Iterator<Item = &RelativePath>| {
        let mut room = UnitResult::MAX_TEXT_BYTES;
        let texts = names.map(|name| {
            let bytes = here.files.read_start(&outputs.join(name), room as u64 + 1);
            room = room.checked_sub(bytes.len())?;
            Some((name.clone(), here.layout.rooted(str::from_utf8(&bytes).ok()?)?))
        });
        texts.collect::<Option<BTreeMap<_, _>>>()
    };
    read_all(&mut names.iter())
        .or_else(|| read_all(&mut names.iter().filter(|name| name.name() == CACHE)))
        .unwrap_or_default()
}

/// Drops what a second run did not give too, since it tells of the first one's machine. The makefiles
/// include one another, so they stay or go together.
pub fn keep_shared_rules(result: &mut UnitResult, other: &UnitResult) {
    let are_all_shared = result.rooted_files == other.rooted_files;
    result.rooted_files.retain(|name, text| {
        are_all_shared || name.name() == CACHE && other.rooted_files.get(name) == Some(text)
    });
}

/// The files of CMake's to restore, with this checkout's paths. A makefile would have to quote a path
/// with other characters, so then there are only the caches.
pub fn restored_rules<'a>(
    result: &'a UnitResult,
    layout: &'a Layout,
) -> impl Iterator<Item = (&'a RelativePath, String)> {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "/._+-".contains(it);
    let need_no_quotes = layout.spellings().iter().all(|(path, _)| path.chars().all(is_plain));
    let files = result.rooted_files.iter();
    let files = files.filter(move |(name, _)| need_no_quotes || name.name() == CACHE);
    files.map(|(name, text)| (name, layout.expand(text)))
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

/// Whether a script's folder has a build tree that a hit restored, which lacks CMake's probes.
pub fn has_a_restored_build_tree(outputs: &Path) -> bool {
    let has_probes = |own: &Path| {
        own.read_dir().into_iter().flatten().flatten().any(|it| it.path().join(SYSTEM).exists())
    };
    WalkDir::new(outputs).into_iter().flatten().any(|entry| {
        entry.file_name() == CHECKED && entry.path().parent().is_some_and(|own| !has_probes(own))
    })
}
