//! Fetching ahead, so that a build from the box costs a few round trips and not three for each unit.
//!
//! A build leaves a plan on the box, and the next with the same lock file and flags downloads by it. A
//! plan is never believed: each wrapper still computes its own key.

mod name;
mod seals;
mod shelf;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use serde_json::value::RawValue;
use shippy_messages::http::{KeepPlan, Keyed};
use shippy_unit::Digest;
use tokio::task::{JoinHandle, spawn_blocking, spawn_local};

use super::remote::Remote;
use crate::protocol::{Foreseen, Toolchain, Trace};
use crate::store::Store;
pub use name::Invocation;
use seals::Seals;
use shelf::Shelf;

pub struct Ahead {
    remote: Rc<Remote>,
    store: Rc<Store>,
    invocation: Invocation,
    /// The first unit's.
    toolchain: OnceCell<Toolchain>,
    /// The steps of the box's plan that hold here.
    opened: tokio::sync::OnceCell<Vec<Keyed>>,
    /// Left from opening the plan, with the values that it found.
    seals: Cell<Option<Seals>>,
    shelf: Shelf,
    fetching: OnceCell<JoinHandle<()>>,
    /// This build's units, by when they started.
    traces: RefCell<BTreeMap<usize, Trace>>,
}

impl Ahead {
    pub fn new(remote: Rc<Remote>, store: Rc<Store>, invocation: Invocation) -> Self {
        Self {
            remote,
            store,
            invocation,
            toolchain: OnceCell::new(),
            opened: tokio::sync::OnceCell::new(),
            seals: Cell::new(None),
            shelf: Shelf::default(),
            fetching: OnceCell::new(),
            traces: RefCell::default(),
        }
    }

    pub fn note_toolchain(&self, toolchain: Toolchain) {
        let _ = self.toolchain.set(toolchain);
    }

    pub fn note_unit(&self, started: usize, trace: Trace) {
        self.traces.borrow_mut().insert(started, trace);
    }

    /// The result that the plan foresees for a recipe, once its blobs are in the local store. The
    /// first call starts the fetching.
    pub async fn take(self: &Rc<Self>, recipe: Digest) -> Option<Foreseen<Box<RawValue>>> {
        self.fetching.get_or_init(|| {
            let this = self.clone();
            spawn_local(async move {
                let mut wanted = this.opened().await.to_vec();
                wanted.retain(|unit| !this.store.has_result(unit.key));
                this.shelf.fill(&wanted, &this.remote, &this.store).await;
            })
        });
        self.shelf.take(recipe).await
    }

    async fn opened(&self) -> &[Keyed] {
        self.opened.get_or_init(async || self.open().await.unwrap_or_default()).await
    }

    async fn open(&self) -> Option<Vec<Keyed>> {
        let store = self.store.reopen().ok()?;
        let mut seals = Seals::new(&self.invocation, self.toolchain.get()?, store).ok()??;
        let plan = self.remote.find_plan(seals.name).await.unwrap_or_default();
        let (opened, seals) = spawn_blocking(move || (seals.open(&plan), seals)).await.ok()?;
        self.seals.set(Some(seals));
        Some(opened)
    }

    pub fn stop_fetching(&self) {
        self.fetching.get().into_iter().for_each(JoinHandle::abort);
    }

    /// Leaves a plan, if this build's would serve better than the one that the box has.
    pub async fn leave_plan(&self) -> Option<()> {
        let marks = self.store.marks().ok()?;
        let traces = self.traces.take().into_values().filter(|trace| marks.has(trace.shared));
        let traces = Vec::from_iter(traces);
        // Following a plan takes as many round trips as one unit does.
        if traces.len() < 2 || !traces.iter().any(|it| it.is_news) || self.remote.takes_nothing() {
            return None;
        }
        let known: HashSet<_> = self.opened().await.iter().map(|unit| unit.key.hint()).collect();
        let mut seals = self.seals.take()?;
        let written =
            spawn_blocking(move || KeepPlan { plan: seals.write(&traces), name: seals.name });
        let written = written.await.ok()?;
        // A build that found most units fresh has seen only a part of the graph.
        let steps = &written.plan.steps;
        if 2 * steps.len() > known.len().max(2) && steps.iter().any(|it| !known.contains(&it.hint))
        {
            self.remote.keep_plan(&written).await;
        }
        Some(())
    }
}
