//! Having the box run a unit that missed, when its inputs are known beforehand.
//!
//! Inputs are known if the package is public and may go whole, or if this recipe has run here before. A
//! wrong guess costs only time: the box keys what its run read, and that key must be this machine's
//! too.

use std::collections::BTreeSet;
use std::path::Path;

use shippy_api::http::{Candidate, Exec, ExecResponse};
use shippy_inputs::Uncacheable;
use shippy_unit::{
    Blob, Inputs, Manifest, Place, Read, Readings, RelativePath, Root, UnitKind, Value, variables,
};

use crate::cache::share::{marks, public::PublicPackages, withheld};
use crate::cache::{Context, Hit, Lookup, Unit, lookup};
use crate::local::{Marks, Origin};
use crate::{cargo::library_stem, logging::OrLog, remote::protocol::ExecRequest};

/// `None` unless misses are to run on the box.
pub fn run(cx: &Context, unit: &Unit) -> Option<Result<Hit, Uncacheable>> {
    // A crate's pages are no part of its result, so they must be written here.
    (unit.box_id.is_some() && unit.recipe.kind() != UnitKind::Doc).then_some(())?;
    let project = cx.session.exec.as_ref()?;
    Some(request(cx, unit, project).and_then(|request| match cx.link.exec(request) {
        Some(ExecResponse::Finished { manifest, hint }) => {
            match lookup::after_exec(cx, unit, &Candidate { manifest, hints: vec![hint] }) {
                Some(Lookup::Hit(hit)) => Ok(*hit),
                Some(Lookup::Miss(_)) => Err("its result would take too long to download".into()),
                None => Err("its run there read something that differs here".into()),
            }
        }
        Some(ExecResponse::Failed { reason }) => Err(Uncacheable(format!("{reason:.300}"))),
        _ => Err("the box cannot be used".into()),
    }))
}

fn request(cx: &Context, unit: &Unit, project: &Path) -> Result<ExecRequest, Uncacheable> {
    let marks = cx.store.marks()?;
    let known = cx.store.manifests(unit.id).or_log("cannot read manifests").unwrap_or_default();
    let seen = known.into_iter().find(|(_, origin)| *origin == Origin::Here);
    let readings = match seen {
        Some((manifest, _)) => {
            let readings = cx.build_context(unit).readings(&manifest)?.confirmed();
            withheld::check(cx, unit, &readings).map(|()| readings)?
        }
        None => {
            let guess = guess(cx, unit, PublicPackages::new(unit, project), &marks)?;
            withheld::without_ignored(cx, unit, guess)?
        }
    };
    withheld::check_policy(cx, unit, &readings)?;
    if let Some(root) = readings.bound_to() {
        return Err(Uncacheable(format!("it depends on the path of the {root} folder")));
    }
    let inputs = shared_inputs(cx, unit, &readings, &marks)?;
    let paths = inputs.files().map(|(place, blob)| (blob.digest, unit.path(place))).collect();
    Ok(ExecRequest { exec: Exec { recipe: unit.recipe.clone(), readings, platform: None }, paths })
}

/// Fails unless the box has all that the unit is built from. Waits for pending uploads if need be.
fn shared_inputs(
    cx: &Context,
    unit: &Unit,
    readings: &Readings,
    marks: &Marks,
) -> Result<Inputs, Uncacheable> {
    let inputs = Inputs::new(&unit.recipe, readings)?;
    let needs = marks::prerequisites(unit, inputs.files());
    let unmet = || needs.iter().find(|need| !need.is_met(marks));
    if unmet().is_some() {
        cx.link.flush();
    }
    match unmet() {
        Some(need) => {
            Err(Uncacheable(format!("it is built from {}, which is not shared", need.name)))
        }
        None => Ok(inputs),
    }
}

