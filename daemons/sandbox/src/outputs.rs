//! Taking files out of a run. Its first process opens them, since the helper can open nothing, and
//! the helper looks at them only once the run is over.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{MemfdFlags, OFlags};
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

/// The helper holds this many of a run's outputs open, so that it works under a low `ulimit -n`.
const MAX_OPEN_FILES: usize = 64;

/// Copies all but the largest outputs into one file, in order. Returns that, and for each output the length of
/// its copy, if it has one.
pub fn pack(
    folder: &File,
    paths: &[&RelativePath],
    limits: &Limits,
) -> Result<(File, Vec<Option<u64>>), Failure> {
    let sizes = paths.iter().map(|path| Ok(open(folder, path)?.metadata()?.len()));
    let mut lengths = sizes.map(|it| it.map(Some)).collect::<Result<Vec<_>, Failure>>()?;
    check_size(lengths.iter().flatten().copied(), limits)?;
    let mut by_size = Vec::from_iter(0..paths.len());
    by_size.sort_by_key(|at| Reverse(lengths[*at]));
    by_size.into_iter().take(MAX_OPEN_FILES).for_each(|at| lengths[at] = None);
    let pack = memory_file()?;
    for (path, length) in paths.iter().zip(&lengths).filter_map(|(path, it)| Some((path, (*it)?))) {
        append(&open(folder, path)?, 0..length, &pack)?;
    }
    Ok((pack, lengths))
}

fn memory_file() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("outputs", MemfdFlags::CLOEXEC)?.into())
}

/// `io::copy` would try system calls that the helper may not make.
fn append(from: &File, range: Range<u64>, mut to: &File) -> io::Result<()> {
    const CHUNK_BYTES: u64 = 64 << 10;
    for start in range.clone().step_by(CHUNK_BYTES as usize) {
        let mut chunk = vec![0; (range.end - start).min(CHUNK_BYTES) as usize];
        from.read_exact_at(&mut chunk, start).and_then(|()| to.write_all(&chunk))?;
    }
    Ok(())
}

/// Holes and hard links take no room in the run, but would in the store.
fn check_size(sizes: impl Iterator<Item = u64>, limits: &Limits) -> Result<(), Failure> {
    match sizes.fold(0, u64::saturating_add) > limits.run_write_bytes.as_u64() {
        true => Err(limits::exceeded("bytes written")),
        false => Ok(()),
    }
}

pub enum Output {
    Open(File),
    /// Where its copy is in the pack.
    Packed(Range<u64>),
}

/// A run's record and its files, with nobody left to change them.
pub struct Outputs {
    /// The `Record`, as a document.
    pub record: OwnedFd,
    /// In the record's order.
    pub files: Vec<Output>,
    pub pack: File,
}

impl Outputs {
    pub fn check(self, _: AllExited, limits: &Limits) -> Result<Self, Failure> {
        let sizes = self.files.iter().map(|output| match output {
            Output::Open(file) => file.metadata().map(|it| it.len()),
            Output::Packed(range) => Ok(range.end - range.start),
        });
        check_size(sizes.collect::<io::Result<Vec<_>>>()?.into_iter(), limits).map(|()| self)
    }

    /// One of [`Self::files`], as a file of its own.
    pub fn file(&self, output: &Output) -> io::Result<File> {
        match output {
            Output::Open(file) => file.try_clone(),
            Output::Packed(range) => {
                let mut file = memory_file()?;
                append(&self.pack, range.clone(), &file).and_then(|()| file.rewind()).map(|()| file)
            }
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
