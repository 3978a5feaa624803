//! `SHIPPY_FETCH=needed`: a hit leaves its files out of the target directory until something reads them.
//!
//! No placeholder stands for a deferred file. So whatever cargo comes next, with or without shippy and even
//! after a crash, finds its unit stale. Within the build, look-ups see the file through [`view`], and a
//! unit that has to run asks the agent for it. If the agent cannot get it, the build starts again.

mod registry;
mod view;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use shippy_api::http::UnitKey;
use shippy_record::with_prerequisite;
use shippy_unit::{Key, OutputArea, Read, Readings, Root, UnitKind, UnitResult};

use super::describe::VENDOR;
use super::materialize::Placement;
use super::{Context, Unit};
use crate::remote::{Link, protocol::Demand};
use crate::report::Fault;
use crate::session::{DeferralScope, Session};
pub use registry::{Deferred, Piece};

/// Named in a deferred script's dep-info, and never made. Cargo sees only the launcher, and would otherwise
/// take the script and its run for fresh.
const STALE_MARKER: &str = "shippy-deferred";
/// Ends the dep-info of a deferred compilation, which has left nothing else to build on.
const DEFERRED_COMMENT: &str = "\n# shippy deferred the outputs\n";

/// Whether the target directory holds an earlier compilation of this unit.
pub fn was_built(unit: &Unit) -> bool {
    let text = unit.dep_info().and_then(|path| std::fs::read(path).ok());
    text.is_some_and(|it| !it.ends_with(DEFERRED_COMMENT.as_bytes()))
}

/// Whether a compilation's output is of a kind that only compilers read.
pub fn is_intermediate(name: &str) -> bool {
    matches!(name.rsplit_once('.'), Some((_, "rlib" | "rmeta" | "so")))
        || name == OutputArea::SCRIPT
}

fn is_macro(unit: &Unit) -> bool {
    unit.recipe.arguments().is_some_and(|it| it.has("--crate-type", "proc-macro"))
}

/// The files that cargo names as a unit's direct inputs in the target directory.
fn built_inputs(unit: &Unit) -> Vec<PathBuf> {
    let built = unit.recipe.inputs.keys().filter(|place| place.root == Root::Target);
    built.map(|place| unit.path(place)).collect()
}

/// Records which libraries rustc loads along with this unit's. It loads none along with a macro.
pub fn note_dependencies(cx: &Context, unit: &Unit) {
    let outputs = unit.recipe.outputs();
    if let (Some(deferred), Some(stem), false) = (cx.deferred, &outputs.stem, is_macro(unit)) {
        let library = unit.path(&outputs.folder).join(format!("lib{stem}"));
        deferred.add_dependencies(library, built_inputs(unit));
    }
}

/// Whether a hit's files may wait until they are read.
pub fn may_defer(cx: &Context, unit: &Unit, result: &UnitResult) -> bool {
    let (Some(deferred), Some(deferral)) = (cx.deferred, cx.session.deferral) else { return false };
    // The user's own outputs.
    if cx.call.variable("CARGO_PRIMARY_PACKAGE").is_some() {
        return false;
    }
    let mut names = result.files.keys().map(|path| path.name());
    let is_here_again = || {
        unit.dep_info().is_some_and(|it| it.exists()) && cx.store.holds_all(result).unwrap_or(false)
    };
    match unit.recipe.kind() {
        // Only a deferred script's run is stale for the next cargo. The loader finds a script's shared
        // library when a program starts, and rustdoc reads generated source.
        UnitKind::Script => {
            deferral.scope == DeferralScope::Everything
                && built_inputs(unit).iter().any(|program| deferred.was_deferred(program))
                && !names.any(|name| name.ends_with(".so") || name.contains(".so."))
        }
        UnitKind::Test | UnitKind::Doc | UnitKind::Site => false,
        // A target directory that is used again should settle, so that cargo finds its units fresh.
        UnitKind::Compile if is_here_again() => false,
        // Cargo copies the dep-info of a package in the checkout to that of the user's programs.
        UnitKind::Compile if unit.recipe.compiled_script().is_some() => {
            unit.recipe.directory.root != Root::Source
                || unit.recipe.source_name.as_ref().is_some_and(|it| it.as_str() == VENDOR)
        }
        UnitKind::Compile => {
            let is_library = |name: &str| is_intermediate(name) && !name.ends_with(".so");
            match deferral.scope {
                DeferralScope::Everything if is_macro(unit) => names.all(is_intermediate),
                DeferralScope::Everything => names.all(is_library),
                DeferralScope::BesidesRustdoc => false,
            }
        }
    }
}

/// Stands in for restoring a hit that [`may_defer`]. False if the result cannot be used here.
pub fn defer(cx: &Context, unit: &Unit, key: Key, result: &UnitResult) -> bool {
    let Some((deferred, placement)) = cx.deferred.zip(Placement::new(cx, unit, result)) else {
        return false;
    };
    let folder = unit.path(&unit.recipe.outputs().folder);
    let marked = |text: &str| match unit.recipe.compiled_script() {
        Some(_) => with_prerequisite(text, &folder.join(STALE_MARKER)) + DEFERRED_COMMENT,
        None => text.to_owned() + DEFERRED_COMMENT,
    };
    let prepared =
        placement.write_dep_info(marked).and_then(|()| placement.remove_earlier_outputs());
    let add = |()| deferred.add(&folder, UnitKey { recipe: unit.id, key }, Arc::new(placement));
    cx.or_warn(Fault::LocalStore, prepared).map(add).is_some()
}

/// A program that holds the target directory's path may read a script's files as it runs. Without a
/// unit's `readings`, nothing shows that it does not.
pub fn provide_for_outputs(cx: &Context, readings: Option<&Readings>) {
    let is_bound = |readings: &Readings| readings.0.contains_key(&Read::Location(Root::Target));
    if cx.session.deferral.is_some() && readings.is_none_or(is_bound) {
        cx.link.demand(Demand::ScriptOutputs);
    }
}

/// Gets what an observed run finds without naming it: rustc lists folders to find indirect dependencies.
/// The rest comes as the run asks for it. False if the build is starting again.
pub fn provide_for_run(cx: &Context, unit: &Unit) -> bool {
    cx.session.deferral.is_none() || cx.link.demand(Demand::WithDependencies(built_inputs(unit)))
}

/// For a run that is not observed. False if the build is starting again.
pub fn provide_everything(session: &Session, link: &Link) -> bool {
    session.deferral.is_none() || link.demand(Demand::Everything)
}

/// The real path of something that may not exist yet, as the registry spells it.
fn resolved(path: &Path) -> Option<PathBuf> {
    // The kernel's own limit on links in one path.
    let mut path = path.to_owned();
    for _ in 0..40 {
        let existing = path.ancestors().find(|it| it.symlink_metadata().is_ok())?;
        let rest = path.strip_prefix(existing).ok()?;
        match existing.canonicalize() {
            Ok(real) => return Some(real.components().chain(rest.components()).collect()),
            Err(_) => path = existing.parent()?.join(existing.read_link().ok()?).join(rest),
        }
    }
    None
}
