//! The variables of a second run.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use shippy_unit::{Read, Root, variables};

use super::stage::Stage;
use crate::{Environment, Layout, Reason, names};

/// Nobody's real one, and it needs no file.
const TIME_ZONE: &str = "OTHER-13:17";

/// Those of the first run that the key covers, with the stage's paths; and others that differ from its.
pub fn on(stage: &Stage) -> Result<(Layout, Environment), Reason> {
    let (first, staged) = (stage.first.here, Layout::new(stage.roots.clone())?);
    let moved = |value: &OsString| match value.to_str().and_then(|it| first.layout.rooted(it)) {
        Some(rooted) => staged.expand(&rooted).into(),
        None => value.clone(),
    };
    let real = first.environment.iter().map(|(name, value)| (name.clone(), moved(value)));
    let environment = disguised(real.collect(), stage, &staged);
    let home = environment.get(OsStr::new("HOME")).map(|home| (Root::Home, PathBuf::from(home)));
    Ok((Layout::new(stage.roots.iter().cloned().chain(home))?, environment))
}

fn disguised(real: Environment, stage: &Stage, staged: &Layout) -> Environment {
    let is_keyed = |name: &str| {
        stage.first.recipe.covers_variable(name)
            || stage.readings.0.contains_key(&Read::Variable(name.into()))
    };
    let value = |name: &str| real.get(OsStr::new(name));
    let in_scratch = |name: &str| stage.scratch.join(name).into_os_string();
    // A folder that is neither the system's nor in a root can name its user, and is reached through a link.
    let search_path = |name: &str| {
        let folders = std::env::split_paths(value(name)?).enumerate().map(|(at, folder)| {
            let link = stage.scratch.join(format!("searched/{name}-{at}"));
            let is_private = folder.is_absolute()
                && staged.rooted(&folder.to_string_lossy()).is_none_or(|it| !it.names_a_root())
                && staged.place(&folder).is_none_or(|place| !place.is_system());
            if is_private && symlink(&folder, &link).is_ok() { link.into() } else { folder.into() }
        });
        let all = [in_scratch("first")].into_iter().chain(folders).chain([in_scratch("last")]);
        Some(Vec::from_iter(all).join(OsStr::new(":")))
    };
    let is_alone = value("NUM_JOBS").is_some_and(|jobs| jobs == "1");
    let changed = [
        ("CARGO_MAKEFLAGS", value("CARGO_MAKEFLAGS").is_none().then(|| "-j1".into())),
        ("HOME", Some(in_scratch("home"))),
        ("LD_LIBRARY_PATH", search_path("LD_LIBRARY_PATH")),
        ("NUM_JOBS", Some(if is_alone { "2" } else { "1" }.into())),
        ("PATH", search_path("PATH")),
        ("TMPDIR", Some(in_scratch("tmp"))),
        ("TZ", Some(TIME_ZONE.into())),
        ("_", None),
    ];
    let flipped =
        names::COMMON.iter().map(|(name, it)| (*name, value(name).is_none().then(|| it.into())));

    let stays = |name: &str| is_keyed(name) || variables::belongs_to_machine(name);
    let mut environment = real.clone();
    environment.retain(|name, _| name.to_str().is_some_and(stays));
    for (name, value) in changed.into_iter().chain(flipped).filter(|(name, _)| !is_keyed(name)) {
        match value {
            Some(value) => environment.insert(name.into(), value),
            None => environment.remove(OsStr::new(name)),
        };
    }
    let texts = stage.readings.0.keys().filter_map(|read| match read {
        Read::Names(place) => stage.first.here.layout.path(place),
        _ => None,
    });
    environment.extend(names::decoys(&Vec::from_iter(texts)));
    environment
}
