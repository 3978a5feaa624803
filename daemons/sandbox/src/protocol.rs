//! What the helper and a run's first process say to each other, over a socket for that run alone.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use shippy_daemon::layout;
use shippy_ipc::sandbox::{Job, Reply, path_in_run};
use shippy_unit::{Locations, Place, Recipe, Root, Rooted, UnitKind};

/// The largest `Job`, [`RunSpec`] or `Record`.
pub const MAX_DOCUMENT_BYTES: usize = 64 << 20;

/// What to run. It travels as a document. Its paths start from the state directory.
#[derive(Serialize, Deserialize)]
pub struct RunSpec {
    pub recipe: Recipe,
    pub variables: BTreeMap<String, Rooted>,
    pub stage: PathBuf,
    pub toolchain: PathBuf,
    pub locations: Locations,
    pub hides_rust_src: bool,
}

impl RunSpec {
    pub fn path_of_root(&self, root: Root) -> String {
        self.locations.of(root).unwrap_or_else(|| path_in_run(root))
    }

    /// A place's path inside the run.
    pub fn path(&self, place: &Place) -> String {
        format!("{}/{}", self.path_of_root(place.root), place.path)
    }

    /// The package's folder, if the run may make scratch files in it.
    pub fn scratch_package(&self) -> Option<&Place> {
        Some(&self.recipe.directory)
            .filter(|it| self.recipe.kind() == UnitKind::Script && it.root != Root::Target)
    }
}

impl From<Job> for RunSpec {
    fn from(Job { recipe, variables, stage, locations, hides_rust_src }: Job) -> Self {
        let toolchain = Path::new(layout::TOOLCHAINS).join(recipe.toolchain.to_string());
        Self {
            recipe,
            variables,
            stage: Path::new(layout::STAGE).join(stage),
            toolchain,
            locations,
            hides_rust_src,
        }
    }
}

/// How far a first process has come. It reports each step in this order, or reports a [`Failure`]
/// and exits.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// With its pidfd. It now waits for its [`RunSpec`].
    Born,
    /// No client code has run yet.
    Confined,
    /// With the `Record`, as a document.
    Recorded,
    /// With the next few of the record's files, until each has been sent.
    Opened,
}

pub type Report = Result<Step, Failure>;

/// Why a run gave no result.
#[derive(Debug, Serialize, Deserialize)]
pub enum Failure {
    /// Running it again would not help.
    OfRecipe(String),
    OfMachine(String),
}

impl Failure {
    /// A reason can quote a run's output, and must fit a datagram even if all of it is escaped.
    const MAX_CHARS: usize = 4000;

    pub fn of_recipe(reason: impl ToString) -> Self {
        Self::OfRecipe(Self::printable(&reason.to_string()))
    }

    pub fn reason(&self) -> &str {
        let (Self::OfRecipe(reason) | Self::OfMachine(reason)) = self;
        reason
    }

    fn printable(reason: &str) -> String {
        let in_ijson = |character: &char| !shippy_wire::ijson::is_noncharacter(*character);
        reason.chars().filter(in_ijson).take(Self::MAX_CHARS).collect()
    }
}

/// An error is the machine's unless it is known to be the recipe's.
impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::OfMachine(Self::printable(&format!("{:#}", error.into())))
    }
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::OfRecipe(reason) => Self::Failed { reason },
            Failure::OfMachine(reason) => Self::Unavailable { reason },
        }
    }
}
