//! One unit's path through the cache. Each step takes the value that the one before it gave:
//!
//! 1. [`describe`] turns cargo's command into a [`Unit`].
//! 2. [`look_up`] finds a result and materializes its files, and gives a [`Lookup`].
//! 3. [`resolve`] accepts a hit, or gives a pending run to execute and record. A test that has missed goes to
//!    [`run_test`], and rustdoc's runs go through [`site`].
//! 4. Either ends in a [`Completed`], which holds what may be shared.
//! 5. [`finish`] lets cargo see the result.
//!
//! Whatever goes wrong with the cache, the command's own result is what cargo gets.

pub mod compiler_queries;
mod deferred;
mod describe;
mod edits;
mod execute;
mod launcher;
mod lookup;
mod materialize;
mod record;
mod share;
pub mod site;
mod unit;

use std::io;
use std::process::ExitStatus;
use std::sync::atomic::AtomicBool;

use shippy_inputs::{BuildContext, Uncacheable};
use shippy_unit::{Key, Read, Reason, Record};

use crate::history::{Outcome, Verified};
use crate::local::{Origin, Store};
use crate::remote::{Link, protocol::Sharing};
use crate::{cargo::Call, report::Fault, session::Session};
pub use deferred::{Deferred, Piece, is_intermediate, provide_everything};
pub use describe::{Toolchain, describe};
pub use edits::trigger_if_built_elsewhere;
pub use execute::{
    Resolution, TestOutcome, abandoned, leftovers, observer, resolve, run_anyway, run_test,
};
pub use lookup::{Hit, Lookup, Miss, look_up};
pub use unit::Unit;

/// The handles that every step uses. A step returns its findings, and stores none here.
pub struct Context<'a> {
    pub call: &'a Call,
    pub session: &'a Session,
    pub store: Store,
    pub link: &'a Link,
    /// Only in the agent, and only for a unit whose files may be deferred.
    pub deferred: Option<&'a Deferred>,
    /// Set when a run has been killed for want of a deferred file.
    is_abandoned: AtomicBool,
}

impl<'a> Context<'a> {
    /// An error is the reason to bypass the unit.
    pub fn open(call: &'a Call, session: &'a Session, link: &'a Link) -> Result<Self, Uncacheable> {
        if session.uncached.contains(&call.package()) {
            return Err("shippy.toml opts this package out".into());
        }
        let store = Store::open(&session.store).map_err(|error| {
            link.warn(Fault::LocalStore, format_args!("{error:#}"));
            "the local store cannot be opened"
        })?;
        Ok(Self {
            call,
            session,
            store,
            link,
            deferred: None,
            is_abandoned: AtomicBool::new(false),
        })
    }

    /// Turns a fault into a warning and `None`.
    pub fn or_warn<T>(&self, fault: Fault, attempt: anyhow::Result<T>) -> Option<T> {
        attempt.inspect_err(|error| self.link.warn(fault, format_args!("{error:#}"))).ok()
    }

    /// Gives the present value of anything that the unit could read.
    pub fn build_context(&'a self, unit: &'a Unit) -> BuildContext<'a> {
        let Unit { layout, environment, recipe, .. } = unit;
        BuildContext { layout, environment, files: self, base: recipe.directory.root }
    }
}

/// A result that is in the local store, and whose files are in the target directory.
pub struct Stored {
    pub key: Key,
    pub record: Record,
    origin: Origin,
}

/// What a unit has left behind.
#[expect(clippy::large_enum_variant, reason = "a unit has one, and it is mostly the large one")]
pub enum Product {
    Stored(Stored),
    /// The outputs of an edited unit, which ran with cargo's own command and are not stored yet.
    Edited,
    Unstored,
}

