//! Taking a snapshot of a unit's inputs, and finding those of its earlier runs.

use std::collections::BTreeSet;
use std::fs;

use shippy_record::{instructions, named_files, named_variables};
use shippy_unit::rustc::Item;
use shippy_unit::{Digest, Read, Readings, Root, Rooted, Value, variables};

use crate::cache::{Context, Stored, Unit};
use crate::local::{Snapshot, SnapshotIndex};
use crate::{logging::OrLog, report::Fault};

/// A variable's value is kept only as a digest.
pub fn hashed(read: &Read, value: Value) -> Value {
    match (read, &value) {
        (Read::Variable(_), Value::Text(text)) => Value::Opaque(Digest::of_value("veil", text)),
        _ => value,
    }
}

/// A flag as it may be shown. A value is hidden if it is named like a secret, is for the crate's code
/// (`--cfg`, `--env-set`), or holds a URL.
fn shown(Item { option, value, .. }: &Item<Rooted>) -> String {
    let is_hidden = |name: &&str| {
        variables::looks_secret(name)
            || matches!(*option, "--cfg" | "--env-set") && *name != "feature"
            || value.contains("://")
    };
    match value.match_indices('=').map(|(end, _)| &value[..end]).find(is_hidden) {
        Some(name) if !name.contains("://") => format!("{option} {name}=…"),
        None if !value.contains("://") => format!("{option} {value}").trim_end().into(),
        _ => format!("{option} …"),
    }
}

/// The names by which a later build recognises this unit, the most specific first. The first two
/// hold in this target directory alone.
fn names(cx: &Context, unit: &Unit) -> [Digest; 4] {
    let (recipe, target) = (&unit.recipe, unit.layout.real(Root::Target));
    let arguments = recipe.arguments();
    // A package's library and its program can have one name, and then so do their tests.
    let program = cx.call.variable("CARGO_BIN_NAME");
    let identity = (recipe.package(), cx.call.crate_name(), cx.call.report_kind(), program);
    // All tests have one output folder, and so has all documentation.
    if recipe.outputs().is_temporary {
        let name =
            |purpose, target| Digest::of_value(purpose, &(target, &identity, &recipe.action));
        return [
            name("slot", target),
            name("here", target),
            name("variant", None),
            name("unit", None),
        ];
    }
    // A crate is often built twice, for scripts and for the program.
    let level =
        arguments.as_ref().map(|it| ["opt-level", "debuginfo"].map(|name| it.codegen(name)));
    let variant = (cx.call.version(), recipe.outputs().folder.path.first(), level);
    [
        Digest::of_value("slot", &(target, recipe.outputs())),
        Digest::of_value("here", &(target, identity, variant)),
        Digest::of_value("variant", &(identity, variant)),
        Digest::of_value("unit", &identity),
    ]
}

/// The snapshot of what this target directory held in the unit's place, or else those of the most
/// similar units.
pub fn earlier(cx: &Context, unit: &Unit) -> Vec<Snapshot> {
    let Some(index) = open_index(cx) else { return Vec::new() };
    let ([slot, similar @ ..], mut seen) = (names(cx, unit), BTreeSet::new());
    if let Some(own) = index.last(slot).and_then(|it| cx.store.snapshot(it)) {
        return vec![own];
    }
    // Another version or variant in this same build is not an earlier run of this unit.
    let is_earlier = |it: &Digest| index.build_of(*it) != Some(cx.session.build());
    let similar = similar.into_iter().filter_map(|name| index.last(name));
    let similar = similar.filter(|it| seen.insert(*it) && is_earlier(it));
    similar.filter_map(|it| cx.store.snapshot(it)).collect()
}

