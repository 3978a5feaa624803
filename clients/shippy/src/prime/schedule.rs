//! Queueing a priming job for a crate that was restored or compiled without incremental state.

use shippy_unit::{Action, Driver, Read, Root, variables};

use crate::cache::{Completed, Context, Product, Stored, Unit};
use crate::local::{JobFile, PrimeJob};
use crate::{cargo::Call, logging::OrLog, report::Fault};

fn job_file(cx: &Context, unit: &Unit) -> Option<JobFile> {
    Some(cx.store.job_file(&unit.dep_info()?))
}

/// For an edited crate, which is about to make its own incremental state.
pub fn cancel(cx: &Context, unit: &Unit) {
    job_file(cx, unit).and_then(|file| file.remove().or_log("cannot cancel priming"));
}

/// A crate that the target directory held before has its state already, unless its job is still queued.
pub fn schedule(cx: &Context, unit: &Unit, completed: &Completed) {
    if let Product::Stored(stored) = &completed.product
        && cx.session.prime
        && cx.session.deferral.is_none()
        && unit.incremental.is_some()
        && let Some(file) = job_file(cx, unit).filter(|file| !unit.was_built || file.exists())
        && let Some(job) = job(cx.call, unit, stored)
    {
        cx.or_warn(Fault::LocalStore, cx.store.put_prime_job(&file, &job));
    }
}

fn job(call: &Call, unit: &Unit, stored: &Stored) -> Option<PrimeJob> {
    let (recipe, layout) = (&unit.recipe, &unit.layout);
    let incremental = layout.rooted(unit.incremental.as_ref()?)?.place()?;
    let Action::Compile { driver, .. } = &recipe.action else { return None };
    let given = call.command.iter().skip(1 + usize::from(*driver == Driver::Clippy));
    // No secret is written down, and no jobserver outlives its build.
    let is_needed = |name: &str, value: &str| {
        recipe.covers_variable(name)
            || variables::is_machine_specific(name) && !name.ends_with("FLAGS")
            || stored.record.readings.0.contains_key(&Read::Variable(name.into()))
                && !variables::is_secret(name, value)
    };
    let variables = unit.environment.iter().filter_map(|(name, value)| {
        let (name, value) = name.to_str().zip(value.to_str())?;
        is_needed(name, value).then(|| (name.into(), value.into()))
    });
    let remap = shippy_record::Remap::new(recipe, layout).incremental_remap_option();
    let given = given.map(|it| it.to_str().map(String::from)).chain(remap.map(Some));
    Some(PrimeJob {
        rustc: unit.rustc.clone(),
        driver: *driver,
        arguments: given.collect::<Option<_>>()?,
        directory: unit.path(&recipe.directory),
        variables: variables.collect(),
        roots: unit.roots(),
        base: recipe.directory.root,
        outputs: recipe.outputs().clone(),
        incremental: (incremental.root == Root::Target).then_some(incremental.path)?,
        recipe: unit.id,
        key: stored.key,
    })
}
