//! Taking files out of a run. Its first process opens them, since the helper can open nothing, and
//! the helper looks at them only once the run is over.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::OFlags;
use shippy_daemon::config::Limits;
use shippy_unit::RelativePath;

use crate::limits;
use crate::mounts::open_below;
use crate::protocol::Failure;
use crate::run::AllExited;

/// Opens a regular file below `folder`, through no link and no input's mount.
pub fn open(folder: &File, path: &RelativePath) -> Result<File, Failure> {
    let device = folder.metadata()?.dev();
    let is_own = |file: &File| file.metadata().is_ok_and(|it| it.is_file() && it.dev() == device);
    let file =
        open_below(folder, path.as_ref(), OFlags::NONBLOCK).ok().map(File::from).filter(is_own);
    file.ok_or_else(|| Failure::of_recipe(format!("{:?} is not a regular file", path.as_str())))
}

/// A run's record and its files, with nobody left to change them.
pub struct Outputs {
    /// The `Record`, as a document.
    pub record: OwnedFd,
    /// In the record's order.
    pub files: Vec<File>,
}

impl Outputs {
    pub fn check(self, _: AllExited, limits: &Limits) -> Result<Self, Failure> {
        let mut sizes = self.files.iter().map(|file| file.metadata().map(|file| file.len()));
        let bytes = sizes.try_fold(0_u64, |sum, size| size.map(|size| sum.saturating_add(size)))?;
        // Holes and hard links take no room in the run, but would in the store.
        match bytes > limits.run_write_bytes.as_u64() {
            true => Err(limits::exceeded("bytes written")),
            false => Ok(self),
        }
    }
}

/// The observer refuses such outputs first, so only a race reaches the guard in `open`.
#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::path::Path;

    use super::*;

    fn check(folder: &Path, output: &str) -> Result<File, Failure> {
        open(&File::open(folder).unwrap(), &output.parse().unwrap())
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
