//! The variables of a second run.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use shippy_unit::{Read, Root, variables};

use super::stage::Stage;
use crate::{Environment, Layout, Reason, names};

/// Nobody's real one, and it needs no file.
const TIME_ZONE: &str = "OTHER-13:17";

/// The first run's, with the stage's paths. A disguised run keeps only those that the key covers.
pub fn on(stage: &Stage, is_disguised: bool) -> Result<(Layout, Environment), Reason> {
    let (first, staged) = (stage.first.here, Layout::new(stage.roots.clone())?);
    let moved = |value: &OsString| match value.to_str().and_then(|it| first.layout.rooted(it)) {
        Some(rooted) => staged.expand(&rooted).into(),
        None => value.clone(),
    };
    let mut environment: Environment =
        first.environment.iter().map(|(name, value)| (name.clone(), moved(value))).collect();
    if is_disguised {
        environment = disguised(environment, stage);
    }
    let home = environment.get(OsStr::new("HOME")).map(|home| (Root::Home, PathBuf::from(home)));
    Ok((Layout::new(stage.roots.iter().cloned().chain(home))?, environment))
}

fn disguised(real: Environment, stage: &Stage) -> Environment {
    let is_keyed = |name: &str| {
        stage.first.recipe.covers_variable(name)
            || stage.readings.0.contains_key(&Read::Variable(name.into()))
    };
    let value = |name: &str| real.get(OsStr::new(name));
    let in_scratch = |name: &str| stage.scratch.join(name).into_os_string();
    let search_path = |name: &str| {
        let folders = value(name)?.clone();
        Some([in_scratch("first"), folders, in_scratch("last")].join(OsStr::new(":")))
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