pub fn take(cx: &Context, unit: &Unit, read: Readings) -> Snapshot {
    let recipe = &unit.recipe;
    let printed = unit.layout.rooted(&unit.script_output()).unwrap_or_default().0;
    let for_rustc =
        Vec::from_iter(instructions(&printed).filter(|(name, _)| name.starts_with("rustc-")));
    let follows_from_others = |item: &Item<Rooted>| {
        let value = item.setting("-C", "link-arg").unwrap_or(item.value);
        matches!(item.option, "" | "--extern")
            || ["metadata", "extra-filename"].iter().any(|it| item.setting("-C", it).is_some())
            || Rooted(value.into()).names(Root::Target)
            || for_rustc.iter().any(|(_, it)| *it == value)
    };
    let items = recipe.arguments().map(|it| it.items).unwrap_or_default();
    let items = Vec::from_iter(items.into_iter().filter(|item| !follows_from_others(item)));
    let inputs =
        recipe.inputs.iter().map(|(place, blob)| (Read::Path(place.clone()), Value::File(*blob)));
    let variables = recipe.variables.iter().filter(|(_, value)| !value.contains_root());
    let variables =
        variables.map(|(name, value)| (Read::Variable(name.clone()), Value::Text(value.clone())));
    let hash = |(read, value)| {
        let value = hashed(&read, value);
        (read, value)
    };
    let flags = Vec::from_iter(items.iter().map(|it| it.arguments));
    Snapshot {
        recipe: unit.id,
        toolchain: recipe.toolchain,
        version: cx.call.version().into(),
        flags: items.iter().filter(|item| item.option != "--check-cfg").map(shown).collect(),
        flags_digest: Digest::of_value("flags", &flags),
        instructions: Digest::of_value("instructions", &for_rustc),
        given: Readings(inputs.chain(variables).map(hash).collect()),
        read: Readings(read.0.into_iter().map(hash).collect()),
    }
}

fn open_index(cx: &Context) -> Option<SnapshotIndex> {
    cx.store.snapshot_index().or_log("cannot open the index of snapshots")
}

/// Makes `name` the latest snapshot for each of `names`. `snapshot` is `None` if it is stored already.
fn save(cx: &Context, name: Digest, snapshot: Option<Snapshot>, names: &[Digest]) {
    let kept = snapshot.map_or(Ok(()), |snapshot| cx.store.put_snapshot(name, &snapshot));
    if let (Some(()), Some(index)) = (cx.or_warn(Fault::LocalStore, kept), open_index(cx)) {
        index.set_build_of(name, cx.session.build());
        index.set_last(names, name);
    }
}

pub fn save_result(cx: &Context, unit: &Unit, Stored { key, record, .. }: &Stored) {
    let name = Digest(key.hint().0);
    let snapshot = (!cx.store.has_snapshot(name)).then(|| take(cx, unit, record.readings.clone()));
    save(cx, name, snapshot, &names(cx, unit));
}

/// An edited crate is taken to have read what it did before, and what its dep-info names.
pub fn save_edit(cx: &Context, unit: &Unit, earlier: Option<Snapshot>) {
    let reads =
        earlier.into_iter().flat_map(|it| it.read.0.into_keys()).chain(named_in_dep_info(cx, unit));
    let values = BTreeSet::from_iter(reads).into_iter().filter_map(|read| {
        let value = cx.build_context(unit).value(&read).ok()?;
        Some((read, value))
    });
    let names = names(cx, unit);
    save(cx, names[0], Some(take(cx, unit, Readings(values.collect()))), &names[..2]);
}

pub fn named_in_dep_info(cx: &Context, unit: &Unit) -> Vec<Read> {
    let text = unit.dep_info().and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default();
    let files = named_files(&text)
        .filter_map(|name| unit.layout.place(&cx.call.directory.join(name).canonicalize().ok()?));
    let names = named_variables(&text).map(|(name, _)| name);
    let names = names.filter(|it| variables::can_be_keyed(it) && !unit.recipe.covers_variable(it));
    files.map(Read::Path).chain(names.map(Read::Variable)).collect()
}
