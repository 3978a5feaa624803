//! What lies inside a unit's roots and still does not go to the box: the files that git ignores, the
//! untracked ones beside the workspace, whatever shares the target directory with cargo's own folders, and
//! what the user's policy keeps back.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use shippy_inputs::{FileView, Uncacheable};
use shippy_record::LINKS_FOLDER;
use shippy_unit::{
    BlobId, Place, Read, Readings, RelativePath, Root, UnitResult, Value, variables,
};

use super::public::PublicPackages;
use crate::cache::{Context, Unit};
use crate::{report::Fault, settings::Upload};

/// The folders that cargo keeps in each profile's folder.
const CARGO_FOLDERS: &[&str] = &["build", "deps", "examples", "incremental"];

fn ignored_by_git(place: &Place) -> Uncacheable {
    Uncacheable(format!("it read {}, which git ignores", place.path.as_str().escape_debug()))
}

/// Fails, with the reason, if a unit that read all this must stay on the machine.
pub fn check(cx: &Context, unit: &Unit, readings: &Readings) -> Result<(), Uncacheable> {
    check_target_directory(unit, readings)?;
    check_beside_workspace(cx, unit, readings)?;
    ignored(cx, unit, readings)?.first().map_or(Ok(()), |place| Err(ignored_by_git(place)))
}

/// Fails if `SHIPPY_UPLOAD` keeps this unit on the machine.
pub fn check_policy(cx: &Context, unit: &Unit, readings: &Readings) -> Result<(), Uncacheable> {
    let is_public = || {
        let mut public = PublicPackages::new(unit, cx.session.workspace.as_ref()?);
        let opened = readings.0.iter().filter(|(_, value)| matches!(value, Value::File(_)));
        let files = opened.filter_map(|(read, _)| read.place()).chain(unit.recipe.inputs.keys());
        let manifest = unit.place_in("CARGO_MANIFEST_DIR")?.join(&"Cargo.toml".parse().ok()?);
        let mut sources = files.filter(|it| it.root.is_supplied() && it.root != Root::Target);
        (public.holds(&manifest) && sources.all(|it| public.holds(it))).then_some(())
    };
    match cx.session.upload {
        Upload::All => Ok(()),
        Upload::Dependencies => is_public().ok_or("only public packages are uploaded".into()),
        Upload::None => Err("uploads are turned off".into()),
    }
}

/// Fails if the unit found something in the repository around its workspace that git does not track.
pub fn check_beside_workspace(
    cx: &Context,
    unit: &Unit,
    readings: &Readings,
) -> Result<(), Uncacheable> {
    let mut found = Vec::new();
    for (read, value) in readings.0.iter().filter(|(_, value)| **value != Value::Absent) {
        let Some(place) = read.place().filter(|it| unit.is_beside_workspace(it)) else { continue };
        found.push(PathBuf::from(place.path.as_str()));
        if let Value::Listing(entries) = value {
            let names = entries.keys().filter(|name| name.as_str() != ".git");
            found.extend(names.map(|name| Path::new(place.path.as_str()).join(name)));
        }
    }
    let Some(top) = unit.layout.real(Root::Source).filter(|_| !found.is_empty()) else {
        return Ok(());
    };
    let tracked = cx.session.git.tracked(top, None);
    let tracked = tracked
        .map_err(|error| Uncacheable(format!("cannot tell which files git tracks: {error:#}")))?;
    // A folder counts as tracked if something in it is.
    let is_tracked = |path: &PathBuf| {
        tracked.range(path.clone()..).next().is_some_and(|it| it.starts_with(path))
    };
    found.iter().find(|path| !is_tracked(path)).map_or(Ok(()), |path| {
        Err(Uncacheable(format!(
            "it read {path:?}, which is outside the workspace and not tracked by git"
        )))
    })
}

