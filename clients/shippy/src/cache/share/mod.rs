//! What may go to the box. A unit may go when it read nothing private and all that it was built from
//! has gone, which [`marks`] keep track of. The agent does the sending.

pub mod marks;
pub mod public;
pub mod withheld;

use std::collections::BTreeMap;

use shippy_api::http::{MAX_JSON_BYTES, UnitKey};
use shippy_unit::{
    Digest, Inputs, Key, Locations, Offer, Read, Readings, Reason, Record, Root, Value,
};
use shippy_wire::ijson;

use super::{Context, Stored, Unit};
use crate::local::{Marks, Origin, Store};
use crate::remote::protocol::{PlanUnit, Sharing, Upload};
use crate::{history::Outcome, logging::OrLog};

/// `None` if there is no box.
fn open_marks(store: &Store, unit: &Unit) -> Option<Marks> {
    unit.box_id.and_then(|_| store.marks().or_log("cannot open the marks"))
}

/// A script is about to run or be restored, so its last run no longer shows that dependents may go.
pub fn forget_earlier_run(store: &Store, unit: &Unit) {
    if unit.recipe.policy().prints_instructions
        && let Some(set) = open_marks(store, unit)
    {
        marks::of_run(unit).into_iter().for_each(|mark| set.clear(mark));
    }
}

/// `None` if there is no box. A result that came from a box is never offered: a trusted principal
/// would vouch for it, and its manifest would decide what is sent.
pub fn decide(
    cx: &Context,
    unit: &Unit,
    outcome: Outcome,
    Stored { key, record, origin }: &Stored,
) -> Result<Option<Sharing>, Reason> {
    if let Some(why) = record.private_reason() {
        return Err(Reason::NotShareable(why));
    }
    let Some(set) = open_marks(&cx.store, unit) else { return Ok(None) };
    let mut plan_unit = plan_unit(cx, unit, *key, record);
    let mut provides = [&plan_unit.provides[..], &[plan_unit.shared]].concat();
    // A plan seals dependents with this unit's key. Until a second run, anyone with the source can compute
    // that key, while the outputs may hold something that it does not cover.
    if record.readings.needs_second_run() {
        plan_unit.provides.clear();
    }
    if unit.recipe.policy().prints_instructions {
        provides.extend(record.result.files.values().map(|blob| marks::file(unit, blob.digest)));
    }
    if *origin == Origin::Box || outcome == Outcome::Local && set.has(plan_unit.shared) {
        set.set(&provides, unit.id);
        plan_unit.is_new = outcome != Outcome::Local;
    }
    if *origin == Origin::Box {
        return Ok(Some(Sharing { plan_unit, upload: None }));
    }
    withheld::check_policy(cx, unit, &record.readings)
        .map_err(|why| Reason::NotShareable(why.0))?;
    // If this box has had these very files before, a warm build need not ask git about them.
    if plan_unit.is_new {
        withheld::check(cx, unit, &record.readings).map_err(|why| Reason::NotShareable(why.0))?;
    }
    let Record { readings, mut result } = record.clone();
    if readings.needs_second_run() {
        // Only a second run shows that CMake's files hold nothing of this machine, such as its `PATH`.
        result.rooted_files.clear();
    }
    let locations = locations(unit, &readings).unwrap_or_default();
    let mut offer =
        Offer { recipe: unit.recipe.clone(), readings, result, locations, platform: None };
    // A result that the box cannot make at these paths still serves its sender, and its dependents can go.
    let inputs = offer.inputs().or_else(|_| {
        offer.locations = Locations::default();
        offer.inputs()
    });
    let inputs = inputs.map_err(|invalid| Reason::NotShareable(invalid.0))?;
    if plan_unit.is_new {
        check_sendable(&offer).map_err(|error| Reason::NotSendable(error.to_string()))?;
    }
    let files = inputs.files().map(|(place, blob)| (place.clone(), blob));
    let paths =
        files.chain(offer.outputs()).map(|(at, blob)| (blob.digest, unit.path(&at))).collect();
    let needs = marks::prerequisites(unit, inputs.files());
    let upload =
        Some(Box::new(Upload { recipe: unit.id, offer: Some(offer), paths, needs, provides }));
    Ok(Some(Sharing { plan_unit, upload }))
}

/// The real paths that a result is bound to, if the box can have its roots there.
fn locations(unit: &Unit, readings: &Readings) -> Option<Locations> {
    (!readings.needs_second_run()).then_some(())?;
    let bound =
        Root::BUILD.into_iter().filter(|root| readings.0.contains_key(&Read::Location(*root)));
    let paths =
        bound.map(|root| Some((root, unit.layout.given(root)?.strip_prefix('/')?.parse().ok()?)));
    paths.collect::<Option<BTreeMap<_, _>>>()?.try_into().ok()
}

