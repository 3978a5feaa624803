//! What the processes that stand in for rustdoc tell one another about a site, in files under a lock.

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Mode, Statx, StatxFlags, statx};
use serde::{Deserialize, Serialize};

use super::{Member, ledger::Ledger};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// Every crate so far has hit, and some are not in the folder.
    Waiting,
    /// Every crate so far has hit, and the folder has their stored site.
    Restored,
    /// rustdoc runs in the folder.
    Running,
    /// Likewise, and one of the runs has no key.
    Unstorable,
    /// The folder had files before the build, or is not one that can be replaced.
    Edited,
}

#[derive(Serialize, Deserialize)]
struct State {
    folder: PathBuf,
    phase: Phase,
}

pub struct Progress {
    state: State,
    state_file: PathBuf,
    /// One line for each crate. This is the file that is locked.
    members: File,
    members_file: PathBuf,
}

/// Pages are made beside the folder, so they must be able to move in, and must get the group that they would there.
fn is_empty_and_replaceable(folder: &Path) -> bool {
    let status = |path: &Path| {
        statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)
            .ok()
    };
    let place = |it: Statx| {
        let group =
            Mode::from_raw_mode(it.stx_mode.into()).contains(Mode::SGID).then_some(it.stx_gid);
        (it.stx_mnt_id, it.stx_dev_major, it.stx_dev_minor, group)
    };
    !folder.is_symlink()
        && status(folder).map(place) == status(&folder.join("..")).map(place)
        && folder.read_dir().is_ok_and(|mut entries| entries.next().is_none())
}

impl Progress {
    /// `site` is the documentation's folder, if this may be the first to come.
    pub fn open(own: &Path, site: Option<&Path>) -> Result<Self> {
        // Only the last name is made, so that a parent which has been removed stays so.
        fs::create_dir(own).or_else(|error| if own.is_dir() { Ok(()) } else { Err(error) })?;
        let (state_file, members_file) = (own.join("state"), own.join("members"));
        let members = File::options().create(true).append(true).open(&members_file)?;
        members.lock()?;
        if state_file.exists() {
            let state = serde_json::from_slice(&fs::read(&state_file)?)?;
            return Ok(Self { state, state_file, members, members_file });
        }
        let folder = site.context("a site's state is lost")?;
        let phase = if is_empty_and_replaceable(folder) { Phase::Waiting } else { Phase::Edited };
        let state = State { folder: folder.into(), phase };
        let mut progress = Self { state, state_file, members, members_file };
        progress.enter(phase).map(|()| progress)
    }

    pub fn ledger(&self) -> Ledger<'_> {
        Ledger { folder: &self.state.folder, file: self.state_file.with_file_name("ledger") }
    }

    pub fn phase(&self) -> Phase {
        self.state.phase
    }

    pub fn enter(&mut self, phase: Phase) -> Result<()> {
        self.state.phase = phase;
        Ok(fs::write(&self.state_file, serde_json::to_vec(&self.state)?)?)
    }

    pub fn add(&mut self, member: &Member) -> Result<()> {
        Ok(self.members.write_all((serde_json::to_string(member)? + "\n").as_bytes())?)
    }

    /// In the order in which they were added.
    pub fn members(&self) -> Result<Vec<Member>> {
        let lines =
            serde_json::Deserializer::from_reader(BufReader::new(File::open(&self.members_file)?));
        Ok(lines.into_iter().collect::<Result<_, _>>()?)
    }
}
