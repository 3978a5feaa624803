//! What git does besides answering the script that started it.

use std::path::Path;

use shippy_observe::Access;
use shippy_unit::{Read, Root};

use super::Recorder;
use super::programs;
use super::resolve::Resolved;

/// The commands and options with which git only brings the index's timestamps up to date.
const REFRESHING: [&str; 4] = ["describe", "diff", "status", "--refresh"];

/// How the paths of the user's and the system's git configuration end.
const USUAL_NAMES: [&str; 4] = [".gitconfig", "etc/gitconfig", "git/config", "git/ignore"];

pub fn has_usual_name(path: &Path) -> bool {
    USUAL_NAMES.iter().any(|name| path.ends_with(name))
}

impl Recorder<'_> {
    pub(super) fn is_git(&self, thread: u32) -> bool {
        programs::program_of(thread, self.context.files)
            .is_some_and(|it| programs::is_installed_git(&it, self.context.layout))
    }

    /// Remembers the private files that configure a script's git: the repository's own, and any outside the
    /// build that is no part of a repository. Libraries such as libgit2 read them too, and then only the usual
    /// names count. A second run goes without them.
    pub(super) fn note_git_configuration(&mut self, found: &Resolved, thread: u32) {
        let Some(place) = self.place(&found.path) else { return };
        let is_in_repository = place.path.as_str().split('/').any(|name| name == ".git");
        let is_configuration = match place.root {
            Root::Source => is_in_repository && place.path.name().starts_with("config"),
            _ => place.is_outside() && !is_in_repository,
        };
        let is_usual = is_in_repository
            || found.links.iter().chain([&found.path]).any(|it| has_usual_name(it));
        if is_configuration
            && self.recipe.policy().prints_instructions
            && self.context.files.is_file(&found.path)
            && (is_usual || self.is_git(thread))
        {
            let links = found.links.iter().filter_map(|link| self.context.layout.place(link));
            self.git_configuration.extend(links.filter(|it| it.is_outside()).chain([place]));
        }
    }

    pub(super) fn note_index_reader(&mut self, path: &Path, access: Access, thread: u32) {
        if access == Access::Read && path.ends_with(".git/index") {
            self.index_readers.insert(thread);
        }
    }

    /// Whether this write refreshes the checkout's index, which changes no answer of the git that does it. The
    /// key then has the index as the run leaves it, so no other process may have read the stale one.
    pub(super) fn note_index_refresh(&mut self, path: &Path, access: Access, thread: u32) -> bool {
        let is_index = path.ends_with(".git/index");
        let Some(place) = self.place(path).filter(|it| it.root == Root::Source) else {
            return false;
        };
        let is_refresh = (is_index && access == Access::Write || path.ends_with(".git/index.lock"))
            && self.may_write_sources
            && (!is_index || self.index_readers.iter().all(|it| *it == thread))
            && self.is_git(thread)
            && programs::arguments_of(thread, self.context.files)
                .iter()
                .any(|it| REFRESHING.contains(&&**it));
        if is_refresh && is_index {
            self.refreshed.push(place);
            self.index_readers.clear();
        } else if is_refresh {
            self.created.insert(path.into());
        }
        is_refresh
    }

    pub(super) fn reread_refreshed(&mut self) {
        for place in std::mem::take(&mut self.refreshed) {
            self.reads.remove(&Read::Status(place.clone()));
            self.reads.remove(&Read::Path(place.clone()));
            self.note(Read::Path(place));
        }
    }
}
