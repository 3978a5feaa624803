//! Which public result takes the place of a claim's files when the box runs the claim's dependents.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use shippy_ipc::principal::PrincipalId;
use shippy_unit::{BlobId, Digest, Inputs, Key, Offer, Place, Root, UnitResult};

use super::{Change, SUBSTITUTES, View};

/// Certain content at a certain place: what one unit makes and another reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Artifact(Digest);

impl Artifact {
    pub fn new(place: &Place, content: BlobId) -> Self {
        Self(Digest::of_value("artifact 1", &(place, content)))
    }

    pub fn made_by(offer: &Offer) -> Vec<Self> {
        offer.outputs().map(|(place, blob)| Self::new(&place, blob.digest)).collect()
    }

    pub fn needed_by(inputs: &Inputs) -> Vec<Self> {
        let built = inputs.files().filter(|(place, _)| place.root == Root::Target);
        built.map(|(place, blob)| Self::new(place, blob.digest)).collect()
    }
}

/// A public result whose files differ from those of a claim for the same unit.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Substitute {
    pub key: Key,
    /// The unit's output folder.
    pub folder: Place,
    /// A script owns its whole folder. A compilation shares one.
    pub owns_folder: bool,
}

impl Substitute {
    /// `None` if the `public` result under `key` has the same files as the claim.
    pub fn if_needed(claim: &Offer, key: Key, public: &UnitResult) -> Option<Self> {
        let same = claim.result.files == public.files && claim.result.folders == public.folders;
        let folder = claim.recipe.outputs().folder.clone();
        (!same).then(|| Self { key, folder, owns_folder: claim.recipe.policy().owns_output_folder })
    }
}

pub fn find(view: &impl View, of: PrincipalId, claimed: Artifact) -> Result<Option<Substitute>> {
    view.json(SUBSTITUTES, (of.0, &claimed.0.0))
}

impl Change {
    pub(super) fn set_substitute(
        &self,
        of: PrincipalId,
        claimed: &[Artifact],
        to: Option<&Substitute>,
    ) -> Result<()> {
        let json = to.map(serde_json::to_vec).transpose()?;
        let mut table = self.transaction.open_table(SUBSTITUTES)?;
        for Artifact(name) in claimed {
            match &json {
                Some(json) => table.insert((of.0, &name.0), json.as_slice())?,
                None => table.remove((of.0, &name.0))?,
            };
        }
        Ok(())
    }
}
