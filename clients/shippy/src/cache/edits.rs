//! Keeps a checkout's own edits from costing it hits.
//!
//! An edited crate is compiled incrementally, so its bytes are nobody else's, and neither are those of all
//! that is built on it. Cargo would find it fresh for good. So its dep-info also names a *trigger*: git's log
//! of `HEAD`, or without git a file that the agent touches when the box has something new. When that changes,
//! cargo calls shippy again, and a clean result takes the edit's place if there is one by then.
//!
//! Before an edit's outputs are replaced they are stored, so that going back to a branch compiles nothing.
//! That needs an observed run. Where that would slow editing down, only the first edit after the trigger
//! changes gets one.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, ensure};
use futures_util::stream::{self, StreamExt};
use serde::de::IgnoredAny;
use shippy_api::http::{Candidate, Candidates};
use shippy_record::{Edit, ObservingCost, with_prerequisite};
use shippy_unit::{Digest, Hint, RelativePath, Root, UnitKind};

use super::{Context, Unit};
use crate::local::{EditRecord, Folder, Origin, Stamp, touch};
use crate::{git, logging::OrLog, remote::Remote};

/// In the target directory. Cargo removes some outputs before it calls shippy, so a subfolder for each unit
/// has hard links to those of its last edit.
const FOLDER: &str = "shippy-edits";
/// The trigger of a checkout without git, in that folder.
const OWN_TRIGGER: &str = "trigger";
/// Observing is cheap if it takes no longer than this, or than this part of the edit's time.
const MAX_CHEAP_TIME: Duration = Duration::from_millis(70);
const MAX_CHEAP_PART: f64 = 0.03;
const TIME_PER_EVENT: Duration = Duration::from_micros(30);
const MAX_PARALLEL_LOOKUPS: usize = 16;

/// Where one unit's edits are tracked.
pub struct Edits<'a> {
    cx: &'a Context<'a>,
    unit: &'a Unit,
    record: PathBuf,
    trigger: PathBuf,
    has_git: bool,
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|it| it.modified()).ok()
}

/// Cargo dates the metadata of a check once the unit has ended. No tool edits metadata in place.
fn stamp(name: &RelativePath, file: &fs::Metadata) -> Result<Stamp> {
    let modified = if name.name().ends_with(".rmeta") { None } else { Some(file.modified()?) };
    Ok((file.ino(), file.len(), modified))
}

fn is_cheap(ObservingCost { events, elapsed }: ObservingCost) -> bool {
    TIME_PER_EVENT.mul_f64(events as f64) <= MAX_CHEAP_TIME.max(elapsed.mul_f64(MAX_CHEAP_PART))
}

fn hints<M>(candidates: &[Candidate<M>]) -> Vec<Hint> {
    candidates.iter().flat_map(|it| &it.hints).copied().collect()
}

impl<'a> Edits<'a> {
    /// `None` for a unit that cargo does not compile incrementally.
    pub fn of(cx: &'a Context, unit: &'a Unit) -> Option<Self> {
        (unit.recipe.kind() == UnitKind::Compile && unit.incremental.is_some()).then_some(())?;
        let top = unit.layout.real(Root::Source).and_then(git::work_tree);
        let log = top.map(|top| git::state_folder(top).join("logs/HEAD"));
        let log = log.filter(|it| it.to_str().is_some() && it.is_file());
        let has_git = log.is_some();
        let workspace = cx.session.workspace.as_deref().filter(|_| !has_git);
        let trigger =
            log.unwrap_or_else(|| unit.path(&Root::Target.into()).join(FOLDER).join(OWN_TRIGGER));
        Some(Self {
            cx,
            unit,
            record: cx.store.edit_path(workspace, &unit.dep_info()?),
            trigger,
            has_git,
        })
    }

    /// Stores the last edit's outputs, which are about to be replaced. While `HEAD` stays where it is, one
    /// edit follows another, and that is not worth the time.
    pub fn store_last(&self) {
        let Some(mut record) = self.cx.store.edit(&self.record) else { return };
        if self.has_git && record.trigger_time == modified(&self.trigger) {
            return;
        }
        if let Some((edit, stamps)) = record.unstored.take() {
            self.store(&record, edit, &stamps).or_log("did not store the last edit");
            self.cx.store.put_edit(&self.record, &record);
            self.drop_kept();
        }
    }

    pub fn is_worth_observing(&self) -> bool {
        self.cx.store.edit(&self.record).is_none_or(|last| {
            !last.is_costly_to_observe || last.trigger_time != modified(&self.trigger)
        })
    }

    /// The folder with the links to the last edit's outputs, and its path. No symlink leads there.
    fn kept(&self) -> Result<(Folder, PathBuf)> {
        let name = Digest::of_value("edit", self.unit.recipe.outputs()).to_string();
        let (target, path) = (self.unit.target()?, format!("{FOLDER}/{name:.16}").parse()?);
        target.make(&FOLDER.parse()?).and_then(|()| target.make(&path))?;
        Ok((target.open(&path)?, self.unit.path(&Root::Target.into()).join(path)))
    }

