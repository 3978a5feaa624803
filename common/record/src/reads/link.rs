//! Linking a macro or a build script, which other distributions can then use.
//!
//! Such a tool does the same whichever system's linker and start files made it. So its key leaves those
//! out, and holds what it needs of the C runtime instead. All that rustc and macros read still counts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use shippy_observe::Access;
use shippy_unit::{Digest, FileName, Read, Recipe, UnitResult, Value};

use super::Recorder;
use shippy_inputs::{BuildContext, Layout};
use shippy_system::runtime::{is_runtime, is_runtime_folder, needs_of};

pub struct Link {
    dep_info: PathBuf,
    stage: Stage,
    /// What had not been read before the linker started.
    reads: BTreeSet<Read>,
}

enum Stage {
    Expanding,
    /// rustc writes its dep-info once every macro has run. The next program that it starts is the linker.
    Compiling,
    Linking(FileName),
    /// Some other library of this system went into it.
    Bound,
}

/// Whether a linker takes this file for any program. `real` is where `given` leads.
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
    has_the_name && real.parent().is_some_and(is_runtime_folder)
}

/// Whether a file in this place would be linked in, where a search found none.
fn could_hide_a_library(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "a" || it == "so") && !is_in_every_link(path, path)
}

impl Link {
    /// `None` unless the recipe makes a macro or a build script.
    pub fn of(recipe: &Recipe, layout: &Layout) -> Option<Self> {
        let arguments = recipe.arguments()?;
        let is_macro = arguments.only("--crate-type") == Ok("proc-macro")
            && arguments.values("--test").next().is_none();
        (is_macro || recipe.compiled_script().is_some()).then_some(())?;
        let dep_info = layout.path(&recipe.outputs().folder)?.join(recipe.outputs().dep_info()?);
        Some(Self { dep_info, stage: Stage::Expanding, reads: BTreeSet::new() })
    }

    /// `real` is where `given` leads.
    pub fn follow(&mut self, given: &Path, real: &Path, access: Access, here: BuildContext) {
        let is_another_library = || {
            here.layout.place(real).is_some_and(|place| place.is_system())
                && here.files.is_file(real)
                && !is_in_every_link(given, real)
        };
        self.stage = match (&self.stage, access) {
            (Stage::Expanding, Access::Write) if real == self.dep_info => Stage::Compiling,
            (Stage::Compiling, Access::Execute) => {
                let name = given.file_name().and_then(|name| name.to_str()?.parse().ok());
                name.map_or(Stage::Bound, Stage::Linking)
            }
            (Stage::Linking(_), Access::Read) if is_another_library() => Stage::Bound,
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
    /// Keys the tool in `folder` for any system that can run it, if it is such a tool. Returns a digest
    /// of what that leaves out.
    pub fn free_from_this_system(&mut self, folder: &Path, result: &UnitResult) -> Option<Digest> {
        let Link { stage: Stage::Linking(linker), reads, .. } = self.link.take()? else {
            return None;
        };
        let mut programs = result.files.iter().filter(|(_, blob)| blob.executable);
        let needs =
            needs_of(&folder.join(programs.next()?.0)).filter(|_| programs.next().is_none())?;
        let instead = needs.into_iter().map(Read::Runtime).chain([Read::Linker(linker)]);
        let instead = Vec::from_iter(instead);
        instead.iter().all(|read| self.here.value(read) == Ok(Value::Provided)).then_some(())?;

        // While the files that imply them are still here.
        self.drop_implied_folders();
        let is_the_systems = |read: &Read| match read {
            Read::Path(place) | Read::Listing(place) => {
                let is_absent = self.seen.get(read).is_some_and(|it| it.0 == Value::Absent);
                let path = self.here.layout.path(place).unwrap_or_default();
                place.is_the_distributions() && !(is_absent && could_hide_a_library(&path))
            }
            Read::Program(name) => {
                matches!(self.here.linker(name), Value::Provided | Value::Absent)
            }
            _ => false,
        };
        let left_out = Vec::from_iter(reads.into_iter().filter(is_the_systems));
        let left_out = left_out.iter().filter_map(|read| Some((read, self.seen.remove(read)?.0)));
        let linked_with = Digest::of_value("linked with", &BTreeMap::from_iter(left_out));
        instead.into_iter().for_each(|read| self.note(read));
        Some(linked_with)
    }
}
