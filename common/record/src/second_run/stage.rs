//! Stages the files of a second run: exactly those that the key covers, under other roots.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use shippy_inputs::{Layout, Uncacheable};
use shippy_unit::{Blob, Input, Inputs, Mode, Place, Read, Readings, Root};

use crate::modes::Modes;
use crate::{Execution, empty_folder, remove_tree};

pub struct Stage<'a> {
    pub first: &'a Execution<'a>,
    pub readings: &'a Readings,
    pub scratch: &'a Path,
    /// Where each root of the build is.
    pub roots: Vec<(Root, PathBuf)>,
    inputs: Inputs,
    /// Whether git is to run without any configuration.
    pub has_plain_git: bool,
    /// Whether git is to find its configuration malformed, in each run but the first.
    pub has_broken_git: bool,
}

/// How the staged files' mtimes are ordered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MtimeOrder {
    /// The newest becomes the oldest.
    Reversed,
    /// Reversed, but files from the same second keep their order, spread a few seconds apart.
    ReversedKeepingTies,
    Equal,
}

/// Which of a stage's files are read-only.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadOnly {
    /// The files that were writable in the first run.
    Flipped,
    /// The files that were read-only in the first run. Cargo's libraries and programs are still flipped.
    Kept,
}

/// A root's path in the scratch directory. It differs from the real path in length, in depth, and in whether
/// it has cargo's usual suffix. Roots share no near ancestors, so an upward search shows where it started.
fn path_for(root: Root, real: &Path, scratch: &Path) -> PathBuf {
    let usual = match root {
        Root::Registry => ".cargo/registry/src",
        Root::Git => ".cargo/git/checkouts",
        Root::Target => "target",
        _ => "",
    };
    let suffix = if real.ends_with(usual) { format!("other-{root}") } else { usual.into() };
    let mut above = scratch.join(format!("above-{root}/1/2"));
    let shape = |path: &Path| (path.as_os_str().len(), path.components().count());
    loop {
        let (path, (length, depth)) = (above.join(&suffix), shape(real));
        if shape(&path).0 != length && shape(&path).1 != depth {
            return path;
        }
        above.push("3");
    }
}

impl<'a> Stage<'a> {
    pub fn plan(
        first: &'a Execution<'a>,
        readings: &'a Readings,
        scratch: &'a Path,
        stays: impl Fn(Root) -> bool,
    ) -> Result<Self, Uncacheable> {
        let roots = Root::BUILD.into_iter().filter_map(|root| {
            let real = Path::new(first.here.layout.given(root)?);
            Some((root, if stays(root) { real.into() } else { path_for(root, real, scratch) }))
        });
        let inputs = Inputs::files_of(first.recipe, readings)?;
        let mirror = first.here.layout.mirror().filter(|_| stays(Root::Registry));
        let roots = roots.chain(mirror.map(|it| (Root::Registry, it))).collect();
        Ok(Self {
            first,
            readings,
            scratch,
            roots,
            inputs,
            has_plain_git: false,
            has_broken_git: false,
        })
    }

    pub fn hide_git_configuration(&mut self, files: &BTreeSet<Place>) {
        self.inputs.tree.retain(|place, _| !files.contains(place));
        self.has_plain_git = !files.is_empty();
    }

    /// For a run whose git found no repository, and read a configuration that the key leaves out. Another
    /// machine's may be malformed, which changes git's message. So one more run shows whether that message is kept.
    /// A key that has the configuration for another git's sake needs no such evidence.
    pub fn vary_git_failure(&mut self) {
        let mut paths =
            self.readings.0.keys().filter_map(|it| it.place()).map(|it| it.path.as_str());
        self.has_broken_git = !paths.any(|it| crate::reads::is_git_configuration(it.as_ref()));
        self.has_plain_git = true;
    }

    fn moved_roots(&self) -> impl Iterator<Item = Root> {
        self.roots.iter().filter(|(_, path)| path.starts_with(self.scratch)).map(|(root, _)| *root)
    }

    /// Runs `work` with a script's output directory temporarily replaced by an empty one.
    pub fn with_outputs_aside<T>(&self, work: impl FnOnce() -> T) -> Result<T, Uncacheable> {
        let folder = self.real(&self.first.recipe.outputs().folder);
        let [aside, discarded] =
            ["shippy-first-run", "shippy-third-run"].map(|it| folder.with_file_name(it));
        let _ = [&aside, &discarded].map(|it| remove_tree(it));
        fs::rename(&folder, &aside)?;
        let outcome = fs::create_dir(&folder).map(|()| work());
        let _ = fs::rename(&folder, &discarded);
        fs::rename(&aside, &folder)?;
        let _ = remove_tree(&discarded);
        Ok(outcome?)
    }

    /// Empties the output directory between two runs inside [`Self::with_outputs_aside`].
    pub fn empty_outputs(&self) -> Result<(), Uncacheable> {
        Ok(empty_folder(&self.real(&self.first.recipe.outputs().folder))?)
    }

