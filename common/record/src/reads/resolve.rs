//! Follows a path as the kernel will, to learn which file it names and which links lead there.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use shippy_inputs::BuildContext;
use shippy_unit::EntryKind;

/// The kernel gives up after this many.
const MAX_LINKS: usize = 40;

pub struct Resolved {
    /// Without links or `..`. It need not exist.
    pub path: PathBuf,
    /// The links that were followed.
    pub links: Vec<PathBuf>,
    /// The folders that were left by `..`.
    pub left: Vec<PathBuf>,
}

#[derive(Default)]
pub struct Resolver {
    /// Paths known to be folders, so that each costs one `lstat` a run.
    folders: HashSet<OsString>,
}

fn push_names(pending: &mut Vec<OsString>, path: &Path) {
    let names = path
        .components()
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
    pending.extend(names.rev().map(|part| part.as_os_str().to_owned()));
}

impl Resolver {
    /// A folder may be about to be removed or replaced.
    pub fn forget(&mut self, path: &Path) {
        if self.folders.contains(path.as_os_str()) {
            self.folders.clear();
        }
    }

    pub fn resolve(
        &mut self,
        here: BuildContext,
        path: &Path,
        follow: bool,
        thread: u32,
    ) -> Resolved {
        let BuildContext { layout, files, .. } = here;
        let (mut at, rest) = layout.anchor(path);
        let (mut pending, mut links, mut left, mut followed) =
            (Vec::new(), Vec::new(), Vec::new(), 0);
        push_names(&mut pending, rest);
        while let Some(name) = pending.pop() {
            if name == ".." {
                left.push(at.clone());
                at.pop();
                continue;
            }
            match name.to_str().filter(|_| at.as_os_str() == "/proc") {
                Some("self") => at.push(thread.to_string()),
                Some("thread-self") => at.push(format!("{thread}/task/{thread}")),
                _ => at.push(name),
            }
            if self.folders.contains(at.as_os_str()) || pending.is_empty() && !follow {
                continue;
            }
            match files.lstat(&at).map(|it| it.kind) {
                Ok(EntryKind::Folder) => drop(self.folders.insert(at.clone().into())),
                Ok(EntryKind::Link) if followed < MAX_LINKS => {
                    let Ok(target) = files.read_link(&at) else { break };
                    let is_kernels = at.starts_with("/proc") || at.starts_with("/dev");
                    // A descriptor's link may lead to a pipe or a memory file, which has no path.
                    if at.starts_with("/proc")
                        && at.parent().is_some_and(|up| up.ends_with("fd"))
                        && !(target.is_absolute() && files.exists(&target))
                    {
                        break;
                    }
                    followed += 1;
                    if !is_kernels {
                        links.push(at.clone());
                    }
                    at.pop();
                    let mut rest = target.as_path();
                    if target.is_absolute() {
                        (at, rest) = layout.anchor(&target);
                    }
                    push_names(&mut pending, rest);
                }
                // A file is in the way. What lies just behind it says which file that is.
                Ok(EntryKind::File) => {
                    at.extend(
                        pending.pop().map(|name| if name == ".." { "behind".into() } else { name }),
                    );
                    break;
                }
                // The walk ends here. The whole path is absent, which stays true on a machine that has
                // more of its folders.
                _ => {
                    if !pending.iter().any(|name| name == OsStr::new("..")) {
                        at.extend(pending.iter().rev());
                    }
                    break;
                }
            }
        }
        Resolved { path: at, links, left }
    }
}
