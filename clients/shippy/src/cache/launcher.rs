//! Puts a launcher where cargo expects a compiled build script, so that its run is a unit too.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::{fs, path::Path};

use shippy_unit::Digest;

use super::Unit;
use crate::{local::Folder, logging::OrLog};

const LAUNCHER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/launcher"));
/// Beside the script of a workspace's package: the [`identity`] of the checkout's folder. Cargo tells
/// a compiler where the checkout is, and does not tell a script.
const CHECKOUT: &str = "shippy-checkout";

/// Names a folder by its inode and birth time. A repository can commit a target directory, and could
/// name a folder above itself by a path or a depth, but cannot know these.
fn identity(folder: &Path) -> io::Result<String> {
    let found = folder.metadata()?;
    let born = found.created().ok().and_then(|it| it.duration_since(std::time::UNIX_EPOCH).ok());
    Ok(Digest::of_value("checkout", &(found.ino(), born)).to_string())
}

/// Does nothing unless the unit is a build script that has been set aside.
pub fn install(unit: &Unit) -> io::Result<()> {
    let Some(name) = unit.recipe.compiled_script() else { return Ok(()) };
    // Not `outputs_folder`: the script needs its launcher even where a link kept it from being stored.
    let folder = Folder::at(&unit.path(&unit.recipe.outputs().folder))?;
    let checkout =
        unit.layout.path(&unit.workspace()).filter(|_| unit.recipe.source_name.is_none());
    if let Some(checkout) =
        checkout.and_then(|it| identity(&it).or_log("cannot identify the checkout"))
    {
        folder.write(CHECKOUT, false, |file| file.write_all(checkout.as_bytes()))?;
    }
    folder.write(name.as_str(), true, |file| file.write_all(LAUNCHER)).map(drop)
}

pub fn checkout_of<'a>(script: &Path, package: &'a Path) -> Option<&'a Path> {
    let recorded = fs::read_to_string(script.with_file_name(CHECKOUT)).ok()?;
    package.ancestors().find(|folder| identity(folder).is_ok_and(|found| found == recorded))
}
