//! Processes of an earlier build that may still write a unit's outputs. Killing cargo releases its lock
//! on the target directory, and leaves its compilers and scripts running.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use shippy_unit::Digest;

use crate::local::{Lock, Store};
use crate::{cache::Unit, cargo::Call};

/// Until it is dropped, tells later builds that the outputs are being written, and pauses the primer.
pub struct OutputsGuard {
    /// `None` if a wrapper of an earlier build still holds it.
    lock: Option<Lock>,
    _busy: Option<fs::File>,
}

impl OutputsGuard {
    pub fn take(store: &Store, unit: &Unit) -> Self {
        let area = unit.recipe.outputs();
        let folder = unit.path(&area.folder);
        let name = match area.is_temporary {
            // Many units write to that folder at once.
            true => Digest::of_value("writer", &(folder.as_os_str(), unit.id)),
            false => Digest::of_value("outputs", &(folder.as_os_str(), &area.stem)),
        };
        Self { _busy: store.mark_busy(), lock: store.lock_unless_held(name) }
    }

    /// Call it before the unit starts, or the unit itself would be found.
    pub fn has_another_writer(&self, call: &Call, unit: &Unit) -> bool {
        self.lock.is_none() || unit.recipe.policy().owns_output_folder && has_an_older_run(call)
    }
}

/// A script that plain cargo started holds no lock, but it and its children have the same `OUT_DIR`.
fn has_an_older_run(call: &Call) -> bool {
    let wanted =
        [b"\0OUT_DIR=", call.variable("OUT_DIR").unwrap_or_default().as_bytes(), b"\0"].concat();
    let (own, user) = (std::process::id().to_string(), nix::unistd::geteuid().as_raw());
    let mut processes = fs::read_dir("/proc").into_iter().flatten().flatten().filter(|entry| {
        let name = entry.file_name();
        name.as_bytes().iter().all(u8::is_ascii_digit)
            && name != *own
            && entry.metadata().is_ok_and(|it| it.uid() == user)
    });
    // `cargo run` and `cargo test` give `OUT_DIR` to the program too, but only scripts get `NUM_JOBS`.
    processes.any(|entry| {
        let variables =
            [b"\0", &fs::read(entry.path().join("environ")).unwrap_or_default()[..]].concat();
        [&wanted[..], b"\0NUM_JOBS="]
            .iter()
            .all(|it| memchr::memmem::find(&variables, it).is_some())
    })
}
