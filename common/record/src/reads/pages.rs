//! What rustdoc does in its output folder, which it shares with other crates' runs.
//!
//! None of that is keyed. A crate's messages do not depend on it, and its pages are stored only with the whole
//! site, under the keys of all crates.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use shippy_inputs::{Layout, Uncacheable};
use shippy_observe::Access;
use shippy_unit::{Recipe, UnitKind};

use super::Recorder;

pub struct Pages {
    folder: PathBuf,
    own_folders: [PathBuf; 2],
    /// The crate's own pages, which no other run rewrites.
    pub written: BTreeSet<PathBuf>,
    /// All that it made in the folder, from there.
    pub made: BTreeSet<PathBuf>,
    /// The variables that the compiler read while it expanded the crate. rustdoc has no dep-info to say which
    /// of them `env!` asked for.
    pub variables: BTreeSet<String>,
    /// Whether rustc stands in for rustdoc, so that only a macro could write in the folder.
    pub is_only_expanding: bool,
}

impl Pages {
    /// `None` unless this recipe documents a crate.
    pub fn of(recipe: &Recipe, layout: &Layout) -> Option<Self> {
        let arguments = recipe.compiler_arguments().filter(|_| recipe.kind() == UnitKind::Doc)?;
        let (folder, name) =
            (layout.path(&recipe.outputs().folder)?, arguments.only("--crate-name").ok()?);
        let own_folders = [folder.join(name), folder.join("src").join(name)];
        let (written, made, variables, is_only_expanding) = Default::default();
        Some(Self { folder, own_folders, written, made, variables, is_only_expanding })
    }
}

impl Recorder<'_> {
    /// Whether this is a call of rustdoc's in its output folder. `path` is canonical.
    pub(super) fn note_page(&mut self, path: &Path, access: Access) -> bool {
        let Some(pages) = self.pages.as_mut().filter(|it| path.starts_with(&it.folder)) else {
            return false;
        };
        if matches!(access, Access::Write | Access::MakeDir) && !pages.is_only_expanding {
            self.exposure.end_expansion();
            self.resolver.forget(path);
            pages.made.extend(path.strip_prefix(&pages.folder).map(Path::to_owned));
        }
        if access == Access::Write && pages.own_folders.iter().any(|it| path.starts_with(it)) {
            pages.written.insert(path.into());
        }
        // Before it writes, rustdoc only asks which of the crate's dependencies have a folder.
        let is_near_top = path == pages.folder || path.parent() == Some(&pages.folder);
        if self.exposure.expansion_time.is_none() && !(access == Access::Stat && is_near_top) {
            self.fail(Uncacheable(format!(
                "its source or a macro uses {path:?}, among the documentation"
            )));
        }
        true
    }

    pub(super) fn note_rustdocs_variable(&mut self, name: &str) {
        let is_expanding = self.compiler.as_ref().is_some_and(|it| !it.is_starting())
            && self.exposure.expansion_time.is_none();
        if let Some(pages) = self.pages.as_mut().filter(|_| is_expanding) {
            pages.variables.insert(name.into());
        }
    }
}
