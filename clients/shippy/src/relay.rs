//! Gives the relay a path, for cargo to start it by.
//!
//! That path is in cargo's home. It must stay the same from build to build, or scripts that watch
//! `RUSTC_WRAPPER` would run again; and losing the local store must not break a build that is under way.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use shippy_blobs::TempFile;
use shippy_unit::Digest;

#[path = "../relay/agreed.rs"]
#[allow(dead_code)]
pub mod agreed;

/// In cargo's home. It holds a folder for each shippy that has been used.
const FOLDER: &str = "shippy";
const RELAY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/relay"));

/// Whether this process was a relay. Only cargo starts one, and only with a compiler's command.
pub fn has_started_this() -> bool {
    let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    path.ends_with(agreed::FULL) && path.ancestors().nth(3).is_some_and(|it| it.ends_with(FOLDER))
}

/// A link to this program that is named like rustdoc, beside the `relay`.
pub fn link_as_rustdoc(relay: &Path, shippy: &Path) -> io::Result<PathBuf> {
    let link = relay.with_file_name(crate::cargo::RUSTDOC);
    match symlink(shippy, &link) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(link),
    }
}

/// `shippy` is this program's own path.
pub fn install(cargo_home: &Path, shippy: &Path) -> io::Result<PathBuf> {
    let name =
        Digest::of_value("relay", &(shippy.as_os_str(), Digest::of_bytes(RELAY))).to_string();
    let folder = cargo_home.join(FOLDER).join(&name[..16]);
    let [relay, full] = [agreed::RELAY, agreed::FULL].map(|ending| folder.join(ending));
    if !full.read_link().is_ok_and(|it| it == shippy) {
        fs::create_dir_all(full.with_file_name(""))?;
        symlink(shippy, &full)?;
    }
    if !fs::read(&relay).is_ok_and(|it| it == RELAY) {
        fs::create_dir_all(relay.with_file_name(""))?;
        let TempFile { mut file, mut path } = TempFile::create_in(&folder, 0o600)?;
        file.write_all(RELAY)?;
        file.set_permissions(Permissions::from_mode(0o755))?;
        // A file that is open for writing cannot be started.
        drop(file);
        path.persist(&relay)?;
    }
    // The file system may allow no execution.
    rustix::fs::access(&relay, Access::EXEC_OK)?;
    Ok(relay)
}
