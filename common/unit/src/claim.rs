//! Offers: a result with what is needed to key it and to rerun it. An untrusted principal's is a claim.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Blob, BlobId, EntryKind, Invalid, Key, Place, Read, Readings, Recipe, Root, Rooted};
use crate::{Locations, UnitKind, UnitResult, Unopened, Value, invalid, rust_src, variables};

/// What a client sends the box after a run. The box computes the key from it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Offer {
    pub recipe: Recipe,
    pub readings: Readings,
    pub result: UnitResult,
    /// The paths that the result is bound to, if the box is to run it there.
    #[serde(default, skip_serializing_if = "Locations::is_empty")]
    pub locations: Locations,
    /// Its sender's. It only chooses among the box's runners.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<crate::Platform>,
}

/// One entry of the tree that a run is given.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    File(Blob),
    /// A file that was only passed to stat. It is staged as zeroes of the same size.
    Unopened(Unopened),
    Folder,
    /// A symlink with this text, to be expanded with the sandbox's own paths.
    Link(Rooted),
    /// A file that was only listed, or that caused `ENOTDIR`. It is staged empty.
    Unread,
    /// A symlink that was listed but never followed. It is staged pointing to itself.
    UnreadLink,
}

/// All that a client supplies to a run besides its recipe.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inputs {
    /// Every entry's parent is present as a directory, and sorts before it. All are under supplied roots.
    pub tree: BTreeMap<Place, Input>,
    /// Variables beyond cargo's.
    pub variables: BTreeMap<String, Rooted>,
    #[serde(default, skip_serializing_if = "Locations::is_empty")]
    pub locations: Locations,
    /// Whether the run must find its toolchain without `rust-src`, as its sender did.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hides_rust_src: bool,
}

impl Offer {
    /// The most entries in a run's tree of inputs.
    pub const MAX_INPUTS: usize = 100_000;

    pub fn key(&self) -> Key {
        Key::new(self.recipe.digest(), &self.readings)
    }

    /// The inputs for rerunning this unit, or why it cannot be rerun on the box.
    pub fn inputs(&self) -> Result<Inputs, Invalid> {
        self.result.fits(self.recipe.outputs())?;
        if let Some(reason) = self.result.private_reason() {
            return invalid!("the unit cannot be shared: {reason}");
        }
        let mut inputs = Inputs::new(&self.recipe, &self.readings)?;
        if !self.locations.is_empty() {
            if !inputs.can_move(&self.recipe) || !self.locations.match_with(&self.readings) {
                return invalid!("the unit cannot be run at those paths");
            }
            self.locations.mount_points().try_for_each(|it| inputs.add(&it, Input::Folder))?;
            inputs.locations = self.locations.clone();
        }
        Ok(inputs)
    }

    /// The places in the target directory where this unit's files go.
    pub fn outputs(&self) -> impl Iterator<Item = (Place, Blob)> {
        self.result
            .files
            .iter()
            .map(|(path, blob)| (self.recipe.outputs().folder.join(path), *blob))
    }
}

impl Inputs {
    /// The inputs that these readings declare, or why they cannot be staged on the box.
    pub fn new(recipe: &Recipe, readings: &Readings) -> Result<Self, Invalid> {
        if let Some(reason) = readings.private_reason() {
            return invalid!("the unit cannot be shared: {reason}");
        }
        let mut inputs = Self::files_of(recipe, readings)?;
        inputs.hides_rust_src = readings.0.iter().any(|(read, value)| {
            *value == Value::Absent && read.place().is_some_and(rust_src::shows_if_installed)
        });
        for (read, value) in &readings.0 {
            let (Read::Variable(name), Value::Text(text)) = (read, value) else { continue };
            if recipe.covers_variable(name)
                || variables::is_machine_specific(name)
                || text.0.contains('\0')
            {
                return invalid!("the variable {name:?} cannot be given to a run");
            }
            inputs.variables.insert(name.clone(), text.clone());
        }
        Ok(inputs)
    }

    /// Whether the box can run this at its sender's paths. It makes no second run there, which a script
    /// would need, and a staged link names the sandbox's usual paths.
    pub fn can_move(&self, recipe: &Recipe) -> bool {
        let names_a_root =
            |input: &Input| matches!(input, Input::Link(text) if text.contains_root());
        recipe.kind() != UnitKind::Script && !self.tree.values().any(names_a_root)
    }

    /// Only the file tree, without the check for private inputs. The key determines the tree, so a run that
    /// is staged from it can learn nothing that the key omits.
    pub fn files_of(recipe: &Recipe, readings: &Readings) -> Result<Self, Invalid> {
        let mut inputs = Self::default();
        inputs.add(&recipe.directory, Input::Folder)?;
        inputs.add(&recipe.outputs().folder, Input::Folder)?;
        for (read, value) in &readings.0 {
            inputs.declare(read, value)?;
        }
        for (place, blob) in &recipe.inputs {
            // The recipe's path may go through a symlink. The readings already have it and its target.
            let is_link = |place: Place| matches!(inputs.tree.get(&place), Some(Input::Link(_)));
            if !is_link(place.clone()) && !place.ancestors().any(is_link) {
                inputs.add(place, Input::File(*blob))?;
            }
        }
        // A script's output directory starts empty, and no input may occupy a compiler's output path.
        match inputs.tree.keys().find(|place| recipe.outputs().holds(place)) {
            Some(place) => invalid!("{:?} is an input where an output goes", place.to_string()),
            None => Ok(inputs),
        }
    }

