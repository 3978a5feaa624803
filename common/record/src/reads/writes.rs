//! What a run may write: its outputs, and new files in a temporary folder.

use std::path::{Path, PathBuf};

use shippy_unit::{Read, Value};

use super::Recorder;
use crate::shortages;
use shippy_inputs::Reason;

impl Recorder<'_> {
    /// A refused write counts as well: in the sandbox it would fail where a client's succeeds.
    pub(crate) fn write(&mut self, path: &Path) {
        self.resolver.forget(path);
        // A tool that has filled the disk removes its file next, so this is the time to look.
        if let Some(Err(full)) = self.exposure.scope.map(|_| shortages::check_disk(path)) {
            self.fail(full);
        }
        let (place, outputs) = (self.here.layout.place(path), self.recipe.outputs());
        let is_output = place.as_ref().is_some_and(|place| outputs.holds(place));
        let is_the_folder = place.as_ref() == Some(&outputs.folder);
        if is_the_folder
            || is_output && self.recipe.policy().owns_output_folder
            || self.is_made(path)
        {
            return;
        }
        let is_temporary =
            self.is_in_outputs_folder(path) || self.temporary.hold(path, self.here.layout);
        if !(is_output || is_temporary && !self.here.files.has_entry(path)) {
            return self.fail(Reason(format!("it wrote to {path:?}, outside its outputs")));
        }
        // The write fails here, as it does in the sandbox in any temporary folder but its own.
        if let Some(folder) = path.parent().filter(|folder| !self.here.files.exists(folder)) {
            self.read(folder, Read::Path);
        }
        self.made.insert(path.into());
        // Its search for a free name is no input.
        for read in place.into_iter().flat_map(|it| [Read::Path(it.clone()), Read::Status(it)]) {
            if self.seen.get(&read).is_some_and(|(value, _)| *value == Value::Absent) {
                self.seen.remove(&read);
            }
        }
    }

    pub(crate) fn is_made(&self, path: &Path) -> bool {
        !self.made.is_empty() && path.ancestors().any(|folder| self.made.contains(folder))
    }

    /// Takes from `made` what the run left in the temporary folder that it asked for.
    pub fn take_leftovers(&mut self) -> Vec<PathBuf> {
        let (layout, asked) = (self.here.layout, self.by_effect.contains("TMPDIR"));
        // What is left beside the package or its outputs may be meant for a later unit.
        let is_the_builds = |folder: &Path| {
            layout.place(folder).is_some_and(|folder| {
                let own = [&self.recipe.directory, &self.recipe.outputs().folder];
                !folder.is_outside() && own.iter().any(|place| place.is_within(&folder))
            })
        };
        let is_leftover = |path: &PathBuf| {
            asked
                && path.parent().is_some_and(|it| self.temporary.is_one(it) && !is_the_builds(it))
                && self.here.files.exists(path)
        };
        self.made.extract_if(.., is_leftover).collect()
    }
}
