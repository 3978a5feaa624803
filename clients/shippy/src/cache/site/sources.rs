//! Lets a rustdoc that is not observed open dependencies' sources by their stable names, as an observed one can.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::io::{FdFlags, fcntl_setfd};
use shippy_observe::{STABLE_NAMES, STABLE_TARGET, stable_names_variable};
use shippy_record::LINKS_FOLDER;

use crate::process;

/// The target directory, if it has links to sources and their stable names do not lead there by themselves.
fn unreachable_target(rustdoc: &Command) -> Option<PathBuf> {
    let mut searched = rustdoc.get_args().filter_map(|it| it.to_str()?.strip_prefix("dependency="));
    let target =
        Path::new(searched.next()?).ancestors().find(|it| it.join(LINKS_FOLDER).is_dir())?;
    let usual = rustdoc.get_current_dir().unwrap_or(".".as_ref()).join("target");
    (usual.canonicalize().ok() != target.canonicalize().ok()).then(|| target.into())
}

/// Returns the library that it has preloaded, if one is needed. Keep that open until rustdoc has ended, or has
/// taken this process's place.
pub fn lead_to_sources(rustdoc: &mut Command) -> io::Result<Option<File>> {
    let Some(target) = unreachable_target(rustdoc) else { return Ok(None) };
    let (library, path) = process::memory_file(STABLE_NAMES)?;
    fcntl_setfd(&library, FdFlags::empty())?;
    let users = rustdoc.get_envs().find(|(name, _)| *name == "LD_PRELOAD").and_then(|it| it.1);
    let mut preloads = OsString::from(users.unwrap_or_default());
    preloads.extend([":".as_ref(), path.as_os_str()]);
    let names = format!("{STABLE_TARGET}={}", target.display());
    rustdoc.env("LD_PRELOAD", preloads).env(stable_names_variable(), names);
    Ok(Some(library))
}
