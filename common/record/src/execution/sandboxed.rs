//! Runs a recipe as the box does: with only the given variables, no network, and an immediate second run.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::{fs, io};

use shippy_inputs::{BuildContext, Environment, Layout, Memo, Uncacheable};
use shippy_observe::{Observer, RunMode, Stream};
use shippy_unit::{
    Action, FileName, Locations, Place, Read, Readings, Recipe, Record, Root, Rooted, Value,
    rust_src, variables,
};

use crate::{Execution, Surroundings, Timing, Verdict};

/// How much of a failed run's stderr is quoted in its error.
const MAX_STDERR_BYTES: usize = 2000;

#[derive(Clone, Copy)]
pub struct Sandboxed<'a> {
    pub recipe: &'a Recipe,
    /// Variables beyond cargo's.
    pub variables: &'a BTreeMap<String, Rooted>,
    /// The roots that are at their sender's paths.
    pub locations: &'a Locations,
    /// Whether the sender has had `rust-src` hidden. The key must then say so.
    pub hides_rust_src: bool,
    pub layout: &'a Layout,
    /// The toolchain root, or the system's prefix for a distribution's compiler.
    pub sysroot: &'a str,
    pub preload: &'a Path,
    pub memo: &'a Memo,
    /// A directory to make, for the second run.
    pub scratch: &'a Path,
    /// See [`Observer::confine`].
    pub confine: &'a (dyn Fn() -> io::Result<()> + Sync),
}

