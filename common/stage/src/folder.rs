//! The folder that holds one run's inputs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use shippy_daemon::layout;
use shippy_ipc::sandbox::path_in_run;
use shippy_unit::{Blob, FileName, Input, Place, Root};

use crate::RunError;

/// A folder in the staging area with one run's inputs. Dropping this removes it.
pub struct Stage {
    name: FileName,
    path: PathBuf,
}

/// A file with a blob's content and mode, open for reading from its start.
pub struct StoredFile {
    pub file: File,
    /// Where it was found. By now that may name another file, or none.
    pub path: PathBuf,
}

impl StoredFile {
    pub fn open(path: PathBuf) -> io::Result<Self> {
        File::open(&path).map(|file| Self { file, path })
    }

    /// Makes a hard link to this very file. False, with nothing made, if it has lost its name.
    fn link(&self, to: &Path) -> io::Result<bool> {
        match fs::hard_link(&self.path, to) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
            Ok(()) if to.symlink_metadata()?.ino() == self.file.metadata()?.ino() => Ok(true),
            Ok(()) => fs::remove_file(to).map(|()| false),
        }
    }
}

/// How much of a run's inputs is copied. The rest are read-only hard links, as compiled Rust always is.
const MAX_COPIED_BYTES: u64 = 256 << 20;

/// The modification time of every stored file. Runs must learn nothing from when a file was stored.
pub fn modified() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000)
}

/// Removes the stages of runs that a stop or a crash interrupted.
pub fn clear() -> anyhow::Result<()> {
    let clear = || fs::read_dir(layout::STAGE)?.try_for_each(|old| fs::remove_dir_all(old?.path()));
    clear().context("cannot clear the staging area")
}

impl Stage {
    /// `file_of` gives a file with a blob's content and mode, on the same file system.
    pub fn new(
        tree: &BTreeMap<Place, Input>,
        file_of: impl Fn(Blob) -> io::Result<StoredFile>,
    ) -> Result<Self, RunError> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let name: FileName = format!("run-{}", COUNT.fetch_add(1, Ordering::Relaxed)).parse()?;
        let stage = Self { path: Path::new(layout::STAGE).join(&name), name };
        fs::create_dir(&stage.path).context("cannot make a stage")?;
        for root in Root::BUILD.into_iter().filter(|root| root.is_supplied()) {
            fs::create_dir(stage.path.join(root.name())).context("cannot make a stage")?;
        }
        // No link is followed: every entry's parent is a folder of the tree, made earlier by this
        // loop, and each call below fails if its last name exists already.
        let mut copy_budget = MAX_COPIED_BYTES;
        for (rank, (place, input)) in (0..).zip(tree.iter().filter(|(it, _)| !it.path.is_empty())) {
            // Each source is newer than the last. A second run has them the other way round.
            let age = Duration::from_secs(if place.root == Root::Target { 0 } else { rank });
            let time = (!place.is_compiled()).then(|| modified() + age);
            let is_folder = |up: Place| up.path.is_empty() || tree.get(&up) == Some(&Input::Folder);
            let has_parent = place.root.is_supplied() && place.parent().is_some_and(is_folder);
            let place = place.to_string();
            if !has_parent {
                return Err(RunError::Failed(format!("{place:?} is in no folder of the run's")));
            }
            create_input(&stage.path.join(&place), input, &file_of, time, &mut copy_budget)
                .map_err(|error| {
                    let reason = format!("cannot stage {place:?}: {error}");
                    match error.kind() {
                        // The blob has just been evicted, which the next attempt will find out.
                        ErrorKind::NotFound if matches!(input, Input::File(_)) => {
                            RunError::Unavailable(anyhow::Error::msg(reason))
                        }
                        ErrorKind::InvalidFilename
                        | ErrorKind::InvalidInput
                        | ErrorKind::NotFound
                        | ErrorKind::TooManyLinks => RunError::Failed(reason),
                        _ => RunError::Unavailable(anyhow::Error::msg(reason)),
                    }
                })?;
        }
        Ok(stage)
    }

    pub fn name(&self) -> &FileName {
        &self.name
    }
}

/// Creates one input. A file is a hard link, unless it needs its own `time` and fits `copy_budget`.
fn create_input(
    path: &Path,
    input: &Input,
    file_of: impl Fn(Blob) -> io::Result<StoredFile>,
    time: Option<SystemTime>,
    copy_budget: &mut u64,
) -> io::Result<()> {
    let create =
        |executable, time: Option<SystemTime>, fill: &dyn Fn(&mut File) -> io::Result<()>| {
            let mode = if executable { 0o755 } else { 0o644 };
            let mut file = File::options().write(true).create_new(true).mode(mode).open(path)?;
            fill(&mut file).and_then(|()| file.set_modified(time.unwrap_or_else(modified)))
        };
    match input {
        Input::Folder => fs::create_dir(path),
        Input::Unread => create(false, time, &|_| Ok(())),
        Input::Unopened(file) => create(file.executable, time, &|new| new.set_len(file.bytes)),
        Input::UnreadLink => std::os::unix::fs::symlink(path.file_name().unwrap_or_default(), path),
        Input::Link(text) => std::os::unix::fs::symlink(text.expand(path_in_run), path),
        Input::File(blob) => {
            let stored = file_of(*blob)?;
            let metadata = stored.file.metadata()?;
            let copy = |new: &mut File| io::copy(&mut &stored.file, new).map(drop);
            match copy_budget.checked_sub(metadata.len()).filter(|_| time.is_some()) {
                Some(left) => {
                    *copy_budget = left;
                    create(blob.executable, time, &copy)
                }
                None if stored.link(path)? => Ok(()),
                // This copy has the time and mode that the link would have had.
                None => create(blob.executable, None, &|new| {
                    copy(new).and_then(|()| new.set_permissions(metadata.permissions()))
                }),
            }
        }
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.path) {
            log::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use shippy_unit::BlobId;

    use super::*;

    #[test]
    fn an_input_is_the_file_that_was_opened_whatever_becomes_of_its_name() {
        let blob = Blob { digest: BlobId::of_bytes(b"content"), executable: false };
        for (is_replaced, time) in [(false, None), (true, None), (true, Some(modified()))] {
            let folder = tempfile::tempdir().unwrap();
            let [name, staged] = ["stored", "staged"].map(|it| folder.path().join(it));
            let file_of = |_| {
                fs::write(&name, "content")?;
                let stored = StoredFile::open(name.clone());
                fs::remove_file(&name)?;
                if is_replaced {
                    fs::write(&name, "packed")?;
                }
                stored
            };
            create_input(&staged, &Input::File(blob), file_of, time, &mut 100).unwrap();
            assert_eq!(fs::read(&staged).unwrap(), b"content");
            assert_eq!(staged.metadata().unwrap().modified().unwrap(), modified());
        }
    }
}
