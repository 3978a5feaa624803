//! Putting a stored result's files where cargo expects them.

mod source_links;

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context as _, Result};
use shippy_inputs::{FileView, own_umask};
use shippy_record::{makefiles_fit, real_dep_info};
use shippy_unit::{EntryKind, Mode, OutputMode, RelativePath, Root, UnitKind, UnitResult};

use super::{Context, Unit};
use crate::local::{Folder, OutputModes, Store};
use crate::{logging::OrLog, report::Fault};
pub use source_links::link_sources;

/// A result with all that restoring it in one target directory takes.
pub struct Placement {
    /// Only its files, folders and time are filled in, and whether it has dep-info.
    pub result: UnitResult,
    pub owns_folder: bool,
    target: PathBuf,
    folder: RelativePath,
    modes: OutputModes,
    /// The name and the text.
    dep_info: Option<(String, String)>,
    cmake_files: BTreeMap<RelativePath, String>,
}

#[derive(Clone)]
pub enum Selection {
    All,
    Only(RelativePath),
}

impl Selection {
    pub fn contains(&self, path: &RelativePath) -> bool {
        match self {
            Self::All => true,
            Self::Only(only) => only == path,
        }
    }
}

/// False if the result has lost a blob, or cannot be used here.
pub fn restore(cx: &Context, unit: &Unit, result: &UnitResult) -> bool {
    if unit.recipe.outputs().is_temporary {
        return true;
    }
    // A site's archive is unpacked from where it lies.
    if unit.recipe.kind() == UnitKind::Site {
        return cx.or_warn(Fault::LocalStore, cx.store.holds_all(result)) == Some(true);
    }
    let restore = |placement: Placement| placement.restore(&cx.store);
    let is_restored = Placement::new(cx, unit, result).map_or(Ok(false), restore);
    let is_restored = cx.or_warn(Fault::LocalStore, is_restored);
    if is_restored == Some(false) {
        log::debug!("a result of recipe {} lacks a file, or does not fit here", unit.id);
    }
    is_restored == Some(true)
}

impl Placement {
    /// `None` if the result cannot be used here.
    pub fn new(cx: &Context, unit: &Unit, result: &UnitResult) -> Option<Self> {
        let (outputs, layout) = (unit.recipe.outputs(), &unit.layout);
        let owns_folder = unit.recipe.policy().owns_output_folder;
        if owns_folder && would_discard_work(unit, result) || !makefiles_fit(result, layout) {
            return None;
        }
        let cmake_files = result.rooted_files.iter();
        Some(Self {
            result: UnitResult {
                files: result.files.clone(),
                folders: result.folders.clone(),
                dep_info: result.dep_info.as_ref().map(|_| Default::default()),
                milliseconds: result.milliseconds,
                ..UnitResult::default()
            },
            owns_folder,
            target: unit.path(&Root::Target.into()),
            folder: outputs.folder.path.clone(),
            modes: modes(cx, unit, result)?,
            dep_info: outputs
                .dep_info()
                .zip(result.dep_info.as_ref().map(|it| real_dep_info(layout, it))),
            cmake_files: cmake_files
                .map(|(path, text)| (path.clone(), layout.expand(text)))
                .collect(),
        })
    }

    pub fn makes(&self, path: &RelativePath) -> bool {
        self.kind_and_mode(path).is_some() || self.cmake_files.contains_key(path)
    }

    /// Of one of the result's blobs or folders. The mode is as before the umask.
    pub fn kind_and_mode(&self, path: &RelativePath) -> Option<(EntryKind, Mode)> {
        let (kind, executable) = match self.result.files.get(path) {
            Some(blob) => (EntryKind::File, blob.executable),
            None => (EntryKind::Folder, self.result.folders.get(path).map(|_| true)?),
        };
        let mode = self.modes.get(path).copied().unwrap_or(OutputMode::usual(executable));
        Some((kind, mode.within(Mode::of(0o777))))
    }

