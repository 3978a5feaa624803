//! The libraries that the user has the loader put into every program. Each can change what a compiler makes.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use shippy_unit::Read;

use super::Recorder;
use shippy_inputs::BuildContext;

pub struct UsersPreloads {
    /// The last part of each entry. The loader searches for a bare name, and expands `$LIB` in a path.
    names: Vec<PathBuf>,
    noted: BTreeSet<PathBuf>,
}

impl UsersPreloads {
    pub fn of(here: BuildContext) -> Self {
        let lists = ["LD_PRELOAD", "LD_AUDIT"].into_iter().filter_map(|name| here.variable(name));
        let entries = lists.flat_map(|list| list.as_bytes().split(|byte| b": ".contains(byte)));
        let names = entries.filter_map(|entry| Path::new(OsStr::from_bytes(entry)).file_name());
        Self { names: names.map(PathBuf::from).collect(), noted: BTreeSet::new() }
    }

    /// `library` is spelled as the loader spells it.
    pub fn has(&self, library: &Path) -> bool {
        self.names.iter().any(|name| library.ends_with(name))
    }
}

impl Recorder<'_> {
    /// For a file that the loader opens. A preloaded one counts by content, whatever its name and place.
    pub(crate) fn note_if_preloaded(&mut self, given: &Path, real: &Path) {
        if !self.users_preloads.has(given)
            || !self.here.files.is_file(real)
            || !self.users_preloads.noted.insert(real.into())
        {
            return;
        }
        self.read(real, Read::Path);
        // Such a library often goes past `getenv`, to the C library's own or to the environment itself.
        self.here.variables_named_in(real).into_iter().for_each(|it| self.variable(it));
        self.here.layout.place(real).into_iter().for_each(|place| self.note(Read::Names(place)));
    }
}
