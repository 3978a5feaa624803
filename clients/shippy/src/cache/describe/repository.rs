//! Widens a source root from a workspace to the git repository that it is one folder of.
//!
//! Only the repository's tracked files may then go to the box from beside the workspace.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use shippy_unit::{Digest, RelativePath};

use crate::{cache::Context, git, logging::OrLog};

/// The repository's top, spelled like `folder`, and the path from there to `folder`. `None` unless it tracks
/// the manifest in `folder` and, if that is a package outside the workspace, the workspace's too.
pub fn around(cx: &Context, folder: &Path, is_workspace: bool) -> Option<(PathBuf, RelativePath)> {
    let real = folder.canonicalize().ok()?;
    let top = git::work_tree(&real).filter(|top| *top != real && top.parent().is_some())?;
    let below = real.strip_prefix(top).ok()?;
    let spelled = folder.ancestors().nth(below.iter().count())?;
    (folder.ends_with(below) && spelled.canonicalize().ok()? == top).then_some(())?;
    if !is_workspace {
        let workspace =
            cx.session.workspace.as_ref().filter(|it| git::work_tree(it) == Some(top))?;
        tracks_manifest(cx, top, workspace.strip_prefix(top).ok()?)?;
    }
    tracks_manifest(cx, top, below)?;
    Some((spelled.into(), below.to_str()?.parse().ok()?))
}

/// Git is asked once for each state of its index.
fn tracks_manifest(cx: &Context, top: &Path, folder: &Path) -> Option<()> {
    let manifest = folder.join("Cargo.toml");
    let index = git::state_folder(top).join("index").metadata().ok()?;
    let state = (index.dev(), index.ino(), index.len(), index.ctime(), index.ctime_nsec());
    let question = Digest::of_value("tracked", &(top.join(&manifest).as_os_str(), state));
    let answer = cx.store.answer(question).or_else(|| {
        let tracked =
            cx.session.git.tracked(top, Some(&manifest)).or_log("cannot ask git what it tracks")?;
        Some(tracked.contains(&manifest).to_string())
            .inspect(|it| cx.store.put_answer(question, it))
    });
    (answer? == true.to_string()).then_some(())
}