/// How a unit's path ended. Explaining, priming and the report are all built on this.
pub struct Completed {
    pub outcome: Outcome,
    pub status: io::Result<ExitStatus>,
    pub product: Product,
    pub reasons: Vec<Reason>,
    /// Why the unit would have run even if none of its inputs had changed.
    pub root_cause: Option<String>,
    pub verified: Option<Verified>,
    pub sharing: Option<Sharing>,
    /// What rustdoc made, if its run was stored: see [`shippy_record::Finished`].
    pub pages: Vec<std::path::PathBuf>,
    /// Whether cargo has yet to see the stored result's messages.
    needs_replay: bool,
}

impl Completed {
    pub fn new(
        outcome: Outcome,
        status: io::Result<ExitStatus>,
        product: Product,
        reasons: Vec<Reason>,
    ) -> Self {
        let root_cause = reasons.iter().find_map(Reason::as_root_cause);
        let (verified, sharing, pages, needs_replay) = Default::default();
        Self {
            outcome,
            status,
            product,
            reasons,
            root_cause,
            verified,
            sharing,
            pages,
            needs_replay,
        }
    }

    pub fn has_succeeded(&self) -> bool {
        self.status.as_ref().is_ok_and(ExitStatus::success)
    }

    /// For a result that was not made here just now, how long its own run took.
    pub fn original_seconds(&self) -> f64 {
        match &self.product {
            Product::Stored(stored) if self.outcome != Outcome::Ran => {
                f64::from(stored.record.result.milliseconds) / 1000.0
            }
            _ => 0.0,
        }
    }
}

/// Completes a hit without verifying it.
pub fn serve(cx: &Context, unit: &Unit, Hit { outcome, stored, is_prefetched }: Hit) -> Completed {
    let mut completed = complete(cx, unit, outcome, stored, Vec::new(), None);
    completed.sharing.iter_mut().for_each(|it| it.plan_unit.is_new &= !is_prefetched);
    Completed { needs_replay: true, ..completed }
}

/// The last step for every stored result, found or made: decides on sharing, and adds to `reasons`
/// whatever limits its reuse.
fn complete(
    cx: &Context,
    unit: &Unit,
    outcome: Outcome,
    stored: Stored,
    mut reasons: Vec<Reason>,
    second_run_failure: Option<String>,
) -> Completed {
    let readings = &stored.record.readings;
    if !readings.0.contains_key(&Read::Incremental) {
        edits::Edits::of(cx, unit).inspect(|it| it.forget());
    }
    if !unit.recipe.outputs().is_temporary {
        materialize::link_sources(unit, readings);
    }
    deferred::provide_for_outputs(cx, Some(readings));
    reasons.extend(readings.bound_to().map(Reason::BoundToPath));
    if readings.needs_second_run() {
        reasons
            .push(second_run_failure.map_or(Reason::SecondRunPostponed, Reason::SecondRunFailed));
    }
    let sharing = share::decide(cx, unit, outcome, &stored).unwrap_or_else(|reason| {
        reasons.push(reason);
        share::for_dependents(cx, unit, &stored.record)
    });
    let status = Ok(ExitStatus::default());
    Completed { sharing, ..Completed::new(outcome, status, Product::Stored(stored), reasons) }
}

/// Comes last, because one of a hit's messages tells cargo that dependents can start.
pub fn finish(cx: &Context, unit: &Unit, completed: &mut Completed) {
    if let (Product::Stored(stored), true) = (&completed.product, completed.needs_replay) {
        let result = &stored.record.result;
        let [stdout, stderr] = [&result.stdout, &result.stderr].map(|it| unit.layout.expand(it));
        completed.status = cx.call.print(&stdout, &stderr).map(|()| ExitStatus::default());
    }
    if completed.has_succeeded()
        && let Err(error) = launcher::install(unit)
    {
        completed.status = Err(error);
    }
    if let Err(error) = cx.store.evict_down_to(cx.session.max_bytes) {
        let text = format_args!("cannot keep the local store within its bound: {error}");
        cx.link.warn(Fault::LocalStore, text);
    }
}