    fn open(&self) -> Result<Folder> {
        let folder = Folder::at(&self.target).and_then(|target| target.open(&self.folder));
        folder.context("cannot restore through a link in the target directory")
    }

    fn restore(&self, store: &Store) -> Result<bool> {
        if !store.holds_all(&self.result)? {
            return Ok(false);
        }
        if self.owns_folder {
            self.remove_earlier_outputs()?;
        }
        Ok(self.place(store, &Selection::All)?
            && self.write_dep_info(str::to_owned).map(|()| true)?)
    }

    pub fn remove_earlier_outputs(&self) -> Result<()> {
        let folder = self.open()?;
        if self.owns_folder {
            return folder.empty().context("cannot empty a script's output folder");
        }
        let mut names = self.result.files.keys().map(RelativePath::name);
        names.try_for_each(|name| {
            folder.remove(name).with_context(|| format!("cannot remove {name}"))
        })
    }

    /// False if a blob has been evicted.
    pub fn place(&self, store: &Store, selection: &Selection) -> Result<bool> {
        let folder = self.open()?;
        let is_selected = |path: &RelativePath| selection.contains(path);
        let placed = match store.restore(&folder, &self.result, &self.modes, is_selected) {
            Ok(true) => self.write_cmake_files(&folder).map(|()| true),
            incomplete => incomplete,
        };
        if self.owns_folder && !matches!(placed, Ok(true)) {
            // A script must not take a part of a result for its own earlier work.
            folder.empty().or_log("cannot remove a partial result");
        }
        placed
    }

    pub fn write_dep_info(&self, edit: impl FnOnce(&str) -> String) -> Result<()> {
        let Some((name, text)) = &self.dep_info else { return Ok(()) };
        let text = edit(text);
        let written = self.open()?.write(name, false, |file| file.write_all(text.as_bytes()));
        written.map(drop).with_context(|| format!("cannot write {name}"))
    }

    /// Comes after the objects. The lists of headers are not restored, so the makefiles must be newer than the
    /// objects: make then compiles each again, and misses no edited header.
    fn write_cmake_files(&self, folder: &Folder) -> Result<()> {
        for (path, text) in &self.cmake_files {
            let fill = |file: &mut File| {
                file.write_all(text.as_bytes()).and_then(|()| file.set_modified(SystemTime::now()))
            };
            (folder.open(&path.parent().unwrap_or_default()))
                .and_then(|parent| parent.write(path.name(), false, fill))
                .with_context(|| format!("cannot write {:?}", path.as_str()))?;
        }
        Ok(())
    }
}

/// Whether emptying the folder for this result would remove what cargo leaves to an edited script.
fn would_discard_work(unit: &Unit, result: &UnitResult) -> bool {
    let folder = &unit.recipe.outputs().folder;
    unit.is_edit() && {
        let restored = result.files.keys().chain(&result.folders).map(|it| folder.join(it));
        let restored = HashSet::<_>::from_iter(restored);
        unit.files_below(folder).iter().any(|present| !restored.contains(present))
    }
}

/// `None` if a rule cannot tell an output's mode here, as when the inputs that it may be from differ.
fn modes(cx: &Context, unit: &Unit, result: &UnitResult) -> Option<OutputModes> {
    let mut modes = OutputModes::new();
    if result.modes.is_empty() {
        return Some(modes);
    }
    let umask = own_umask().or_log("cannot read the umask")?;
    for rule in &result.modes {
        let mut copied = rule.sources.iter().map(|source| {
            let path = unit.path(source);
            cx.before_access(&path, false);
            rule.mode(Some(Mode::of(cx.store.memo.stat(&path).ok()?.mode)), umask)
        });
        let mode = copied.next().unwrap_or_else(|| rule.mode(None, umask))?;
        copied.all(|other| other == Some(mode)).then_some(())?;
        modes.extend(rule.outputs.iter().map(|output| (output.clone(), mode)));
    }
    Some(modes)
}
