//! Running a claim against the box's version of what it was built from.
//!
//! Keys chain through dependencies' bytes. Where the public result for a unit is not what its
//! claimant made, other clients will hold the public one, so that is what its dependents must be
//! built on to be of use to them.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use shippy_ipc::principal::PrincipalId;
use shippy_unit::{EntryKind, Inputs, Offer, Place, Read, Readings, Recipe, RecipeFields};
use shippy_unit::{Root, UnitResult, Value};

use crate::catalog::SystemImage;
use crate::catalog::index::entry::Entry;
use crate::catalog::index::substitutes::{self, Artifact, Substitute};
use crate::catalog::index::{Snapshot, results};
use crate::error::RunError;

/// A claim's unit, as the box runs it.
pub(super) struct ClaimRun {
    pub recipe: Recipe,
    pub inputs: Inputs,
    /// Its key and manifest, if the run reads what the claim says.
    pub expected: Entry,
    /// Whether that key has a result already.
    pub is_public: bool,
}

pub(super) fn prepare(
    snapshot: &Snapshot,
    image: &SystemImage,
    principal: PrincipalId,
    claim: &Offer,
    inputs: &Inputs,
) -> Result<ClaimRun, RunError> {
    let mut wanted: BTreeMap<Substitute, BTreeSet<&Place>> = BTreeMap::new();
    for (place, blob) in inputs.files().filter(|(place, _)| place.root == Root::Target) {
        let claimed = Artifact::new(place, blob.digest);
        if let Some(substitute) = substitutes::find(snapshot, principal, claimed)? {
            wanted.entry(substitute).or_default().insert(place);
        }
    }
    let mut replacements = Replacements::default();
    for (substitute, places) in wanted {
        // If the substitute has been evicted, the claimed bytes are used, and the key covers them.
        let Some(public) = results::public(snapshot, substitute.key, image)? else { continue };
        replacements.add(&places, &substitute, &public);
        if replacements.values.len() > Offer::MAX_INPUTS {
            return Err(RunError::Failed("the box's versions of its inputs are too many".into()));
        }
    }

    let mut offer = replacements.apply(claim)?;
    offer.readings = offer.readings.confirmed();
    let expected = Entry::new(&offer.recipe, &offer.readings, &UnitResult::default())?;
    // A claim without the preloads is from the first release, whose results may no longer be served.
    let is_public = offer.readings.0.contains_key(&Read::Preloads)
        && results::fetch_public(snapshot, expected.key(), image)?.is_some();
    // The run gets all of a replaced folder: the box's files may name others than the claim's did.
    // Going through `inputs` again holds them to the same rules as a client's.
    let replaced = replacements.values.into_iter();
    offer.readings.0.extend(replaced.map(|(place, value)| (Read::Path(place), value)));
    Ok(ClaimRun { inputs: offer.inputs()?, recipe: offer.recipe, expected, is_public })
}

/// What the target directory holds in place of the claimant's files.
#[derive(Default)]
struct Replacements {
    values: BTreeMap<Place, Value>,
    /// Folders that hold nothing but what is in `values`.
    folders: HashSet<Place>,
}

impl Replacements {
    fn add(&mut self, inputs: &BTreeSet<&Place>, substitute: &Substitute, public: &UnitResult) {
        let folder = &substitute.folder;
        let files = public.files.iter().map(|(path, blob)| (folder.join(path), Value::File(*blob)));
        if substitute.owns_folder {
            let folders = public.folders.iter().map(|path| (folder.join(path), Value::Folder));
            self.values.extend(files.chain(folders));
            self.folders.insert(folder.clone());
        } else {
            self.values.extend(files.filter(|(place, _)| inputs.contains(place)));
        }
    }

    /// The claim's recipe and readings, as a client that holds the public results would have them.
    fn apply(&self, claim: &Offer) -> Result<Offer, RunError> {
        let mut fields = RecipeFields::from(claim.recipe.clone());
        for (place, blob) in &mut fields.inputs {
            if let Some(Value::File(replacement)) = self.values.get(place) {
                *blob = *replacement;
            }
        }
        let readings = claim.readings.0.iter().map(|(read, claimed)| {
            (read.clone(), self.value_of(read).unwrap_or_else(|| claimed.clone()))
        });
        let readings = Readings(readings.collect());
        let (result, locations) = (claim.result.clone(), claim.locations.clone());
        Ok(Offer { recipe: fields.try_into()?, readings, result, locations, platform: None })
    }

    /// What this read finds, if it looks at something replaced.
    fn value_of(&self, read: &Read) -> Option<Value> {
        let is_inside = |place: &Place| place.ancestors().any(|up| self.folders.contains(&up));
        match read {
            _ if self.values.is_empty() && self.folders.is_empty() => None,
            Read::Path(place) if self.values.contains_key(place) => self.values.get(place).cloned(),
            Read::Listing(place)
                if self.folders.contains(place)
                    || self.values.get(place) == Some(&Value::Folder) =>
            {
                Some(self.listing(place))
            }
            Read::Path(place) | Read::Listing(place) => is_inside(place).then_some(Value::Absent),
            _ => None,
        }
    }

    fn listing(&self, folder: &Place) -> Value {
        let from_here = self.values.range(folder..);
        let near = from_here
            .take_while(|(place, _)| place.path.as_str().starts_with(folder.path.as_str()));
        let entries = near.filter(|(place, _)| place.parent().as_ref() == Some(folder));
        let entries = entries.filter_map(|(place, value)| {
            let kind = if *value == Value::Folder { EntryKind::Folder } else { EntryKind::File };
            Some((place.path.name().parse().ok()?, kind))
        });
        Value::Listing(entries.collect())
    }
}
