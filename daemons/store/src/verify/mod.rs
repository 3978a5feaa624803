//! Running a recipe, for a claim or for a client that waits, and publishing what a runner makes of it.

mod archives;
mod attempt;
mod claims;
mod rules;
mod stand_ins;
mod trial;
mod verdict;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use shippy_daemon::layout;
use shippy_messages::principal::Caller;
use shippy_unit::{Digest, Inputs, Invalid, Key, Recipe};

pub use claims::{attend, restore_queue};
pub use stand_ins::StandIn;
pub use trial::Upheld;
pub use verdict::{MOST_REASON_BYTES, describe};

use crate::Store;
use crate::fleet::Seat;
use crate::index::results::Warrant;
use crate::queue::{Class, JobId};
use attempt::Task;
use trial::Trial;

/// How long a runner may take over a run, beyond the run's own limit.
pub const GRACE: Duration = Duration::from_secs(300);

/// A job that has been started.
pub struct Turn {
    pub job: JobId,
    /// As the queue knew it.
    pub class: Class,
    pub seat: Option<Seat>,
}

/// Why a job led to no public result.
pub enum Setback {
    /// Trying again would not help.
    Failed(String),
    /// The runners that could take it have gone.
    NoRunner(Class),
    /// The box's own trouble.
    Unavailable(anyhow::Error),
}

impl From<anyhow::Error> for Setback {
    fn from(error: anyhow::Error) -> Self {
        Self::Unavailable(error)
    }
}

impl From<Invalid> for Setback {
    fn from(why: Invalid) -> Self {
        Self::Failed(why.0)
    }
}

fn has_toolchain(digest: Digest) -> bool {
    Path::new(layout::TOOLCHAINS).join(digest.to_string()).is_dir()
}

pub fn class(asked_by: &Caller, recipe: &Recipe) -> Class {
    Class {
        holder: asked_by.holder().into(),
        toolchain: Some(recipe.toolchain).filter(|it| has_toolchain(*it)),
    }
}

/// Why the box does not run a recipe, if it does not.
pub fn check_runnable(recipe: &Recipe) -> Result<(), Invalid> {
    rules::may_run(recipe)?;
    match has_toolchain(recipe.toolchain) {
        true => Ok(()),
        false => Err(Invalid(format!("its toolchain {} is not installed", recipe.toolchain))),
    }
}

/// Runs a recipe on inputs to which `asked_by` has just been seen to have a right.
pub async fn run(
    store: &Arc<Store>,
    turn: Turn,
    asked_by: &Caller,
    recipe: &Recipe,
    inputs: Inputs,
) -> Result<Upheld, Setback> {
    check_runnable(recipe)?;
    Trial::new(Task { store, asked_by, recipe, inputs }, turn).decide().await
}

pub async fn publish(store: &Store, run: Upheld) -> Result<Key, Setback> {
    let (key, image) = (run.key(), store.image.current());
    let published = store.index.write(move |change| change.publish(Warrant::Run(run), image));
    published.await?.map(|()| key).map_err(|refusal| Setback::Failed(refusal.msg))
}
