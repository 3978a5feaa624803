//! Puts a launcher where cargo expects a compiled build script, so that its run is a unit too.

use std::io::{self, Write};
use std::{fs, path::Path};

use shippy_unit::{Root, Rooted};

use super::describe::Unit;

const LAUNCHER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/launcher"));
/// Beside the script of a workspace's package: how many folders the package is below the checkout.
/// Cargo tells a compiler where the checkout is, and does not tell a script.
const DEPTH: &str = "shippy-depth";

/// Does nothing unless the unit is a build script that has been set aside.
pub fn install(unit: &Unit) -> io::Result<()> {
    let Some(name) = unit.recipe.compiled_script() else { return Ok(()) };
    // Not `outputs_folder`: the script needs its launcher even where a link kept it from being stored.
    let folder = crate::store::Folder::at(&unit.path(&unit.recipe.outputs().folder))?;
    let package = unit.recipe.variables.get("CARGO_MANIFEST_DIR").and_then(Rooted::place);
    if let Some(package) =
        package.filter(|it| it.root == Root::Source && unit.recipe.source_name.is_none())
    {
        folder.write(DEPTH, false, |file| write!(file, "{}", package.ancestors().count()))?;
    }
    folder.write(name.as_str(), true, |file| file.write_all(LAUNCHER)).map(drop)
}

pub fn checkout_of<'a>(script: &Path, package: &'a Path) -> Option<&'a Path> {
    package.ancestors().nth(fs::read_to_string(script.with_file_name(DEPTH)).ok()?.parse().ok()?)
}
