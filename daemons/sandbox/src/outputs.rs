//! Taking files out of a run that is over.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use shippy_daemon::config::Limits;
use shippy_unit::{OutputArea, Record, RelativePath};
use shippy_wire::document;

use crate::limits;
use crate::order::{Failure, MOST_DOCUMENT_BYTES};
use crate::run::Over;

/// A run's record, and its files: all regular, and with nobody left to change them.
pub struct Outputs {
    /// The `Record`, as a document.
    pub record: OwnedFd,
    /// In the record's order.
    pub files: Vec<RelativePath>,
    folder: OwnedFd,
}

impl Outputs {
    /// Looks at every file without opening it, so that the store hears of a bad one before it is
    /// sent any, and no more than a few need be open at once.
    pub fn check(
        _: Over,
        folder: OwnedFd,
        record: OwnedFd,
        area: &OutputArea,
        limits: &Limits,
    ) -> Result<Self, Failure> {
        let Record { result, .. } =
            document::read(&record, MOST_DOCUMENT_BYTES).map_err(|error| {
                Failure::of_recipe(format!("the run's record is unusable: {error}"))
            })?;
        result.fits(area).map_err(Failure::of_recipe)?;
        let outputs = Self { record, files: result.files.into_keys().collect(), folder };
        let mut bytes = 0_u64;
        for path in &outputs.files {
            match outputs.resolve(path, OFlags::PATH).and_then(|file| file.metadata()) {
                Ok(file) if file.is_file() && file.mode() & libc::S_IRUSR != 0 => {
                    bytes = bytes.saturating_add(file.len());
                }
                _ => {
                    let path = path.as_str();
                    return Err(Failure::of_recipe(format!("{path:?} is not a regular file")));
                }
            }
        }
        // Holes and hard links take no room in the run, but would in the store.
        if bytes > limits.run_write_bytes.as_u64() {
            return Err(limits::met("bytes written"));
        }
        Ok(outputs)
    }

    /// Opens one of [`files`](Self::files) for reading.
    pub fn open(&self, path: &RelativePath) -> io::Result<File> {
        self.resolve(path, OFlags::RDONLY)
    }

    fn resolve(&self, path: &RelativePath, access: OFlags) -> io::Result<File> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let flags = access | OFlags::CLOEXEC;
        Ok(rustix::fs::openat2(&self.folder, path.as_str(), flags, Mode::empty(), resolve)?.into())
    }
}

/// The observer refuses such outputs first, so only a forged record reaches these guards.
#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::path::Path;

    use shippy_unit::{Blob, Digest, Readings, UnitResult};

    use super::*;

    fn check(folder: &Path, output: &str) -> Result<Outputs, Failure> {
        let path: RelativePath = output.parse().unwrap();
        let result = UnitResult {
            folders: path.parent().filter(|parent| !parent.is_empty()).into_iter().collect(),
            files: [(path, Blob { digest: Digest::of_bytes(b""), executable: false })].into(),
            ..UnitResult::default()
        };
        let record = document::seal(&Record { readings: Readings::default(), result }).unwrap();
        let area = OutputArea { folder: "target/out".parse().unwrap(), stem: None };
        let folder = File::open(folder).unwrap().into();
        Outputs::check(Over::ASSUMED, folder, record, &area, &Limits::default())
    }

    #[test]
    fn only_a_regular_file_reached_through_no_link_is_an_output() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name| folder.path().join(name);
        std::fs::create_dir(at("folder")).unwrap();
        std::fs::write(at("folder/file"), "").unwrap();
        symlink("folder/file", at("link")).unwrap();
        symlink("folder", at("linked")).unwrap();
        nix::unistd::mkfifo(&at("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();

        assert!(check(folder.path(), "folder/file").is_ok());
        for output in ["link", "linked/file", "pipe", "folder", "absent"] {
            assert!(matches!(check(folder.path(), output), Err(Failure::OfRecipe(_))), "{output}");
        }
    }
}