/// A script's files, without those that hold the value of a variable such as `HOME`, as autoconf's log does. Such
/// a variable is taken out of `readings`, unless the script's instructions or the names of its outputs hold it.
pub fn files_without_own_paths(
    cx: &Context,
    unit: &Unit,
    readings: &mut Readings,
    result: &UnitResult,
) -> Vec<BlobId> {
    let mut paths = Vec::new();
    readings.0.retain(|read, _| {
        let Read::Variable(name) = read else { return true };
        let value = unit.environment.get(OsStr::new(name)).and_then(|it| it.to_str());
        let path = value.filter(|it| variables::is_machine_specific(name) && it.starts_with('/'));
        let path = path.filter(|path| {
            let mut names = result.files.keys().chain(&result.folders);
            unit.layout.rooted(path).is_some_and(|it| !result.stdout.0.contains(&it.0))
                && !names.any(|it| format!("/{it}").contains(path))
        });
        paths.extend(path);
        path.is_none()
    });
    let folder = unit.path(&unit.recipe.outputs().folder);
    let is_clean = |name: &RelativePath, digest: BlobId| {
        let content = cx.read_start(&folder.join(name), u64::MAX);
        BlobId::of_bytes(&content) == digest
            && paths.iter().all(|it| memchr::memmem::find(&content, it.as_bytes()).is_none())
    };
    let files =
        result.files.iter().filter(|(name, it)| paths.is_empty() || is_clean(name, it.digest));
    files.map(|(_, blob)| blob.digest).collect()
}

/// A guess at what a unit will read, without the files that git ignores.
pub fn without_ignored(
    cx: &Context,
    unit: &Unit,
    mut guess: Readings,
) -> Result<Readings, Uncacheable> {
    let ignored = ignored(cx, unit, &guess)?;
    if let Some(needed) = unit.recipe.inputs.keys().find(|it| ignored.contains(it)) {
        return Err(ignored_by_git(needed));
    }
    guess.0.retain(|read, _| !matches!(read, Read::Path(place) if ignored.contains(place)));
    Ok(guess)
}

/// The files under the source root whose content was read, and that git ignores.
fn ignored(cx: &Context, unit: &Unit, readings: &Readings) -> Result<BTreeSet<Place>, Uncacheable> {
    let Some(root) = unit.layout.real(Root::Source) else { return Ok(BTreeSet::new()) };
    let contents = readings.0.iter().filter_map(|reading| match reading {
        (Read::Path(place @ Place { root: Root::Source, .. }), Value::File(_)) => Some(place),
        _ => None,
    });
    let (places, files): (Vec<&Place>, Vec<PathBuf>) =
        contents.map(|place| (place, unit.path(place))).unzip();
    let ignored = cx.session.git.ignored(root, &files).map_err(|error| {
        let why = format!("cannot tell which files git ignores: {error:#}");
        cx.link.warn(Fault::Git, format_args!("{why}; units that read them are not shared"));
        Uncacheable(why)
    })?;
    let pairs = places.into_iter().zip(&files);
    Ok(pairs.filter(|(_, file)| ignored.contains(file.as_path())).map(|it| it.0.clone()).collect())
}

/// A repository can make any folder its target directory, with `build.target-dir` or a link. A file
/// there goes only if a shared unit made it. This keeps names and links' texts back as well.
fn check_target_directory(unit: &Unit, readings: &Readings) -> Result<(), Uncacheable> {
    let foreign = readings.0.iter().find_map(|reading| match reading {
        (_, Value::Absent | Value::BehindAFile | Value::Folder | Value::File(_)) => None,
        (Read::Path(place) | Read::Listing(place), _) => {
            (place.root == Root::Target && !is_build_output(unit, place)).then_some(place)
        }
        _ => None,
    });
    foreign.map_or(Ok(()), |place| {
        let path = unit.path(place);
        Err(Uncacheable(format!("it read {path:?}, which is not among cargo's build outputs")))
    })
}

/// Whether a place in the target directory is in one of cargo's folders for this unit's profile,
/// the platform's or the host's, or among shippy's links.
fn is_build_output(unit: &Unit, place: &Place) -> bool {
    let outputs = &unit.recipe.outputs().folder;
    let names = Vec::from_iter(outputs.path.as_str().split('/'));
    let depth = names.iter().skip(1).position(|name| CARGO_FOLDERS.contains(name));
    let profiles = depth.into_iter().flat_map(|at| [names[..=at].join("/"), names[at].into()]);
    let mut folders = profiles
        .flat_map(|profile| CARGO_FOLDERS.iter().map(move |name| format!("{profile}/{name}")));
    let is_our_link = place.path.is_within(LINKS_FOLDER) && unit.path(place).is_symlink();
    is_our_link || folders.any(|folder| place.path.is_within(&folder))
}
