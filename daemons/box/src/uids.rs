//! The uids that daemons run as. No account is made for them.

use std::ops::Range;

use anyhow::{Context, ensure};
use nix::unistd::{Gid, Group, Uid, User, geteuid};
use serde::{Deserialize, Serialize};
use shippy_daemon::Daemon;

/// Above what `useradd` hands out, between the ranges that systemd uses, and low enough to exist in
/// a container.
const UNALLOCATED: Range<u32> = 60708..61184;

/// The daemons' uids. Each separate uid has a group of the same number.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Uids {
    /// The broker is root, and the others have these. A worker has the store's.
    Separate {
        frontend: u32,
        store: u32,
        sandbox: u32,
        overflow: u32,
        /// This and the next are 0 in a record of the first release, until [`Self::complete`].
        #[serde(default)]
        signin: u32,
        #[serde(default)]
        directory: u32,
    },
    /// Every daemon runs as the account that started the box.
    Shared,
}

impl Uids {
    /// Picks free uids at random, so that two boxes on a machine are unlikely to share any.
    pub fn choose() -> anyhow::Result<Self> {
        if !geteuid().is_root() {
            return Ok(Self::Shared);
        }
        Self::Separate { frontend: 0, store: 0, sandbox: 0, overflow: 0, signin: 0, directory: 0 }
            .complete()
    }

    fn ids(&mut self) -> Vec<&mut u32> {
        match self {
            Self::Separate { frontend, store, sandbox, overflow, signin, directory } => {
                vec![frontend, store, sandbox, overflow, signin, directory]
            }
            Self::Shared => Vec::new(),
        }
    }

    /// Gives a uid to each daemon that has none yet.
    pub fn complete(mut self) -> anyhow::Result<Self> {
        let taken = Vec::from_iter(self.ids().into_iter().map(|it| *it));
        let mut candidates: Vec<u32> = UNALLOCATED.collect();
        fastrand::shuffle(&mut candidates);
        let mut free = candidates.into_iter().filter(|id| !taken.contains(id) && is_free(*id));
        for id in self.ids().into_iter().filter(|it| **it == 0) {
            *id = free.next().with_context(|| format!("no uid in {UNALLOCATED:?} is free"))?;
        }
        Ok(self)
    }

    /// Checks uids that an earlier start chose.
    pub fn confirm(mut self) -> anyhow::Result<Self> {
        ensure!(
            self.are_separate() == geteuid().is_root(),
            "a box that root made can only be started by root, and one that another account made \
             only by that account"
        );
        for &mut id in self.ids() {
            ensure!(is_free(id), "a daemon's id {id} now belongs to an account or a group");
        }
        Ok(self)
    }

    pub fn are_separate(self) -> bool {
        matches!(self, Self::Separate { .. })
    }

    pub fn of(self, daemon: Daemon) -> u32 {
        match (self, daemon) {
            (Self::Shared, _) | (_, Daemon::Broker) => geteuid().as_raw(),
            (Self::Separate { frontend, .. }, Daemon::Frontend) => frontend,
            (Self::Separate { store, .. }, Daemon::Store | Daemon::Worker) => store,
            (Self::Separate { overflow, .. }, Daemon::Overflow) => overflow,
            (Self::Separate { sandbox, .. }, Daemon::Sandbox) => sandbox,
            (Self::Separate { signin, .. }, Daemon::Signin) => signin,
            (Self::Separate { directory, .. }, Daemon::Directory) => directory,
        }
    }

    /// Gives `path` to one daemon's uid and another's group, following no link.
    pub fn chown(self, path: &std::path::Path, owner: Daemon, group: Daemon) -> anyhow::Result<()> {
        if !self.are_separate() {
            return Ok(());
        }
        let uid = self.of(owner);
        std::os::unix::fs::lchown(path, Some(uid), Some(self.of(group)))
            .with_context(|| format!("cannot give {} to uid {uid}", path.display()))
    }
}

fn is_free(id: u32) -> bool {
    !matches!(User::from_uid(Uid::from_raw(id)), Ok(Some(_)))
        && !matches!(Group::from_gid(Gid::from_raw(id)), Ok(Some(_)))
}
