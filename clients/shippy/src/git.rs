//! Asks git which files it ignores, and which it tracks.
//!
//! The checkout may be a stranger's. So git gets the user's own variables and none that a repository
//! has set, and starts no program that the repository's configuration names.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use shippy_inputs::Environment;

use crate::config_file::read_text;

const TIMEOUT: Duration = Duration::from_secs(10);

/// The user's git.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Git {
    /// The variables that lead to git itself, and to the user's configuration and excludes.
    variables: Vec<(String, String)>,
    /// The name of such a variable whose value is not UTF-8, and so cannot be passed on.
    unusable: Option<String>,
}

impl Git {
    pub fn needs(variable: &str) -> bool {
        matches!(variable, "PATH" | "HOME" | "XDG_CONFIG_HOME")
            || variable.starts_with("GIT_CONFIG_")
    }

    pub fn of_user(environment: &Environment) -> Self {
        let is_needed = |name: &&str| Self::needs(name);
        let mut git = Self::default();
        for (name, value) in environment {
            match (name.to_str().filter(is_needed), value.to_str()) {
                (Some(name), Some(value)) => git.variables.push((name.into(), value.into())),
                (Some(name), None) => git.unusable = Some(name.into()),
                (None, _) => {}
            }
        }
        git
    }

    /// Those of `files` that git ignores. They lie below `root`, and no path has a link in it.
    ///
    /// A file is judged by the repository that holds it. A clone inside the repository of `root` is
    /// also ignored as a whole if the repository around it ignores its folder.
    pub fn ignored<'a>(&self, root: &Path, files: &'a [PathBuf]) -> Result<BTreeSet<&'a Path>> {
        let mut work_trees = WorkTrees::default();
        // For each work tree, the paths to ask it about, each with the files that it stands for.
        let mut queries = BTreeMap::<&Path, BTreeMap<&Path, Vec<&Path>>>::new();
        for file in files {
            let mut subject = file.as_path();
            while let Some(top) = work_trees.around(subject)? {
                let asked = queries.entry(top).or_default();
                asked.entry(subject.strip_prefix(top)?).or_default().push(file);
                if root.starts_with(top) {
                    break;
                }
                subject = top;
            }
        }
        let mut ignored = BTreeSet::new();
        for (top, asked) in queries {
            let found = self.ignored_in(top, asked.keys().copied());
            for path in found.with_context(|| format!("in {}", top.display()))? {
                ignored
                    .extend(asked.get(&*path).context("git named a file that it was not asked")?);
            }
        }
        Ok(ignored)
    }

    /// The files that the work tree at `top` tracks, its submodules' too, from the top. With `only`, those
    /// at or below that path.
    pub fn tracked(&self, top: &Path, only: Option<&Path>) -> Result<BTreeSet<PathBuf>> {
        let mut list = self.command(top)?;
        list.args(["--literal-pathspecs", "ls-files", "-z", "--recurse-submodules", "--"])
            .args(only);
        Ok(BTreeSet::from_iter(paths_from(list, &[])?))
    }

    fn ignored_in<'a>(
        &self,
        top: &Path,
        paths: impl Iterator<Item = &'a Path>,
    ) -> Result<Vec<PathBuf>> {
        // check-ignore looks a name up in the index as a pattern, and would take an untracked
        // `a[1]` for a tracked `a1`. For such names the index is asked apart.
        let (patterns, plain): (Vec<_>, Vec<_>) = paths
            .partition(|path| path.as_os_str().as_bytes().iter().any(|it| b"*?[\\".contains(it)));
        let mut ignored = self.check_ignore(top, &[], &plain)?;
        let mut matched = self.check_ignore(top, &["--no-index"], &patterns)?;
        if !matched.is_empty() {
            let mut list = self.command(top)?;
            list.args(["--literal-pathspecs", "ls-files", "-z", "--"]).args(&matched);
            let tracked = paths_from(list, &[])?;
            matched.retain(|path| !tracked.contains(path));
        }
        ignored.extend(matched);
        Ok(ignored)
    }

    fn check_ignore(&self, top: &Path, options: &[&str], paths: &[&Path]) -> Result<Vec<PathBuf>> {
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        // With `./` before it, a name that begins with a colon is only a name.
        let lines = paths.iter().flat_map(|path| [b"./", path.as_os_str().as_bytes(), b"\0"]);
        let mut check = self.command(top)?;
        check.args(["check-ignore", "-z", "--stdin"]).args(options);
        paths_from(check, &Vec::from_iter(lines).concat())
    }

    fn command(&self, top: &Path) -> Result<Command> {
        if let Some(name) = &self.unusable {
            bail!("{name} is not UTF-8");
        }
        let mut git = Command::new("git");
        // From `/`, a relative folder on PATH cannot lead to a program in the checkout.
        git.current_dir("/").env_clear().envs(self.variables.iter().cloned());
        // A partial clone would fetch what it lacks, with programs that its configuration names.
        git.env("GIT_NO_LAZY_FETCH", "1").env("GIT_ALLOW_PROTOCOL", "");
        // git reads a repository that is named outright, whoever owns it.
        git.arg("-C").arg(top).args(["--git-dir=.git", "--work-tree=."]);
        git.args(["--no-pager", "--no-optional-locks"]);
        git.args(["-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null"]);
        Ok(git)
    }
}

