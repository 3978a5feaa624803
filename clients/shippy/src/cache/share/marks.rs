//! The marks that say what the box has: one for each file of a shared unit, and some for each shared
//! script run, since a script also reaches its dependents through variables and flags.

use std::os::unix::fs::MetadataExt;

use serde::Serialize;
use shippy_unit::{Blob, BlobId, Digest, Key, Place, Root, Rooted, UnitResult};

use crate::{cache::Unit, remote::protocol::Prerequisite};

fn mark(unit: &Unit, purpose: &str, subject: impl Serialize) -> Digest {
    Digest::of_value(purpose, &(unit.box_id, subject))
}

pub fn result(unit: &Unit, key: Key) -> Digest {
    mark(unit, "key", key)
}

pub fn file(unit: &Unit, content: BlobId) -> Digest {
    mark(unit, "file", content)
}

/// The mark of the latest run of the package's script. Cargo renews the timestamp for every run, also
/// for one that shippy does not see.
fn script(unit: &Unit) -> Option<Digest> {
    let folder = unit.path(&unit.place_in("OUT_DIR")?);
    let stamps = ["invoked.timestamp", "run/invoked.timestamp"]
        .map(|name| folder.with_file_name(name).metadata());
    let invoked = stamps.into_iter().flatten().next().map(|file| (file.mtime(), file.mtime_nsec()));
    Some(mark(unit, "script", (folder.to_str(), invoked)))
}

/// The mark of the latest run of the script that sets `DEP_<links>_…`.
fn links(unit: &Unit, links: &str) -> Digest {
    mark(unit, "links", (unit.layout.given(Root::Target), links.to_uppercase().replace('-', "_")))
}

/// The mark of a key and a value that a script gave its dependents' scripts. In `CARGO_DEP_<name>_<key>`
/// the name is the dependent's own for the package, and does not show which script that was.
fn metadata(unit: &Unit, key: &str, value: &str) -> Digest {
    // The two scripts may have different source roots.
    let value = unit.layout.expand(&Rooted(value.trim_end().into()));
    mark(unit, "metadata", (key.to_uppercase().replace('-', "_"), value))
}

/// The marks of the metadata among a script's instructions.
pub fn of_metadata(unit: &Unit, result: &UnitResult) -> Vec<Digest> {
    let instructions = shippy_record::instructions(&result.stdout.0);
    let pairs = instructions.filter_map(|(name, value)| match name {
        "metadata" => value.split_once('='),
        _ if name.starts_with("rustc-") || name.starts_with("rerun-if-") => None,
        _ => Some((name, value)).filter(|_| name != "warning"),
    });
    let links = unit.recipe.variables.get("CARGO_MANIFEST_LINKS");
    let marks = pairs.flat_map(|(key, value)| {
        let linked = links.map(|links| metadata(unit, &format!("DEP_{}_{key}", links.0), value));
        linked.into_iter().chain([metadata(unit, key, value)])
    });
    marks.collect()
}

/// The marks of a script's run as a whole.
pub fn of_run(unit: &Unit) -> Vec<Digest> {
    let name = unit.recipe.variables.get("CARGO_MANIFEST_LINKS");
    script(unit).into_iter().chain(name.map(|name| links(unit, &name.0))).collect()
}

/// What must have gone to the box before a unit with these inputs may.
pub fn prerequisites<'p>(
    unit: &Unit,
    inputs: impl Iterator<Item = (&'p Place, Blob)>,
) -> Vec<Prerequisite> {
    let built = inputs.filter(|(place, _)| place.root == Root::Target).map(|(place, blob)| {
        Prerequisite { name: place.path.name().into(), marks: vec![file(unit, blob.digest)] }
    });
    script_runs(unit).into_iter().chain(built).collect()
}

/// The script runs whose instructions reach this unit.
fn script_runs(unit: &Unit) -> Vec<Prerequisite> {
    if !unit.recipe.policy().prints_instructions {
        let name = "its build script's run".into();
        return Vec::from_iter(script(unit).map(|mark| Prerequisite { name, marks: vec![mark] }));
    }
    // In `DEP_<links>_<key>`, any underscore may be the one between the two. So another script's run could
    // pass for this one's, and the value needs a mark of its own.
    let from_links = unit.recipe.variables.iter().filter_map(|(name, value)| {
        let rest = name.strip_prefix("DEP_")?;
        let runs = rest.match_indices('_').map(|(end, _)| links(unit, &rest[..end])).collect();
        let both = [runs, vec![metadata(unit, name, &value.0)]];
        Some(both.map(|marks| Prerequisite { name: name.clone(), marks }))
    });
    let from_packages = unit.recipe.variables.iter().filter_map(|(name, value)| {
        let rest = name.strip_prefix("CARGO_DEP_")?;
        let keys = rest.match_indices('_').map(|(end, _)| &rest[end + 1..]);
        let marks = keys.map(|key| metadata(unit, key, &value.0)).collect();
        Some(Prerequisite { name: name.clone(), marks })
    });
    from_links.flatten().chain(from_packages).collect()
}
