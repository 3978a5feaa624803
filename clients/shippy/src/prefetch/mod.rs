//! Fetching ahead, so that a build from the box costs a few round trips and not three for each unit.
//!
//! A build leaves a plan on the box, and the next with the same lock file and flags downloads by it. A
//! plan is never believed: each wrapper still computes its own key.

mod buffer;
mod name;
mod seals;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use shippy_api::http::{KeepPlan, UnitKey};
use shippy_unit::RecipeId;
use tokio::task::{JoinHandle, spawn_blocking, spawn_local};

use crate::logging::OrLog;
use crate::remote::Remote;
use crate::remote::protocol::{PlanUnit, Prefetched, Toolchain};
use buffer::PrefetchBuffer;
pub use name::PlanInputs;
use seals::Seals;

pub struct Prefetcher {
    remote: Rc<Remote>,
    inputs: PlanInputs,
    /// The toolchain of the build's first unit.
    toolchain: OnceCell<Toolchain>,
    /// The steps of the box's plan that hold here.
    opened: tokio::sync::OnceCell<Vec<UnitKey>>,
    /// Kept from opening the plan, so that writing the next one reuses the values that were read.
    seals: Cell<Option<Seals>>,
    buffer: PrefetchBuffer,
    fetching: OnceCell<JoinHandle<()>>,
    /// This build's units, by when they started.
    units: RefCell<BTreeMap<usize, PlanUnit>>,
}

impl Prefetcher {
    pub fn new(remote: Rc<Remote>, inputs: PlanInputs) -> Self {
        Self {
            remote,
            inputs,
            toolchain: OnceCell::new(),
            opened: tokio::sync::OnceCell::new(),
            seals: Cell::new(None),
            buffer: PrefetchBuffer::default(),
            fetching: OnceCell::new(),
            units: RefCell::default(),
        }
    }

    pub fn note_toolchain(&self, toolchain: Toolchain) {
        let _ = self.toolchain.set(toolchain);
    }

    pub fn note_unit(&self, started: usize, unit: PlanUnit) {
        self.units.borrow_mut().insert(started, unit);
    }

    /// The result that the plan has for a recipe, once its blobs are in the local store. The
    /// first call starts the fetching.
    pub async fn take(self: &Rc<Self>, recipe: RecipeId) -> Option<Prefetched> {
        self.fetching.get_or_init(|| {
            let this = self.clone();
            spawn_local(async move {
                let mut wanted = this.opened().await.to_vec();
                wanted.retain(|unit| !this.remote.store.has_result(unit.key));
                this.buffer.fill(&wanted, &this.remote).await;
            })
        });
        self.buffer.take(recipe).await
    }

    async fn opened(&self) -> &[UnitKey] {
        self.opened.get_or_init(async || self.open().await.unwrap_or_default()).await
    }

    async fn open(&self) -> Option<Vec<UnitKey>> {
        let store = self.remote.store.reopen().or_log("cannot prefetch")?;
        let mut seals =
            Seals::new(&self.inputs, self.toolchain.get()?, store).or_log("cannot prefetch")??;
        let plan = self.remote.find_plan(seals.name).await.unwrap_or_default();
        let opening = spawn_blocking(move || (seals.open(&plan), seals));
        let (opened, seals) = opening.await.or_log("cannot open the plan")?;
        log::debug!("{} steps of the box's plan hold here", opened.len());
        self.seals.set(Some(seals));
        Some(opened)
    }

    pub fn stop_fetching(&self) {
        self.fetching.get().into_iter().for_each(JoinHandle::abort);
    }

    /// Uploads this build's plan, if it would serve better than the one that the box has.
    pub async fn upload_plan(&self) -> Option<()> {
        let marks = self.remote.store.marks().or_log("cannot open the marks")?;
        let units = self.units.take().into_values().filter(|unit| marks.has(unit.shared));
        let units = Vec::from_iter(units);
        // Following a plan takes as many round trips as one unit does.
        if units.len() < 2 || !units.iter().any(|it| it.is_new) || self.remote.is_unwritable() {
            return None;
        }
        let known: HashSet<_> = self.opened().await.iter().map(|unit| unit.key.hint()).collect();
        let mut seals = self.seals.take()?;
        let written =
            spawn_blocking(move || KeepPlan { plan: seals.write(&units), name: seals.name });
        let written = written.await.or_log("cannot write the plan")?;
        // A build that found most units fresh has seen only a part of the graph.
        let steps = &written.plan.steps;
        if 2 * steps.len() > known.len().max(2) && steps.iter().any(|it| !known.contains(&it.hint))
        {
            self.remote.keep_plan(&written).await;
        }
        Some(())
    }
}
