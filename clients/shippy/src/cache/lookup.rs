//! Finding a unit's result, in the local store or on the box.

use std::{ffi::OsStr, time::Duration};

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};
use shippy_api::http::{Candidate, UnitKey};
use shippy_record::named_variables;
use shippy_unit::{Key, Read, Readings, Record, Root, UnitResult, Value};

use super::edits::Edits;
use super::share::withheld;
use super::{Context, Deferred, Stored, Unit, deferred, materialize};
use crate::remote::protocol::{Download, Downloaded, in_download_order};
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
    /// The box's own record of the unit, if that is quicker to run than to download.
    pub(super) on_box: Option<Box<Record>>,
}

/// How the blobs of a result from the box get to the local store.
#[derive(Clone, Copy, PartialEq)]
enum Blobs {
    Prefetched,
    ToDownload,
    QuickerToRun,
}

pub fn look_up(cx: &Context, unit: &Unit) -> Lookup {
    let edits = unit.is_edit().then(|| Edits::of(cx, unit)).flatten();
    edits.iter().for_each(Edits::store_last);
    let local = in_local_store(cx, unit).map(|hit| Lookup::Hit(hit.into()));
    if let Some(found) = local.or_else(|| in_plan(cx, unit)) {
        return found;
    }
    let candidates = unit.box_id.and_then(|_| cx.link.lookup(unit.id)).unwrap_or_default();
    let mut has_other_key = !candidates.is_empty();
    for found in candidates.iter().filter_map(|candidate| match_key(cx, unit, candidate)) {
        has_other_key = false;
        if let Some(found) = fetch(cx, unit, found) {
            return found;
        }
    }
    // A clean result is better than an earlier edit, since what others have built on it hits too.
    if let Some(edits) = edits.filter(|_| !cx.session.verify)
        && let Some(hit) = stored_here(cx, unit, true)
    {
        edits.note_hit(&candidates);
        return Lookup::Hit(hit.into());
    }
    log::debug!("recipe {} missed, with {} candidates on the box", unit.id, candidates.len());
    Lookup::Miss(Miss { candidates, has_other_key, on_box: None })
}

pub fn in_local_store(cx: &Context, unit: &Unit) -> Option<Hit> {
    stored_here(cx, unit, false)
}

fn stored_here(cx: &Context, unit: &Unit, is_incremental: bool) -> Option<Hit> {
    let manifests = cx.or_warn(Fault::LocalStore, cx.store.manifests(unit.id))?;
    manifests.iter().filter(|(it, _)| it.0.contains(&Read::Incremental) == is_incremental).find_map(
        |(manifest, _)| {
            let readings = cx.build_context(unit).readings(manifest);
            let readings = readings.or_log(format_args!("cannot key recipe {}", unit.id))?;
            is_trustworthy(cx, unit, &readings).then_some(())?;
            let key = Key::new(unit.id, &readings);
            let (result, origin) = cx.or_warn(Fault::LocalStore, cx.store.result(key))??;
            cx.or_warn(Fault::LocalStore, check(cx, unit, &result))?;
            let can_be_had = || {
                origin == Origin::Box && unit.box_id.is_some()
                    || result.files.values().all(|blob| cx.store.blob_path(*blob).exists())
            };
            match deferred::may_defer(cx, unit, &result) && can_be_had() {
                true => deferred::defer(cx, unit, key, &result),
                false => materialize::restore(cx, unit, &result),
            }
            .then_some(())?;
            let stored = Stored { key, record: Record { readings, result }, origin };
            Some(Hit { outcome: Outcome::Local, stored, is_prefetched: false })
        },
    )
}

fn in_plan(cx: &Context, unit: &Unit) -> Option<Lookup> {
    // No plan has what is being edited.
    unit.box_id.filter(|_| !unit.is_edit())?;
    let (candidate, result, is_quicker_to_run) = cx.link.prefetched(unit.id)?;
    let (key, readings) = match_key(cx, unit, &candidate)?;
    let blobs = match cx.session.deferral {
        _ if is_quicker_to_run => Blobs::QuickerToRun,
        Some(_) => Blobs::ToDownload,
        None => Blobs::Prefetched,
    };
    let mut found = accept(cx, unit, key, Record { readings, result }, blobs)?;
    if let Lookup::Hit(hit) = &mut found {
        hit.is_prefetched = true;
    }
    Some(found)
}

/// The result of the run that the box has just made for this unit.
pub fn after_exec(cx: &Context, unit: &Unit, candidate: &Candidate) -> Option<Lookup> {
    let mut found = fetch(cx, unit, match_key(cx, unit, candidate)?)?;
    if let Lookup::Hit(hit) = &mut found {
        hit.outcome = Outcome::Remote;
    }
    Some(found)
}

/// The key that a manifest from the box leads to here, if the box has a result under it.
fn match_key(cx: &Context, unit: &Unit, candidate: &Candidate) -> Option<(Key, Readings)> {
    // No honest result depends on something private, and a key could confirm a guess at it.
    let readings = cx.build_context(unit).shareable_readings(&candidate.manifest)?;
    is_trustworthy(cx, unit, &readings).then_some(())?;
    let key = Key::new(unit.id, &readings);
    candidate.hints.contains(&key.hint()).then_some(())?;
    withheld::check_beside_workspace(cx, unit, &readings).ok().map(|()| (key, readings))
}

fn fetch(cx: &Context, unit: &Unit, (key, readings): (Key, Readings)) -> Option<Lookup> {
    let result = cx.link.fetch(key, unit.recipe.outputs().clone())?;
    accept(cx, unit, key, Record { readings, result }, Blobs::ToDownload)
}

/// Materializes and stores a result from the box. `None` if it cannot be used.
fn accept(cx: &Context, unit: &Unit, key: Key, record: Record, blobs: Blobs) -> Option<Lookup> {
    let result = &record.result;
    cx.or_warn(Fault::Box, check(cx, unit, result).context("refused a result from the box"))?;
    if deferred::may_defer(cx, unit, result) {
        deferred::defer(cx, unit, key, result).then_some(())?;
    } else {
        let downloaded = match blobs {
            Blobs::Prefetched => Downloaded::Complete,
            Blobs::ToDownload => download(cx, unit, key, result),
            Blobs::QuickerToRun => Downloaded::TooSlow,
        };
        if downloaded == Downloaded::TooSlow {
            return Some(Lookup::Miss(Miss { on_box: Some(record.into()), ..Miss::default() }));
        }
        materialize::restore(cx, unit, result).then_some(())?;
    }
    cx.or_warn(Fault::LocalStore, cx.store.insert(unit.id, key, &record, Origin::Box));
    let stored = Stored { key, record, origin: Origin::Box };
    Some(Lookup::Hit(Hit { outcome: Outcome::Box, stored, is_prefetched: false }.into()))
}

fn download(cx: &Context, unit: &Unit, key: Key, result: &UnitResult) -> Downloaded {
    // Running the unit takes its dependencies' files, and those may have been deferred.
    let dependencies = cx.deferred.map(Deferred::time_to_run).unwrap_or_default();
    cx.link.download(Download {
        units: vec![UnitKey { recipe: unit.id, key }],
        blobs: in_download_order(result.files.iter()),
        time_limit: Duration::from_millis(result.milliseconds.into()) + dependencies,
    })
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
