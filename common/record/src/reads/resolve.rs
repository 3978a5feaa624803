//! Resolves a path as the kernel will, to learn which file it names and which symlinks it traverses.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use shippy_inputs::BuildContext;
use shippy_unit::EntryKind;

/// The kernel's limit on the symlinks in one path.
const MAX_LINKS: usize = 40;

pub struct Resolved {
    /// Without symlinks or `..`. It need not exist.
    pub path: PathBuf,
    pub links: Vec<PathBuf>,
    /// The directories that were exited through `..`.
    pub exited: Vec<PathBuf>,
}

#[derive(Default)]
pub struct Resolver {
    /// Paths known to be directories, so that each costs one `lstat` a run.
    folders: HashSet<OsString>,
}

fn push_names(pending: &mut Vec<OsString>, path: &Path) {
    let names = path
        .components()
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
    pending.extend(names.rev().map(|part| part.as_os_str().to_owned()));
}

impl Resolver {
    /// Invalidates the cache if `path`, which is about to be removed or replaced, is a known directory.
    pub fn forget(&mut self, path: &Path) {
        if self.folders.contains(path.as_os_str()) {
            self.folders.clear();
        }
    }

    pub fn resolve(
        &mut self,
        context: BuildContext,
        path: &Path,
        follow: bool,
        thread: u32,
    ) -> Resolved {
        let BuildContext { layout, files, .. } = context;
        let (mut at, rest) = layout.split_at_root(path);
        let (mut pending, mut links, mut exited, mut followed) =
            (Vec::new(), Vec::new(), Vec::new(), 0);
        push_names(&mut pending, rest);
        while let Some(name) = pending.pop() {
            if name == ".." {
                exited.push(at.clone());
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
                    let is_virtual = at.starts_with("/proc") || at.starts_with("/dev");
                    // A descriptor's symlink may lead to a pipe or a memory file, which has no path.
                    if at.starts_with("/proc")
                        && at.parent().is_some_and(|up| up.ends_with("fd"))
                        && !(target.is_absolute() && files.exists(&target))
                    {
                        break;
                    }
                    followed += 1;
                    if !is_virtual {
                        links.push(at.clone());
                    }
                    at.pop();
                    let mut rest = target.as_path();
                    if target.is_absolute() {
                        (at, rest) = layout.split_at_root(&target);
                    }
                    push_names(&mut pending, rest);
                }
                // `ENOTDIR`. Keeping one more component identifies the file that caused it.
                Ok(EntryKind::File) => {
                    at.extend(
                        pending.pop().map(|name| if name == ".." { "behind".into() } else { name }),
                    );
                    break;
                }
                // Record the whole path as absent, which also holds where more of its directories exist.
                _ => {
                    if !pending.iter().any(|name| name == OsStr::new("..")) {
                        at.extend(pending.iter().rev());
                    }
                    break;
                }
            }
        }
        Resolved { path: at, links, exited }
    }
}
