//! The folder that holds one run's inputs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use shippy_daemon::layout;
use shippy_messages::sandbox::path_in_run;
use shippy_unit::{Blob, FileName, Input, Place, Root};

use crate::Setback;

/// Dropping it removes the folder.
pub struct Stage {
    name: FileName,
    path: PathBuf,
}

/// The time of every input. Runs must learn nothing from when a file was stored.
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
        file_of: impl Fn(Blob) -> io::Result<PathBuf>,
    ) -> Result<Self, Setback> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let name: FileName = format!("run-{}", COUNT.fetch_add(1, Ordering::Relaxed)).parse()?;
        let stage = Self { path: Path::new(layout::STAGE).join(&name), name };
        fs::create_dir(&stage.path).context("cannot make a stage")?;
        for root in Root::BUILD.into_iter().filter(|root| root.is_supplied()) {
            fs::create_dir(stage.path.join(root.name())).context("cannot make a stage")?;
        }
        // No link is followed: every entry's parent is a folder of the tree, made earlier by this
        // loop, and each call below fails if its last name exists already.
        for (place, input) in tree.iter().filter(|(place, _)| !place.path.is_empty()) {
            let is_folder = |up: Place| up.path.is_empty() || tree.get(&up) == Some(&Input::Folder);
            let (is_sound, place) = (
                place.root.is_supplied() && place.parent().is_some_and(is_folder),
                place.to_string(),
            );
            if !is_sound {
                return Err(Setback::Failed(format!("{place:?} is in no folder of the run's")));
            }
            put(&stage.path.join(&place), input, &file_of).map_err(|error| {
                let reason = format!("cannot stage {place:?}: {error}");
                match error.kind() {
                    // It was evicted this very moment, and the next try will find that out.
                    ErrorKind::NotFound if matches!(input, Input::File(_)) => {
                        Setback::Unavailable(anyhow::Error::msg(reason))
                    }
                    ErrorKind::InvalidFilename
                    | ErrorKind::InvalidInput
                    | ErrorKind::NotFound
                    | ErrorKind::TooManyLinks => Setback::Failed(reason),
                    _ => Setback::Unavailable(anyhow::Error::msg(reason)),
                }
            })?;
        }
        Ok(stage)
    }

    pub fn name(&self) -> &FileName {
        &self.name
    }
}

fn put(
    path: &Path,
    input: &Input,
    file_of: impl Fn(Blob) -> io::Result<PathBuf>,
) -> io::Result<()> {
    match input {
        Input::Folder => fs::create_dir(path),
        Input::Unread => File::create_new(path)?.set_modified(modified()),
        Input::UnreadLink => std::os::unix::fs::symlink(path.file_name().unwrap_or_default(), path),
        Input::Link(text) => std::os::unix::fs::symlink(text.expand(path_in_run), path),
        Input::File(blob) => fs::hard_link(file_of(*blob)?, path),
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.path) {
            log::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}
