//! Processes of an earlier build that may still write a unit's outputs. Killing cargo releases its lock on
//! the target directory, and leaves its compilers and scripts running.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use shippy_unit::Digest;

use super::Work;

impl Work<'_> {
    /// Tells later builds that the outputs are being written, until this process ends.
    pub(super) fn claim_outputs(&self) {
        let area = self.unit.recipe.outputs();
        let name =
            Digest::of_value("outputs", &(self.unit.path(&area.folder).as_os_str(), &area.stem));
        self.outputs_lock.get_or_init(|| self.store.lock_unless_held(name));
    }

    /// Ask before the unit starts.
    pub(super) fn has_another_writer(&self) -> bool {
        matches!(self.outputs_lock.get(), Some(None)) || self.is_script() && self.has_an_older_run()
    }

    /// A script that plain cargo started holds no lock, but it and its children have this `OUT_DIR`.
    fn has_an_older_run(&self) -> bool {
        let wanted = [b"\0OUT_DIR=", self.cargos("OUT_DIR").as_bytes(), b"\0"].concat();
        let (own, user) = (std::process::id().to_string(), nix::unistd::geteuid().as_raw());
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten().filter(|entry| {
            let name = entry.file_name();
            name.as_bytes().iter().all(u8::is_ascii_digit)
                && name != *own
                && entry.metadata().is_ok_and(|it| it.uid() == user)
        });
        // `cargo run` and `cargo test` give the variable to the program too, and only scripts get this one.
        processes.into_iter().any(|entry| {
            let variables =
                [b"\0", &fs::read(entry.path().join("environ")).unwrap_or_default()[..]].concat();
            [&wanted[..], b"\0NUM_JOBS="]
                .iter()
                .all(|it| memchr::memmem::find(&variables, it).is_some())
        })
    }
}
