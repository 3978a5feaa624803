//! Searches of `PATH`, of the loader's path and of rustc's library directories. Each counts by what it finds.

use std::path::Path;

use shippy_observe::Access;
use shippy_system::runtime::is_runtime;
use shippy_unit::{FileName, Read, Root};

use super::{Recorder, is_supplied};

impl Recorder<'_> {
    /// A search of `PATH` counts by what it finds, and not by the folders that it tried. Says whether
    /// the path itself counts too, as do the next two.
    pub(super) fn note_program_search(&mut self, path: &Path, access: Access) -> bool {
        name_of(path).into_iter().for_each(|name| self.note(Read::Program(name)));
        !(matches!(access, Access::Stat | Access::Execute)
            && self.is_outside(path)
            && !self.here.files.has_entry(path))
    }

    pub(super) fn note_library_search(&mut self, given: &Path, real: &Path) -> bool {
        let name =
            name_of(given).filter(|name| name.as_str().contains(".so") && !is_runtime(given));
        let is_sought_by_path =
            is_supplied(self.here.layout, real) && !self.is_on_loaders_path(given);
        let Some(name) = name else {
            return is_sought_by_path || self.here.files.is_file(real) && !self.is_system(real);
        };
        let is_built = self
            .here
            .layout
            .place(real)
            .is_some_and(|place| matches!(place.root, Root::Target | Root::Toolchain));
        if !is_built {
            self.note(Read::Library(name));
        }
        is_sought_by_path || self.here.files.is_file(real) || self.is_system(real)
    }

    /// Whether the loader tried this for `LD_LIBRARY_PATH`, which `Read::Library` stands for. It also
    /// tries subfolders that are named for the processor, and never exist.
    fn is_on_loaders_path(&self, given: &Path) -> bool {
        given.ancestors().filter(|it| self.loaders_path.contains(*it)).any(|folder| {
            let first = given.strip_prefix(folder).map(|rest| rest.iter().next());
            first.is_ok_and(|first| {
                first.is_none_or(|first| !self.here.files.is_dir(&folder.join(first)))
            })
        })
    }

    pub(super) fn note_compilers_search(
        &mut self,
        given: &Path,
        real: &Path,
        access: Access,
    ) -> bool {
        let (Some(search), Some(place)) = (&mut self.compiler, self.here.layout.place(real)) else {
            return true;
        };
        let counts = search.counts(given, real, &place, access);
        if let Some(other) =
            search.other_form(&place, access).filter(|it| !self.recipe.outputs().holds(it))
        {
            self.note(Read::Path(other));
        }
        counts
    }
}

fn name_of(path: &Path) -> Option<FileName> {
    path.file_name()?.to_str()?.parse().ok()
}
