//! Caches a build's documentation as a whole: see [`shippy_unit::Site`].
//!
//! A crate that hits only replays its messages, and *waits*. When the crates so far are those of a stored site,
//! that site is restored. At the first miss the waiting crates are run after all, and so is every later one.
//! The site is stored when the build ends.
//!
//! A waiting crate has no `index.html`, so cargo finds it stale if the build is killed. That is why pages
//! are made elsewhere, and enter the folder only when all are there.

mod ledger;
mod member;
mod order;
mod progress;
mod sources;
mod whole;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use shippy_unit::Digest;

use super::Context;
use crate::local::{Store, touch};
use crate::remote::Link;
use crate::session::{Documenting, Session};
pub use member::Member;
use progress::{Phase, Progress};
pub use sources::plain_rustdoc;

/// One folder of documentation in one build. It is locked until it is dropped.
pub struct Site<'a> {
    options: &'a Documenting,
    progress: Progress,
}

impl<'a> Site<'a> {
    pub fn open(options: &'a Documenting, folder: &Path) -> Result<Self> {
        let name = Digest::of_bytes(folder.as_os_str().as_encoded_bytes()).to_string();
        Ok(Self { options, progress: Progress::open(&options.progress.join(name), Some(folder))? })
    }

    /// Every site of a build that has ended.
    pub fn all(options: &'a Documenting) -> Result<Vec<Self>> {
        let open = |path: PathBuf| Ok(Self { options, progress: Progress::open(&path, None)? });
        options.progress.read_dir()?.map(|entry| open(entry?.path())).collect()
    }

    /// Whether the folder was empty before this build. If not, nothing in it is cached.
    pub fn is_new(&self) -> bool {
        self.progress.phase() != Phase::Edited
    }

    /// Whether a crate that hits need not run.
    pub fn is_waiting(&self) -> bool {
        matches!(self.progress.phase(), Phase::Waiting | Phase::Restored)
    }

    pub fn add_hit(&mut self, cx: &Context, member: &Member) -> Result<()> {
        self.progress.add(member)?;
        self.progress.enter(Phase::Waiting)?;
        // Cargo documents one of the workspace's crates last, and then looks for its pages.
        if member.is_in_workspace() {
            self.try_restoring(cx)?;
        }
        Ok(())
    }

    /// Brings the folder up to date, so that rustdoc can add to it.
    pub fn prepare_for_run(&mut self, session: &Session, link: &Link) -> Result<()> {
        match self.progress.phase() {
            Phase::Waiting => {
                let members = self.members()?;
                if !members.is_empty() {
                    self.replace_pages(&members, |new| {
                        order::run_all(&members, new, self.options.jobs)
                    })?;
                    link.ran_after_all(members.iter().map(|it| it.report_id).collect());
                }
                let store = Store::open(&session.store)?;
                let is_sound = members.iter().all(|it| it.is_unchanged(&store));
                self.progress.enter(if is_sound { Phase::Running } else { Phase::Unstorable })
            }
            Phase::Restored => self.progress.enter(Phase::Running),
            Phase::Running | Phase::Unstorable | Phase::Edited => Ok(()),
        }
    }

    /// Takes a crate that has run, and has made `pages`. `None` is one that the site cannot be stored with.
    pub fn add_run(&mut self, member: Option<&Member>, pages: &[PathBuf]) -> Result<()> {
        match member {
            Some(member) => {
                self.progress.ledger().add(pages).and_then(|()| self.progress.add(member))
            }
            None => self.progress.enter(Phase::Unstorable),
        }
    }

    /// For the end of a build. Returns whether cargo has ended without the pages.
    pub fn finish(mut self, cx: &Context) -> Result<bool> {
        let is_late = self.progress.phase() == Phase::Waiting;
        if is_late && !self.try_restoring(cx)? {
            self.prepare_for_run(cx.session, cx.link)?;
        }
        if self.progress.phase() == Phase::Running {
            whole::store(cx, &self.members()?, self.options, &self.progress.ledger());
        }
        Ok(is_late)
    }

    /// With one job, cargo's order decides which links a page has. Otherwise it is chance, and is left out.
    fn members(&self) -> Result<Vec<Member>> {
        let members = self.progress.members()?;
        Ok(if self.options.jobs == 1 { members } else { order::dependencies_first(members) })
    }

    fn try_restoring(&mut self, cx: &Context) -> Result<bool> {
        let members = self.members()?;
        let Some(archive) = whole::look_up(cx, &members, self.options) else { return Ok(false) };
        self.replace_pages(&members, |new| {
            Ok(shippy_blobs::folder_archive::unpack(&archive, new)?)
        })?;
        self.progress.enter(Phase::Restored).map(|()| true)
    }

    fn replace_pages(
        &self,
        members: &[Member],
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let ledger = self.progress.ledger();
        let new = ledger.folder.with_extension("shippy-new");
        let clear = || if new.exists() { shippy_record::remove_tree(&new) } else { Ok(()) };
        clear().and_then(|()| fs::create_dir(&new))?;
        let crates = Vec::from_iter(members.iter().map(Member::crate_name));
        let replace = || {
            fill(&new)?;
            // Cargo finds a crate stale if its page is older than that of one of its dependencies.
            for page in crates.iter().map(|it| new.join(it).join("index.html")) {
                let file = File::options().write(true).open(&page);
                file.and_then(|it| touch(&it))
                    .with_context(|| format!("cannot date {}", page.display()))?;
            }
            ledger.replace(&new, &crates)
        };
        let replaced = replace();
        clear()?;
        replaced
    }
}
