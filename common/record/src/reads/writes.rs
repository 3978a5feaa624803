//! What a run may write: its outputs, new files in a temporary directory, and for a script new files in
//! its package's folder, which must be gone when it ends.

use std::path::{Path, PathBuf};

use shippy_inputs::Uncacheable;
use shippy_unit::{Read, Root, Value};

use super::Recorder;
use super::programs::Origin;
use crate::shortages;

impl Recorder<'_> {
    /// A write that fails is checked too, since one that the sandbox refuses may succeed on a client.
    pub(crate) fn write(&mut self, path: &Path, thread: u32) {
        self.resolver.forget(path);
        // Check now, because a tool that has filled the disk deletes its partial file next.
        if let Some(Err(full)) = self.exposure.scope.map(|_| shortages::check_disk(path)) {
            self.fail(full);
        }
        let (place, outputs) = (self.place(path), self.recipe.outputs());
        let is_output = place.as_ref().is_some_and(|place| outputs.holds(place));
        let is_output_dir = place.as_ref() == Some(&outputs.folder);
        if is_output_dir
            || is_output && self.recipe.policy().owns_output_folder
            || self.is_created(path)
        {
            return;
        }
        let is_temporary = self.is_temporary(path);
        if !is_temporary && self.is_scratch_file(path) {
            self.note(Read::WritablePackage(self.recipe.directory.clone()));
            // A compiler picks a random name, or overwrites. Any other code may mind a file that is there.
            if Origin::of_thread(thread, self.context) != Origin::Compiler {
                self.read(path, Read::Path);
            }
            self.created.insert(path.into());
            return;
        }
        if !(is_output || is_temporary && !self.context.files.has_entry(path)) {
            let why = if is_temporary && self.test.is_some() {
                "which was there before it ran"
            } else {
                "outside its outputs"
            };
            return self.fail(Uncacheable(format!("it wrote to {path:?}, {why}")));
        }
        // The write fails for lack of its directory, which may exist on another machine, so key that.
        if let Some(folder) = path.parent().filter(|folder| !self.context.files.exists(folder)) {
            self.read(folder, Read::Path);
        }
        self.created.insert(path.into());
        // The run's earlier check that the name was free is not an input.
        for read in place.into_iter().flat_map(|it| [Read::Path(it.clone()), Read::Status(it)]) {
            if self.reads.get(&read).is_some_and(|(value, _)| *value == Value::Absent) {
                self.reads.remove(&read);
            }
        }
    }

    /// The sandbox lets a script make files at the top of its package, and nowhere below.
    fn is_scratch_file(&self, path: &Path) -> bool {
        let package = &self.recipe.directory;
        self.may_write_sources
            && self.recipe.policy().runs_probes
            && package.root != Root::Target
            && self.place(path).and_then(|it| it.parent()).as_ref() == Some(package)
            && !self.context.files.has_entry(path)
    }

    /// Whether the run may make a new file at this path, for its own use.
    pub(crate) fn is_temporary(&self, path: &Path) -> bool {
        self.is_in_output_dir(path) || self.temporary.contains(path, self.context.layout)
    }

    pub(crate) fn is_created(&self, path: &Path) -> bool {
        !self.created.is_empty() && path.ancestors().any(|folder| self.created.contains(folder))
    }

    /// Takes from `created` the files that a run which read `TMPDIR` left in a temporary directory.
    pub fn take_leftovers(&mut self) -> Vec<PathBuf> {
        let (layout, read_tmpdir) =
            (self.context.layout, self.machine_variables.contains("TMPDIR"));
        // What is left beside the package or its outputs may be meant for a later unit.
        let is_build_dir = |folder: &Path| {
            layout.place(folder).is_some_and(|folder| {
                let own = [&self.recipe.directory, &self.recipe.outputs().folder];
                !folder.is_outside() && own.iter().any(|place| place.is_within(&folder))
            })
        };
        let is_leftover = |path: &PathBuf| {
            read_tmpdir
                && path
                    .parent()
                    .is_some_and(|it| self.temporary.is_temp_dir(it) && !is_build_dir(it))
                && self.context.files.exists(path)
        };
        self.created.extract_if(.., is_leftover).collect()
    }
}