/// Guesses what a public package's unit will read: its files, and what earlier units made for it.
fn guess(
    cx: &Context,
    unit: &Unit,
    mut public: PublicPackages,
    marks: &Marks,
) -> Result<Readings, Uncacheable> {
    let package = unit.place_in("CARGO_MANIFEST_DIR");
    let manifest: RelativePath = "Cargo.toml".parse()?;
    let package = package.filter(|package| public.holds(&package.join(&manifest)));
    let package = package.ok_or("what it reads is not known beforehand")?;
    // What it is built from must be on the box before it can be named.
    shared_inputs(cx, unit, &Readings::default(), marks)?;

    let libraries = libraries(cx, unit, marks);
    let here = cx.build_context(unit);
    let loaded = here.readings(&Manifest(libraries.iter().cloned().map(Read::Path).collect()))?;
    let loaded = loaded.0.into_values().filter_map(|value| match value {
        Value::File(blob) => Some(blob),
        _ => None,
    });
    // rustc reads a dependency's source when it expands a macro from there.
    let sources =
        unit.files_below(&package).into_iter().chain(paths_read_to_make(cx, unit, loaded, marks));
    let generated = folders_from_scripts(unit).flat_map(|folder| unit.files_below(&folder));
    let built = unit.recipe.inputs.keys().filter(|place| place.root == Root::Target).cloned();
    let places =
        sources.filter(|place| public.holds(place)).chain(generated).chain(built).chain(libraries);
    let mut readings = Readings::default();
    let variables = unit.variables_from_script().into_iter().map(Read::Variable);
    for read in places.map(Read::Path).chain(variables) {
        let one = here.readings(&Manifest([read].into()))?;
        // A link could lead out of the package, and a built file may go only if it is shared already.
        let may_go = |(read, value): (&Read, &Value)| match (read, value) {
            (Read::Path(Place { root: Root::Target, .. }), Value::File(blob)) => {
                marks.has(marks::file(unit, blob.digest))
            }
            _ => matches!(value, Value::File(_) | Value::Folder | Value::Text(_)),
        };
        if one.private_reason().is_none() && one.0.iter().all(may_go) {
            readings.0.extend(one.0);
        }
    }
    // The recipe's own inputs are sent too, through any link, so each must have passed that check.
    match unit.recipe.inputs.keys().find(|it| !readings.0.contains_key(&Read::Path((*it).clone())))
    {
        Some(place) => {
            Err(Uncacheable(format!("{:?} is not one of the package's files", place.to_string())))
        }
        None => Ok(readings),
    }
}

/// A compilation's `OUT_DIR`, or the folders that a script is given in `DEP_` variables.
fn folders_from_scripts(unit: &Unit) -> impl Iterator<Item = Place> {
    let from_script = |name: &str| match unit.recipe.kind() {
        UnitKind::Compile | UnitKind::Test | UnitKind::Doc | UnitKind::Site => name == "OUT_DIR",
        UnitKind::Script => variables::is_metadata(name),
    };
    let variables = unit.recipe.variables.iter().filter(move |(name, _)| from_script(name));
    variables.filter_map(|(_, value)| value.place()).filter(|place| place.root == Root::Target)
}

/// The paths in the manifests of the units that made these files.
fn paths_read_to_make(
    cx: &Context,
    unit: &Unit,
    files: impl Iterator<Item = Blob>,
    marks: &Marks,
) -> BTreeSet<Place> {
    let producers =
        BTreeSet::from_iter(files.filter_map(|blob| marks.setter(marks::file(unit, blob.digest))));
    let manifests = producers
        .into_iter()
        .flat_map(|it| cx.store.manifests(it).or_log("cannot read manifests").unwrap_or_default());
    let paths = manifests.flat_map(|(manifest, _)| manifest.0).filter_map(|read| match read {
        Read::Path(place) => Some(place),
        _ => None,
    });
    paths.collect()
}

/// The libraries that the direct dependencies loaded, in the form that this compilation needs.
fn libraries(cx: &Context, unit: &Unit, marks: &Marks) -> BTreeSet<Place> {
    let direct = unit.recipe.inputs.iter().filter(|_| unit.recipe.policy().runs_compiler);
    let read = paths_read_to_make(cx, unit, direct.clone().map(|(_, blob)| *blob), marks);
    let loaded = read.into_iter().filter(|place| place.root == Root::Target);
    let links = direct.clone().any(|(place, _)| place.path.name().ends_with(".rlib"));
    let endings = if links { &["so", "rmeta", "rlib"][..] } else { &["so", "rmeta"] };
    let forms = loaded.chain(direct.map(|(place, _)| place.clone())).flat_map(|place| {
        let text = place.to_string();
        let stem = library_stem(&text);
        Vec::from_iter(endings.iter().filter_map(|it| format!("{}.{it}", stem?).parse().ok()))
    });
    forms.collect()
}
