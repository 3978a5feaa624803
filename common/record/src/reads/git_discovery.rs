//! git reads its configuration before it looks for a repository. A command that needs one and finds none fails
//! whatever that says, as in every package from a registry. So those reads count only once git has found one.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use memchr::memmem;
use shippy_inputs::FileView;
use shippy_observe::Access;

use super::git::has_usual_name;
use super::{Recorder, programs};

/// Built-in commands, which no alias can replace.
#[rustfmt::skip]
const NEED_A_REPOSITORY: [&str; 13] = [
    "branch", "describe", "diff-index", "log", "ls-files", "name-rev", "rev-list", "rev-parse", "show",
    "status", "symbolic-ref", "tag", "update-index",
];
/// More than any real configuration causes. Later reads count at once.
const MAX_HELD_READS: usize = 64;

struct HeldRead {
    path: PathBuf,
    access: Access,
    follow: bool,
}

#[derive(Default)]
pub struct GitDiscovery {
    /// The reads of each git that has not found a repository.
    held: HashMap<u32, Vec<HeldRead>>,
    has_found: HashSet<u32>,
}

impl GitDiscovery {
    /// The number of stored entries, for the recorder's memory limit.
    pub fn count(&self) -> usize {
        self.held.values().map(Vec::len).sum::<usize>() + self.has_found.len()
    }

    /// Whether some git read a configuration that the key leaves out.
    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    /// Whether a configuration that this git has read names the file, and so may include it.
    fn may_include(&self, path: &Path, thread: u32, files: &dyn FileView) -> bool {
        let (Some(name), Some(held)) = (path.file_name(), self.held.get(&thread)) else {
            return false;
        };
        let is_discovery = name == "HEAD" || path.iter().any(|it| it == ".git");
        let mut texts = held.iter().filter(|it| it.access == Access::Read);
        !is_discovery
            && !files.is_dir(path)
            && texts.any(|it| {
                memmem::find(&files.searched_text(&it.path), name.as_encoded_bytes()).is_some()
            })
    }
}

fn needs_a_repository(arguments: &[String]) -> bool {
    let mut rest = arguments.get(1..).unwrap_or_default();
    loop {
        rest = match rest {
            [option, _, more @ ..] if option == "-C" => more,
            [option, more @ ..] if option == "--no-pager" || option == "--no-optional-locks" => {
                more
            }
            [command, more @ ..] => {
                return NEED_A_REPOSITORY.contains(&&**command)
                    && !more.iter().any(|it| it == "--help" || it == "--resolve-git-dir");
            }
            [] => return false,
        }
    }
}

impl Recorder<'_> {
    /// Whether this call is held back. `real` is `given`, canonicalized.
    pub(super) fn hold_git_configuration(
        &mut self,
        (given, real): (&Path, &Path),
        access: Access,
        follow: bool,
        thread: u32,
    ) -> bool {
        let (files, discovery) = (self.context.files, &self.git_discovery);
        // git takes no folder for a repository before it has looked at its `HEAD`.
        if given.ends_with("HEAD") && files.has_entry(real) && self.is_git(thread) {
            self.git_discovery.has_found.insert(thread);
            for held in self.git_discovery.held.remove(&thread).unwrap_or_default() {
                self.path(&held.path, held.access, held.follow, thread);
            }
            return false;
        }
        // A test has no second run, to show that it kept nothing of what git said.
        let is_held = self.test.is_none()
            && matches!(access, Access::Read | Access::Stat)
            && (has_usual_name(given) || discovery.may_include(given, thread, files))
            && !discovery.has_found.contains(&thread)
            && discovery.held.get(&thread).is_none_or(|it| it.len() < MAX_HELD_READS)
            && self.is_outside(given)
            && self.is_outside(real)
            && self.is_git(thread)
            && needs_a_repository(&programs::arguments_of(thread, files));
        if is_held {
            let read = HeldRead { path: given.into(), access, follow };
            self.git_discovery.held.entry(thread).or_default().push(read);
        }
        is_held
    }
}
