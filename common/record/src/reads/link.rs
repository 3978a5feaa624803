//! Makes a linked macro or build script reusable on other distributions.
//!
//! Such a binary behaves the same whichever system's linker and start files produced it. So its key omits
//! those, and covers what it requires of the C runtime instead. What rustc and macros read is still keyed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use shippy_inputs::{BuildContext, Layout};
use shippy_observe::Access;
use shippy_system::runtime::{is_runtime, is_runtime_dir, requirements_of};
use shippy_unit::{Digest, FileName, Read, Recipe, UnitResult, Value};

use super::Recorder;

pub struct LinkTracker {
    dep_info: PathBuf,
    stage: Stage,
    /// The reads that were first made after the linker started.
    reads: BTreeSet<Read>,
}

enum Stage {
    Expanding,
    /// rustc writes its dep-info once every macro has run. The next program that it starts is the linker.
    Compiling,
    Linking(FileName),
    /// The binary is tied to this system, for example by linking a library outside the C runtime.
    NotPortable,
}

/// Whether this is a start file or a runtime library, as in every link. `real` is `given`, canonicalized.
fn is_in_every_link(given: &Path, real: &Path) -> bool {
    const LIBRARIES: &[&str] = &[
        "c_nonshared",
        "dl",
        "gcc",
        "gcc_eh",
        "mvec",
        "pthread",
        "pthread_nonshared",
        "rt",
        "util",
    ];
    let name = given.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let stem = name.strip_prefix("lib").and_then(|rest| rest.split('.').next());
    let has_the_name = is_runtime(given)
        || stem.is_some_and(|stem| LIBRARIES.contains(&stem))
        || name.ends_with(".o") && name.trim_start_matches('S').starts_with("crt");
    has_the_name && real.parent().is_some_and(is_runtime_dir)
}

/// Whether a file at this path, where the linker found none, would be linked in if it existed.
fn could_shadow_library(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "a" || it == "so") && !is_in_every_link(path, path)
}

impl LinkTracker {
    /// `None` unless the recipe makes a macro or a build script.
    pub fn of(recipe: &Recipe, layout: &Layout) -> Option<Self> {
        let arguments = recipe.arguments()?;
        let is_macro = arguments.only("--crate-type") == Ok("proc-macro")
            && arguments.values("--test").next().is_none();
        (is_macro || recipe.compiled_script().is_some()).then_some(())?;
        let dep_info = layout.path(&recipe.outputs().folder)?.join(recipe.outputs().dep_info()?);
        Some(Self { dep_info, stage: Stage::Expanding, reads: BTreeSet::new() })
    }

    /// `real` is `given`, canonicalized.
    pub fn on_access(&mut self, given: &Path, real: &Path, access: Access, context: BuildContext) {
        let is_another_library = || {
            context.layout.place(real).is_some_and(|place| place.is_system())
                && context.files.is_file(real)
                && !is_in_every_link(given, real)
        };
        self.stage = match (&self.stage, access) {
            (Stage::Expanding, Access::Write) if real == self.dep_info => Stage::Compiling,
            (Stage::Compiling, Access::Execute) => {
                let name = given.file_name().and_then(|name| name.to_str()?.parse().ok());
                name.map_or(Stage::NotPortable, Stage::Linking)
            }
            (Stage::Linking(_), Access::Read) if is_another_library() => Stage::NotPortable,
            _ => return,
        };
    }

    pub fn note(&mut self, read: &Read) {
        if matches!(self.stage, Stage::Linking(_)) {
            self.reads.insert(read.clone());
        }
    }
}

impl Recorder<'_> {
    /// If the output in `folder` is a portable macro or script, replaces the linker's reads by the binary's
    /// runtime requirements. Returns a digest of the reads that were removed.
    pub fn make_portable(&mut self, folder: &Path, result: &UnitResult) -> Option<Digest> {
        let LinkTracker { stage: Stage::Linking(linker), reads, .. } = self.link.take()? else {
            return None;
        };
        let mut programs = result.files.iter().filter(|(_, blob)| blob.executable);
        let needs = requirements_of(&folder.join(programs.next()?.0))
            .filter(|_| programs.next().is_none())?;
        let replacements = needs.into_iter().map(Read::Runtime).chain([Read::Linker(linker)]);
        let replacements = Vec::from_iter(replacements);
        replacements
            .iter()
            .all(|read| self.context.value(read) == Ok(Value::Provided))
            .then_some(())?;

        // Do this before removing the files that imply those directories.
        self.drop_implied_folders();
        let is_from_system = |read: &Read| match read {
            Read::Path(place) | Read::Listing(place) => {
                let is_absent = self.reads.get(read).is_some_and(|it| it.0 == Value::Absent);
                let path = self.context.layout.path(place).unwrap_or_default();
                place.is_distribution_file() && !(is_absent && could_shadow_library(&path))
            }
            Read::Program(name) => {
                matches!(self.context.linker(name), Value::Provided | Value::Absent)
            }
            _ => false,
        };
        let omitted = Vec::from_iter(reads.into_iter().filter(is_from_system));
        let omitted = omitted.iter().filter_map(|read| Some((read, self.reads.remove(read)?.0)));
        let linked_with = Digest::of_value("linked with", &BTreeMap::from_iter(omitted));
        replacements.into_iter().for_each(|read| self.note(read));
        Some(linked_with)
    }
}
