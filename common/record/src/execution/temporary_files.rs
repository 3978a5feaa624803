//! The temporary files of a test's run, which are removed if it has to start again.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use shippy_observe::Access;

/// Bounds the memory that this takes.
const MAX_ENTRIES: usize = 200_000;

#[derive(Default)]
pub struct TemporaryFiles {
    made: BTreeSet<PathBuf>,
    /// The path of the last call, if that removed it. A rename is a removal and then a write.
    removed: Option<PathBuf>,
}

impl TemporaryFiles {
    /// Returns whether the call is about to make the path.
    pub fn on_access(&mut self, path: &Path, access: Access) -> bool {
        let removed =
            std::mem::replace(&mut self.removed, (access == Access::Remove).then(|| path.into()));
        if let Some(old) = removed.filter(|it| access == Access::Write && it.is_dir()) {
            let inside = self.made.range(old.clone()..).map_while(|it| it.strip_prefix(&old).ok());
            let moved = Vec::from_iter(
                inside.filter(|it| it.iter().next().is_some()).map(|it| path.join(it)),
            );
            self.made.extend(moved);
        }
        let is_new =
            matches!(access, Access::Write | Access::MakeDir) && path.symlink_metadata().is_err();
        self.made.extend(is_new.then(|| path.into()));
        is_new
    }

    pub fn is_full(&self) -> bool {
        self.made.len() > MAX_ENTRIES
    }

    /// A folder goes only if it is empty by then, since another test may have put its files in it.
    pub fn remove(&self) {
        for path in self.made.iter().rev() {
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
        }
    }
}