/// The top of the nearest work tree, at `folder` or above it.
pub fn work_tree(folder: &Path) -> Option<&Path> {
    folder.ancestors().find(|it| is_top(it).unwrap_or(true))
}

/// Where git keeps a work tree's index and `HEAD`.
pub fn state_folder(top: &Path) -> PathBuf {
    let entry = top.join(".git");
    let text = entry.is_file().then(|| read_text(&entry).ok().flatten()).flatten();
    text.and_then(|it| Some(top.join(it.strip_prefix("gitdir:")?.trim()))).unwrap_or(entry)
}

/// Remembers for each folder whether it is the top of a work tree.
#[derive(Default)]
struct WorkTrees<'a>(BTreeMap<&'a Path, bool>);

impl<'a> WorkTrees<'a> {
    /// The top folder of the nearest work tree above `path`.
    fn around(&mut self, path: &'a Path) -> Result<Option<&'a Path>> {
        for folder in path.ancestors().skip(1) {
            let is_top = self.0.get(folder).map_or_else(|| is_top(folder), |known| Ok(*known))?;
            self.0.insert(folder, is_top);
            if is_top {
                return Ok(Some(folder));
            }
        }
        Ok(None)
    }
}

/// A damaged `.git` counts, so that git fails on it. An empty one is a mount point or a placeholder.
fn is_top(folder: &Path) -> Result<bool> {
    let path = folder.join(".git");
    match path.symlink_metadata() {
        Ok(_) => Ok(!path.read_dir().is_ok_and(|mut entries| entries.next().is_none())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error).with_context(|| format!("cannot look at {}", path.display())),
    }
}

/// Runs git, and returns the paths that it lists. Its streams are memory files, which never fill.
fn paths_from(mut git: Command, input: &[u8]) -> Result<Vec<PathBuf>> {
    let stream = || memfd_create(c"shippy-git", MemfdFlags::CLOEXEC).map(File::from);
    let (mut stdin, stdout, stderr) = (stream()?, stream()?, stream()?);
    stdin.write_all(input).and_then(|()| stdin.rewind())?;
    git.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let status = wait(git.spawn().context("cannot run git")?)?;
    let stderr = String::from_utf8_lossy(&contents(stderr)?).into_owned();
    // check-ignore exits with 1 if nothing is ignored, and only warns of rules that it cannot read.
    let is_error =
        |line: &&str| ["fatal:", "error:", "unable to access"].iter().any(|it| line.contains(it));
    if let Some(error) = stderr.lines().find(is_error) {
        bail!("git says {error:.300}");
    }
    let has_answered =
        status.success() || status.code() == Some(1) && stderr.lines().all(is_warning);
    ensure!(has_answered, "git ended with {status}");
    let listed = contents(stdout)?;
    let paths = listed.split(|&byte| byte == 0).filter(|path| !path.is_empty());
    Ok(paths
        .map(|path| OsStr::from_bytes(path.strip_prefix(b"./").unwrap_or(path)).into())
        .collect())
}

fn is_warning(line: &str) -> bool {
    line.starts_with("warning:") || line.starts_with("hint:")
}

fn contents(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map(|_| bytes)
}

fn wait(mut git: Child) -> Result<ExitStatus> {
    let start = Instant::now();
    while start.elapsed() < TIMEOUT {
        if let Some(status) = git.try_wait()? {
            return Ok(status);
        }
        std::thread::sleep((start.elapsed() / 8).max(Duration::from_micros(250)));
    }
    git.kill().and_then(|()| git.wait())?;
    bail!("git gave no answer in {} seconds", TIMEOUT.as_secs())
}
