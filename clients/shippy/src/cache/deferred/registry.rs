//! The agent's record of the files that hits have left out.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use shippy_api::http::UnitKey;
use shippy_unit::{Blob, RelativePath};

use crate::cache::materialize::{Placement, Selection};
use crate::{local::Store, remote::protocol::Demand};

#[derive(Default)]
pub struct Deferred(Mutex<State>);

#[derive(Default)]
struct State {
    /// By the real path of a compilation's file, or of a script's `OUT_DIR`.
    missing: BTreeMap<PathBuf, Piece>,
    /// Every path that has been in `missing`.
    ever: HashSet<PathBuf>,
    /// Each library's direct dependencies, by its path without the extension.
    dependencies: HashMap<PathBuf, Vec<PathBuf>>,
    /// How long the deferred units took to run.
    run_time: Duration,
}

/// Files that are restored together: one of a compilation's, or all of a script's.
#[derive(Clone)]
pub struct Piece {
    path: PathBuf,
    pub unit: UnitKey,
    pub(super) placement: Arc<Placement>,
    selection: Selection,
}

impl Piece {
    pub fn blobs(&self) -> impl Iterator<Item = (&RelativePath, &Blob)> {
        self.placement.result.files.iter().filter(|(path, _)| self.selection.contains(path))
    }
}

impl State {
    /// The piece that makes `path` or a folder on the way to it, and the path from its unit's folder.
    fn holder(&self, path: &Path) -> Option<(&Piece, RelativePath)> {
        let (top, piece) = path.ancestors().find_map(|it| self.missing.get_key_value(it))?;
        if let Selection::Only(name) = &piece.selection {
            return Some((piece, name.clone())).filter(|_| top == path);
        }
        let inner = path.strip_prefix(top).ok()?;
        let first: RelativePath = inner.iter().next()?.to_str()?.parse().ok()?;
        // A path that cannot be spelled here, as with `..`, needs its first folder all the same.
        let whole = inner.to_str().and_then(|it| it.parse().ok()).unwrap_or_default();
        piece.placement.makes(&first).then_some((piece, whole))
    }

    /// These files, and the libraries that rustc may load along with them.
    fn with_dependencies(&self, inputs: &[PathBuf]) -> Vec<&Piece> {
        let has = |path: &PathBuf, extension| path.extension().is_some_and(|it| it == extension);
        // Cargo names metadata if that is all that a compilation needs of its dependencies.
        let needs_code =
            inputs.iter().any(|it| has(it, "rlib")) || !inputs.iter().any(|it| has(it, "rmeta"));
        let extensions =
            if needs_code { &["rmeta", "rlib", "so", ""][..] } else { &["rmeta", "so", ""] };
        let (mut pending, mut seen, mut found) =
            (Vec::from_iter(inputs), HashSet::new(), Vec::new());
        while let Some(input) = pending.pop() {
            let stem = input.with_extension("");
            if seen.insert(stem.clone()) {
                let forms = extensions.iter().map(|it| stem.with_extension(it));
                found.extend(forms.chain([input.clone()]).filter_map(|it| self.missing.get(&it)));
                pending.extend(self.dependencies.get(&stem).into_iter().flatten());
            }
        }
        found
    }
}

impl Deferred {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add_dependencies(&self, library: PathBuf, dependencies: Vec<PathBuf>) {
        self.state().dependencies.insert(library, dependencies);
    }

    /// `folder` is the real path of the unit's output folder.
    pub(super) fn add(&self, folder: &Path, unit: UnitKey, placement: Arc<Placement>) {
        let parts = match placement.owns_folder {
            true => vec![(folder.to_owned(), Selection::All)],
            false => Vec::from_iter(
                (placement.result.files.keys())
                    .map(|it| (folder.join(it), Selection::Only(it.clone()))),
            ),
        };
        let mut state = self.state();
        state.run_time += Duration::from_millis(placement.result.milliseconds.into());
        for (path, selection) in parts {
            state.ever.insert(path.clone());
            state.missing.insert(
                path.clone(),
                Piece { path, unit, placement: placement.clone(), selection },
            );
        }
    }

    pub(super) fn was_deferred(&self, path: &Path) -> bool {
        self.state().ever.contains(path)
    }

    pub(super) fn holder(&self, path: &Path) -> Option<(Arc<Placement>, RelativePath)> {
        self.state().holder(path).map(|(piece, inner)| (piece.placement.clone(), inner))
    }

    /// About how long this machine would take to run the deferred units.
    pub fn time_to_run(&self) -> Duration {
        self.state().run_time / crate::process::cores()
    }

    /// The pieces that are still missing for a demand.
    pub fn select(&self, demand: &Demand) -> Vec<Piece> {
        let state = self.state();
        let all = state.missing.values();
        let holder = |path| state.holder(path).map(|(piece, _)| piece);
        let found: Vec<_> = match demand {
            Demand::Everything => all.collect(),
            Demand::ScriptOutputs => all.filter(|it| it.placement.owns_folder).collect(),
            Demand::WithDependencies(inputs) => state.with_dependencies(inputs),
            Demand::Path(path) => holder(path).into_iter().collect(),
            Demand::Listing(folder) => {
                let is_entry = |it: &&Piece| {
                    it.path == *folder
                        || !it.placement.owns_folder && it.path.parent() == Some(folder)
                };
                let below = state.missing.range(folder.clone()..).map(|(_, piece)| piece);
                let below = below.take_while(|it| it.path.starts_with(folder));
                below.filter(is_entry).chain(holder(folder)).collect()
            }
        };
        let mut seen = HashSet::new();
        found.into_iter().filter(|it| seen.insert(&it.path)).cloned().collect()
    }

    /// Restores pieces whose blobs are in the local store. False if one has been evicted since.
    pub fn place(&self, store: &Store, pieces: &[Piece]) -> Result<bool> {
        for piece in pieces {
            if !piece.blobs().all(|(_, blob)| store.holds_intact(*blob))
                || !piece.placement.place(store, &piece.selection)?
            {
                return Ok(false);
            }
            self.state().missing.remove(&piece.path);
        }
        Ok(true)
    }
}