/// For a script's run that does not go to the box itself. What is built on the files in `record` still may,
/// if the script read nothing private that they could hold.
pub fn for_dependents(cx: &Context, unit: &Unit, record: &Record) -> Option<Sharing> {
    (unit.recipe.policy().prints_instructions && unit.box_id.is_some()).then_some(())?;
    let mut readings = record.readings.for_dependents();
    // A second run leaves a keyed variable as it is, so its agreement would not show that the other files hold
    // no part of that.
    let is_postponed = record.readings.needs_second_run()
        && !cx.store.has_failed_second_run(Key::new(unit.id, &record.readings.confirmed()));
    let files = match is_postponed {
        true => withheld::files_without_own_paths(cx, unit, &mut readings, &record.result),
        false => record.result.files.values().map(|blob| blob.digest).collect(),
    };
    let stay = format_args!("what is built on {} stays here", unit.recipe.package());
    readings
        .private_reason()
        .or(record.result.private_reason())
        .map_or(Ok(()), Err)
        .or_log(stay)?;
    // The repository's history is not sent, and counts as the checkout's.
    readings.0.retain(|read, _| {
        !read.place().is_some_and(|it| it.root == Root::Source && it.path.is_within(".git"))
    });
    withheld::check_policy(cx, unit, &readings)
        .and_then(|()| withheld::check(cx, unit, &readings))
        .or_log(stay)?;
    let inputs = Inputs::files_of(&unit.recipe, &readings).ok()?;
    let plan_unit = plan_unit(cx, unit, Key::new(unit.id, &record.readings), record);
    let files = files.into_iter().map(|blob| marks::file(unit, blob));
    let provides = plan_unit.provides.iter().copied().chain(files).collect();
    let needs = marks::prerequisites(unit, inputs.files());
    let upload = Upload { recipe: unit.id, offer: None, paths: BTreeMap::new(), needs, provides };
    Some(Sharing { plan_unit, upload: Some(upload.into()) })
}

/// An offer that the protocol cannot carry would fail later, and be taken for a fault of the box.
fn check_sendable(offer: &Offer) -> anyhow::Result<()> {
    let json = ijson::to_vec(offer)?;
    anyhow::ensure!(json.len() <= MAX_JSON_BYTES, "it takes over {MAX_JSON_BYTES} bytes");
    ijson::validate(&json)?;
    Ok(())
}

fn plan_unit(
    cx: &Context,
    unit: &Unit,
    key: Key,
    Record { readings, result }: &Record,
) -> PlanUnit {
    let recipe = &unit.recipe;
    // The box publishes the unit under this key, once it has made the second run.
    let public_key = match readings.needs_second_run() {
        true => Key::new(unit.id, &readings.confirmed()),
        false => key,
    };
    // Cargo adds variables from its configuration and from the script's run, and a plan covers both.
    let environment = cx.session.cargo.as_ref().map_or(&unit.environment, |it| &it.environment);
    let seen = readings.0.iter().filter_map(|(read, value)| match read {
        Read::Variable(name) => Some((read.clone(), PlanUnit::variable(environment, name))),
        Read::Path(it) | Read::Status(it) | Read::Listing(it) if it.root == Root::Source => {
            Some((read.clone(), Digest::of_value("value", value)))
        }
        _ => None,
    });
    PlanUnit {
        seen: seen.collect(),
        flags: cx.session.cargo.as_ref().map(|it| it.flags),
        keyed: UnitKey { recipe: unit.id, key: public_key },
        manifest: readings.manifest().digest(),
        source: unit.layout.path(&unit.workspace()),
        workspace: recipe.workspace.clone(),
        reads_beside: readings.0.iter().any(|(read, value)| {
            *value != Value::Absent && read.place().is_some_and(|it| unit.is_beside_workspace(it))
        }),
        package: unit.place_in("CARGO_MANIFEST_DIR").unwrap_or_else(|| recipe.directory.clone()),
        is_member: recipe.directory.root == Root::Source && recipe.source_name.is_none(),
        shared: marks::result(unit, key),
        needs: marks::prerequisites(unit, recipe.inputs.iter().map(|(place, blob)| (place, *blob))),
        // A plan knows a script by its run and its metadata, since two scripts can make equal files.
        provides: match recipe.policy().prints_instructions {
            true => [marks::of_run(unit), marks::of_metadata(unit, result)].concat(),
            false => result.files.values().map(|blob| marks::file(unit, blob.digest)).collect(),
        },
        is_new: true,
    }
}
