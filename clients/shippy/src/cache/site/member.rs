//! One crate of a site, with all that another process needs to run rustdoc for it.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};
use shippy_inputs::{BuildContext, Environment, Layout};
use shippy_record::Remap;
use shippy_unit::{Digest, Key, Read, Readings, Recipe, Root, Value};

use crate::cache::{Hit, Stored, Unit};
use crate::{cargo::RUSTDOC, cargo::library_stem, local::Store};

#[derive(Serialize, Deserialize)]
pub struct Member {
    pub(super) recipe: Recipe,
    pub(super) key: Key,
    pub(super) readings: Readings,
    pub(super) roots: Vec<(Root, PathBuf)>,
    pub(super) rustc: PathBuf,
    pub(super) box_id: Option<Digest>,
    pub(super) milliseconds: u32,
    /// How the report knows its unit.
    pub(super) report_id: Digest,
    variables: BTreeMap<String, String>,
    /// No later than its inputs were read for the key.
    keyed_at: SystemTime,
}

impl Member {
    /// `None` if the key does not say all that a run depends on, or has a secret.
    pub fn new(
        unit: &Unit,
        stored: &Stored,
        report_id: Digest,
        keyed_at: SystemTime,
    ) -> Option<Self> {
        let readings = &stored.record.readings;
        (!readings.needs_second_run() && !readings.0.contains_key(&Read::Environment))
            .then_some(())?;
        Some(Self {
            recipe: unit.recipe.clone(),
            key: stored.key,
            readings: readings.clone(),
            roots: unit.roots(),
            rustc: unit.rustc.clone(),
            box_id: unit.box_id,
            milliseconds: stored.record.result.milliseconds,
            report_id,
            variables: unit.keyed_environment(readings)?,
            keyed_at,
        })
    }

    pub fn of_hit(unit: &Unit, hit: &Hit, report_id: Digest, keyed_at: SystemTime) -> Option<Self> {
        Self::new(unit, &hit.stored, report_id, keyed_at)
    }

    pub(super) fn is_in_workspace(&self) -> bool {
        self.recipe.directory.root == Root::Source && self.recipe.source_name.is_none()
    }

    pub(super) fn source_root(&self) -> Option<&Path> {
        self.roots.iter().find(|(root, _)| *root == Root::Source).map(|(_, path)| &**path)
    }

    pub(super) fn crate_name(&self) -> &str {
        let arguments = self.recipe.compiler_arguments();
        arguments.and_then(|it| it.only("--crate-name").ok()).unwrap_or_default()
    }

    /// The crate names of its direct dependencies.
    pub(super) fn dependencies(&self) -> impl Iterator<Item = &str> {
        let files = self.recipe.inputs.keys().filter(|it| it.root == Root::Target);
        let stems = files.filter_map(|it| library_stem(it.path.name().strip_prefix("lib")?));
        stems.map(|stem| stem.rsplit_once('-').map_or(stem, |(name, _)| name))
    }

    pub(super) fn environment(&self) -> Environment {
        self.variables.iter().map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// Runs rustdoc with another output folder. Its messages have been replayed already.
    pub(super) fn run_in(&self, folder: &Path) -> Result<()> {
        let layout = Layout::new(self.roots.clone())?;
        let arguments = self.recipe.compiler_arguments().context("it does not run rustdoc")?;
        // As cargo does, for an earlier crate of the same name.
        let own = folder.join(self.crate_name());
        if own.exists() {
            shippy_record::remove_tree(&own)?;
        }
        let mut rustdoc = Command::new(self.rustc.with_file_name(RUSTDOC));
        rustdoc.args(arguments.without(|it| it.option == "-o").map(|it| layout.expand(it)));
        rustdoc.arg("-o").arg(folder).env_clear().envs(&self.variables);
        rustdoc.current_dir(layout.path(&self.recipe.directory).context("it has no folder")?);
        let names = Remap::new(&self.recipe, &layout).for_rustdoc();
        let _library = super::sources::lead_to_sources(&mut rustdoc, &names)?;
        let status =
            rustdoc.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
        ensure!(status.success(), "rustdoc failed for {} with {status}", self.crate_name());
        Ok(())
    }

    /// Whether its inputs have stayed as the key has them, so that an unobserved run has read just those.
    pub(super) fn is_unchanged(&self, store: &Store) -> bool {
        let Ok(layout) = &Layout::new(self.roots.clone()) else { return false };
        let (environment, base) = (&self.environment(), self.recipe.directory.root);
        let here = BuildContext { layout, environment, files: &store.memo, base };
        let is_older = |path: PathBuf| {
            let changed = |it: std::fs::Metadata| {
                Duration::new(it.ctime().unsigned_abs(), it.ctime_nsec() as u32)
            };
            path.metadata().is_ok_and(|it| SystemTime::UNIX_EPOCH + changed(it) <= self.keyed_at)
        };
        let opened = self.readings.0.iter().filter(|(_, value)| matches!(value, Value::File(_)));
        // Storing a library links it, which changes its ctime.
        let sources =
            opened.filter_map(|(read, _)| read.place()).filter(|it| it.root != Root::Target);
        here.readings(&self.readings.manifest()).is_ok_and(|now| now == self.readings)
            && sources.filter_map(|it| layout.path(it)).all(is_older)
    }
}
