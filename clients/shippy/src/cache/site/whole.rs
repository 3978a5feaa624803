//! The unit whose result is a whole site. It is not in the report, where its crates stand for it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result};
use shippy_inputs::Layout;
use shippy_unit::{Action, DocumentedCrate, Inputs, Key, Readings, RecipeFields, Record, Site};

use super::{Member, ledger::Ledger, order};
use crate::cache::share::{self, marks};
use crate::cache::{Context, Lookup, Stored, Unit};
use crate::remote::protocol::Prerequisite;
use crate::session::Documenting;
use crate::{history::Outcome, local::Origin, logging::OrLog, report::Fault};

/// The crate whose roots the site has.
fn principal(members: &[Member]) -> Result<&Member> {
    members.iter().rfind(|it| it.is_in_workspace()).or(members.last()).context("it has no crate")
}

fn describe(members: &[Member], options: &Documenting) -> Result<Unit> {
    let main = principal(members)?;
    let crates = members.iter().map(|Member { recipe, readings, key, .. }| DocumentedCrate {
        recipe: recipe.clone(),
        // A crate with a private input keeps its site here, where these are not needed.
        variables: Inputs::new(recipe, readings).map(|it| it.variables).unwrap_or_default(),
        key: *key,
    });
    let may_lack_links = !options.is_in_order && options.jobs > 1 && order::has_dependency(members);
    let mut fields = RecipeFields::from(main.recipe.clone());
    fields.action = Action::Site(Site { crates: crates.collect(), may_lack_links });
    fields.inputs.clear();
    let recipe = shippy_unit::Recipe::try_from(fields)?;
    Ok(Unit {
        id: recipe.digest(),
        recipe,
        layout: Layout::new(main.roots.clone())?,
        environment: main.environment(),
        rustc: main.rustc.clone(),
        unkeyed_arguments: Vec::new(),
        incremental: None,
        was_built: false,
        starts_afresh: true,
        box_id: main.box_id,
    })
}

/// The path of the site's archive in the local store.
pub fn look_up(cx: &Context, members: &[Member], options: &Documenting) -> Option<PathBuf> {
    let unit = describe(members, options).or_log("cannot describe a site")?;
    let Lookup::Hit(hit) = crate::cache::look_up(cx, &unit) else { return None };
    offer(cx, &unit, members, hit.outcome, &hit.stored);
    let archive = hit.stored.record.result.files.get(&Site::ARCHIVE.parse().ok()?)?;
    Some(cx.store.blob_path(*archive))
}

pub fn store(cx: &Context, members: &[Member], options: &Documenting, ledger: &Ledger) {
    let is_rustdocs = || ledger.check().or_log("the documentation is not stored").is_some();
    let store = || {
        let (unit, source) = (describe(members, options)?, principal(members)?.source_root());
        // The box cannot stage a second source root, as a vendor directory is. The crates' keys cover it.
        let staged =
            members.iter().filter(|it| it.source_root().is_none_or(|it| Some(it) == source));
        let readings = Readings(staged.flat_map(|it| Site::part_of(&it.readings)).collect());
        let took = Duration::from_millis(members.iter().map(|it| u64::from(it.milliseconds)).sum());
        let scratch = cx.store.scratch_folder()?;
        let result = shippy_record::archive_site(ledger.folder, scratch.path(), took);
        // Cargo has let go of its lock, so another may be at work.
        if !is_rustdocs() {
            return Ok(());
        }
        let result = result?;
        cx.store.ingest(scratch.path(), &result)?;
        let (key, record) = (Key::new(unit.id, &readings), Record { readings, result });
        cx.store.insert(unit.id, key, &record, Origin::Here)?;
        offer(cx, &unit, members, Outcome::Ran, &Stored { key, record, origin: Origin::Here });
        anyhow::Ok(())
    };
    if is_rustdocs() {
        cx.or_warn(Fault::LocalStore, store().context("cannot store the documentation"));
    }
}

/// A site goes to the box only after each of its crates has.
fn offer(cx: &Context, unit: &Unit, members: &[Member], outcome: Outcome, stored: &Stored) {
    let sharing = share::decide(cx, unit, outcome, stored).or_log("the documentation stays here");
    let upload = sharing.flatten().filter(|it| it.plan_unit.is_new).and_then(|it| it.upload);
    let (Some(mut upload), Ok(main)) = (upload, principal(members)) else { return };
    upload.needs = Vec::from_iter(members.iter().map(|it| Prerequisite {
        name: format!("the documentation of {}", it.crate_name()),
        marks: vec![marks::result(unit, it.key)],
    }));
    let archives = stored.record.result.files.values();
    upload.paths.extend(archives.map(|blob| (blob.digest, cx.store.blob_path(*blob))));
    cx.link.upload_for(main.report_id, upload);
}
