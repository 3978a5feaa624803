//! Which recipes the box runs, and which runs it publishes. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet};

use shippy_unit::{FileName, Invalid, Place, Read, Readings, Recipe, Record, Root, Rooted, Value};

/// Refuses a recipe that brings a linker of its own.
pub fn may_run(recipe: &Recipe) -> Result<(), Invalid> {
    let Some(arguments) = recipe.arguments() else { return Ok(()) };
    let mut linkers = arguments.items.iter().filter_map(|item| item.setting("-C", "linker"));
    match linkers.find(|linker| !is_the_boxs(linker)) {
        Some(linker) => {
            Err(Invalid(format!("its linker {linker:?} is neither a bare name nor a system path")))
        }
        None => Ok(()),
    }
}

fn is_the_boxs(program: &str) -> bool {
    match program.strip_prefix('/') {
        _ if Rooted(program.into()).names_a_root() => false,
        Some(path) => {
            path.parse().is_ok_and(|path| Place { root: Root::Machine, path }.is_system())
        }
        None => program.parse::<FileName>().is_ok(),
    }
}

/// The variables that a run was given and that its key would not cover. It may have found them by
/// walking its environment, so such a run is not published.
pub fn unread(given: &BTreeMap<String, Rooted>, readings: &Readings) -> BTreeSet<String> {
    let is_keyed = |name: &String| {
        matches!(readings.0.get(&Read::Variable(name.clone())), Some(Value::Text(_)))
    };
    given.keys().filter(|name| !is_keyed(name)).cloned().collect()
}

/// Refuses a run whose result would be wrong on another machine, or is not the unit's own. `links` are
/// those among its inputs. One that the key lacks may have led the run past its observer.
pub fn may_publish(recipe: &Recipe, links: &[Place], record: &Record) -> Result<(), Invalid> {
    let is_keyed = |link: &&Place| {
        matches!(record.readings.0.get(&Read::Path((*link).clone())), Some(Value::Link(_)))
    };
    if let Some(link) = links.iter().find(|link| !is_keyed(link)) {
        return Err(Invalid(format!(
            "it was given the link {:?}, and did not read it",
            link.to_string()
        )));
    }
    if let Some(reason) = record.readings.private_because() {
        return Err(Invalid(format!("the box's run cannot be shared: {reason}")));
    }
    if let Some(root) = record.readings.bound_to() {
        return Err(Invalid(format!("its output depends on where the {root} folder is")));
    }
    record.result.fits(recipe.outputs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bare_names_and_system_paths_are_the_boxs_linkers() {
        for linker in ["cc", "aarch64-linux-gnu-gcc", "/usr/bin/clang"] {
            assert!(is_the_boxs(linker), "{linker}");
        }
        for linker in [
            "",
            "./cc",
            "bin/cc",
            "/tmp/cc",
            "/usr/bin/../../tmp/cc",
            "<~source~>",
            "<~target~>/cc",
        ] {
            assert!(!is_the_boxs(linker), "{linker}");
        }
    }
}