    fn drop_kept(&self) {
        self.kept()
            .and_then(|(folder, _)| Ok(folder.empty()?))
            .or_log("cannot remove an edit's outputs");
    }

    fn store(&self, record: &EditRecord, mut edit: Edit, stamps: &[Stamp]) -> Result<()> {
        let (store, (_, folder)) = (&self.cx.store, self.kept()?);
        for (name, expected) in edit.outputs.into_iter().zip(stamps) {
            let path = folder.join(&name);
            let file = path.symlink_metadata()?;
            ensure!(
                file.is_file() && stamp(&name, &file)? == *expected,
                "its outputs have changed"
            );
            edit.result.files.insert(name, store.memo.blob(&path, &file)?);
        }
        store.ingest(&folder, &edit.result)?;
        store.insert_parts(record.recipe, edit.key, edit.manifest, &edit.result, Origin::Here)
    }

    /// For an edit that has just been compiled. `edit` is `None` if it cannot be stored, and `cost` if it
    /// was not observed.
    pub fn note_run(
        &self,
        mut edit: Option<Edit>,
        cost: Option<ObservingCost>,
        candidates: &[Candidate],
    ) -> Result<()> {
        self.make_trigger()?;
        let dep_info = self.unit.dep_info().context("it has no dep-info")?;
        fs::write(&dep_info, with_prerequisite(&fs::read_to_string(&dep_info)?, &self.trigger))?;
        if let Some(text) = edit.as_mut().and_then(|it| it.result.dep_info.as_mut()) {
            text.0 = with_prerequisite(&text.0, &self.trigger);
        }
        let folder = self.unit.path(&self.unit.recipe.outputs().folder);
        let (kept, aside) = self.kept()?;
        kept.empty()?;
        let unstored = edit.map(|edit| {
            let stamps = edit.outputs.iter().map(|name| {
                fs::hard_link(folder.join(name), aside.join(name))?;
                stamp(name, &aside.join(name).symlink_metadata()?)
            });
            stamps.collect::<Result<_>>().map(|stamps| (edit, stamps))
        });
        let unstored = unstored.and_then(|it| it.or_log("cannot keep an edit's outputs"));
        self.put(unstored, !cost.is_some_and(is_cheap), candidates);
        Ok(())
    }

    /// For an earlier edit that has been restored.
    pub fn note_hit(&self, candidates: &[Candidate]) {
        self.make_trigger().or_log("cannot make the trigger for edits");
        self.drop_kept();
        self.put(None, false, candidates);
    }

    /// For a unit that has a clean result now.
    pub fn forget(&self) {
        if self.record.exists() {
            self.drop_kept();
            self.cx.store.remove_edit(&self.record).or_log("cannot forget an edit");
        }
    }

    fn put(
        &self,
        unstored: Option<(Edit, Vec<Stamp>)>,
        is_costly_to_observe: bool,
        candidates: &[Candidate],
    ) {
        let (trigger, trigger_time) = (self.trigger.clone(), modified(&self.trigger));
        let record = EditRecord {
            recipe: self.unit.id,
            hints: hints(candidates),
            trigger,
            trigger_time,
            is_costly_to_observe,
            unstored,
        };
        self.cx.store.put_edit(&self.record, &record);
    }

    /// A new trigger is older than every unit.
    fn make_trigger(&self) -> Result<()> {
        if !self.trigger.exists() {
            self.kept()?;
            let date = |file: &mut File| {
                file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1))
            };
            self.unit.target()?.open(&FOLDER.parse()?)?.write(OWN_TRIGGER, false, date)?;
        }
        Ok(())
    }
}

/// For a workspace without git: touches the trigger of its edits if the box has a new result for one of them.
pub async fn trigger_if_built_elsewhere(remote: &Remote, workspace: &Path) {
    let check = async |path: PathBuf| {
        let mut record = remote.store.edit(&path)?;
        let Some(trigger) = File::options().write(true).open(&record.trigger).ok() else {
            // Its target directory has been removed.
            return remote.store.remove_edit(&path).or_log("cannot forget an edit");
        };
        let answer = remote.lookup(record.recipe).await?;
        let Candidates::<IgnoredAny> { candidates } = serde_json::from_str(answer.get()).ok()?;
        let now = hints(&candidates);
        now.iter().find(|hint| !record.hints.contains(hint))?;
        record.hints = now;
        remote.store.put_edit(&path, &record);
        touch(&trigger).or_log("cannot touch the trigger for edits")
    };
    stream::iter(remote.store.edits_in(workspace))
        .map(check)
        .buffer_unordered(MAX_PARALLEL_LOOKUPS)
        .count()
        .await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_edit_is_observed_unless_it_is_quick_and_makes_many_calls() {
        let cheap = |events, seconds| {
            is_cheap(ObservingCost { events, elapsed: Duration::from_secs(seconds) })
        };
        assert_eq!([cheap(1000, 0), cheap(5000, 1), cheap(5000, 10)], [true, false, true]);
    }
}
