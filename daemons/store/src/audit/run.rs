//! A run on its way to being published: its record, then a [`CheckedRun`], then a [`VerifiedRun`].
//!
//! `F` is an output file. This layer never looks into one.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use shippy_ipc::principal::PrincipalId;
use shippy_ipc::records::Producer;
use shippy_unit::{BlobId, ImageId, Input, Inputs, Key, Recipe, Record};

use super::{Runner, RunnerId, rules};

/// What came of giving a recipe to one runner.
pub enum Attempt<F> {
    Succeeded(Box<CheckedRun<F>>),
    /// The recipe gave nothing to publish.
    Failed(String),
    /// The run did not read these variables, and must be repeated without them.
    UnreadVariables(BTreeSet<String>),
    /// The worker died, stalled or could not carry out the run.
    Lost(String),
    /// The worker had gone before it was sent the run.
    Undelivered,
    /// The worker is stopping.
    GivenBack,
}

/// One runner's run that kept all the [`rules`], with its output files.
pub struct CheckedRun<F> {
    recipe: Recipe,
    record: Record,
    files: Vec<F>,
    image: ImageId,
    key: Key,
    /// See [`rules::cannot_vary`].
    pub(super) cannot_vary: bool,
}

impl<F> Attempt<F> {
    /// Holds a finished run to the rules. `outputs` are the files that its runner handed over, and its claim's.
    pub fn check(
        (recipe, inputs): (&Recipe, &Inputs),
        record: Record,
        mut outputs: HashMap<BlobId, F>,
        image: ImageId,
    ) -> Self {
        let unread = rules::unread(&inputs.variables, &record.readings);
        if !unread.is_empty() {
            return Self::UnreadVariables(unread);
        }
        let links = inputs.tree.iter().filter(|(_, input)| matches!(input, Input::Link(_)));
        if let Err(invalid) =
            rules::may_publish(recipe, links.map(|(place, _)| place), &inputs.locations, &record)
        {
            return Self::Failed(invalid.0);
        }
        // Naming a blob is not enough: a worker could make another's private one public.
        let named = BTreeSet::from_iter(record.result.files.values().map(|blob| blob.digest));
        let Some(files) = named.iter().map(|blob| outputs.remove(blob)).collect() else {
            return Self::Lost("it did not send an output".into());
        };
        let key = Key::new(recipe.digest(), &record.readings);
        let (cannot_vary, recipe) = (rules::cannot_vary(recipe, inputs, &record), recipe.clone());
        Self::Succeeded(Box::new(CheckedRun { recipe, record, files, image, key, cannot_vary }))
    }
}

impl<F> CheckedRun<F> {
    /// Whether two runs read the same and made the same. What a test prints has times in it.
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        self.key == other.key
            && (self.recipe.policy().only_passes
                || self.record.result.agrees_with(&other.record.result))
    }
}

/// A run whose runners' word is enough to publish it. Only an [`Audit`](super::Audit) makes one.
pub struct VerifiedRun<F> {
    pub(super) run: Box<CheckedRun<F>>,
    pub(super) runner: Arc<Runner>,
    pub(super) seconded_by: Option<Arc<Runner>>,
}

impl<F> VerifiedRun<F> {
    pub fn recipe(&self) -> &Recipe {
        &self.run.recipe
    }

    pub fn record(&self) -> &Record {
        &self.run.record
    }

    pub fn image(&self) -> ImageId {
        self.run.image
    }

    /// The workers on whose word the run rests.
    pub fn workers(&self) -> impl Iterator<Item = PrincipalId> {
        [&self.runner].into_iter().chain(&self.seconded_by).filter_map(|it| it.id.party())
    }

    /// Who made the run, and who seconded it.
    pub fn makers(&self) -> (Producer, Option<Producer>) {
        let maker = |runner: &Arc<Runner>| match runner.id {
            RunnerId::Box => Producer::Box {},
            RunnerId::Worker(..) => Producer::Worker { name: runner.name.clone() },
        };
        (maker(&self.runner), self.seconded_by.as_ref().map(maker))
    }

    pub fn into_files(self) -> Vec<F> {
        self.run.files
    }
}
