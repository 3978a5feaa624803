//! Searches of `PATH`, `LD_LIBRARY_PATH` and rustc's library directories are keyed by what they find, not by
//! the paths that they try. Each `note_*_search` returns whether the accessed path must be keyed too.

use std::path::Path;

use shippy_observe::Access;
use shippy_system::runtime::is_runtime;
use shippy_unit::{FileName, Read, Root};

use super::programs::Origin;
use super::{Recorder, is_supplied};

impl Recorder<'_> {
    pub(super) fn note_program_search(&mut self, path: &Path, access: Access) -> bool {
        name_of(path).into_iter().for_each(|name| self.note(Read::Program(name)));
        !(matches!(access, Access::Stat | Access::Execute)
            && self.is_outside(path)
            && !self.context.files.has_entry(path))
    }

    pub(super) fn note_library_search(&mut self, given: &Path, real: &Path) -> bool {
        let name =
            name_of(given).filter(|name| name.as_str().contains(".so") && !is_runtime(given));
        let is_sought_by_path =
            is_supplied(self.context.layout, real) && !self.is_on_library_path(given);
        let Some(name) = name else {
            return is_sought_by_path || self.context.files.is_file(real) && !self.is_system(real);
        };
        let is_built = self
            .place(real)
            .is_some_and(|place| matches!(place.root, Root::Target | Root::Toolchain));
        if !is_built {
            self.note(Read::Library(name));
        }
        is_sought_by_path || self.context.files.is_file(real) || self.is_system(real)
    }

    /// Whether the loader tried this path because of `LD_LIBRARY_PATH`, which `Read::Library` covers. That
    /// includes the CPU-specific subdirectories that it tries, which do not exist.
    fn is_on_library_path(&self, given: &Path) -> bool {
        given.ancestors().filter(|it| self.library_path.contains(*it)).any(|folder| {
            let first = given.strip_prefix(folder).map(|rest| rest.iter().next());
            first.is_ok_and(|first| {
                first.is_none_or(|first| !self.context.files.is_dir(&folder.join(first)))
            })
        })
    }

    pub(super) fn note_crate_search(
        &mut self,
        given: &Path,
        real: &Path,
        access: Access,
        thread: u32,
    ) -> bool {
        let (Some(place), Some(search)) = (self.place(real), &mut self.compiler) else {
            return true;
        };
        // Among a run of doc tests are the tests' own programs.
        if self.test.is_some() && Origin::of_thread(thread, self.context) != Origin::Compiler {
            return true;
        }
        let is_keyed = search.is_keyed(given, real, &place, access);
        if let Some(other) =
            search.other_form(&place, access).filter(|it| !self.recipe.outputs().holds(it))
        {
            self.note(Read::Path(other));
        }
        is_keyed
    }
}

fn name_of(path: &Path) -> Option<FileName> {
    path.file_name()?.to_str()?.parse().ok()
}
