//! The user's `LD_PRELOAD` and `LD_AUDIT` libraries. Each can change a compiler's output.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use shippy_inputs::BuildContext;
use shippy_unit::Read;

use super::Recorder;

pub struct UserPreloads {
    /// Only each entry's file name, since the loader searches for bare names and expands `$LIB` in paths.
    names: Vec<PathBuf>,
    noted: BTreeSet<PathBuf>,
}

impl UserPreloads {
    pub fn of(context: BuildContext) -> Self {
        let lists =
            ["LD_PRELOAD", "LD_AUDIT"].into_iter().filter_map(|name| context.variable(name));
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
    /// Keys a preloaded library by its content, even if its name or location would otherwise exempt it.
    pub(crate) fn note_if_preloaded(&mut self, given: &Path, real: &Path) {
        if !self.user_preloads.has(given)
            || !self.context.files.is_file(real)
            || !self.user_preloads.noted.insert(real.into())
        {
            return;
        }
        self.read(real, Read::Path);
        // Such a library often bypasses the interposed `getenv`, by calling libc's or reading `environ`.
        let matches = self.context.variables_named_in(real);
        matches.named.union(&matches.guessed).for_each(|it| self.variable(it));
        self.place(real).into_iter().for_each(|place| self.note(Read::Names(place)));
    }
}