impl Sandboxed<'_> {
    pub fn run(&self) -> Result<Record, Uncacheable> {
        let Self { recipe, layout, preload, memo, scratch, confine, .. } = *self;
        if let Action::Site(site) = &recipe.action {
            return self.run_site(site);
        }
        let toolchain = self.sysroot;
        let environment = &self.environment(toolchain, |it| self.has_staged_library(it))?;
        let execution = Execution {
            recipe,
            here: BuildContext { layout, environment, files: memo, base: recipe.directory.root },
            observer: Observer {
                preload,
                is_sandboxed: true,
                mode: RunMode::Build,
                hash_seed: fastrand::i64(..),
                confine,
            },
            rustc: &Path::new(toolchain).join("bin/rustc"),
            unkeyed_arguments: &[],
        };
        let mut stderr = Vec::new();
        let quote = &mut |stream, bytes: &[u8]| {
            if stream == Stream::Stderr && stderr.len() < MAX_STDERR_BYTES {
                stderr.extend(bytes.iter().take(MAX_STDERR_BYTES));
            }
        };
        // What a test leaves running ends with the sandbox.
        let surroundings = Surroundings { present: &[], kill: &|| () };
        let finished = match recipe.policy().only_passes {
            true => execution.run_test(surroundings, quote).map(|it| it.finished),
            false => execution.run(quote),
        };
        let finished = finished.map_err(|error| Uncacheable(error.to_string()))?;
        let mut record = finished.record.map_err(|reason| match finished.status.success() {
            true => reason,
            false => Uncacheable(format!("{reason}: {:?}", String::from_utf8_lossy(&stderr))),
        })?;
        record.readings.0.extend(self.locations.readings());
        if self.hides_rust_src {
            let marker = Place { root: Root::Toolchain, path: rust_src::MARKER.parse()? };
            record.readings.0.insert(Read::Path(marker), Value::Absent);
        }
        // What cannot be published anyway is not worth a second run.
        let is_unpublishable =
            record.readings.private_reason().is_some() || record.readings.bound_to().is_some();
        let Some(second_run) = finished.second_run.filter(|_| !is_unpublishable) else {
            return Ok(record);
        };
        fs::create_dir(scratch)?;
        // A claim can include a library that nothing reads. Being unkeyed, it is hidden from the second run.
        let keyed = keyed_library_folders(recipe, &record.readings);
        let environment = &self.environment(toolchain, |folder| keyed.contains(folder))?;
        let first = Execution { here: BuildContext { environment, ..execution.here }, ..execution };
        match second_run.make(&first, &record, scratch, Timing::Deferred) {
            Verdict::Confirmed { record, .. } => Ok(record),
            Verdict::Varies { why, .. } => Err(why),
            Verdict::TooCostly => Err("its second run was too costly".into()),
            Verdict::NotRun(why) => {
                Err(Uncacheable(format!("it could not be run a second time: {why}")))
            }
        }
    }

    fn environment(
        &self,
        toolchain: &str,
        has_library: impl Fn(&Place) -> bool,
    ) -> Result<Environment, Uncacheable> {
        let jobs = std::thread::available_parallelism().map_or(1, usize::from);
        let machine = [
            ("PATH", shippy_system::image::PATH.into()),
            ("HOME", self.layout.given(Root::Home).ok_or("the run has no home")?.into()),
            ("LD_LIBRARY_PATH", self.library_path(toolchain, has_library)),
            ("CARGO", format!("{toolchain}/bin/cargo")),
        ];
        let for_building = [
            ("NUM_JOBS", jobs.to_string()),
            ("RUSTC", format!("{toolchain}/bin/rustc")),
            ("RUSTDOC", format!("{toolchain}/bin/rustdoc")),
        ];
        let for_building = for_building.into_iter().filter(|_| !self.recipe.policy().only_passes);
        let machine = machine.into_iter().chain(for_building);
        let given = (self.variables.iter().chain(&self.recipe.variables))
            .filter(|(name, _)| {
                !variables::is_machine_specific(name) && variables::can_be_keyed(name)
            })
            .map(|(name, value)| (name.as_str(), self.layout.expand(value)));
        // Without it, bash looks its user up in files that no key can cover.
        let shell = self.recipe.policy().only_passes.then(|| ("SHELL", "/bin/sh".into()));
        Ok(shell
            .into_iter()
            .chain(given)
            .chain(machine)
            .map(|(name, value)| (name.into(), value.into()))
            .collect())
    }

    /// `LD_LIBRARY_PATH` as cargo sets it, for shared Rust libraries. Cargo may name a directory per
    /// dependency, and the loader tries all for every library, so only those that pass `has_library` are
    /// included.
    fn library_path(&self, toolchain: &str, has_library: impl Fn(&Place) -> bool) -> String {
        // It is rustup that adds this one, so a distribution's compiler has none.
        let own = self.layout.given(Root::Toolchain).map(|it| format!("{it}/lib"));
        let mut folders = Vec::from_iter(own);
        let host = self.recipe.variables.get("HOST").and_then(|it| it.0.parse::<FileName>().ok());
        folders.extend(host.map(|host| format!("{toolchain}/lib/rustlib/{host}/lib")));
        let arguments = self.recipe.compiler_arguments();
        let searched = arguments.iter().flat_map(|it| it.search_folders("dependency"));
        let searched = searched.filter_map(Rooted::place_in).filter(has_library);
        let searched = searched.filter_map(|folder| self.layout.path(&folder));
        folders.extend(searched.filter_map(|folder| folder.into_os_string().into_string().ok()));
        folders.join(":")
    }

    fn has_staged_library(&self, folder: &Place) -> bool {
        let entries = self.layout.path(folder).and_then(|it| it.read_dir().ok());
        let mut entries = entries.into_iter().flatten().flatten();
        entries.any(|entry| entry.file_name().to_str().is_some_and(is_shared_library))
    }
}

fn is_shared_library(name: &str) -> bool {
    name.contains(".so")
}

/// The directories with a shared library that the key covers.
fn keyed_library_folders(recipe: &Recipe, readings: &Readings) -> HashSet<Place> {
    let present = readings.0.iter().filter(|(_, value)| **value != Value::Absent);
    let places = present.filter_map(|(read, _)| read.place()).chain(recipe.inputs.keys());
    places.filter(|it| is_shared_library(it.path.name())).filter_map(Place::parent).collect()
}
