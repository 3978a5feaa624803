//! Putting a stored result's files where cargo expects them.

mod source_links;

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use anyhow::{Context as _, Result};
use shippy_inputs::own_umask;
use shippy_record::{makefiles_fit, real_dep_info};
use shippy_unit::{Mode, UnitResult};

use super::{Context, Unit};
use crate::local::{Folder, OutputModes, Store};
use crate::{logging::OrLog, report::Fault};
pub use source_links::link_sources;

/// False if the result has lost a blob, or cannot be used here.
pub fn restore(cx: &Context, unit: &Unit, result: &UnitResult) -> bool {
    let is_restored = cx.or_warn(Fault::LocalStore, try_restore(&cx.store, unit, result));
    if is_restored == Some(false) {
        log::debug!("a result of recipe {} lacks a file, or does not fit here", unit.id);
    }
    is_restored == Some(true)
}

fn try_restore(store: &Store, unit: &Unit, result: &UnitResult) -> Result<bool> {
    let owns_folder = unit.recipe.policy().owns_output_folder;
    if owns_folder && would_discard_work(unit, result) || !makefiles_fit(result, &unit.layout) {
        return Ok(false);
    }
    let (Some(modes), true) = (modes(unit, result), store.holds_all(result)?) else {
        return Ok(false);
    };
    let folder =
        unit.outputs_folder().context("cannot restore through a link in the target directory")?;
    if owns_folder {
        folder.empty().context("cannot empty a script's output folder")?;
    }
    let restored = match store.restore(&folder, result, &modes) {
        Ok(true) => write_cmake_files(&folder, unit, result).map(|()| true),
        incomplete => incomplete,
    };
    if !matches!(restored, Ok(true)) {
        // A script must not take a part of a result for its own earlier work.
        owns_folder.then(|| folder.empty().or_log("cannot remove a partial result"));
        return restored;
    }
    if let Some((name, text)) = unit.recipe.outputs().dep_info().zip(result.dep_info.as_ref()) {
        let text = real_dep_info(&unit.layout, text);
        folder
            .write(&name, false, |file| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {name}"))?;
    }
    Ok(true)
}

/// Comes after the objects. The lists of headers are not restored, so the makefiles must be newer than the
/// objects: make then compiles each again, and misses no edited header.
fn write_cmake_files(folder: &Folder, unit: &Unit, result: &UnitResult) -> Result<()> {
    for (path, text) in &result.rooted_files {
        let text = unit.layout.expand(text);
        let fill = |file: &mut File| {
            file.write_all(text.as_bytes()).and_then(|()| file.set_modified(SystemTime::now()))
        };
        (folder.open(&path.parent().unwrap_or_default()))
            .and_then(|parent| parent.write(path.name(), false, fill))
            .with_context(|| format!("cannot write {:?}", path.as_str()))?;
    }
    Ok(())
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
fn modes<'r>(unit: &Unit, result: &'r UnitResult) -> Option<OutputModes<'r>> {
    let mut modes = OutputModes::new();
    if result.modes.is_empty() {
        return Some(modes);
    }
    let umask = own_umask().or_log("cannot read the umask")?;
    for rule in &result.modes {
        let mut copied = rule.sources.iter().map(|source| {
            rule.mode(Some(Mode::of(unit.path(source).metadata().ok()?.mode())), umask)
        });
        let mode = copied.next().unwrap_or_else(|| rule.mode(None, umask))?;
        copied.all(|other| other == Some(mode)).then_some(())?;
        modes.extend(rule.outputs.iter().map(|output| (output, mode)));
    }
    Some(modes)
}