    fn declare(&mut self, read: &Read, value: &Value) -> Result<(), Invalid> {
        match (read, value) {
            _ if read.place().is_some_and(|place| !place.root.is_supplied()) => Ok(()),
            (Read::Path(place), Value::File(blob)) => self.add(place, Input::File(*blob)),
            (Read::Status(place), Value::Unopened(file))
                if file.bytes <= Self::MAX_UNOPENED_BYTES =>
            {
                match self.tree.get(place) {
                    Some(Input::File(_)) => Ok(()),
                    _ => self.add(place, Input::Unopened(*file)),
                }
            }
            (Read::Path(place) | Read::Status(place), Value::Folder) => {
                self.add(place, Input::Folder)
            }
            (Read::Path(place) | Read::Status(place), Value::BehindAFile) => {
                let file = place.parent().unwrap_or(place.clone());
                match self.tree.get(&file) {
                    Some(Input::File(_) | Input::Unopened(_)) => Ok(()),
                    _ => self.add(&file, Input::Unread),
                }
            }
            (Read::Path(place), Value::Link(text)) => self.add(place, Input::Link(text.clone())),
            (Read::Listing(place), Value::Listing(entries)) => {
                self.add(place, Input::Folder)?;
                entries.iter().try_for_each(|(name, kind)| {
                    let entry = place.join(&name.clone().into());
                    match kind {
                        _ if self.tree.contains_key(&entry) => Ok(()),
                        EntryKind::Folder => self.add(&entry, Input::Folder),
                        EntryKind::Link => self.add(&entry, Input::UnreadLink),
                        EntryKind::File | EntryKind::Other => self.add(&entry, Input::Unread),
                    }
                })
            }
            (Read::Path(_) | Read::Status(_) | Read::Listing(_), Value::Absent)
            | (Read::Variable(_), Value::Absent | Value::Text(_) | Value::Opaque(_))
            | (
                Read::Linker(_) | Read::Runtime(_) | Read::ReadOnly(_) | Read::WritablePackage(_),
                Value::Absent | Value::Provided,
            ) => Ok(()),
            (Read::Program(_) | Read::Library(_) | Read::Location(_) | Read::Processor, _)
            | (Read::Above(_) | Read::AboveTarget(_) | Read::Preloads | Read::Names(_), _)
            | (Read::Environment | Read::Suspect(_) | Read::Incremental, _)
            | (Read::Volatile(_) | Read::Unneeded(_) | Read::Surrounding(_), _)
            | (Read::Refused(_) | Read::Circumstances | Read::Modified(_) | Read::Clock, _) => {
                Ok(())
            }
            _ => invalid!("{:?} cannot have that value", read.to_string()),
        }
    }

    fn add(&mut self, place: &Place, input: Input) -> Result<(), Invalid> {
        let is_root = place.path.is_empty();
        match self.tree.get(place) {
            Some(known) if *known == input => return Ok(()),
            None if !is_root || input == Input::Folder => {}
            // A more precise entry replaces a placeholder.
            Some(Input::Unread) if matches!(input, Input::File(_) | Input::Unopened(_)) => {}
            Some(Input::Unopened(_)) if matches!(input, Input::File(_)) => {}
            _ => return invalid!("{:?} is declared as two different things", place.to_string()),
        }
        if self.tree.len() >= Offer::MAX_INPUTS
            || place.path.as_str().split('/').count() > Self::MAX_DEPTH
        {
            return invalid!(
                "a run has over {} inputs, or one over {} deep",
                Offer::MAX_INPUTS,
                Self::MAX_DEPTH
            );
        }
        self.tree.insert(place.clone(), input);
        place.parent().map_or(Ok(()), |parent| self.add(&parent, Input::Folder))
    }

    const MAX_DEPTH: usize = 64;
    /// The limit on an [`Input::Unopened`]. Every common file system supports a sparse file this large.
    const MAX_UNOPENED_BYTES: u64 = 1 << 40;

    /// The distinct blobs in the tree.
    pub fn blobs(&self) -> Vec<BlobId> {
        Vec::from_iter(BTreeSet::from_iter(self.files().map(|(_, blob)| blob.digest)))
    }

    pub fn files(&self) -> impl Iterator<Item = (&Place, Blob)> {
        self.tree.iter().filter_map(|(place, input)| match input {
            Input::File(blob) => Some((place, *blob)),
            _ => None,
        })
    }

    /// The digests of the files that other units made.
    pub fn built(&self) -> impl Iterator<Item = BlobId> {
        self.files().filter(|(place, _)| place.root == Root::Target).map(|(_, blob)| blob.digest)
    }
}
