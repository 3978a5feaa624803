//! Fetching ahead, so that a build from the box costs a few round trips and not three for each unit.
//!
//! A build leaves a plan on the box, and the next with the same flags and a similar lock file downloads
//! by it. A plan is never believed: each wrapper still computes its own key.

mod buffer;
mod download;
mod name;
mod seals;
mod split;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use shippy_api::http::KeepPlan;
use shippy_unit::RecipeId;
use tokio::task::{JoinHandle, spawn_blocking, spawn_local};

use crate::logging::OrLog;
use crate::remote::Remote;
use crate::remote::protocol::{PlanUnit, Prefetched, Toolchain};
use buffer::PrefetchBuffer;
use download::Downloader;
pub use name::PlanInputs;
use name::PlanNames;
use seals::{OpenStep, Seals};

pub struct Prefetcher {
    remote: Rc<Remote>,
    inputs: PlanInputs,
    /// Whether the build defers files until they are read.
    defers: bool,
    /// The toolchain of the build's first unit.
    toolchain: OnceCell<Toolchain>,
    /// The steps of the box's plan that hold here.
    opened: tokio::sync::OnceCell<Vec<OpenStep>>,
    /// Kept from opening the plan, so that writing the next one reuses the values that were read.
    seals: Cell<Option<Seals>>,
    buffer: PrefetchBuffer,
    fetching: OnceCell<JoinHandle<()>>,
    /// This build's units, by when they started.
    units: RefCell<BTreeMap<usize, PlanUnit>>,
}

impl Prefetcher {
    pub fn new(remote: Rc<Remote>, inputs: PlanInputs, defers: bool) -> Self {
        Self {
            remote,
            inputs,
            defers,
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
                Downloader::new(&this.remote, &this.buffer, this.opened().await, this.defers)
                    .run()
                    .await;
            })
        });
        self.buffer.take(recipe).await
    }

    async fn opened(&self) -> &[OpenStep] {
        self.opened.get_or_init(async || self.open().await.unwrap_or_default()).await
    }

    async fn open(&self) -> Option<Vec<OpenStep>> {
        let store = self.remote.store.reopen().or_log("cannot prefetch")?;
        let mut seals =
            Seals::new(&self.inputs, self.toolchain.get()?, store).or_log("cannot prefetch")??;
        let PlanNames { exact, family } = seals.workspace.names;
        let mut plan = self.remote.find_plan(exact).await;
        if plan.is_none() {
            plan = self.remote.find_plan(family).await;
        }
        let plan = plan.unwrap_or_default();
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
        let known: HashSet<_> = self.opened().await.iter().map(|it| it.unit.key.hint()).collect();
        let mut seals = self.seals.take()?;
        let PlanNames { exact, family } = seals.workspace.names;
        let plan =
            spawn_blocking(move || seals.write(&units)).await.or_log("cannot write the plan")?;
        // A build that found most units fresh has seen only a part of the graph.
        let is_most = 2 * plan.steps.len() > known.len().max(2);
        if is_most && plan.steps.iter().any(|it| !known.contains(&it.hint)) {
            let [exact, family] = [exact, family].map(|name| KeepPlan { name, plan: plan.clone() });
            tokio::join!(self.remote.keep_plan(&exact), self.remote.keep_plan(&family));
        }
        Some(())
    }
}
