//! The variables of a second run.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use shippy_inputs::{Environment, Layout, Uncacheable, names};
use shippy_system::image;
use shippy_unit::{Read, Root, variables};

use super::decoys::decoys;
use super::stage::Stage;
use crate::{FLAGS_VARIABLE, REMAP_OPTION};

/// A time zone that no real user has, and that needs no zoneinfo file.
const TIME_ZONE: &str = "OTHER-13:17";

/// Keeps git from the system's and the user's configuration. It would also refuse a repository that is not
/// the spoofed user's.
const PLAIN_GIT: [(&str, &str); 5] = [
    ("GIT_CONFIG_NOSYSTEM", "1"),
    ("GIT_CONFIG_GLOBAL", "/dev/null"),
    ("GIT_CONFIG_COUNT", "1"),
    ("GIT_CONFIG_KEY_0", "safe.directory"),
    ("GIT_CONFIG_VALUE_0", "*"),
];

/// What a repeated run does with those of [`names::COMMON`] that the first run had. It sets the others.
#[derive(Clone, Copy)]
pub enum CommonVariables {
    Unset,
    Changed,
}

/// The layout and environment for a run on `stage`. Keyed variables keep their values, with the stage's
/// paths. All others are changed or removed.
pub fn for_stage(
    stage: &Stage,
    common: CommonVariables,
) -> Result<(Layout, Environment), Uncacheable> {
    let (first, staged) = (stage.first.here, Layout::new(stage.roots.clone())?);
    let moved = |value: &OsString| match value.to_str().and_then(|it| first.layout.rooted(it)) {
        Some(rooted) => staged.expand(&rooted).into(),
        None => value.clone(),
    };
    let real = first.environment.iter().map(|(name, value)| (name.clone(), moved(value)));
    let mut environment = spoofed(real.collect(), stage, &staged, common);
    // The recipe covers only the effect of the user's remapping, so vary the flags' text.
    let flags =
        stage.first.recipe.variables.get(FLAGS_VARIABLE).filter(|it| it.0.contains(REMAP_OPTION));
    environment.extend(flags.map(|flags| {
        let other = format!("{}\x1f{REMAP_OPTION}=/another=/another", staged.expand(flags));
        (FLAGS_VARIABLE.into(), other.into())
    }));
    if stage.has_plain_git {
        environment.remove(OsStr::new("XDG_CONFIG_HOME"));
        environment.extend(PLAIN_GIT.map(|(name, value)| (name.into(), value.into())));
    }
    if stage.has_broken_git && matches!(common, CommonVariables::Changed) {
        let malformed = stage.scratch.join(".gitconfig");
        std::fs::write(&malformed, "malformed!")?;
        environment.insert("GIT_CONFIG_GLOBAL".into(), malformed.into());
    }
    let home = environment.get(OsStr::new("HOME")).map(|home| (Root::Home, PathBuf::from(home)));
    Ok((Layout::new(stage.roots.iter().cloned().chain(home))?, environment))
}

fn spoofed(
    real: Environment,
    stage: &Stage,
    staged: &Layout,
    common: CommonVariables,
) -> Environment {
    let is_keyed = |name: &str| {
        stage.first.recipe.covers_variable(name)
            || stage.readings.0.contains_key(&Read::Variable(name.into()))
    };
    let value = |name: &str| real.get(OsStr::new(name));
    let in_scratch = |name: &str| stage.scratch.join(name).into_os_string();
    // A non-standard directory outside the roots identifies the machine, so hide it behind a symlink.
    let via_symlink = |folder: &Path, name: String| {
        let link = stage.scratch.join("searched").join(name);
        let is_revealing = !image::PATH.split(':').any(|usual| folder == Path::new(usual))
            && staged.rooted(&folder.to_string_lossy()).is_none_or(|it| !it.contains_root());
        if is_revealing && symlink(folder, &link).is_ok() { link } else { folder.into() }
    };
    let search_path = |name: &str| {
        let folders = std::env::split_paths(value(name)?).filter(|folder| folder.is_absolute());
        let folders =
            folders.enumerate().map(|(at, it)| via_symlink(&it, format!("{name}-{at}")).into());
        let all = [in_scratch("first")].into_iter().chain(folders).chain([in_scratch("last")]);
        Some(Vec::from_iter(all).join(OsStr::new(":")))
    };
    let program = |name: &str| {
        let path = Path::new(value(name)?);
        let moved = path.parent().filter(|_| path.is_absolute()).zip(path.file_name());
        Some(
            moved
                .map_or(path.into(), |(folder, file)| via_symlink(folder, name.into()).join(file))
                .into(),
        )
    };
    let is_one_job = value("NUM_JOBS").is_some_and(|jobs| jobs == "1");
    let changed = [
        ("CARGO", program("CARGO")),
        ("CARGO_MAKEFLAGS", value("CARGO_MAKEFLAGS").is_none().then(|| "-j1".into())),
        ("HOME", Some(in_scratch("home"))),
        ("LD_LIBRARY_PATH", search_path("LD_LIBRARY_PATH")),
        ("NUM_JOBS", Some(if is_one_job { "2" } else { "1" }.into())),
        ("PATH", search_path("PATH")),
        ("RUSTC", program("RUSTC")),
        ("RUSTC_WORKSPACE_WRAPPER", program("RUSTC_WORKSPACE_WRAPPER")),
        ("RUSTDOC", program("RUSTDOC")),
        ("TMPDIR", Some(in_scratch("tmp"))),
        ("TZ", Some(TIME_ZONE.into())),
        ("_", None),
    ];
    let toggled = names::COMMON.iter().map(|&(name, usual)| match (value(name), common) {
        (Some(_), CommonVariables::Unset) => (name, None),
        (Some(real), CommonVariables::Changed) if real == usual => (name, Some("0".into())),
        _ => (name, Some(usual.into())),
    });

    let stays = |name: &str| is_keyed(name) || variables::is_machine_specific(name);
    let mut environment = real.clone();
    environment.retain(|name, _| name.to_str().is_some_and(stays));
    for (name, value) in changed.into_iter().chain(toggled).filter(|(name, _)| !is_keyed(name)) {
        match value {
            Some(value) => environment.insert(name.into(), value),
            None => environment.remove(OsStr::new(name)),
        };
    }
    let texts = stage.readings.0.keys().filter_map(|read| match read {
        Read::Names(place) => stage.first.here.layout.path(place),
        _ => None,
    });
    let value = match common {
        CommonVariables::Unset => "1",
        CommonVariables::Changed => "true",
    };
    environment.extend(decoys(stage.first.here.files, &Vec::from_iter(texts), value));
    environment
}
