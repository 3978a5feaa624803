//! Lets a rustdoc that is not observed open dependencies' sources by their stable names, as an observed one can.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::process::Command;

use rustix::io::{FdFlags, fcntl_setfd};
use shippy_observe::{STABLE_NAMES, STABLE_TARGET, stable_names_variable};

use crate::cache::describe::target_of_rustdoc;
use crate::{cargo::Call, logging::OrLog, process};

/// `names` is the value for [`stable_names_variable`]. Returns the library that it has preloaded. Keep that open
/// until rustdoc has ended, or has taken this process's place.
pub(super) fn lead_to_sources(rustdoc: &mut Command, names: &str) -> io::Result<File> {
    let (library, path) = process::memory_file(STABLE_NAMES)?;
    fcntl_setfd(&library, FdFlags::empty())?;
    let users = rustdoc.get_envs().find(|(name, _)| *name == "LD_PRELOAD").and_then(|it| it.1);
    let mut preloads = OsString::from(users.unwrap_or_default());
    preloads.extend([":".as_ref(), path.as_os_str()]);
    rustdoc.env("LD_PRELOAD", preloads).env(stable_names_variable(), names);
    Ok(library)
}

/// Cargo's own command for rustdoc. It gets the library only if the stable names do not lead to the target
/// directory by themselves.
pub fn plain_rustdoc(call: &Call) -> (Command, Option<File>) {
    let (mut rustdoc, usual) = (call.plain(), call.directory.join("target").canonicalize().ok());
    let library =
        target_of_rustdoc(call).filter(|it| it.canonicalize().ok() != usual).and_then(|it| {
            let names = format!("{STABLE_TARGET}={}", it.display());
            lead_to_sources(&mut rustdoc, &names).or_log("cannot lead rustdoc to sources")
        });
    (rustdoc, library)
}
