//! The links by which a debugger finds dependencies' sources. The build does not need them.
//!
//! Archivers and other tools follow links. So each leads to no more than a package that this build used,
//! and never to a folder that holds a target directory.

use std::io;

use shippy_record::{LINKS_FOLDER, Remap};
use shippy_unit::{Place, Read, Readings, RelativePath, Root, Value};

use crate::{cache::Unit, local::Folder, logging::OrLog};

/// The kinds of file that debug info names.
const SOURCE_EXTENSIONS: &[&str] =
    &["S", "asm", "c", "cc", "cpp", "cxx", "h", "hh", "hpp", "hxx", "inc", "rs", "s"];

pub fn link_sources(unit: &Unit, readings: &Readings) {
    let package = unit.place_in("CARGO_MANIFEST_DIR");
    // Any folder but a published package's holds much else, such as a repository's history.
    let (files, package) = match package.filter(|it| {
        !it.path.is_empty() && it.root != Root::Git && unit.recipe.workspace.is_empty()
    }) {
        Some(package) => (None, Some(package)),
        None => (Some(readings.0.iter().filter_map(source_file)), None),
    };
    let remap = Remap::new(&unit.recipe, &unit.layout);
    for place in package.iter().chain(files.into_iter().flatten()) {
        if let Some(root) = remap.link_name(place.root) {
            link(unit, root, place).or_log(format_args!("cannot link to the source {place}"));
        }
    }
}

/// `root` is the name that stands for the place's root among the links.
fn link(unit: &Unit, root: &str, place: &Place) -> io::Result<()> {
    let link: RelativePath =
        format!("{LINKS_FOLDER}/{root}/{}", place.path).parse().map_err(io::Error::other)?;
    let (target, parent) = (unit.target()?, link.parent().unwrap_or_default());
    let parent = target.open(&parent).or_else(|_| make_folders(&target, &parent))?;
    parent.symlink(&unit.path(place).to_string_lossy(), link.name())
}

fn source_file<'a>((read, value): (&'a Read, &Value)) -> Option<&'a Place> {
    let (Read::Path(place), Value::File(_)) = (read, value) else { return None };
    let (_, extension) = place.path.name().rsplit_once('.')?;
    (matches!(place.root, Root::Source | Root::Git) && SOURCE_EXTENSIONS.contains(&extension))
        .then_some(place)
}

/// Below the links' own folder, a link that is in the way is removed.
fn make_folders(target: &Folder, path: &RelativePath) -> io::Result<Folder> {
    if let Some(above) = path.parent().filter(|it| !it.is_empty()) {
        make_folders(target, &above)?.remove_link(path.name());
    }
    target.make(path).and_then(|()| target.open(path))
}
