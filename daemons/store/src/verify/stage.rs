//! The folder that holds one run's inputs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::Context;
use shippy_daemon::layout;
use shippy_messages::sandbox::path_in_run;
use shippy_unit::{FileName, Input, Place, Root};

use super::Setback;
use crate::blobs;
use crate::queue::JobId;

/// Dropping it removes the folder.
pub struct Stage {
    name: FileName,
    path: PathBuf,
    pub links: Vec<Place>,
}

/// Removes the stages of runs that a stop or a crash interrupted.
pub fn clear() -> anyhow::Result<()> {
    let clear = || fs::read_dir(layout::STAGE)?.try_for_each(|old| fs::remove_dir_all(old?.path()));
    clear().context("cannot clear the staging area")
}

impl Stage {
    pub(super) fn new(job: JobId, tree: &BTreeMap<Place, Input>) -> Result<Self, Setback> {
        let name: FileName = format!("{:?}-{}", job.kind, job.sequence).parse()?;
        let links = tree.iter().filter(|(_, input)| matches!(input, Input::Link(_)));
        let links = links.map(|(place, _)| place.clone()).collect();
        let stage = Self { path: Path::new(layout::STAGE).join(&name), name, links };
        fs::create_dir(&stage.path).context("cannot make a stage")?;
        for root in Root::BUILD.into_iter().filter(|root| root.is_supplied()) {
            fs::create_dir(stage.path.join(root.name())).context("cannot make a stage")?;
        }
        // No link is followed: every entry's parent is a folder of the tree, made earlier by this
        // loop, and each call below fails if its last name exists already.
        for (place, input) in tree.iter().filter(|(place, _)| !place.path.is_empty()) {
            let place = place.to_string();
            put(&stage.path.join(&place), input).map_err(|error| {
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

fn put(path: &Path, input: &Input) -> io::Result<()> {
    match input {
        Input::Folder => fs::create_dir(path),
        Input::Unread => File::create_new(path)?.set_modified(blobs::modified()),
        Input::UnreadLink => std::os::unix::fs::symlink(path.file_name().unwrap_or_default(), path),
        Input::Link(text) => std::os::unix::fs::symlink(text.expand(path_in_run), path),
        Input::File(blob) => fs::hard_link(blobs::with_mode(*blob)?, path),
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.path) {
            log::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}
