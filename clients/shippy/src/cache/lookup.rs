//! Finding a unit's result, in the local store or on the box.

use std::ffi::OsStr;

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};
use shippy_api::http::Candidate;
use shippy_record::named_variables;
use shippy_unit::{Key, Read, Readings, Record, Root, UnitResult, Value};

use super::{Context, Stored, Unit, materialize};
use crate::{history::Outcome, local::Origin, logging::OrLog, report::Fault};

pub enum Lookup {
    Hit(Box<Hit>),
    Miss(Miss),
}

/// A result whose files have been materialized. Its messages have not been replayed yet.
pub struct Hit {
    pub(super) outcome: Outcome,
    pub(super) stored: Stored,
    pub(super) is_prefetched: bool,
}

/// What the look-up saw, so that explaining the miss need not repeat it.
#[derive(Default, Serialize, Deserialize)]
pub struct Miss {
    /// The box's manifests for the recipe.
    pub candidates: Vec<Candidate>,
    /// Whether there are candidates, and none leads to a key that the box has.
    pub(super) has_other_key: bool,
}

pub fn look_up(cx: &Context, unit: &Unit) -> Lookup {
    if let Some(hit) = in_local_store(cx, unit).or_else(|| in_plan(cx, unit)) {
        return Lookup::Hit(hit.into());
    }
    let candidates = unit.box_id.and_then(|_| cx.link.lookup(unit.id)).unwrap_or_default();
    let mut has_other_key = !candidates.is_empty();
    for found in candidates.iter().filter_map(|candidate| match_key(cx, unit, candidate)) {
        has_other_key = false;
        if let Some(stored) = download(cx, unit, found, None) {
            return Lookup::Hit(Hit { outcome: Outcome::Box, stored, is_prefetched: false }.into());
        }
    }
    log::debug!("recipe {} missed, with {} candidates on the box", unit.id, candidates.len());
    Lookup::Miss(Miss { candidates, has_other_key })
}

pub fn in_local_store(cx: &Context, unit: &Unit) -> Option<Hit> {
    let manifests = cx.or_warn(Fault::LocalStore, cx.store.manifests(unit.id))?;
    manifests.iter().find_map(|(manifest, _)| {
        let readings = cx.build_context(unit).readings(manifest);
        let readings = readings.or_log(format_args!("cannot key recipe {}", unit.id))?;
        is_trustworthy(cx, unit, &readings).then_some(())?;
        let key = Key::new(unit.id, &readings);
        let (result, origin) = cx.or_warn(Fault::LocalStore, cx.store.result(key))??;
        cx.or_warn(Fault::LocalStore, check(cx, unit, &result))?;
        materialize::restore(cx, unit, &result).then_some(())?;
        let stored = Stored { key, record: Record { readings, result }, origin };
        Some(Hit { outcome: Outcome::Local, stored, is_prefetched: false })
    })
}

fn in_plan(cx: &Context, unit: &Unit) -> Option<Hit> {
    // No plan has what is being edited.
    unit.box_id.filter(|_| !unit.is_edit())?;
    let (candidate, result) = cx.link.prefetched(unit.id)?;
    let stored = download(cx, unit, match_key(cx, unit, &candidate)?, Some(result))?;
    Some(Hit { outcome: Outcome::Box, stored, is_prefetched: true })
}

/// The result of the run that the box has just made for this unit.
pub fn after_exec(cx: &Context, unit: &Unit, candidate: &Candidate) -> Option<Hit> {
    let stored = download(cx, unit, match_key(cx, unit, candidate)?, None)?;
    Some(Hit { outcome: Outcome::Remote, stored, is_prefetched: false })
}

/// The key that a manifest from the box leads to here, if the box has a result under it.
fn match_key(cx: &Context, unit: &Unit, candidate: &Candidate) -> Option<(Key, Readings)> {
    // No honest result depends on something private, and a key could confirm a guess at it.
    let readings = cx.build_context(unit).shareable_readings(&candidate.manifest)?;
    is_trustworthy(cx, unit, &readings).then_some(())?;
    let key = Key::new(unit.id, &readings);
    candidate.hints.contains(&key.hint()).then_some((key, readings))
}

/// Fetches the box's result unless it was prefetched, and then materializes and stores it.
fn download(
    cx: &Context,
    unit: &Unit,
    (key, readings): (Key, Readings),
    prefetched: Option<UnitResult>,
) -> Option<Stored> {
    let result = prefetched.or_else(|| cx.link.fetch(key, unit.recipe.outputs().clone()))?;
    cx.or_warn(Fault::Box, check(cx, unit, &result).context("refused a result from the box"))?;
    materialize::restore(cx, unit, &result).then_some(())?;
    let record = Record { readings, result };
    cx.or_warn(Fault::LocalStore, cx.store.insert(unit.id, key, &record, Origin::Box));
    Some(Stored { key, record, origin: Origin::Box })
}

/// The first release made no second runs, and its manifests lack [`Read::Preloads`]. Of its results
/// only plain compilations can be used: those that need no second run and no real path.
fn is_trustworthy(cx: &Context, unit: &Unit, readings: &Readings) -> bool {
    let needs_its_path = |read: &Read| {
        let source = read.place().filter(|it| it.root != Root::Toolchain && !it.is_system());
        source.is_some_and(|it| shippy_record::may_use_own_path(&unit.path(it), &cx.store.memo))
    };
    readings.0.contains_key(&Read::Preloads)
        || !readings.has_foreign_code()
            && shippy_record::is_plain_compilation(&unit.recipe)
            && shippy_record::Remap::applies_to(&unit.recipe)
            && !readings.0.keys().any(needs_its_path)
            && cx.build_context(unit).value(&Read::Preloads) == Ok(Value::Absent)
}

/// Whatever led to a result, it must be this unit's and agree with this machine's variables.
fn check(cx: &Context, unit: &Unit, result: &UnitResult) -> Result<()> {
    result.fits(unit.recipe.outputs())?;
    let dep_info =
        result.dep_info.as_ref().map(|text| unit.layout.expand(text)).unwrap_or_default();
    for (name, value) in named_variables(&dep_info) {
        ensure!(
            cx.build_context(unit).variable(&name) == value.as_deref().map(OsStr::new),
            "it was built with another value of {name:?}"
        );
    }
    Ok(())
}