    /// Recreates the staged files, with mtimes and modes that differ from the `first` run's.
    pub fn materialize(
        &self,
        times: MtimeOrder,
        first: &Modes,
        read_only: ReadOnly,
    ) -> Result<(), Uncacheable> {
        self.make_roots()
            .map_err(|error| Uncacheable(format!("cannot write in {:?}: {error}", self.scratch)))?;
        let layout = Layout::new(self.roots.clone())?;
        let moved = Vec::from_iter(self.moved_roots());
        let mut files = Vec::new();
        for (place, input) in
            self.creation_order()?.into_iter().filter(|(it, _)| moved.contains(&it.root))
        {
            let path = layout.path(place).unwrap_or_default();
            let file = self.create_entry(place, input, &path, &layout);
            let file = file.map_err(|error| {
                Uncacheable(format!("cannot copy {:?}: {error}", place.to_string()))
            })?;
            let time = self.real(place).metadata().and_then(|it| it.modified());
            files.extend(
                file.zip(time.ok()).map(|(executable, time)| (time, place, path, executable)),
            );
        }
        files.sort();
        let second = |time: SystemTime| {
            time.duration_since(SystemTime::UNIX_EPOCH).ok().map(|it| it.as_secs())
        };
        if times == MtimeOrder::ReversedKeepingTies {
            files
                .chunk_by_mut(|one, next| second(one.0) == second(next.0))
                .for_each(<[_]>::reverse);
        }
        let (newest, step) = (
            SystemTime::now() - Duration::from_secs(3600),
            if times == MtimeOrder::Equal { 0 } else { 2 },
        );
        for (older, (_, place, path, executable)) in (1..).zip(&files) {
            File::open(path)?.set_modified(newest - Duration::from_secs(step * older))?;
            let was_read_only = first.of_input(place).is_some_and(Mode::is_read_only);
            let is_writable = match self.inputs.tree[*place] {
                // The output directory keeps the mode that cargo would give it, so that a chmod shows.
                _ if **place == self.first.recipe.outputs().folder => continue,
                Input::File(_) | Input::Unopened(_) => {
                    was_read_only == (read_only == ReadOnly::Flipped || place.is_compiled())
                }
                _ => true,
            };
            let mode = first.staged(*executable, is_writable);
            fs::set_permissions(path, Permissions::from_mode(mode.bits()))?;
        }
        Ok(())
    }

    pub fn moves(&self, root: Root) -> bool {
        self.moved_roots().any(|moved| moved == root)
    }

    /// The inputs in creation order, parents first. Siblings are ordered so that readdir returns them as in
    /// the first run, provided that this file system lists entries in creation order or its reverse.
    fn creation_order(&self) -> io::Result<Vec<(&Place, &Input)>> {
        let names_in = |folder: &Path| -> io::Result<Vec<_>> {
            folder.read_dir()?.map(|entry| Ok(entry?.file_name())).collect()
        };
        let trial = self.scratch.join("order");
        fs::create_dir(&trial)?;
        ["1", "2"].iter().try_for_each(|name| fs::create_dir(trial.join(name)))?;
        let direction = if names_in(&trial)? == ["2", "1"] { -1 } else { 1 };
        let mut ranks = HashMap::new();
        for read in self.readings.0.keys() {
            let Read::Listing(folder) = read else { continue };
            let names = names_in(&self.real(folder)).unwrap_or_default().into_iter();
            let places = names.filter_map(|name| Some(folder.join(&name.to_str()?.parse().ok()?)));
            ranks.extend(places.zip(0_i64..));
        }
        let mut entries = Vec::from_iter(&self.inputs.tree);
        entries.sort_by_cached_key(|(place, _)| {
            (place.ancestors().count(), ranks.get(*place).map(|rank| rank * direction))
        });
        Ok(entries)
    }

    fn make_roots(&self) -> io::Result<()> {
        empty_folder(self.scratch)?;
        // A default ACL would take the place of the run's umask.
        let _ = rustix::fs::removexattr(self.scratch, "system.posix_acl_default");
        ["home", "tmp", "searched"]
            .iter()
            .try_for_each(|name| fs::create_dir(self.scratch.join(name)))?;
        for (root, path) in self.roots.iter().filter(|(_, path)| path.starts_with(self.scratch)) {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            match root {
                Root::Toolchain => symlink(self.real(&(*root).into()), path)?,
                _ => fs::create_dir(path)?,
            }
        }
        Ok(())
    }

    fn real(&self, place: &Place) -> PathBuf {
        self.first.here.layout.path(place).unwrap_or_default()
    }

    /// Creates one entry, whose parent must exist. Returns whether it is executable, or `None` for a symlink.
    fn create_entry(
        &self,
        place: &Place,
        input: &Input,
        path: &Path,
        layout: &Layout,
    ) -> io::Result<Option<bool>> {
        let is_library = self.first.recipe.policy().runs_compiler && place.is_rust_library();
        match input {
            Input::Folder if place.path.is_empty() => return Ok(Some(true)),
            Input::Folder => return fs::create_dir(path).map(|()| Some(true)),
            Input::Link(text) => symlink(layout.expand(text), path)?,
            Input::UnreadLink => symlink(place.path.name(), path)?,
            Input::Unread => return File::create_new(path).map(|_| Some(false)),
            Input::Unopened(file) => {
                return File::create_new(path)?.set_len(file.bytes).map(|()| Some(file.executable));
            }
            // Rust libraries are large and only the compiler opens them, so they are not copied.
            Input::File(blob) if is_library => {
                self.check(place, *blob).and_then(|()| symlink(self.real(place), path))?
            }
            Input::File(blob) => {
                io::copy(&mut File::open(self.real(place))?, &mut File::create_new(path)?)?;
                return self.check(place, *blob).map(|()| Some(blob.executable));
            }
        }
        Ok(None)
    }

    fn check(&self, place: &Place, blob: Blob) -> io::Result<()> {
        let real = self.real(place);
        let is_same = self.first.here.files.content(&real, &(&real.metadata()?).into())? == blob;
        if is_same { Ok(()) } else { Err(io::Error::other("it has changed")) }
    }
}

/// A run can leave a read-only directory, which whoever made the scratch directory could not simply remove.
impl Drop for Stage<'_> {
    fn drop(&mut self) {
        let _ = empty_folder(self.scratch);
    }
}
